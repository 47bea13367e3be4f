"""A network's architecture and the shapes of its weights. The training settings are separate."""

import math
from typing import Annotated

import msgspec

from charrnn import config
from charrnn.model.cells import CELLS, Cell

Size = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
MatchLength = Annotated[int, msgspec.Meta(ge=1, le=64)]
Shapes = dict[str, tuple[int, ...]]
WARMUP_TOKENS = 128  # after which a typical model's state no longer depends on its initial value
BIDIRECTIONAL_CONTEXT = 16  # tokens on each side that a bidirectional model reads
# For a long prompt: the length of the suffix that the recurrent layers read first, the multiple
# at which it starts, and the largest difference at which two states count as converged.
PREFILL_TOKENS, PREFILL_ALIGNMENT, PREFILL_TOLERANCE = 1024, 256, 0.1
TIED_SCALE = 4.0  # an input embedding must be larger than the head's weights
OCCURRENCES, AGE_BUCKETS, COPY_WIDTH = 3, 8, 32  # of the copy head
MATCH_KINDS = 1 + OCCURRENCES * AGE_BUCKETS
MAX_GATE, MIN_PROB = 20.0, 1e-30  # so that no logit is infinite
ALIGNMENT_DECAYS = (0.6, 0.95)  # per token, of the encoder-decoder's alignment features


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    vocab_size: config.Count
    cell: config.Cell = "lstm"
    hidden: config.Widths
    bidirectional: bool = False
    window: config.Window = 10
    state: config.State = "carry"
    ngrams: config.Orders = ()
    label_ngrams: config.Orders = ()
    """The orders of the n-grams that are hashed together with the label."""
    table_rows: Size = 0
    """The number of rows in the n-gram embedding."""
    labels: Size = 0
    feature_width: Size = 0
    """The width of the n-gram and label embeddings, whose sum is an input of the first layer."""
    embedding: Size = 0
    """The width of the token embedding, or 0 for one-hot input."""
    tied: bool = False
    """Whether the token embedding is the head's weight, times `TIED_SCALE`."""
    context: config.Context = 0
    """The number of earlier tokens that the copy head searches, or 0 for no copy head."""
    match_lengths: Annotated[tuple[MatchLength, ...], msgspec.Meta(max_length=16)] = ()
    """The lengths of the suffixes that the copy head searches for, in ascending order."""
    encoder: Annotated[tuple[config.Width, ...], msgspec.Meta(max_length=32)] = ()
    """For a model of pairs, the width of each direction of each encoder layer."""
    target_words: Size = 0
    """The number of word tokens that the decoder adds to the vocabulary."""

    def __post_init__(self) -> None:
        has_text_layers = self.feature_width or self.context or self.tied or self.bidirectional
        valid_lengths = sorted({*self.match_lengths}) if self.context else []
        violations = {
            "table_rows": bool(self.table_rows) != bool(self.ngrams),
            "feature_width": bool(self.feature_width) != bool(self.ngrams or self.labels),
            "ngrams": self.ngrams and self.state == "reset",
            "label_ngrams": self.label_ngrams and not (self.ngrams and self.labels),
            "tied": self.tied and self.embedding != self.hidden[-1],
            "bidirectional": self.bidirectional and (self.labels or self.embedding or self.context),
            "context": self.context and (self.state == "reset" or not self.match_lengths),
            "match_lengths": [*self.match_lengths] != valid_lengths,
            "encoder": self.encoder and (has_text_layers or self.windowed or not self.embedding),
            "target_words": self.target_words and not self.encoder,
        }
        if name := next(filter(violations.get, violations), None):
            raise ValueError(f"{name} is {getattr(self, name)}, which conflicts with other fields")

    @classmethod
    def from_settings(cls, settings: config.Config, vocab_size: int) -> "ModelConfig":
        """Returns the recurrent layers alone, without n-grams or a copy head."""
        keys = ("cell", "hidden", "bidirectional", "window", "state")
        return cls(vocab_size=vocab_size, **{key: getattr(settings, key) for key in keys})

    @property
    def history(self) -> int:
        """The highest n-gram order."""
        return max(self.ngrams + self.label_ngrams, default=0)

    @property
    def table_parameters(self) -> int:
        return self.table_rows * self.feature_width

    @property
    def match_slots(self) -> int:
        return OCCURRENCES * len(self.match_lengths)

    @property
    def cell_type(self) -> type[Cell]:
        return CELLS[self.cell]

    @property
    def windowed(self) -> bool:
        """Whether each prediction depends on exactly the last `window` tokens."""
        return self.state == "reset" and not self.bidirectional

    @property
    def reads_per_token(self) -> int:
        return self.window if self.windowed else 1

    @property
    def warmup_length(self) -> int:
        """The number of tokens that the layers read before a chunk that is scored separately."""
        if self.bidirectional:
            return BIDIRECTIONAL_CONTEXT
        return self.window if self.windowed else max(WARMUP_TOKENS, self.window)

    @property
    def context_length(self) -> int:
        """The number of tokens before such a chunk that its scores depend on."""
        return max(self.warmup_length, self.context + max(self.match_lengths, default=0))

    @property
    def stacks(self) -> tuple[str, ...]:
        return ("ahead", "back") if self.bidirectional else ("ahead",)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def flops(self) -> int:
        """Per token, of the forward pass. Lookups cost nothing."""
        shapes, lookups = self.shapes, (".table", ".embedding")
        return 2 * sum(math.prod(shapes[name]) for name in shapes if not name.endswith(lookups))

    @property
    def shapes(self) -> Shapes:
        """Of all weights but the n-gram embedding, by their names in a model file. A matrix is
        (outputs, inputs), except that a `table` or an `embedding` has a row for each id."""
        if self.encoder:
            return self._get_seq2seq_shapes()
        shapes: Shapes = {}
        if self.embedding and not self.tied:
            shapes["tokens.embedding"] = (self.vocab_size, self.embedding)
        if self.labels:
            shapes["labels.embedding"] = (self.labels, self.feature_width)
        for stack in self.stacks:
            if not self.embedding:
                gate_size = len(self.cell_type.gates) * self.hidden[0]
                shapes[f"{stack}.0.table"] = (self.vocab_size, gate_size)
            input_size = self.embedding + self.feature_width
            for index, width in enumerate(self.hidden):
                shapes |= self._get_recurrent_shapes(f"{stack}.{index}", input_size, width)
                input_size = width
        width = self.hidden[-1] * len(self.stacks)
        if self.bidirectional:
            shapes |= _get_linear_shapes("join", width, width)
        shapes |= _get_linear_shapes("head", width, self.vocab_size)
        if self.context:
            shapes["copy.kinds.embedding"] = (self.match_slots * MATCH_KINDS, COPY_WIDTH)
            shapes |= _get_linear_shapes("copy.hidden", width, COPY_WIDTH)
            shapes |= _get_linear_shapes("copy.gate", COPY_WIDTH, self.match_slots)
        return shapes

    def _get_seq2seq_shapes(self) -> Shapes:
        input_size, memory_size = self.embedding, self.hidden[-1]
        query_size = memory_size + len(ALIGNMENT_DECAYS)
        target_vocab_size = self.vocab_size + self.target_words
        shapes: Shapes = {"source.embedding": (self.vocab_size, input_size)}
        for index, width in enumerate(self.encoder):
            for stack in ("ahead", "back"):
                shapes |= self._get_recurrent_shapes(f"encoder.{stack}.{index}", input_size, width)
            input_size = 2 * width
        shapes |= _get_linear_shapes("memory", input_size, memory_size)
        shapes["tokens.embedding"] = (target_vocab_size, self.embedding)
        input_size = self.embedding
        for index, width in enumerate(self.hidden):
            shapes |= self._get_recurrent_shapes(f"ahead.{index}", input_size, width)
            shapes |= _get_linear_shapes(f"attention.{index}", width, query_size)
            input_size = width + memory_size
        shapes |= _get_linear_shapes("join", (1 + len(self.hidden)) * memory_size, memory_size)
        shapes |= _get_linear_shapes("pointer", memory_size, query_size)
        return shapes | _get_linear_shapes("head", memory_size, target_vocab_size)

    def _get_recurrent_shapes(self, name: str, input_size: int, width: int) -> Shapes:
        gate_size = len(self.cell_type.gates) * width
        shapes: Shapes = {f"{name}.input": (gate_size, input_size)} if input_size else {}
        shapes |= {f"{name}.recurrent": (gate_size, width), f"{name}.bias": (gate_size,)}
        if self.cell_type.biases == 2:
            shapes[f"{name}.recurrent_bias"] = (gate_size,)
        return shapes


def _get_linear_shapes(name: str, input_size: int, output_size: int) -> Shapes:
    return {f"{name}.weight": (output_size, input_size), f"{name}.bias": (output_size,)}
