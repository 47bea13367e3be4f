"""A trained model, the header of its file, and the summary that `info` returns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from charrnn.checkpoint.storage import load_tensors, save_tensors
from charrnn.config import convert
from charrnn.data.corpus import CorpusInfo
from charrnn.data.labels import find_label
from charrnn.data.mask import Mask
from charrnn.data.tokenizer import MAX_CHARACTERS, UNKNOWN, Tokenizer
from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.io.decoding import normalize
from charrnn.model import linear_classifier, ngrams
from charrnn.model.anomaly import Calibration
from charrnn.model.config import ModelConfig
from charrnn.model.linear_classifier import LinearHead, Mix
from charrnn.model.ops import Tensors
from charrnn.model.pair_codec import PairCodec

if TYPE_CHECKING:
    from charrnn.nn.language_model import LanguageModel


class Results(msgspec.Struct, frozen=True):
    """Training metrics. `valid_loss` is that of the stored weights, from step `best_step`."""

    steps: int = 0
    seconds: float = 0.0
    best_step: int = 0
    valid_loss: float | None = None
    valid_accuracy: float | None = None
    train_curve: tuple[tuple[int, float], ...] = ()
    valid_curve: tuple[tuple[int, float], ...] = ()
    # Divides the labels' log-probabilities in a model without a linear head.
    label_temperature: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 1.0
    calibration: Calibration | None = None  # for `percentile`; computed when training ends

    def get_scalars(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        return {key: fields[key] for key in fields if not key.endswith(("curve", "calibration"))}


class TokenizerHeader(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    characters: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_CHARACTERS)]
    end_mark: Annotated[str, msgspec.Meta(min_length=1, max_length=1)] | None
    words: Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=65_535)] | None = None


class _CheckedSettings(msgspec.Struct):
    """The types of the stored settings that are read after training."""

    corpus: tuple[str, ...] = ()
    separator: str | None = None
    column: str | None = None
    label_column: str | None = None
    source_column: str | tuple[str, ...] | None = None
    target_column: str | None = None
    valid_fraction: float = 0.0


class Header(msgspec.Struct, frozen=True):
    config: ModelConfig
    tokenizer: TokenizerHeader
    corpus: CorpusInfo
    results: Results
    settings: dict[str, Any]
    mask: tuple[str, ...] = ()
    mix: Mix = Mix()

    def __post_init__(self) -> None:
        msgspec.convert(self.settings, _CheckedSettings)


class LayerSummary(NamedTuple):
    name: str
    inputs: int
    units: int
    formula: str
    weights: int


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """The weights and the metadata that sampling and scoring need."""

    config: ModelConfig
    tokenizer: Tokenizer
    weights: Tensors
    corpus: CorpusInfo
    results: Results
    settings: dict[str, Any] = field(default_factory=dict)  # of training; inference ignores them
    path: Path | None = None  # absolute, so that it stays valid if the working directory changes
    display_path: Path | None = None  # as the user wrote it, for messages
    mask: Mask = field(default_factory=Mask)
    linear: LinearHead | None = None
    mix: Mix = field(default_factory=Mix)

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.config.cell} {self.config.hidden}>"

    @property
    def name(self) -> str:
        if self.path is None:
            return "the model"
        return self.path.resolve().parent.name if self.path.stem == "model" else self.path.stem

    @property
    def parameters(self) -> int:
        return self.config.parameters

    @property
    def labels(self) -> tuple[str, ...]:
        return self.corpus.labels

    @property
    def label_priors(self) -> NDArray[np.float64]:
        counts = np.array(self.corpus.label_counts, np.float64)
        return counts / max(1, counts.sum())

    @property
    def suppressed_token_ids(self) -> list[int]:
        return [UNKNOWN, *self.tokenizer.alphabet.encode(self.corpus.unwritten).tolist()]

    @cached_property
    def pair_codec(self) -> PairCodec:
        return PairCodec(self.tokenizer, self.corpus.source_characters, self.corpus.target_words)

    def encode(self, text: str) -> list[int]:
        """Returns the start token's id and the ids of `text`, which is normalised and masked."""
        text = self.mask.apply(normalize(convert("`text`", text, str)))
        ids: list[int] = self.tokenizer.encode_many([text]).ids[:-1].tolist()
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Inverts `encode`: a leading start token is dropped. The unknown token becomes U+FFFD."""
        token_ids = [convert("`ids`", token_id, int) for token_id in ids]
        self.require_token_ids(token_ids)
        if token_ids[:1] == [self.tokenizer.start]:
            del token_ids[0]
        return self.tokenizer.decode(np.array(token_ids, np.int64))

    def to_torch(self, device: str = "cpu") -> "LanguageModel":
        """Returns a `torch.nn.Module` with its own copy of the weights, in eval mode."""
        if self.config.encoder:
            self.require_unidirectional("be converted by `to_torch`")
        from charrnn.nn.language_model import LanguageModel

        return LanguageModel(self, device)

    def require_token_ids(self, ids: Iterable[int]) -> None:
        max_id = len(self.tokenizer) - 1
        for token_id in ids:
            if not 0 <= token_id <= max_id:
                raise SettingError(f"bad `ids`: expected 0 to {max_id}, got {token_id}")

    def get_label_id(self, label: str | None) -> int:
        """Ids start at 1, and None has id 0."""
        if label is None:
            return 0
        if not self.labels:
            raise SettingError(
                f"{self.name} has no labels. Train one with {format_option_name('label_column')}"
                f" or {format_option_name('label_by')}."
            )
        label = normalize(label).strip()
        if (match := find_label(label, self.labels)) is not None:
            return self.labels.index(match) + 1
        from difflib import get_close_matches

        nearest = ", ".join(get_close_matches(label, self.labels, n=5, cutoff=0))
        raise SettingError(f"{self.name} has no label {label!r}. The nearest are {nearest}.")

    def get_layer_weights(self, name: str) -> Tensors:
        """Returns the weights of a layer such as `ahead.0` or `head`, without that prefix."""
        prefix = name + "."
        return {k.removeprefix(prefix): w for k, w in self.weights.items() if k.startswith(prefix)}

    def summarize_layers(self) -> list[LayerSummary]:
        """Returns each layer's parameter count, with its formula for k inputs and d units."""
        cell, summaries = self.config.cell_type, []
        for name in dict.fromkeys(key.rpartition(".")[0] for key in self.config.shapes):
            weights = self.get_layer_weights(name)
            if "recurrent" in weights:
                inputs = weights["input"].shape[1] if "input" in weights else 0
                inputs += len(weights.get("table", ()))
                units = weights["recurrent"].shape[1]
                formula = f"{len(cell.gates)}d(k + d + {cell.biases})".removeprefix("1")
            elif "embedding" in weights:
                inputs, units = weights["embedding"].shape
                formula = "d(k)"
            else:
                units, inputs = weights["weight"].shape
                formula = "d(k + 1)"
            size = sum(weight.size for weight in weights.values())
            summaries.append(LayerSummary(name, inputs, units, formula, size))
        return summaries

    def require_unidirectional(self, job: str, allow_pairs: bool = False) -> None:
        if self.config.encoder and not allow_pairs:
            raise CharrnnError(
                f"{self.name} turns a source into a target, so it cannot {job}. Use it with"
                " `translate`, `evaluate` or `score`."
            )
        if self.config.bidirectional:
            raise CharrnnError(
                f"{self.name} is bidirectional, so it cannot {job}. Use it with `fill`, or train"
                f" without {format_option_name('bidirectional')}."
            )

    def require_pairs(self) -> None:
        if not self.config.encoder:
            raise CharrnnError(
                f"{self.name} is not a model of pairs. Train one with"
                f" {format_option_name('source_column')} and {format_option_name('target_column')}."
            )

    def build_header(self) -> Header:
        tokenizer = TokenizerHeader(
            self.tokenizer.characters, self.tokenizer.eos_token, self.tokenizer.words
        )
        patterns = self.mask.patterns
        return Header(
            self.config, tokenizer, self.corpus, self.results, self.settings, patterns, self.mix
        )

    @property
    def tensors(self) -> Tensors:
        """The contents of the file: `weights`, and those of the linear head."""
        return self.weights | (self.linear.tensors if self.linear else {})

    def save(self, path: Path) -> None:
        save_tensors(path, "model", self.build_header(), self.tensors)

    @classmethod
    def assemble(cls, header: Header, tensors: Tensors, path: Path) -> "Model":
        stored = header.tokenizer
        tokenizer = Tokenizer(stored.characters, stored.end_mark)
        if stored.words:
            from charrnn.data.words import WordTokenizer

            tokenizer = WordTokenizer(stored.characters, stored.end_mark, stored.words)
        for mismatch in _find_mismatches(header, tokenizer, tensors):
            raise CharrnnError(f"{path} is damaged: {mismatch}.")
        linear, weights = LinearHead.split(tensors)
        fields = msgspec.structs.asdict(header)
        fields.update(tokenizer=tokenizer, mask=Mask(header.mask), weights=weights, linear=linear)
        return cls(**fields, path=path.absolute(), display_path=path)

    @classmethod
    def load(cls, path: Path, mapped: bool = False) -> "Model":
        return cls.assemble(*load_tensors(path, "model", Header, mapped), path)


def _find_mismatches(header: Header, tokenizer: Tokenizer, tensors: Tensors) -> Iterator[str]:
    """Yields a message for each inconsistency within `header`, or between it and `tensors`."""
    config, corpus = header.config, header.corpus
    for name, size, expected in (
        ("the vocabulary", len(tokenizer), config.vocab_size),
        ("corpus.target_words", len(corpus.target_words), config.target_words),
        ("corpus.labels", len(corpus.labels), config.labels),
        ("corpus.label_counts", len(corpus.label_counts), config.labels),
    ):
        if size != expected:
            yield f"{name} has length {size}; expected {expected}"
    if (min_count := min(corpus.label_counts, default=1)) < 1:
        yield f"corpus.label_counts contains {min_count}; expected positive counts"
    if (tokenizer.has_items or config.encoder) and not tokenizer.end:
        yield f"tokenizer.end_mark is {tokenizer.eos_token!r}; expected a token of the vocabulary"
    words = (*(tokenizer.words or ()), *corpus.target_words)
    if not all(words):
        yield "the vocabulary has an empty word"
    for character in set("".join(words)).difference(tokenizer.characters, "\ufffd"):
        yield f"a word contains {character!r}; expected only tokenizer.characters"
    if tokenizer.words and corpus.unwritten:
        yield f"corpus.unwritten is {corpus.unwritten[:40]!r}; expected '' in a model of words"
    if tokenizer.words and config.encoder:
        yield f"config.encoder is {config.encoder}; expected none in a model of words"
    if bool(config.encoder) != bool(corpus.source_characters):
        yield (
            f"config.encoder is {config.encoder} and corpus.source_characters is"
            f" {corpus.source_characters[:40]!r}; expected both or neither"
        )

    layout = {name: (shape, "float32") for name, shape in config.shapes.items()}
    linear_rows = np.size(tensors.get(linear_classifier.PREFIX + "idf", ()))
    layout |= linear_classifier.get_layout(linear_rows, config.labels)
    if config.ngrams:
        layout[ngrams.VALUES] = (config.table_rows, config.feature_width), "int8"
        layout[ngrams.SCALES] = (config.table_rows,), "float32"
    for name in sorted(tensors.keys() - layout.keys()):
        yield f"tensor {name} is unexpected"
    for name, (shape, dtype) in layout.items():
        if (tensor := tensors.get(name)) is None:
            yield f"tensor {name} is missing"
        elif tensor.shape != shape:
            yield f"tensor {name} has shape {tensor.shape}; expected {shape}"
        elif tensor.dtype != dtype:
            yield f"tensor {name} has dtype {tensor.dtype}; expected {dtype}"
        elif dtype != "int8" and not np.isfinite(tensor).all():
            yield f"tensor {name} contains NaN or infinity; expected finite values"


def describe_model(model: Model) -> dict[str, Any]:
    config, corpus = model.config, msgspec.structs.asdict(model.corpus)
    del corpus["fingerprints"], corpus["text_format"]
    record = {
        "name": model.name,
        **{key: getattr(config, key) for key in ("cell", "hidden", "window", "state")},
        "lines": model.tokenizer.has_items,
        "bidirectional": config.bidirectional,
        "pairs": bool(config.encoder),
        "vocabulary_size": config.vocab_size,
        "parameters": config.parameters,
        "labels": model.labels,
        "words": bool(model.tokenizer.words),
        "ngrams": config.ngrams,
        "base": model.corpus.base,
        "context": config.context,
        "table_parameters": config.table_parameters,
        "linear_parameters": model.linear.values.size if model.linear else 0,
        "mask": model.mask.patterns,
        **model.results.get_scalars(),
        "layers": [layer._asdict() for layer in model.summarize_layers()],
        "vocabulary": model.tokenizer.characters,
        "corpus": {"names": model.settings.get("corpus", []), **corpus},
        "settings": model.settings,
    }
    return msgspec.json.decode(msgspec.json.encode(record), type=dict[str, Any])
