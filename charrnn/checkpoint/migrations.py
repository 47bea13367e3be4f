"""All that models and runs of earlier formats need in order to open, resume and be fine-tuned."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from charrnn.config import Config
from charrnn.data import spans
from charrnn.data.corpus import FILE_NAMES, Corpus, CorpusInfo
from charrnn.data.fingerprint import Fingerprint
from charrnn.io import ownership

if TYPE_CHECKING:
    from charrnn.checkpoint.model_file import Model

DIGESTS: dict[int, Any] = {1: hashlib.sha256}  # by format, where it is not the current function
_FORMAT_1_ARCHITECTURE = ("cell", "hidden", "bidirectional", "window", "state")
_FORMAT_1_VALID_SIZE = 500_000


def migrate_header(fields: dict[str, Any]) -> None:
    """Updates the header of a model or a training state in place, one format at a time.

    Format 4 added only optional keys and values, so a header of format 3 is valid as it is.
    """
    header = fields if fields["kind"] == "model" else fields["model"]
    if fields["format"] <= 1:
        _migrate_format_1(header)
    if fields["format"] <= 2:
        _migrate_format_2(header)


def _migrate_format_1(header: dict[str, Any]) -> None:
    config, corpus = header["config"], header["corpus"]
    characters = header.pop("vocabulary")
    header["tokenizer"] = {"characters": characters, "end_mark": "\n" if config["lines"] else None}
    header["config"] = {key: config[key] for key in _FORMAT_1_ARCHITECTURE}
    header["config"]["vocab_size"] = len(characters) + 1
    header["settings"] = config
    config.update(ngrams=[], format="text", valid_size=_FORMAT_1_VALID_SIZE)
    corpus["split_seed"] = config["rng_seed"]
    # Format 1 stored the requested fraction, even where the cap had lowered it.
    total = max(1, corpus["train_characters"] + corpus["valid_characters"])
    actual, requested = corpus["valid_characters"] / total, config["valid_fraction"]
    capped = min(requested, _FORMAT_1_VALID_SIZE / total)
    if config["valid"]:
        config["valid_fraction"] = 0.0
    elif abs(actual - capped) < abs(actual - requested):
        config["valid_fraction"] = capped


def _migrate_format_2(header: dict[str, Any]) -> None:
    corpus = header["corpus"]
    header["settings"].update(keep_repeats=True, learn_random_strings=True, init_from="none")
    corpus["earlier_reader"] = True
    # Format 2 does not record whether the pretrained model had items. Assume the same kind.
    corpus["base_items"] = bool(corpus.get("fine_tuned") and header["tokenizer"]["end_mark"])


def add_manifest(directory: Path) -> None:
    """Writes the manifest that a run directory of format 1 or 2 lacks."""
    corpus = directory / ownership.CORPUS_DIRECTORY
    has_model = ownership.is_charrnn_file(directory / ownership.MODEL_FILE)
    has_state = ownership.is_charrnn_file(directory / ownership.STATE_FILE)
    is_run = has_state or (has_model and (corpus / ownership.INFO_FILE).is_file())
    if is_run and not (directory / ownership.MANIFEST_FILE).exists():
        names = [f"{corpus.name}/{name}" for name in FILE_NAMES if (corpus / name).exists()]
        ownership.write_manifest(directory, [ownership.METRICS_FILE, *names])


def add_fingerprint(info: CorpusInfo, corpus: Corpus | None) -> CorpusInfo:
    """Formats 1 and 2 store no fingerprint, so it is computed if `corpus` is available."""
    if info.fingerprints or not corpus:
        return info
    fingerprint = Fingerprint.from_text(corpus.map_part("train"), spans.from_bounds())
    return msgspec.structs.replace(info, fingerprints=(fingerprint,))


def may_read_differently(
    names: Sequence[str], info: CorpusInfo, config: Config, has_items: bool
) -> bool:
    """Whether the sources `names` may be unchanged although their SHA-256 is not that of `info`.

    Formats 1 and 2 read tables and duplicate files by other rules, but not a single text file.
    """
    from charrnn.io.sources import get_display_name  # loading a model must not import the readers

    is_text_file = (config.lines or not has_items) and len(names) == 1 and Path(names[0]).is_file()
    has_same_names = {*map(get_display_name, names)} <= {*config.corpus, config.valid}
    return info.earlier_reader and has_same_names and not is_text_file


def select_best_model(state_model: "Model", file_model: "Model") -> "Model":
    """In format 1, the model file can have a lower validation loss than the training state."""
    if (file_model.results.valid_loss or math.inf) < (state_model.results.valid_loss or math.inf):
        return replace(state_model, weights=file_model.weights, results=file_model.results)
    return state_model


def migrate_corpus(corpus: Corpus) -> Corpus:
    return corpus if corpus.info.checksums else _Format1Corpus(**vars(corpus))


class _Format1Corpus(Corpus):
    """Has no checksums, so the size of each file and the range of its token ids are verified."""

    def is_intact(self, path: Path) -> bool:
        size = getattr(self.info, f"{path.stem}_characters", None)  # only train and valid exist
        if size is None or not path.is_file():
            return size is None
        dtype = self.tokenizer.dtype
        if path.stat().st_size != size * dtype.itemsize:
            return False
        return not size or int(np.memmap(path, dtype, "r").max()) < len(self.tokenizer)
