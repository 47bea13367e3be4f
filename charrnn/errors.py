"""Exception types, and formatting helpers for their messages."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

uses_cli_names = ContextVar("uses_cli_names", default=False)


def to_option_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def format_option_name(key: str) -> str:
    """Formats a parameter for a message: --top-k in the CLI, and `top_k` in Python.

    The result depends on the caller's context, so do not call it at import time.
    """
    return to_option_name(key) if uses_cli_names.get() else f"`{key}`"


def quote_argument(text: str) -> str:
    """Quotes one argument of a printed command for the platform's shell."""
    if sys.platform != "win32":
        return shlex.quote(text)
    # Double quotes are the only form that both cmd.exe and PowerShell accept.
    if re.fullmatch(r"[\w+:./\\-]+", text):
        return text
    return '"' + text.replace('"', '""') + '"'


class CharrnnError(Exception):
    """An expected failure. The message names the cause and the remedy."""


class SettingError(CharrnnError, ValueError):
    """A setting is unknown, out of range or in conflict with another."""


class NoRunError(CharrnnError):
    """No model was specified, and the working directory has no trained run."""


class MainRankFailedError(CharrnnError):
    """Under torchrun, rank 0 has failed and reports the error."""


class Interrupted(KeyboardInterrupt):
    """The process received a signal, whose number is the only argument."""


@contextmanager
def convert_os_errors() -> Iterator[None]:
    """Converts each `OSError` except `BrokenPipeError` to a `CharrnnError`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        prefix = f"cannot access {error.filename}" if error.filename else "I/O error"
        raise CharrnnError(f"{prefix}: {error.strerror or error}.") from error
