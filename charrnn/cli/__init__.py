"""The `charrnn` command. Subcommands import their implementations lazily, for fast start-up."""

import atexit
import contextvars
import ctypes
import gc
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from charrnn import __version__, errors
from charrnn.cli import console, evaluate, files, rows, sample, train

COMMANDS = {
    name: member
    for module in (evaluate, files, rows, sample, train)
    for name, member in vars(module).items()
    if isinstance(member, click.Command)
}
# The iterations for which an idle OpenMP thread spins before it sleeps. With libgomp's default,
# training is four times slower while another program keeps a core busy.
OPENMP_SPIN_COUNT = 500
_CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"]}


class _Group(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        # click would expand every argument as a glob on Windows. `Command` expands only paths.
        kwargs["windows_expand_args"] = False
        context = contextvars.copy_context()
        context.run(errors.uses_cli_names.set, True)
        with console.redirect_output():
            return context.run(super().main, *args, **kwargs)

    # click would turn Ctrl-C and a closed pipe into status 1, so they are caught inside it.
    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        with _exit_on_error():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        with _exit_on_error():
            return super().invoke(ctx)


def _configure_allocator() -> None:
    """Stops glibc from unmapping freed arrays. Their page faults cost a fifth of each step."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)


def _raise_interrupt(signal_number: int, _frame: object) -> None:
    raise errors.Interrupted(signal_number)


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Maps each expected exception to a message on stderr and an exit status."""
    try:
        with errors.convert_os_errors():
            yield
        return
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "charrnn"
        status, message = 2, f"{error.format_message()}\nSee `{command} --help`."
    except errors.SettingError as error:
        status, message = 2, str(error)
    except errors.MainRankFailedError:
        status, message = 0, ""  # otherwise torchrun kills rank 0 before it reports the error
    except errors.CharrnnError as error:
        status, message = 1, str(error)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if not re.search("CUDA|cuDNN|CUBLAS|NCCL", cause):
            raise
        status, message = 1, f"the GPU failed: {cause}\nFree it, or use --device cpu."
    except MemoryError:
        status, message = 1, "out of memory. Try a smaller input or a smaller model."
    except KeyboardInterrupt as error:
        signal_number = error.args[0] if isinstance(error, errors.Interrupted) else signal.SIGINT
        status, message = 128 + signal_number, ""
    except BrokenPipeError:
        status, message = 141, ""
    if message:
        console.log.error("%s", message)
    sys.exit(status)


@click.group(cls=_Group, commands=COMMANDS, context_settings=_CONTEXT_SETTINGS)
@click.version_option(__version__, prog_name="charrnn", message="%(prog)s %(version)s")
def command_group() -> None:
    """Learn any text one character at a time, then write more of it and score it.

    \b
    Examples:
      charrnn sample -m demo --seed "hello world"
      charrnn train book.txt
      charrnn evaluate
    """


def main() -> None:
    """The process entry point: tunes the process, then runs `command_group`."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # closed by the caller, as with `>&-`
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
    _configure_allocator()
    # At the default threshold, garbage collection takes a tenth of a short job.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
        signal.signal(signal.SIGTERM, _raise_interrupt)
    # OpenBLAS's threads are slow to start, and NumPy runs only short jobs. Training keeps them,
    # because torch uses OpenBLAS on Arm.
    if sys.argv[1:2] != ["train"]:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if "OMP_WAIT_POLICY" not in os.environ:  # libgomp reads both when torch is imported
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))
    command_group(prog_name="charrnn")
