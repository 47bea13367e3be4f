"""`--particles`: tempers the probability of a whole sequence, by sequential Monte Carlo.

A temperature acts on one token, and cannot see that a likely letter leads into a word that does not
exist. So each sample has several rows, which are weighted by a power of their text's probability
and resampled after every chunk. The chunk that is `lag_chunks` old is then made final.
"""

from typing import NamedTuple

from charrnn.checkpoint.model_file import Model
from charrnn.data.tokenizer import UNKNOWN
from charrnn.inference.backend import Arrays
from charrnn.model.config import AGE_BUCKETS, MATCH_KINDS, OCCURRENCES
from charrnn.model.state import Array

_COPY_COST_FRACTION = 0.72  # of the model's mean loss


class ParticleSettings(NamedTuple):
    """The defaults were tuned on two English texts. Costs are in nats."""

    copy_cost: float
    """Replaces the NLL of a copied token, which is near 0 and would make a loop the best text."""
    interval: int
    """The tokens in a chunk."""
    default_count: int = 6  # the rows of one AVX2 matrix kernel; 8 take a third longer
    temperature: float = 1.0
    min_p: float = 0.015
    power: float = 0.52
    repeat_cost: float = 1.0
    """Of a copied token whose match in `repeat_slot` is in one of the first `recent_buckets`."""
    repeat_slot: int = 1
    recent_buckets: int = 3
    phrase_cost: float = 0.3
    """Of a copied token that extends a match of the longest length."""
    lag_chunks: int = 4

    @classmethod
    def from_model(cls, model: Model) -> "ParticleSettings":
        loss, corpus = model.results.valid_loss or 1.0, model.corpus
        if corpus.train_words:  # the loss is per character
            return cls(_COPY_COST_FRACTION * loss * corpus.train_characters / corpus.train_words, 2)
        return cls(_COPY_COST_FRACTION * loss, 8)


class Chunk(NamedTuple):
    """Consecutive tokens of each row, as (steps, batch)."""

    tokens: Array
    log_probs: Array


class ParticleSet:
    """The tokens that are not final yet, for `count` consecutive rows of each sample."""

    def __init__(self, arrays: Arrays, model: Model, count: int, eos_id: int, rows: int) -> None:
        self.arrays, self.count, self.eos_id = arrays, count, eos_id
        self.settings = ParticleSettings.from_model(model)
        self.has_copy_head = bool(model.config.context)
        self.length = 0
        self.pending: Chunk | None = None
        self.has_ended = arrays.zeros((rows,)) > 0

    @property
    def lag(self) -> int:
        """The number of tokens by which the rows are ahead of the hypotheses."""
        return len(self.pending.tokens) if self.pending else 0

    def resample(
        self, chunk: Chunk, token_logits: Array, matches: Array, uniforms: Array, is_last: bool
    ) -> tuple[Chunk, Array]:
        """Returns the newly final tokens (steps, samples), and the rows that replace the batch's.

        `token_logits` (steps, batch) and `matches` (steps, batch, slots) are those of `chunk`, and
        `uniforms` is (samples, 2).
        """
        xp, count, settings = self.arrays.xp, self.count, self.settings
        log_weights = self._compute_log_weights(chunk, token_logits, matches).reshape(-1, count)
        weights = xp.exp(log_weights - xp.amax(log_weights, 1)[:, None]) + 1e-30
        if self.pending:
            chunk = Chunk(*map(xp.concatenate, zip(self.pending, chunk, strict=True)))
        lag = 0 if is_last else settings.lag_chunks * settings.interval
        final_count = max(0, len(chunk.tokens) - lag)
        first_rows = self.arrays.create_range(len(weights)) * count
        # One particle is drawn to decide the final tokens, and those that disagree are removed.
        leaders = first_rows + _find_quantiles(weights, uniforms[:, :1])[:, 0]
        final = Chunk(*(x[:final_count, leaders] for x in chunk))
        tokens = chunk.tokens[:final_count].reshape(final_count, len(weights), count)
        weights *= (tokens == final.tokens[..., None]).all(0)
        # Systematic resampling
        points = (self.arrays.create_range(count) + uniforms[:, 1:]) / count
        self.pending = Chunk(*(x[final_count:] for x in chunk))
        return final, (first_rows[:, None] + _find_quantiles(weights, points)).reshape(-1)

    def select(self, rows: Array) -> None:
        self.has_ended = self.has_ended[rows]
        self.pending = self.pending and Chunk(*(x[:, rows] for x in self.pending))

    def _compute_log_weights(self, chunk: Chunk, token_logits: Array, matches: Array) -> Array:
        """Returns (batch,). A row that has ended gets the mean of its sample's other rows."""
        xp, settings, (tokens, log_probs) = self.arrays.xp, self.settings, chunk
        is_candidate = (matches // MATCH_KINDS == tokens[..., None]) & (matches > 0)
        copy_fractions = is_candidate.any(2) * 1.0
        if self.has_copy_head:
            # exp(logits) is a softmax plus the copy weights, so those sum to its total minus 1.
            copy_weights = xp.expm1(token_logits - log_probs)
            copy_fractions *= (copy_weights * xp.exp(-token_logits)).clip(0, 1)
        buckets = (matches[..., settings.repeat_slot] % MATCH_KINDS - 1) % AGE_BUCKETS
        # Bucket b has the ages below 4^(b + 1). A name in the seed may be repeated at once.
        bucket_count = min(settings.recent_buckets, self.length.bit_length() - 1 >> 1)
        is_repeat = is_candidate[..., settings.repeat_slot] & (buckets < bucket_count)
        self.length += len(tokens)
        copy_costs = settings.power * settings.copy_cost + settings.repeat_cost * is_repeat
        copy_costs += settings.phrase_cost * is_candidate[..., matches.shape[2] // OCCURRENCES - 1]
        scores = (1 - copy_fractions) * settings.power * log_probs - copy_fractions * copy_costs
        is_end = (tokens == self.eos_id) | (tokens == UNKNOWN)
        is_active = ~self.has_ended & (is_end.cumsum(0) <= is_end * 1)
        self.has_ended = self.has_ended | is_end.any(0)
        scores = xp.where(is_active, scores, 0).reshape(len(tokens), -1, self.count)
        is_active = is_active.reshape(scores.shape)
        means = scores.sum(2) / is_active.sum(2).clip(1, None)
        return xp.where(is_active, scores, means[..., None]).sum(0)


def _find_quantiles(weights: Array, points: Array) -> Array:
    """Returns the index in each row of `weights` at each of its `points`, which are in [0, 1]."""
    bounds = weights.cumsum(1)
    points = (points * (1 - 1e-6) + 1e-7) * bounds[:, -1:]
    return (bounds[:, None] < points[..., None]).sum(2)
