"""Atomic writes: a file is either complete or absent."""

import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from charrnn.errors import CharrnnError

PARTIAL_SUFFIX = ".partial"
REPLACE_TIMEOUT, _RETRY_INTERVAL = 10.0, 0.05  # seconds


class FileInUseError(CharrnnError):
    """The file could not be replaced within `REPLACE_TIMEOUT`. Its earlier version is intact."""


def replace_file(source: Path, target: Path) -> None:
    """Retries for `REPLACE_TIMEOUT`, because Windows refuses while a file is open."""
    deadline = time.monotonic() + REPLACE_TIMEOUT
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(_RETRY_INTERVAL)
    source.replace(target)


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path` once it is complete and synced to disk."""
    if path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which cannot be replaced
        with path.open("wb") as file:
            yield file
    else:
        with write_path_atomically(path) as partial, partial.open("wb") as file:
            yield file


@contextmanager
def write_path_atomically(path: Path) -> Iterator[Path]:
    """Like `write_atomically`, but yields a path. The result keeps the mode of `path`."""
    path = path.resolve()
    # A directory, so that it also holds any temporary file that the library leaves when killed.
    directory = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    partial = directory / path.name
    try:
        directory.mkdir(parents=True, exist_ok=True)
        partial.touch()
        mode = stat.S_IMODE((path if path.exists() else partial).stat().st_mode)
        partial.chmod(0o600)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        try:
            replace_file(partial, path)
        except PermissionError as error:
            raise FileInUseError(
                f"cannot replace {path}: {error.strerror}. Close any program that has it open."
            ) from error
    except OSError as error:
        if error.errno is None:  # raised by the caller, such as by a network request
            raise
        raise CharrnnError(
            f"cannot write {path}: {error.strerror}. Any earlier version is intact."
        ) from error
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def copy_file(source: Path, target: Path) -> None:
    """Copies atomically, with the mode of `source`."""
    with write_path_atomically(target) as partial:
        shutil.copyfile(source, partial)
    shutil.copymode(source, target)
