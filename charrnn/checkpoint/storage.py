"""Safetensors files with a typed JSON header and a digest."""

import errno
import json
import mmap
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
import xxhash
from safetensors import SafetensorError, safe_open

from charrnn.checkpoint import migrations
from charrnn.errors import CharrnnError
from charrnn.io.atomic import write_path_atomically
from charrnn.io.ownership import METADATA_KEY, read_tensor_header
from charrnn.model.ops import Tensors

FORMAT = 4
_DTYPES = {"F32": "<f4", "I8": "i1"}
# Errors from JSON of the wrong shape. msgspec.ValidationError is a ValueError.
_JSON_ERRORS = (ValueError, TypeError, AttributeError, KeyError, RecursionError)


def save_tensors(path: Path, kind: str, header: msgspec.Struct, tensors: Tensors) -> None:
    fields = {"format": FORMAT, "kind": kind, **msgspec.json.decode(msgspec.json.encode(header))}
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    metadata = json.dumps({**fields, "digest": _compute_digest(fields, tensors)})
    with write_path_atomically(path) as partial:
        try:
            safetensors.numpy.save_file(tensors, partial, {METADATA_KEY: metadata})
        except SafetensorError as error:  # how the library reports a full disk
            raise OSError(errno.EIO, str(error).rpartition("error: ")[2]) from error


def load_tensors[Header: msgspec.Struct](
    path: Path, kind: str, header: type[Header], mapped: bool = False
) -> tuple[Header, Tensors]:
    """`mapped` tensors are copy-on-write. Windows cannot replace their file while they exist."""
    try:
        with safe_open(path, "numpy", backend="pread") as file:
            fields = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
            if fields.get("format", FORMAT) > FORMAT:
                raise CharrnnError(
                    f"{path} has format {fields['format']}, newer than this charrnn reads"
                    f" ({FORMAT}). Upgrade charrnn."
                )
            if fields.get("kind") != kind:
                raise CharrnnError(f"{path} is not a charrnn {kind}. `charrnn train` makes one.")
            tensors = _map_tensors(path) if mapped else file.get_tensors()
        if fields.pop("digest", None) != _compute_digest(fields, tensors):
            raise ValueError("its digest does not match")
        migrations.migrate_header(fields)
        return msgspec.convert(fields, header), tensors
    except (SafetensorError, *_JSON_ERRORS) as error:
        raise CharrnnError(
            f"{path} is damaged or is not a charrnn {kind} ({error}). Use an intact copy."
        ) from error


def _map_tensors(path: Path) -> Tensors:
    """Maps the tensors without copying them, which is ten times as fast as `get_tensors`."""
    with path.open("rb") as file:
        layout = read_tensor_header(file)
        data, start = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), file.tell()
    del layout["__metadata__"]
    return {
        name: np.ndarray(
            entry["shape"], _DTYPES[entry["dtype"]], data, start + entry["data_offsets"][0]
        )
        for name, entry in layout.items()
    }


def _compute_digest(fields: dict[str, Any], tensors: Tensors) -> str:
    digest = migrations.DIGESTS.get(fields["format"], xxhash.xxh3_128)()
    digest.update(json.dumps(fields, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.data)
    return str(digest.hexdigest())
