"""`charrnn sample`: passes the seed to `api.generate`, and prints each chunk as it arrives."""

import json
import sys
from typing import TYPE_CHECKING, Any

import click

import charrnn
from charrnn.cli import console, options, params
from charrnn.cli.options import DEVICE, ENCODING, MODEL, PRECISION, define_command
from charrnn.generation.options import SampleOptions

if TYPE_CHECKING:
    from charrnn.generation.stopping import SampleChunk


@define_command(MODEL, DEVICE, PRECISION, ENCODING)
@click.argument("text", required=False, type=params.Text(), metavar="[SEED]")
@click.option("--seed", type=params.Text(), help="The text to start from.")
@click.option("--seed-file", type=params.FILE, help="Start from this file's text.")
@click.option("--seeds", type=params.FILE, help="Continue each line of this file.")
@click.option("--no-echo", is_flag=True, help="Print only what is new.")
@params.add_struct_options(SampleOptions)
def sample(source: str | None, no_echo: bool, as_json: bool, **settings: Any) -> None:
    """Write new text.

    Examples:
      charrnn sample --seed "hello world"
      charrnn sample -m demo -l 200 -t 0.5 --stop .
      charrnn sample -n 3 --top-p 0.9 --json
    """
    text, seed, seeds = map(settings.pop, ("text", "seed", "seeds"))
    if text is not None and seed is not None:
        raise click.UsageError("give the seed once, as an argument or with --seed.")
    seed = seed if text is None else text
    if seed and seed.isdecimal() and settings["rng_seed"] is None:
        console.log.info("The seed is the text to start from. To repeat a sample, use --rng-seed.")
    model = options.load_model(source, fall_back_to_demo=sys.stdout.isatty())
    prompt, *settings["stop"] = options.unescape_arguments(model, [seed or "", *settings["stop"]])
    seeds_path = None if seeds is None else options.to_path(seeds)
    chunks = charrnn.generate(model, None if seed is None else prompt, seeds=seeds_path, **settings)
    divider = "" if model.tokenizer.eos_token == "\n" else "---\n"
    is_first_chunk, failure_count = True, 0
    for index, chunk in enumerate(chunks):
        if as_json:
            console.write(_format_json(chunk, is_first_chunk))
        else:
            prefix = divider if is_first_chunk and index else ""
            if is_first_chunk and not no_echo and chunk.finish != "error":
                prefix += chunk.seed
            console.write(prefix + chunk.text + ("\n" if chunk.finish else ""))
        is_first_chunk = bool(chunk.finish)
        failure_count += chunk.finish == "error"
    options.raise_for_failures(failure_count, "sample")


def _format_json(chunk: "SampleChunk", is_first_chunk: bool) -> str:
    """Returns a part of the sample's JSON object, so that a long sample is never buffered."""
    fields: dict[str, Any] = {"finish": chunk.finish, "bits": round(chunk.bits, 4)}
    if chunk.label is not None:
        fields["label"] = chunk.label
    if chunk.finish == "error":
        return console.format_json({"seed": str(chunk.seed), "text": None, **fields})
    head = f'{{"seed": {_encode_json(chunk.seed)}, "text": "' if is_first_chunk else ""
    tail = f'", {_encode_json(fields)[1:]}\n' if chunk.finish else ""
    return head + _encode_json(chunk.text)[1:-1] + tail


_encode_json = json.JSONEncoder(ensure_ascii=False).encode
