"""The commands that fetch, write or describe a file: download, export, report, info."""

import textwrap
from pathlib import Path
from typing import Any

import click
import msgspec

import charrnn
from charrnn.cli import console, options, params
from charrnn.cli.options import DEVICE, MODEL, MODELS, define_command

_MAX_CHARACTERS_SHOWN = 200

_out_option = click.option(
    "-o", "--out", required=True, type=click.Path(dir_okay=False), help="The file to write."
)
_force_option = click.option("--force", is_flag=True, help="Replace a file not written by charrnn.")


def _print_path(path: Path, as_json: bool) -> None:
    record = {"path": str(path), "bytes": path.stat().st_size}
    console.write(console.format_json(record) if as_json else f"{path}\n")


@define_command()
@click.argument("names", nargs=-1, metavar="[NAME|URL]...")
@click.option("--list", "show_catalogue", is_flag=True, help="Show the catalogue.")
@click.option("--sha256", metavar="HEX", help="The checksum that the file must have.")
@click.option("--refresh", is_flag=True, help="Fetch again, even if it is in the cache.")
@click.option("-o", "--out", type=click.Path(), help="Also copy to this file or directory.")
def download(names: tuple[str, ...], show_catalogue: bool, as_json: bool, **settings: Any) -> None:
    """Fetch texts into the cache and print their paths.

    With no argument, fetches nietzsche.

    Examples:
      charrnn download --list
      charrnn download shakespeare -o plays.txt
    """
    if show_catalogue:
        _print_catalogue(as_json)
        return
    if settings["sha256"] and len(names) > 1:
        raise click.UsageError(f"--sha256 requires one name or URL, got {len(names)}.")
    if (out := settings["out"]) and (len(names) > 1 or out.endswith(("/", "\\"))):
        Path(out).mkdir(parents=True, exist_ok=True)
    for name in names or ["nietzsche"]:
        _print_path(charrnn.download(name, on_bytes=console.show_byte_count, **settings), as_json)


def _print_catalogue(as_json: bool) -> None:
    from charrnn.io.download import CATALOGUE, get_cache_path

    rows: list[Any] = [("name", "bytes", "cached", "about")]
    for name, entry in CATALOGUE.items():
        is_cached = get_cache_path(name).is_file()
        rows.append((name, entry.size, "yes" if is_cached else "no", entry.description))
        if as_json:
            record = {"name": name, "url": entry.url, "bytes": entry.size, "sha256": entry.sha256}
            console.write(console.format_json(record | {"cached": is_cached}))
    if not as_json:
        console.write(console.format_table(rows, "<><<"))


@define_command(MODEL)
@_out_option
@_force_option
def export(source: str | None, as_json: bool, **settings: Any) -> None:
    """Write a model for use without Python.

    The extension of -o selects the format: .html for a page that generates text, .mjs or .js for
    a JavaScript module, or .onnx.

    Examples:
      charrnn export -m demo -o demo.html
      charrnn export -m demo -o demo.onnx
    """
    _print_path(charrnn.export(options.load_model(source), **settings), as_json)


@define_command(MODELS, DEVICE)
@_out_option
@_force_option
@click.option("--text", type=params.Text(), help="The text to analyse. Default: a sample.")
def report(sources: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Write a web page that shows what a model has learned.

    With several -m, it overlays the runs' loss curves.

    Examples:
      charrnn report -o report.html
      charrnn report -m runs/lstm -m runs/gru -o cells.html
      charrnn report -m demo -o demo.html --text 'He said, "Why not?" and left.'
    """
    _print_path(charrnn.report(options.load_models(sources), **settings), as_json)


@define_command(MODEL)
def info(source: str | None, as_json: bool) -> None:
    """Describe a model and how it was trained.

    Examples:
      charrnn info
      charrnn info -m demo --json
    """
    record = charrnn.info(options.load_model(source))
    console.write(console.format_json(record) if as_json else _format_info(record))


def _format_info(record: dict[str, Any]) -> str:
    rows = [["layer", "inputs k", "units d", "formula", "weights"]]
    rows += [[*layer.values()] for layer in record["layers"]]
    rows.append(["total", "", "", "", record["parameters"]])

    characters = record["vocabulary"]
    if record["words"]:
        vocabulary = f"{record['vocabulary_size'] - 1:,} words and marks, and the unknown symbol"
    else:
        vocabulary = f"{len(characters):,} characters and the unknown symbol: "
        vocabulary += repr(characters[:_MAX_CHARACTERS_SHOWN])
        vocabulary += "..." if len(characters) > _MAX_CHARACTERS_SHOWN else ""
    result = f"{record['steps']:,} steps in {console.format_duration(record['seconds'])}"
    if record["valid_loss"] is not None:
        result += f"; at step {record['best_step']:,}, held-out loss {record['valid_loss']:.4f}"
        result += f" and accuracy {record['valid_accuracy']:.1%}"
    corpus, ngram_lengths = record["corpus"], ", ".join(map(str, record["ngrams"]))
    fields = {
        "Vocabulary": vocabulary,
        "Labels": ", ".join(record["labels"]),
        "Table": ngram_lengths
        and f"{record['table_parameters']:,} more weights, for suffixes of {ngram_lengths}",
        "Linear head": record["linear_parameters"]
        and f"{record['linear_parameters']:,} more weights, for classifying",
        "Copy head": record["context"] and f"looks {record['context']:,} symbols back",
        "Base": record["base"],
        "Corpus": f"{', '.join(corpus['names'])}: {corpus['train_characters']:,} characters,"
        f" {corpus['valid_characters']:,} more held out",
        "Settings": " ".join(
            f"{key}={msgspec.json.encode(value).decode()}"
            for key, value in record["settings"].items()
            if value is not None and key != "corpus"
        ),
        "Result": result,
    }
    text = f"{record['name']}: {record['cell']}\n\n{console.format_table(rows, '<>><>')}\n"
    for name, value in fields.items():
        text += textwrap.fill(f"{name:12}{value or 'none'}", 100, subsequent_indent=" " * 12) + "\n"
    return text
