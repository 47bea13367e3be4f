"""The `train` command."""

import logging
import os
from typing import Any

import click

import charrnn
from charrnn.cli import console, params
from charrnn.cli.options import DEVICE, ENCODING, define_command
from charrnn.config import Config


@define_command(DEVICE, ENCODING)
@click.argument("corpus", nargs=-1, type=params.FILE)
@click.option("--config", metavar="NAME|FILE", help="A preset or a TOML file. Options override it.")
@params.add_struct_options(Config)
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False),
    help="The run directory. Default: checkpoints/<corpus>.",
)
@click.option("--force", is_flag=True, help="Replace the run in --out.")
@click.option("--resume", is_flag=True, help="Continue the run in --out, or the last one.")
@click.option("-v", "--verbose", is_flag=True, help="Show the settings, and losses in nats.")
def train(verbose: bool, as_json: bool, **settings: Any) -> None:
    """Learn a text and print the path of the model.

    A CORPUS is a file (plain, .gz, .bz2, .xz, .zip), a folder, - for stdin, a name from
    `charrnn download --list`, or a URL. With none: nietzsche if it has been downloaded, else the
    built-in python-docs. Unset settings are fitted to the text, the budget and the device. Unless
    you give --init-from none, English text starts from the packaged model demo, and German, French,
    Spanish, Portuguese, Italian, Polish or Russian text from multilingual.

    Examples:
      charrnn train book.txt
      charrnn train book.txt --time 10m --cell gru
      charrnn train names.txt --lines
      charrnn train words.tsv --source-column spelling --target-column sound
      charrnn train book.txt -o runs/book --resume
    """
    from charrnn.cli.training_view import TrainingView

    # torchrun runs this command in every process, and only rank 0 prints.
    is_main = "LOCAL_RANK" not in os.environ or os.environ.get("RANK") == "0"
    if not is_main:
        console.log.setLevel(logging.WARNING)
    settings["mask"] = settings["mask"] or None  # click gives () for an option that is not set
    view, previews = TrainingView(verbose), console.is_interactive()
    result = charrnn.train(
        **settings, on_event=view.show_event, previews=previews, on_bytes=console.show_byte_count
    )
    if is_main:
        view.show_result(result)
        record = {**vars(result), "model": str(result.model)}
        console.write(console.format_json(record) if as_json else f"{result.model}\n")
