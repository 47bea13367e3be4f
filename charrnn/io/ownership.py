"""Identifies the files that charrnn wrote. It trains on none of them, and replaces no others.

A run directory has a manifest, a tensor file has a metadata key, and an export has a signature.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from charrnn.errors import CharrnnError, format_option_name
from charrnn.io.atomic import write_atomically

STATE_FILE = "state.safetensors"
MODEL_FILE = "model.safetensors"
METRICS_FILE = "metrics.jsonl"
MANIFEST_FILE = "charrnn-files.txt"
CORPUS_DIRECTORY = "encoded-corpus"
INFO_FILE = "facts.json"
EVENTS_DIRECTORY = "tensorboard"
RUN_ENTRIES = (
    STATE_FILE,
    MODEL_FILE,
    METRICS_FILE,
    MANIFEST_FILE,
    CORPUS_DIRECTORY,
    EVENTS_DIRECTORY,
)

METADATA_KEY = "charrnn"
EXPORT_SIGNATURE = "Exported by charrnn."
_SIGNATURE_SPAN = 48  # a file that quotes the signature at a later offset is not an export
_EXPORT_SUFFIXES = (".onnx", ".js", ".mjs", ".html", ".htm")
_MAX_HEADER_SIZE = 100_000_000  # the limit of the safetensors format


def read_manifest(directory: Path) -> set[str]:
    """Returns the manifest of a run directory: the relative paths that its runs write to."""
    path = directory / MANIFEST_FILE
    return set(path.read_text("utf-8", "replace").splitlines()) if path.is_file() else set()


def write_manifest(directory: Path, names: Iterable[str]) -> None:
    with write_atomically(directory / MANIFEST_FILE) as file:
        file.write("".join(f"{name}\n" for name in sorted(names)).encode())


def read_tensor_header(file: BinaryIO) -> Any:
    """Reads the JSON header of a safetensors file, even if the tensors after it are truncated."""
    size = int.from_bytes(file.read(8), "little")
    if size > _MAX_HEADER_SIZE:
        raise ValueError(f"its header has {size:,} bytes; expected at most {_MAX_HEADER_SIZE:,}")
    return json.loads(file.read(size))


def is_charrnn_file(path: Path) -> bool:
    return _is_run_file(path) or (path.suffix.lower() in _EXPORT_SUFFIXES and _is_export(path))


def _is_run_file(path: Path) -> bool:
    # A tensor file is identified by its header, since users copy it between directories.
    if path.suffix.lower() == ".safetensors":
        return _is_tensor_file(path)
    if path.parent.name == CORPUS_DIRECTORY:
        return f"{CORPUS_DIRECTORY}/{path.name}" in read_manifest(path.parent.parent)
    return path.name == MANIFEST_FILE or (
        path.name in RUN_ENTRIES and path.name in read_manifest(path.parent)
    )


def _is_tensor_file(path: Path) -> bool:
    if path.is_file():
        with suppress(ValueError, TypeError, KeyError, RecursionError), path.open("rb") as file:
            return METADATA_KEY in read_tensor_header(file)["__metadata__"]
    return False


def _is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return EXPORT_SIGNATURE.encode() in file.read(_SIGNATURE_SPAN)


def is_model(path: Path) -> bool:
    """Returns whether `path` is a model file, or a run directory with no user files."""
    if not path.is_dir():
        return path.suffix == ".safetensors" and _is_tensor_file(path)
    visible = (entry for entry in path.iterdir() if not entry.name.startswith("."))
    others = (entry for entry in visible if entry.name not in RUN_ENTRIES)
    return _is_tensor_file(path / MODEL_FILE) and all(map(is_charrnn_file, others))


def require_replaceable(path: Path, force: bool) -> None:
    """An export may replace an earlier export or an empty file, such as `mktemp` makes."""
    hint = f"Choose another {format_option_name('out')}"
    if _is_run_file(path.resolve()):
        raise CharrnnError(f"{path} belongs to a trained model. {hint}.")
    if path.is_file() and path.stat().st_size and not (force or _is_export(path)):
        hint += f", or add {format_option_name('force')}"
        raise CharrnnError(f"{path} exists, and charrnn did not write it. {hint}.")
