"""A particle filter (sequential Monte Carlo) for constraints that plain samples rarely meet.

Each step weights every next token of every particle, and keeps a fixed number of these candidates
by the optimal resampling of Fearnhead and Clifford. No prefix is ever duplicated, and if all the
candidates fit, the result is an exact enumeration.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from charrnn.data.tokenizer import Ids
from charrnn.generation.constraints import Constraints
from charrnn.generation.constraints.automaton import DEAD_STATE, AutomatonMask
from charrnn.generation.decoder import Prompt, compute_label_probs, prefill
from charrnn.generation.stopping import SampleChunk
from charrnn.inference.engine import Engine
from charrnn.io import decoding
from charrnn.model.ops import Floats

Doubles = NDArray[np.float64]
_MAX_EMPTY_RUNS, _EXTRA_STEPS = 4, 40
_EFFECTIVE_SIZE_PER_DRAW, _PARTICLES_PER_FORCED_DRAW = 3, 64
_RESOLUTION = 4  # a prefix is safe from pruning above 1 / (this * particles) of the finished weight
# Improbable results that start with the same long text share an ancestor. Only one is drawn.
_PREFIX_LENGTH, _RARE_LOG_INCLUSION = 30, -15.0
_SENTENCE_CONFIRMATION_STEPS = 3  # the final punctuation, the space and the next capital
# The twist function
_PRIOR_COUNT, _SMOOTHING = 0.2, 0.1
_MAX_COUNTED_TOKENS, _OBSERVED_ROWS_PER_STEP = 30_000, 256
_MAX_ITERATIONS, _MAX_CELL_UPDATES = 2000, 20_000_000
_MAX_LENGTH_PENALTY = 3.0  # in nats for a sentence of the mean length


def sample_particles(
    engine: Engine,
    constraints: Constraints,
    prompt: Prompt,
    draws: list[SampleChunk],
    twist: "Twist | None",
    particle_count: int,
) -> Iterator[SampleChunk]:
    """Yields results until the filter finds none. `draws` are samples without the constraints."""
    if constraints.pattern and constraints.is_conditioned:
        twist = twist or Twist(constraints, draws)
    max_steps = math.inf
    if constraints.has_items:  # an item far longer than the unconstrained ones has no real weight
        items = [draw for draw in draws if draw.finish != "length"] or draws
        max_length = max(len(item.text) for item in items)
        max_steps = _EXTRA_STEPS + 2 * max_length + constraints.get_min_length(prompt.seed)
    size = max(16, min(particle_count, engine.arrays.working_set // len(constraints.tokenizer)))
    if twist:  # a smaller run, only to fit the twist function to the rare states
        ParticleFilter(engine, constraints, prompt, twist, size // 4).run(max_steps)
    empty_count = 0
    for run_number in itertools.count(1):
        particles = ParticleFilter(engine, constraints, prompt, twist, size)
        particles.run(max_steps)
        empty_count = 0 if particles.results else empty_count + 1
        if empty_count == _MAX_EMPTY_RUNS or (empty_count and particles.resolution == math.inf):
            return
        if particles.results:
            # To bound the time when the weights stay uneven, later runs give a few more results.
            min_count = min(run_number, math.ceil(size / _PARTICLES_PER_FORCED_DRAW))
            yield from particles.draw_results(min_count)


class _Level(NamedTuple):
    """The candidates that one step kept: one level of the tree of all particles."""

    parents: Ids
    """Indices into the level before."""
    log_inclusion: Doubles
    """The probability with which the whole prefix was kept."""
    log_weights: Doubles
    """A result's probability over its inclusion. Minus infinity for any other candidate."""


class ParticleFilter:
    """One run with `size` particles, for a prompt that needs `prompt.sample_count` results."""

    @np.errstate(divide="ignore")
    def __init__(
        self,
        engine: Engine,
        constraints: Constraints,
        prompt: Prompt,
        twist: "Twist | None",
        size: int,
    ) -> None:
        self.constraints, self.prompt, self.twist, self.size = constraints, prompt, twist, size
        self.results: list[SampleChunk] = []
        self.log_finished_weight = -math.inf
        self.resolution = math.inf
        """The maximum number of draws in which no pruned prefix is expected."""
        label_ids, [probs] = compute_label_probs(engine, constraints.label_id, [prompt.seed])
        kept, self.log_inclusion = self._resample(np.log(probs))
        self.log_weights = np.log(probs[kept]) - self.log_inclusion
        self.levels = [_Level(np.zeros_like(kept), self.log_inclusion, np.full(len(kept), -np.inf))]
        self.nodes: Ids = np.arange(len(kept))  # each particle's index in the last level
        self.confirmation_steps = np.zeros(len(kept), int)
        """For how many more steps each particle may turn out to have ended a matching sentence."""

        self.batch = prefill(engine, constraints, [prompt.seed] * len(kept), label_ids[kept])
        self.masks = self.batch.create_masks(masked=True)
        self.warpers, self.filters = self.batch.create_warpers(), self.batch.create_filters()
        if constraints.unweighted_lexicon:  # its mask is last but one; warpers are renormalised
            self.warpers.append(self.masks.pop(-2))

    @property
    def pattern_states(self) -> Ids:
        return cast(AutomatonMask, self.masks[-1]).states

    @np.errstate(divide="ignore", invalid="ignore")
    def run(self, max_steps: float) -> None:
        for _ in range(int(min(max_steps, self.batch.remaining_steps))):
            if not self._step():
                break
        if self.twist:
            self.twist.fit()

    def draw_results(self, min_count: int) -> Iterator[SampleChunk]:
        """Yields as many draws as are nearly independent, but at least `min_count`.

        Independent draws are a Poisson process in which each result arrives at the rate of its
        probability. A result stands in for those that were pruned, so its first arrival comes
        sooner, but its repeats come at its own rate.
        """
        _, log_inclusion, log_weights = map(np.concatenate, zip(*self.levels, strict=True))
        log_total, is_result = np.logaddexp.reduce(log_weights), log_weights > -np.inf
        log_inclusion, log_weights = log_inclusion[is_result], log_weights[is_result] - log_total
        variance = _compute_relative_variance(self.levels, float(log_total))
        max_time = min(self.resolution, 1 / max(_EFFECTIVE_SIZE_PER_DRAW * variance, 1e-300))
        rng = self.prompt.rng
        quantiles = 1 - rng.random(len(self.results))
        probs = np.clip(quantiles * np.exp(log_inclusion), 1e-300, 1 - 1e-16)
        with np.errstate(over="ignore"):
            first_times = quantiles * np.exp(-log_weights) * (-np.log1p(-probs) / probs)
            mean_intervals = np.exp(-log_weights - log_inclusion).tolist()
        arrivals = sorted((time, index) for index, time in enumerate(first_times.tolist()))
        prefixes: set[str] = set()
        while arrivals and (min_count > 0 or arrivals[0][0] < max_time):
            time, index = heapq.heappop(arrivals)
            result, prefix = self.results[index], self.results[index].text[:_PREFIX_LENGTH]
            is_sibling = prefix in prefixes and log_inclusion[index] < _RARE_LOG_INCLUSION
            if not is_sibling and self.constraints.is_novel(result):
                yield result
                min_count -= 1
                if len(prefix) == _PREFIX_LENGTH:
                    prefixes.add(prefix)
                heapq.heappush(arrivals, (time + rng.exponential() * mean_intervals[index], index))

    def _step(self) -> bool:
        """Extends the particles by one token, and returns whether any remain."""
        model_log_probs, warped, log_probs = self.batch.compute_log_probs(self.warpers, self.masks)
        log_probs = self._apply_filters(log_probs) if self.filters else log_probs
        candidates = twisted = self.log_weights[:, None] + log_probs  # (particles, vocab)
        if self.twist:
            self.twist.observe(self.pattern_states, warped)
            candidates -= self.twist.length_penalty
            is_twisted = self.confirmation_steps[:, None] <= 0
            twisted = candidates + np.where(is_twisted, self.twist(self.pattern_states), 0)
        kept, log_keep_probs = self._resample(twisted.ravel())
        if not len(kept):
            return False
        rows, tokens = np.divmod(kept, self.batch.vocab_size)
        log_weights = candidates[rows, tokens] - log_keep_probs
        log_inclusion = self.log_inclusion[rows] + log_keep_probs
        hypotheses = self.batch.fork_rows(
            rows, tokens, model_log_probs[rows, tokens], log_probs[rows, tokens]
        )

        result_weights = np.full(len(rows), -np.inf)
        for index, hypothesis in enumerate(hypotheses):
            if hypothesis.finish and self.constraints.accept(result := hypothesis.pop_chunk()):
                result_weights[index] = log_weights[index]
                self.results.append(result)
        self.levels.append(_Level(self.nodes[rows], log_inclusion, result_weights))
        total_weight = np.logaddexp.reduce(result_weights, initial=self.log_finished_weight)
        self.log_finished_weight = float(total_weight)

        self.nodes = active = np.flatnonzero([not hypothesis.finish for hypothesis in hypotheses])
        self.log_weights, self.log_inclusion = log_weights[active], log_inclusion[active]
        self.confirmation_steps = self.confirmation_steps[rows[active]] - 1
        if self.twist and len(active):
            is_match = self.twist.pattern.is_accepting[self.pattern_states]
            can_end = self.constraints.can_end_sentence[tokens[active]]
            self.confirmation_steps[is_match & can_end] = _SENTENCE_CONFIRMATION_STEPS
        return len(active) > 0

    def _apply_filters(self, log_probs: Floats) -> Floats:
        """Applies top-k, top-p and min-p, except to the tokens on a shortest path to a match."""
        arrays, [truncate] = self.batch.arrays, self.filters
        filtered = arrays.to_host(truncate(arrays.to_device(log_probs.copy())))
        if self.twist:
            pattern, states = self.twist.pattern, self.pattern_states
            is_on_path = pattern.costs[states] <= pattern.distances[states, None]
            is_on_path[:, self.constraints.eos_id] = pattern.is_accepting[states]
            filtered = np.where(is_on_path, log_probs, filtered)
        before, after = (np.logaddexp.reduce(x, 1, keepdims=True) for x in (log_probs, filtered))
        renormalized: Floats = filtered + np.nan_to_num(before - after)
        return renormalized

    def _resample(self, log_weights: Doubles) -> tuple[Ids, Doubles]:
        """Returns the indices to keep, and the log-probability that each had of being kept.
        A weight above a threshold is always kept, and a lower one in proportion to it."""
        viable = np.flatnonzero(log_weights > -np.inf)
        log_weights = log_weights[viable]
        if not len(viable):
            return viable, log_weights
        max_log_weight = log_weights.max()
        weights = np.exp(log_weights - max_log_weight)
        # Once most of the weight has finished, fewer particles are enough for the rest.
        draw_count = max(self.size, self.prompt.sample_count)
        log_threshold = self.log_finished_weight - math.log(_RESOLUTION * draw_count)
        if len(weights) > self.size:
            size_threshold = _find_threshold(weights, self.size)
            log_threshold = max(log_threshold, max_log_weight + np.log(size_threshold))
        log_keep_probs = np.minimum(0, log_weights - log_threshold)
        if log_keep_probs.min() < 0:
            log_active_weight = max_log_weight + np.log(weights.sum())
            log_total = np.logaddexp(log_active_weight, self.log_finished_weight)
            self.resolution = min(self.resolution, math.exp(min(700, log_total - log_threshold)))
        # Systematic sampling in the order of the tree keeps as many subtrees as it can.
        crossings = np.floor(np.exp(log_keep_probs).cumsum() + self.prompt.rng.random())
        is_kept = np.diff(crossings, prepend=0) > 0
        return viable[is_kept], log_keep_probs[is_kept]


class Twist:
    """The twist function: an estimate of the probability that a prefix will match the pattern.

    It treats the model as a Markov chain over the pattern's states, whose token probabilities are
    averaged from samples. An error in it makes the filter less efficient, but not biased.
    """

    def __init__(self, constraints: Constraints, draws: list[SampleChunk]) -> None:
        """`draws` are samples of one seed, without the pattern."""
        assert constraints.pattern
        self.constraints, self.pattern = constraints, constraints.pattern
        self.start_state = self.pattern.get_start_state(decoding.normalize(draws[0].seed))
        self.counts = self._count_transitions(draws)
        self.end_rate = 0.0 if constraints.has_items else 1 / max(2, constraints.length)
        """The probability, at each step, that a sample ends for a reason other than its token."""
        self.length_penalty = 0.0  # in nats a token
        if constraints.has_length_penalty:
            lengths = [len(draw.text) for draw in draws if draw.finish == "stop"]
            self.end_rate = len(lengths) / (1 + sum(lengths)) or self.end_rate
            self.length_penalty = self._fit_length_penalty()
        self.fit()

    def __call__(self, states: Ids) -> Doubles:
        """Returns the log of the estimate after each next token, as (batch, vocab)."""
        log_probs: Doubles = self.log_match_probs[self.pattern.transitions[states]]
        log_probs[:, self.constraints.eos_id] = 0
        return log_probs

    def accept(self, draw: SampleChunk, rng: np.random.Generator) -> bool:
        """Applies the length penalty to a plain sample, by rejection."""
        extra_length = len(draw.text) - self.constraints.get_min_length(draw.seed)
        return bool(rng.exponential() >= self.length_penalty * extra_length)

    def observe(self, states: Ids, log_probs: Floats) -> None:
        stride = 1 + len(states) // _OBSERVED_ROWS_PER_STEP
        unique_states, inverse = np.unique(states[::stride], return_inverse=True)
        one_hot = inverse == np.arange(len(unique_states))[:, None]
        self.counts[unique_states] += one_hot.astype(np.float32) @ np.exp(log_probs[::stride])

    @np.errstate(divide="ignore")
    def fit(self) -> None:
        probs = self._compute_match_probs(self.counts, self.length_penalty)
        if self.constraints.sentence_count:  # the constant end rate is far too low after a period
            probs /= probs.max() or 1
        # Where the estimate is zero, the distance to a match still ranks the states.
        floor = -60 - 10.0 * np.minimum(self.pattern.distances, 1e4)
        self.log_match_probs = np.maximum(np.log(probs), floor)

    def _count_transitions(self, draws: list[SampleChunk]) -> Doubles:
        """Counts each token after each state, smoothed with the token's unigram frequency."""
        tokenizer, transitions = self.constraints.tokenizer, self.pattern.transitions
        counts, unigrams = np.zeros(transitions.shape), np.full(len(tokenizer), _PRIOR_COUNT)
        for draw in draws:
            tokens = tokenizer.encode(draw.text + (tokenizer.eos_token or ""))[:_MAX_COUNTED_TOKENS]
            unigrams += np.bincount(tokens, minlength=len(unigrams))
            state = self.start_state
            for token in tokens.tolist():
                counts[state, token] += 1
                if (state := transitions.item(state, token)) == DEAD_STATE:
                    break
            if unigrams.sum() > _MAX_COUNTED_TOKENS:
                break
        counts += _PRIOR_COUNT * unigrams / unigrams.sum()
        return counts

    def _compute_match_probs(self, counts: Doubles, length_penalty: float) -> Doubles:
        """Returns the probability of a match from each state, by value iteration."""
        transitions, probs = self.pattern.transitions, counts / counts.sum(1, keepdims=True)
        end_probs: Doubles = np.full(len(probs), self.end_rate)
        if self.constraints.has_items:
            end_probs += probs[:, self.constraints.eos_id]
        elif not self.constraints.sentence_count:
            end_probs += (probs * (transitions == DEAD_STATE)).sum(1)
        end_probs *= self.pattern.is_accepting
        probs *= (1 - self.end_rate) * math.exp(-length_penalty)
        values = end_probs
        for _ in range(min(_MAX_ITERATIONS, max(8, _MAX_CELL_UPDATES // transitions.size))):
            values, previous = end_probs + (values[transitions] * probs).sum(1), values
            if (values <= previous * 1.0001).all():
                break
        return values

    def _fit_length_penalty(self) -> float:
        """Returns the penalty under which matching sentences have the mean length of plain ones.

        A long sentence has more positions for a required word, so conditioning on one doubles the
        mean length. If a match takes m geometric stages, its probability is proportional to
        (end rate + penalty)^-m, and its mean length is m / (end rate + penalty).
        """
        # Unseen tokens must be about as rare in every state, or one would stand out as a shortcut.
        unigrams = self.counts.sum(0) / self.counts.sum()
        counts = self.counts + _SMOOTHING * self.counts.sum(1, keepdims=True) * unigrams
        prob = self._compute_match_probs(counts, 0.0)[self.start_state]
        penalized_prob = self._compute_match_probs(counts, self.end_rate)[self.start_state]
        stage_count = math.log2(prob / penalized_prob) if penalized_prob else 1.0
        return self.end_rate * min(max(0.0, stage_count - 1), _MAX_LENGTH_PENALTY)


def _find_threshold(weights: Doubles, size: int) -> float:
    """Returns the t for which min(1, weight / t) sums to `size`."""
    rest, largest = np.split(np.partition(weights, -size), [-size])
    largest.sort()
    thresholds = (rest.sum() + largest.cumsum()) / np.arange(1, size + 1)
    return max(float(thresholds.min()), 1e-300)


def _compute_relative_variance(levels: list[_Level], log_total: float) -> float:
    """Returns one over the effective sample size, allowing for shared ancestors."""
    root = _Level(np.zeros(1, int), np.zeros(1), np.zeros(1))
    variance, fractions = 0.0, np.zeros(len(levels[-1].parents))
    for level, parent in itertools.pairwise([*reversed(levels), root]):
        fractions = fractions + np.exp(level.log_weights - log_total)  # the weight of each subtree
        pruned_probs = np.exp(parent.log_inclusion[level.parents]) - np.exp(level.log_inclusion)
        variance += float((fractions**2 * pruned_probs).sum())
        fractions = np.bincount(level.parents, fractions, len(parent.parents)).astype(float)
    return variance
