"""The decorator that defines a command, the options that commands share, and their helpers."""

import inspect
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import get_args

import click

import charrnn
from charrnn.cli import console
from charrnn.cli.params import Command, GroupedOption, Text, check_not_stdout, require_single_value
from charrnn.config import InferencePrecision
from charrnn.errors import CharrnnError, NoRunError
from charrnn.generation.options import unescape_texts


class _ModelPath(click.Path):
    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return [rv]  # CHARRNN_MODEL is one path, even if it contains the path separator


def _set_quiet(_context: click.Context, _option: click.Parameter, is_quiet: bool) -> None:
    if is_quiet:
        console.log.setLevel(logging.WARNING)


_option = partial(GroupedOption, group="Common options")
_model = partial(_option, envvar="CHARRNN_MODEL", type=_ModelPath(), metavar="MODEL", multiple=True)
_MODEL_HELP = "A run directory, a model file, `demo` or `multilingual`. Default: the latest run."

MODEL = _model(["-m", "--model", "source"], callback=require_single_value, help=_MODEL_HELP)
MODELS = _model(["-m", "--model", "sources"], help=f"{_MODEL_HELP} Repeatable.")
LABEL = _option(["--label"], type=Text(), metavar="NAME", help="Read the text under this label.")
DEVICE = _option(
    ["--device"], default="auto", metavar="NAME", help="auto (default), cpu, cuda, cuda:N or mps."
)
PRECISION = _option(
    ["--precision"],
    default="auto",
    type=click.Choice(get_args(InferencePrecision)),
    help="The data type on a CPU. int8 is faster and less accurate.",
)
ENCODING = _option(
    ["--encoding"], default="utf-8", metavar="NAME", help="The files' encoding. Default: utf-8."
)
_JSON = _option(["--json", "as_json"], is_flag=True, is_eager=True, help="Print JSON.")
_QUIET = _option(
    ["-q", "--quiet"],
    is_flag=True,
    expose_value=False,
    callback=_set_quiet,
    help="Suppress progress and informational messages.",
)


def define_command(*common_options: click.Option) -> Callable[[Callable[..., None]], click.Command]:
    """Defines a command that also takes `common_options`, --json and --quiet."""

    def decorate(function: Callable[..., None]) -> click.Command:
        # click does not rewrap a paragraph that starts with a backspace.
        help_text = (inspect.getdoc(function) or "").replace("Examples:", "\b\nExamples:")
        result = click.command(cls=Command, help=help_text)(function)
        result.params += [*common_options, _JSON, _QUIET]
        return result

    return decorate


def load_model(source: str | None, fall_back_to_demo: bool = False) -> "charrnn.Model":
    try:
        model = charrnn.load(source)
    except NoRunError:
        if not fall_back_to_demo:
            raise
        console.log.warning("no model trained here yet, so this is the demo. Try `charrnn train`.")
        return charrnn.load("demo")
    if model.path:
        check_not_stdout(model.path)
    if source is None and model.display_path:
        console.log.info("Using %s", model.display_path.parent)
    return model


def load_models(sources: Sequence[str]) -> list["charrnn.Model"]:
    return [load_model(source) for source in sources] or [load_model(None)]


def unescape_arguments(model: "charrnn.Model", texts: list[str]) -> list[str]:
    """Decodes the escapes for newline and tab, unless the vocabulary contains a backslash."""
    texts = unescape_texts(texts, model.tokenizer.characters)
    if any("\\n" in text or "\\t" in text for text in texts):
        console.log.info(
            "The model's vocabulary contains a backslash, so \\n and \\t are not unescaped. For a"
            " newline or a tab, write $'\\n' or $'\\t' in bash or zsh."
        )
    return texts


def raise_for_failures(failure_count: int, noun: str = "row") -> None:
    """Raises an error at the end of a stream that continued past failed rows."""
    if failure_count:
        nouns = noun if failure_count == 1 else f"{noun}s"
        raise CharrnnError(f"{failure_count:,} {nouns} failed. See the warnings above.")


def to_path(file: str) -> Path:
    if not file:  # Path("") is the working directory
        raise click.UsageError("a file name is empty. Is a shell variable unset?")
    return Path(file)
