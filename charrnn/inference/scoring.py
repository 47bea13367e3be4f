"""Scores known texts: the result types, the sum over labels, and the loop over chunks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from charrnn.data.tokenizer import PAD, UNKNOWN, Ids, Tokenizer
from charrnn.inference.backend import CorrectMask, Matches
from charrnn.model.ops import Floats
from charrnn.model.state import State
from charrnn.model.suffix_match import BoolArray, find_matches

if TYPE_CHECKING:
    from charrnn.inference.engine import Engine

_BIDIRECTIONAL_CHUNK = 256
# With these limits, a chunked text's loss is within 0.002 of its loss in one pass.
_SMALL_STATE_ERROR, _LARGE_STATE_ERROR, _LOSS_ERROR = 0.01, 1.0, 0.002
_PROBE_TOKENS, _PROBE_TAIL = 256, 64
_MAX_COPIED_TOKENS = 1 << 19  # in memory at once, with a copy of the texts for each label
_FIXED_POINT = 2.0**32


class Totals(NamedTuple):
    """Sums over a text. Each may also be an array, with an entry for each of many texts."""

    nll: Any = 0.0
    spelling: Any = 0.0
    correct_count: Any = 0.0
    unknown: Any = 0.0
    tokens: Any = 0.0
    characters: Any = 0.0

    @classmethod
    def sum(cls, parts: Iterable["Totals"]) -> "Totals":
        total = np.zeros(len(cls._fields))
        for part in parts:
            total += [np.sum(column) for column in part]
        return cls(*total.tolist())


@dataclass(frozen=True)
class Scores:
    """The scores of several texts, with their tokens concatenated."""

    log_probs: Floats  # (tokens,)
    spelling: Floats  # (tokens,): the extra NLL of spelling out an unknown token, or 0
    is_correct: CorrectMask  # (tokens,): whether the token was the most probable one
    lengths: Ids  # (texts,): in tokens
    characters: Ids  # (texts,): including an item's end

    def compute_totals(self) -> Totals:
        """Returns arrays with an entry for each text."""
        columns = (self.log_probs, self.spelling, self.is_correct, self.spelling > 0)
        log_probs, *sums = (_sum_segments(x, self.lengths) for x in columns)
        return Totals._make([0 - log_probs, *sums, self.lengths, self.characters])


def _sum_segments(values: Any, lengths: Ids) -> Any:
    """Returns float64 sums of consecutive segments of the last axis. A segment may be empty."""
    sums, starts = np.zeros((*values.shape[:-1], len(lengths))), np.cumsum(lengths) - lengths
    sums[..., lengths > 0] = np.add.reduceat(values, starts[lengths > 0], -1, np.float64)
    return sums


class Texts(NamedTuple):
    """Texts within one array of tokens. Each is read from ids[start], and its last `length`
    tokens up to ids[stop], inclusive, are scored."""

    ids: Ids
    starts: Ids
    stops: Ids
    lengths: Ids

    @classmethod
    def from_texts(
        cls, tokenizer: Tokenizer, texts: Sequence[str], contexts: Sequence[str] | None = None
    ) -> tuple["Texts", Floats]:
        """An item's end is scored too. Also returns each scored token's spelling cost."""
        tokens = tokenizer.encode_many([*map(str.__add__, contexts, texts)] if contexts else texts)
        starts = np.cumsum(tokens.lengths + 1) - tokens.lengths - 1
        lengths = tokens.lengths + tokenizer.has_items
        stops = starts + lengths
        if contexts:  # a text keeps one token, even if it only completes the last word
            context_lengths = tokenizer.encode_many(contexts).lengths
            lengths -= np.minimum(context_lengths, lengths - [*map(bool, texts)])
        encoded = cls(tokens.ids, starts, stops, lengths)
        return encoded, tokens.spelling[encoded.get_positions()]

    @classmethod
    def from_prompts(cls, tokenizer: Tokenizer, prompts: Sequence[str]) -> "Texts":
        encoded = [tokenizer.encode_prompt(prompt) for prompt in prompts]
        lengths = np.array([len(tokens) - 1 for tokens in encoded])
        stops = np.cumsum(lengths + 1) - 1
        return cls(np.concatenate(encoded), stops - lengths, stops, lengths)

    def select(self, mask: BoolArray) -> "Texts":
        return Texts(self.ids, self.starts[mask], self.stops[mask], self.lengths[mask])

    def repeat(self, count: int) -> "Texts":
        offsets = np.arange(count)[:, None] * len(self.ids)
        starts, stops = (self.starts + offsets).ravel(), (self.stops + offsets).ravel()
        return Texts(np.tile(self.ids, count), starts, stops, np.tile(self.lengths, count))

    def get_positions(self) -> Ids:
        """Returns the index in `ids` of every scored token."""
        shifts = self.stops + 1 - np.cumsum(self.lengths)
        positions: Ids = np.arange(self.lengths.sum()) + shifts.repeat(self.lengths)
        return positions


def score_texts(engine: "Engine", texts: Texts, labels: Ids) -> tuple[Floats, CorrectMask]:
    """Returns `log_probs` and `is_correct` of `Scores`. A label of 0 is summed out."""
    is_marginal = (labels == 0) & bool(engine.model.labels)
    mask = is_marginal.repeat(texts.lengths)
    log_probs, is_correct = np.empty(len(mask), np.float32), np.empty(len(mask), bool)
    scorer = ChunkScorer(engine, texts.select(~is_marginal))
    log_probs[~mask], is_correct[~mask], _ = scorer.score(labels[~is_marginal])
    if mask.any():
        log_probs[mask], is_correct[mask] = _score_marginal(engine, texts.select(is_marginal))
    return log_probs, is_correct


def compute_log_joint(engine: "Engine", texts: Texts) -> NDArray[np.float64]:
    """Returns log p(label) + log p(text | label), (texts, labels)."""
    groups = _score_each_label(engine, texts)
    return np.concatenate([prior + _sum_segments(x, texts.lengths) for prior, x, _ in groups]).T


def _score_marginal(engine: "Engine", texts: Texts) -> tuple[Floats, CorrectMask]:
    """A token's log-probability is the change in log p(the text so far), summed over the labels.
    `is_correct` is that under each text's most probable label."""
    lengths = texts.lengths[texts.lengths > 0]
    stops, text_indices = np.cumsum(lengths), np.arange(len(lengths)).repeat(lengths)
    starts, positions = stops - lengths, np.arange(len(text_indices))
    log_marginal, best_totals = np.full(len(positions), -np.inf), np.full(len(lengths), -np.inf)
    best_is_correct = np.zeros(len(positions), bool)
    for log_prior, log_probs, is_correct in _score_each_label(engine, texts):
        # Integer sums are exact, so a text's result does not depend on the texts before it.
        terms = (log_probs * _FIXED_POINT).astype(np.int64)
        sums = terms.cumsum(1)
        sums -= (sums[:, starts] - terms[:, starts]).repeat(lengths, 1)
        joint = sums / _FIXED_POINT + log_prior  # (labels, tokens)
        log_marginal = np.logaddexp.reduce(np.vstack([log_marginal, joint]))
        totals = joint[:, stops - 1]
        is_better = (totals.max(0) > best_totals)[text_indices]
        best_labels = totals.argmax(0)[text_indices]
        best_is_correct = np.where(is_better, is_correct[best_labels, positions], best_is_correct)
        best_totals = np.maximum(best_totals, totals.max(0))
    changes = np.diff(log_marginal, prepend=0)
    changes[starts] = log_marginal[starts]
    return changes.astype(np.float32), best_is_correct


def _score_each_label(engine: "Engine", texts: Texts) -> Iterator[tuple[Any, Floats, CorrectMask]]:
    """For each group of labels that fits in memory, yields the log prior (labels, 1), and
    `log_probs` and `is_correct` (labels, tokens)."""
    log_prior = np.log(engine.model.label_priors)[:, None]
    group_size = max(1, _MAX_COPIED_TOKENS // len(texts.ids))
    for start in range(0, len(log_prior), group_size):
        labels = 1 + np.arange(start, min(start + group_size, len(log_prior)))
        scorer = ChunkScorer(engine, texts.repeat(len(labels)))
        log_probs, is_correct, _ = scorer.score(labels.repeat(len(texts.starts)))
        shape = len(labels), texts.lengths.sum()
        yield log_prior[labels - 1], log_probs.reshape(shape), is_correct.reshape(shape)


class Chunks(NamedTuple):
    """Positions in `ids`, with an entry for each chunk. A chunk reads from `read_from` to
    `read_to`, and the scores of the tokens after `keep_from` up to `keep_to` are kept."""

    read_from: Ids
    keep_from: Ids
    keep_to: Ids
    read_to: Ids
    labels: Ids

    def select(self, rows: Ids | BoolArray) -> "Chunks":
        return Chunks(*(column[rows] for column in self))

    def truncate(self, stops: Ids) -> "Chunks":
        return self._replace(keep_to=stops, read_to=stops)


class ChunkScorer:
    """Splits long texts into chunks, and scores the chunks of all texts in batches."""

    def __init__(self, engine: "Engine", texts: Texts) -> None:
        self.config, self.backend = engine.model.config, engine.backend
        self.workers, self.texts, self.ids = engine.workers, texts, texts.ids
        self.log_probs = np.zeros(len(self.ids), np.float32)
        self.is_correct = np.zeros(len(self.ids), bool)
        self.positions = texts.get_positions()
        self.matches: Matches = None
        if self.config.context:
            is_start, is_scored = np.zeros((2, len(self.ids)), bool)
            is_start[texts.starts] = is_scored[self.positions - 1] = True
            self.matches = find_matches(self.config, self.ids, is_start, is_scored)

    def score(
        self, labels: Ids, state: State | None = None
    ) -> tuple[Floats, CorrectMask, State | None]:
        """Returns `log_probs` and `is_correct` of `Scores`. For a single text, `state` may be the
        one before its scored tokens, and the one after them is then returned too."""
        _, starts, stops, lengths = self.texts
        starts = np.maximum(starts, stops - lengths - (0 if state else self.config.warmup_length))
        chunks = self._split_texts(starts, stops, labels)
        continues = chunks.read_from < chunks.keep_from
        is_linked = continues | np.roll(continues, -1) | (state is not None)
        is_linked &= self.config.state == "carry"
        self._run(chunks.select(~is_linked))
        final_state = self._run_linked(chunks.select(is_linked), state) if is_linked.any() else None
        return self.log_probs[self.positions], self.is_correct[self.positions], final_state

    def _split_texts(self, starts: Ids, stops: Ids, labels: Ids) -> Chunks:
        """A text's chunk boundaries depend only on its own length."""
        context, bidirectional = self.config.warmup_length, self.config.bidirectional
        lengths: Ids = stops - starts
        max_length: Ids | int = _BIDIRECTIONAL_CHUNK
        if not bidirectional:
            max_length = np.clip(lengths // 128, 8 * context, 64 * context)
        counts = np.maximum(1, -(-lengths // max_length))
        index = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        starts, stops, lengths, labels, counts = (
            np.repeat(x, counts) for x in (starts, stops, lengths, labels, counts)
        )
        keep_from, keep_to = (starts + lengths * i // counts for i in (index, index + 1))
        read_to = np.minimum(stops, keep_to + context) if bidirectional else keep_to
        return Chunks(np.maximum(starts, keep_from - context), keep_from, keep_to, read_to, labels)

    def _run_linked(self, chunks: Chunks, state: State | None) -> State:
        """Scores consecutive chunks. Each one's initial state is estimated from a short context.
        Where that differs from the previous chunk's final state, the chunk is scored again."""
        continues = chunks.read_from < chunks.keep_from
        indices = np.arange(len(continues))
        initial_states = self.backend.create_initial_state(len(indices), chunks.labels)
        self._run(chunks.truncate(chunks.keep_from), initial_states)
        if state is not None:
            initial_states.assign(indices[:1], state)
        chunks = chunks._replace(read_from=chunks.keep_from)
        final_states = initial_states.select(indices)
        self._run(chunks, final_states)

        def find_mismatches(rows: Ids, tolerance: float = _SMALL_STATE_ERROR) -> Ids:
            tolerance += self.backend.tolerance
            rows = rows[continues[rows % len(indices)]]
            pairs = zip(initial_states.select(rows), final_states.select(rows - 1), strict=True)
            differs = [(abs(x - y) > tolerance).any(1).tolist() for x, y in pairs]
            return rows[np.any(differs, 0)] if len(rows) else rows

        # Most small errors in the state soon stop affecting the loss, which a short probe shows.
        rows = find_mismatches(indices)
        probes = chunks.truncate(np.minimum(chunks.keep_to, chunks.keep_from + _PROBE_TOKENS))
        changed = self._rescore(probes.select(rows), final_states.select(rows - 1), _PROBE_TAIL)
        rows = pending = np.union1d(rows[changed], find_mismatches(rows, _LARGE_STATE_ERROR))
        while len(rows):
            states = final_states.select(rows - 1)
            initial_states.assign(rows, states)
            changed = self._rescore(chunks.select(rows), states)
            final_states.assign(rows, states)
            pending = np.union1d(np.setdiff1d(pending, rows), find_mismatches(rows[changed] + 1))
            rows = pending[~np.isin(pending - 1, pending)]  # each waits for its predecessor
        return final_states.select(slice(-1, None))

    def _rescore(self, chunks: Chunks, states: State, tail: int | None = None) -> BoolArray:
        """Returns whether each chunk's scores, or its last `tail` scores, changed."""
        starts = np.maximum(chunks.keep_from, chunks.keep_to - (tail or len(self.ids)))
        views = [self.log_probs[x] for x in map(slice, starts + 1, chunks.keep_to + 1)]
        before = [view.copy() for view in views]
        self._run(chunks, states)
        changes = [abs(new - old).mean() for new, old in zip(views, before, strict=True)]
        return np.array(changes) > _LOSS_ERROR + self.backend.tolerance

    def _run(self, chunks: Chunks, states: State | None = None) -> None:
        """`states` has each chunk's initial state, and is overwritten with its final one."""
        order = np.argsort(chunks.read_from - chunks.read_to, kind="stable")  # longest first
        max_rows = self.backend.max_batch
        if self.config.bidirectional:  # each chunk is read in one call
            max_rows = min(max_rows, 4 * self.backend.max_tokens // _BIDIRECTIONAL_CHUNK or 1)
        shards = self.workers.split_batch(len(order), self.backend.min_batch, max_rows)
        self.workers.map(partial(self._run_batch, chunks, states), [order[x] for x in shards])

    def _run_batch(self, chunks: Chunks, states: State | None, rows: Ids) -> None:
        backend, ids, bidirectional = self.backend, self.ids, self.config.bidirectional
        read_from, keep_from, keep_to, read_to, labels = chunks.select(rows)
        lengths, offset = read_to - read_from, 0
        state = states.select(rows) if states else backend.create_initial_state(len(rows), labels)
        while active := int((lengths > offset).sum()):
            # A call stops where the shortest chunk ends, so no work is spent on padding.
            step_count = min(backend.max_tokens // active, lengths[active - 1] - offset)
            steps = np.arange(offset, offset + max(1, lengths[0] if bidirectional else step_count))
            positions = read_from[:active] + steps[:, None] + 1  # (time, active)
            targets = np.where(positions <= read_to[:active], ids.take(positions, mode="clip"), PAD)
            inputs = targets if bidirectional else ids[positions - 1]
            matches = None if self.matches is None else self.matches.take(positions - 1, 0)
            state = state.select(slice(active))
            log_probs, is_correct, state = backend.score(inputs, targets, state, matches)
            is_kept = (positions > keep_from[:active]) & (positions <= keep_to[:active])
            self.log_probs[positions[is_kept]] = log_probs[is_kept]
            self.is_correct[positions[is_kept]] = (is_correct & (targets != UNKNOWN))[is_kept]
            offset += len(positions)
            if states and len(ended := np.flatnonzero(lengths[:active] == offset)):
                states.assign(rows[ended], state.select(ended))
