"""The arguments of `train`, and the reader of the sources that they name."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from charrnn.checkpoint.model_file import Model
from charrnn.config import Config, Settings
from charrnn.data.mask import Mask
from charrnn.errors import SettingError, format_option_name
from charrnn.io import decoding, pairs, records, sources
from charrnn.io.download import OnBytes
from charrnn.io.records import Records
from charrnn.io.sources import Document, SeenDocuments

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainRequest:
    settings: Settings
    output_directory: Path | None
    force: bool
    resume: bool
    pretrained_model: Model | None  # set if `init_from` is a model object rather than a name
    encoding: str
    on_bytes: OnBytes | None
    text: str | None = None
    items: Iterable[Any] | None = None
    labels: Iterable[Any] | None = None
    pairs: Iterable[Any] | None = None

    def __post_init__(self) -> None:
        force, resume, out = map(format_option_name, ("force", "resume", "out"))
        if self.force and self.resume:
            raise SettingError(f"{force} replaces a run and {resume} continues it: give only one")
        if self.force and not self.output_directory:
            raise SettingError(f"{force} replaces the run in {out}, which is not set")
        if [*self.settings.get("corpus", ()), self.settings.get("valid")].count("-") > 1:
            raise SettingError("stdin can be read only once: give - just once")
        if self.labels is not None and self.items is None:
            raise SettingError("`labels` requires `items`")
        for name, values in (("items", self.items), ("labels", self.labels)):
            if isinstance(values, str | dict) or getattr(values, "ndim", 1) != 1:
                type_name = type(values).__name__
                raise SettingError(f"bad {name}: expected one column or list, got {type_name}")

    @property
    def memory_sources(self) -> tuple[str, ...]:
        return tuple(name for name in ("text", "items", "pairs") if getattr(self, name) is not None)

    @property
    def source_names(self) -> tuple[str, ...]:
        """The sources that the user specified, if any."""
        return self.memory_sources or tuple(self.settings.get("corpus", ()))

    @property
    def corpus_names(self) -> tuple[str, ...]:
        """The sources of a new run."""
        return self.source_names or (sources.get_default_corpus(),)

    @property
    def init_from(self) -> Model | str:
        """A model, its name, "auto" or "none"."""
        return self.pretrained_model or str(self.settings.get("init_from", "auto"))

    def has_items(self, config: Config) -> bool:
        if self.items is not None or config.makes_items or config.has_pairs:
            return True
        names = () if self.memory_sources else map(sources.get_display_name, self.source_names)
        return not config.format and any(records.get_format(Path(name)) for name in names)


class CorpusReader:
    """Read the validation file first: a copy of it in the corpus is then excluded."""

    def __init__(self, request: TrainRequest, config: Config, has_items: bool) -> None:
        self.request, self.config, self.has_items = request, config, has_items
        self.seen_documents = SeenDocuments(keeps_copies=config.files)
        self.mask = Mask(config.mask)

    def read_corpus(self, names: Sequence[str]) -> Iterator[Records]:
        request = self.request
        if request.items is not None:
            batches = records.read_python_items(
                "items", request.items, request.labels, decoding.from_python
            )
            if self.config.lines:
                batches = map(_replace_newlines, batches)
            return self.mask.apply_to_records(records.trim_items(batches, "item"), True)
        if request.pairs is not None:
            rows = pairs.iterate_rows(request.pairs)
            batches = records.read_python_items("pairs", rows, None, pairs.from_python)
            return records.trim_items(batches, "pair", has_pairs=True)
        if request.text is not None:
            return self._read_documents([Document.from_text(request.text, "text")])
        return self.read_files(names)

    def read_files(self, names: Sequence[str]) -> Iterator[Records]:
        request, seen = self.request, self.seen_documents
        paths = [sources.locate(name, request.on_bytes) for name in names]
        reader = sources.Reader(request.encoding, request.on_bytes, seen)
        previous_count = seen.duplicate_count
        yield from self._read_documents(reader.iter_documents(paths))
        seen.exclude_seen_files()
        if copy_count := seen.duplicate_count - previous_count:
            files = "1 file" if copy_count == 1 else f"{copy_count:,} files"
            log.warning("left out %s whose text is held out or has been read already", files)

    def _read_documents(self, documents: Iterable[Document]) -> Iterator[Records]:
        config = self.config
        if not self.has_items:
            return self.mask.apply_to_records(records.read_running_text(documents, config), False)
        if config.has_pairs and not config.source_column:
            source, target = map(format_option_name, ("source_column", "target_column"))
            raise SettingError(f"to read pairs from a file, give {source} and {target}")
        batches = records.read_items(documents, config, detect_tables=not config.lines)
        batches = records.trim_items(batches, "row" if config.columns else None, config.has_pairs)
        return self.mask.apply_to_records(batches, True)


def _replace_newlines(batch: Records) -> Records:
    return Records([text.replace("\n", " ") for text in batch.texts], batch.labels)
