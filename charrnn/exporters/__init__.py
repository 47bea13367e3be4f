"""Exports that run without charrnn. The suffix of the output path selects the format."""

import importlib
from pathlib import Path

from charrnn.checkpoint.model_file import Model
from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.io import ownership

FORMATS = {".onnx": "onnx", ".mjs": "javascript", ".js": "javascript", ".html": "javascript"}
"""Maps a suffix to the submodule whose `write(model, path)` creates that format."""


def export(model: Model, path: Path, force: bool) -> None:
    is_stream = path.is_char_device() or path.is_fifo()  # such as /dev/stdout
    if not (module_name := FORMATS.get(path.suffix.lower(), "onnx" if is_stream else None)):
        raise SettingError(
            f"{format_option_name('out')} is {path.name}; expected a name that ends in one of"
            f" {', '.join(FORMATS)}."
        )
    ownership.require_replaceable(path, force)
    model.require_unidirectional("be exported to write from left to right")
    if model.mask:
        raise CharrnnError(
            f"{model.name} has a mask, which an export cannot apply. Replace the masked text in"
            f" the corpus, and train without {format_option_name('mask')}."
        )
    importlib.import_module(f"{__name__}.{module_name}").write(model, path)
