"""The click command class, parameter types, and options generated from a settings struct."""

import glob
import itertools
import os
import sys
import typing
from collections import abc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

from charrnn.cli import console
from charrnn.config import SHORT_FORMS, Config, Option, get_field_types, get_union_members
from charrnn.errors import CharrnnError, to_option_name

FILE = click.Path(allow_dash=True)
FILE.name = "file"  # the metavar
"""The type of every parameter that names an input file or directory, or - for stdin."""

_DEFAULT_GROUP = Option("").group
# Each parameter, with its names in char-rnn, torch-rnn and nanoGPT
_FOREIGN_NAMES = {
    "CORPUS": "data_dir input_txt input_h5 dataset",
    "--hidden": "rnn_size n_embd hidden_size",
    "--layers": "num_layers n_layer n_layers",
    "--window": "seq_length block_size",
    "--steps": "max_iters",
    "--epochs": "max_epochs num_epochs n_epochs",
    "--lr": "learning_rate",
    "--clip": "grad_clip",
    "--cell": "model_type",
    "--valid-fraction": "val_frac",
    "--valid-every": "eval_val_every eval_interval checkpoint_every",
    "--out": "checkpoint_dir out_dir checkpoint_name",
    "--device": "gpu gpuid",
    "--precision": "dtype",
    "--seed": "primetext start_text start prime",
    "--length": "max_new_tokens",
    "--count": "num_samples",
    "--model": "checkpoint",
    "--rng-seed": "seed",
}


class Text(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A text argument, decoded as UTF-8 regardless of the locale."""

    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return str(value).encode(errors="surrogateescape").decode()
        except UnicodeError:
            self.fail("it is not valid UTF-8.", param, ctx)


class GroupedOption(click.Option):
    def __init__(self, *args: Any, group: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            self._reject_foreign_options(ctx, args)
        remaining_args = super().parse_args(ctx, args)
        if sys.platform == "win32":
            for param in self.params:
                if isinstance(param.type, click.Path) and param.name in ctx.params:
                    ctx.params[param.name] = _expand_paths(param, ctx.params[param.name])
        return remaining_args

    def invoke(self, ctx: click.Context) -> Any:
        for param in self.params:
            value = ctx.params.get(param.name or "")
            if value and param.name in ("config", "init_from"):
                check_not_stdout(Path(value))
            reads_stdin = value in ("-", ("-",)) and (param.type is FILE or param.default == "-")
            if reads_stdin and sys.stdin.isatty():
                end_key = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
                console.log.info("Reading from the keyboard; end with %s.", end_key)
        return super().invoke(ctx)

    def _reject_foreign_options(self, ctx: click.Context, args: list[str]) -> None:
        """For another tool's option, raises an error that names this command's equivalent."""
        known_names = {x for param in self.params for x in (*param.opts, param.human_readable_name)}
        value_options = [x for x in self.params if not getattr(x, "is_flag", True)]
        value_names = {name for option in value_options for name in option.opts}
        args = list(itertools.takewhile(lambda arg: arg != "--", args))
        for previous_arg, arg in itertools.pairwise(["", *args]):
            name = arg.partition("=")[0]
            if not name.startswith("-") or name in known_names or previous_arg in value_names:
                continue
            key = name.lstrip("-").replace("-", "_")
            equivalents = [new for new, old in _FOREIGN_NAMES.items() if key in old.split()]
            for equivalent in (*equivalents, to_option_name(key)):
                if equivalent in known_names:
                    raise click.UsageError(f"no such option {name}. Use {equivalent}.", ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {_DEFAULT_GROUP: []}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                groups.setdefault(getattr(param, "group", _DEFAULT_GROUP), []).append(record)
        for group, records in groups.items():
            with formatter.section(group):
                formatter.write_dl(records, col_max=24)


def _expand_paths(param: click.Parameter, value: str | tuple[str, ...] | None) -> Any:
    """Expands ~, and wildcards in the names of input files, which Windows shells do not."""
    if value is None:
        return None
    paths = []
    for pattern in map(os.path.expanduser, [value] if isinstance(value, str) else value):
        is_glob = param.type is FILE and not os.path.exists(pattern)  # noqa: PTH110
        matches = sorted(glob.glob(pattern, recursive=True)) if is_glob else []  # noqa: PTH207
        paths += matches or [pattern]
    if not isinstance(value, str):
        return tuple(paths)
    if len(paths) > 1:
        raise click.BadParameter(f"{value} matches {len(paths)} files; expected 1.", param=param)
    return paths[0]


def check_not_stdout(path: Path) -> None:
    """Refuses a model or config file that is also stdout. `Reader` checks the text inputs."""
    if path.is_file() and os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno())):
        raise CharrnnError(f"input file {path} is also stdout. Redirect to another file.")


def add_struct_options[F: Callable[..., Any]](struct: type[msgspec.Struct]) -> Callable[[F], F]:
    """Adds an option for each field. An omitted option is None, so `struct` keeps the defaults."""

    def decorate(command: F) -> F:
        for name, annotation in reversed(get_field_types(struct).items()):
            option = getattr(annotation, "__metadata__", [None])[-1]
            if isinstance(option, Option):
                negation = "/--no-lines" if name == "lines" and struct is Config else ""
                command = click.option(
                    *filter(None, (option.short, to_option_name(name) + negation, name)),
                    cls=GroupedOption,
                    group=option.group,
                    help=option.help,
                    metavar=option.metavar,
                    **_get_parser_settings(name, option, get_union_members(annotation)),
                )(command)
        return command

    return decorate


def require_single_value(
    context: click.Context, option: click.Parameter, values: Sequence[str]
) -> str | None:
    """The callback of a single-valued option, of which click would silently keep the last."""
    if len(set(values)) > 1:
        name, noun = option.opts[-1], option.opts[-1].rpartition("-")[2]
        raise click.UsageError(
            f"{context.info_name} takes one {noun} for {name}, got {len(values)}.", context
        )
    return values[0] if values else None


def _get_parser_settings(name: str, option: Option, types: list[Any]) -> dict[str, Any]:
    if name in SHORT_FORMS:
        return {}
    if types[0] is bool:
        return {"is_flag": True, "default": None}
    if typing.get_origin(types[0]) is Literal:
        return {"type": click.Choice(typing.get_args(types[0]), case_sensitive=False)}
    if option.metavar == "FILE":
        return {"type": FILE}
    if option.once:
        return {"type": Text(), "multiple": True, "callback": require_single_value}
    is_multiple = any(typing.get_origin(member) in (abc.Sequence, tuple) for member in types)
    return {"type": Text() if is_multiple or types[0] is str else types[0], "multiple": is_multiple}
