"""Terminal output: results go to stdout, and logs and progress bars to stderr."""

import errno
import io
import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

import click
import msgspec

from charrnn.errors import CharrnnError

log = logging.getLogger("charrnn")

# Control characters other than tab and newline, including undecodable bytes of a file name
_CONTROL_REPLACEMENTS = {
    **{code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n"},
    **dict.fromkeys([*range(0x7F, 0xA0), *range(0xDC80, 0xDCA0)], 0xFFFD),
}


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = sanitize_text(record.getMessage())
        if highlight := getattr(record, "highlight", None):
            text, color = highlight
            message += _apply_color(sanitize_text(text), color)
        if record.levelno >= logging.ERROR:
            message = f"{_apply_color('Error:', 'red')} {message}"
        elif record.levelno >= logging.WARNING:
            message = f"{_apply_color('Warning:', 'yellow')} {message}"
        print_line = print if progress_bar.tqdm is None else progress_bar.tqdm.write
        print_line(message, file=sys.stderr)


class _BestEffortStream(io.TextIOWrapper):
    """Ignores write errors, so that a closed or full stderr does not abort the command."""

    def write(self, text: str) -> int:
        with suppress(OSError):
            super().write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            super().flush()


@contextmanager
def redirect_output() -> Iterator[None]:
    """Within this context, stdout and stderr are UTF-8, and log records go to stderr."""
    # The streams are buffered even under PYTHONUNBUFFERED, since an unbuffered text stream
    # discards the remainder of a short write without an error.
    stdout_buffer, stderr_buffer = (os.fdopen(fd, "wb", closefd=False) for fd in (1, 2))
    stdout = io.TextIOWrapper(stdout_buffer, "utf-8", "surrogateescape", "\n")
    stderr = _BestEffortStream(stderr_buffer, "utf-8", "backslashreplace", line_buffering=True)
    previous_state = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO)
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        progress_bar.close()
        log.handlers, log.propagate, level = previous_state
        log.setLevel(level)
        for stream in (stdout, stderr):
            with suppress(OSError):  # `write` has already raised this error
                stream.close()


def sanitize_text(text: str) -> str:
    """Replaces control characters, which a terminal would interpret."""
    return text.translate(_CONTROL_REPLACEMENTS)


def is_interactive() -> bool:
    """Whether stderr is a terminal, and --quiet is not set."""
    return log.isEnabledFor(logging.INFO) and sys.stderr.isatty()


def supports_color(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def _apply_color(text: str, color: str) -> str:
    return click.style(text, fg=color) if supports_color(sys.stderr) else text


def write(text: str, sanitize: bool = True) -> None:
    """Writes to stdout and flushes. `sanitize` applies only if stdout is a terminal."""
    progress_bar.close()
    try:
        sys.stdout.write(sanitize_text(text) if sanitize and sys.stdout.isatty() else text)
        sys.stdout.flush()
    except OSError as error:
        # Windows reports a closed pipe as EINVAL.
        if error.errno == errno.EPIPE or (error.errno, sys.platform) == (errno.EINVAL, "win32"):
            raise BrokenPipeError from error
        raise CharrnnError(f"cannot write to stdout: {error.strerror}.") from error


def format_json(value: object) -> str:
    """Encodes `value` as one line of strict JSON. A non-finite number becomes null."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode() + "\n"


def format_table(rows: Sequence[Sequence[str | int]], alignments: str) -> str:
    """Formats `rows` as aligned columns. `alignments` has a < or > for each column."""
    cells = [[f"{x:,}" if isinstance(x, int) else escape_newlines(x) for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return "".join("  ".join(map(format, row, formats)).rstrip() + "\n" for row in cells)


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class _ProgressBar:
    """The one bar on stderr. It is removed when another replaces it, or a result is written."""

    tqdm: Any = None
    _options: dict[str, Any]

    def update(self, description: str, done: float, **options: Any) -> None:
        """Starts a new bar if tqdm's `options` have changed, or `done` has decreased."""
        if not is_interactive():
            return
        if self.tqdm is None or options != self._options or done < self.tqdm.n:
            from tqdm import tqdm

            self.close()
            # The default lock starts a helper process, which warns if the command is killed.
            tqdm.set_lock(threading.RLock())
            self.tqdm, self._options = tqdm(leave=False, dynamic_ncols=True, **options), options
        self.tqdm.desc = sanitize_text(description)
        self.tqdm.update(done - self.tqdm.n)

    def close(self) -> None:
        if self.tqdm is not None:
            self.tqdm.close()
            self.tqdm = None


progress_bar = _ProgressBar()


def show_byte_count(label: str, byte_count: int, total: int | None) -> None:
    progress_bar.update(label, byte_count, total=total, unit="B", unit_scale=True, delay=0.2)


def escape_newlines(text: str) -> str:
    """Escapes newlines, so that an item occupies one output row."""
    return text.replace("\n", "\\n")
