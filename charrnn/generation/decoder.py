"""The decoding loop: `generate_batch` calls `prefill` once, and then `decode_one_token` in chunks.

Beam search and the particle filter share `prefill` and `Batch`, and choose the tokens themselves.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from charrnn.data.tokenizer import PAD, UNKNOWN, Ids
from charrnn.generation.constraints import Constraints
from charrnn.generation.constraints.automaton import MatchEnd
from charrnn.generation.format_bias import FormatBias
from charrnn.generation.logits_processors import (
    LogitsProcessor,
    StatefulProcessor,
    Step,
    apply_temperature,
    truncate_logits,
)
from charrnn.generation.loop_guard import LoopGuard, get_matcher_config
from charrnn.generation.particles import Chunk, ParticleSet
from charrnn.generation.stopping import Finish, Hypothesis, SampleChunk
from charrnn.inference.backend import Arrays
from charrnn.inference.engine import Engine
from charrnn.io import decoding
from charrnn.model.ops import Floats, Ops
from charrnn.model.state import Array, State
from charrnn.model.suffix_match import Matcher, StringMatcher, create_matcher

INITIAL_LENGTH = 32
MAX_TOKENS_PER_WORD = 10  # punctuation adds no length, so the steps of a word model need a bound


class Prompt(NamedTuple):
    """A seed with its own generator, so that its samples do not depend on the other seeds."""

    seed: str
    seed_index: int
    rng: np.random.Generator
    sample_count: int


def generate_batch(
    engine: Engine,
    constraints: Constraints,
    prompts: Sequence[Prompt],
    masked: bool,
    initial_engine: Engine | None = None,
) -> Iterator[SampleChunk]:
    """Yields the text of each sample of `prompts` in order, a chunk at a time.

    `masked` applies the logits masks of `constraints`, of which a plain sample has none. It is
    unrelated to `model.mask`, which replaces the matches of `--mask` with placeholders.
    `initial_engine` starts sooner than `engine`, and decodes the first words.
    """
    sample_prompts = np.arange(len(prompts)).repeat([prompt.sample_count for prompt in prompts])
    seeds = [prompts[index].seed for index in sample_prompts.tolist()]
    label_ids = _sample_labels(engine, constraints, prompts)
    particle_count = constraints.policy.particle_count
    batch = prefill(initial_engine or engine, constraints, seeds, label_ids, particle_count)
    processors = batch.create_warpers() + batch.create_masks(masked) + batch.create_filters()
    if not masked and (match_end := constraints.create_match_end(batch.arrays, batch.seeds)):
        processors += batch.register([match_end])
    chunk_size = _get_chunk_size(batch, stops_early=not masked and bool(batch.match_end))
    hypotheses, finished_count, initial_steps = batch.hypotheses, 0, batch.remaining_steps
    if not batch.remaining_steps:
        yield from (hypothesis.pop_chunk()._replace(finish="length") for hypothesis in hypotheses)
        return
    while batch.hypotheses:
        if initial_steps - batch.remaining_steps >= INITIAL_LENGTH:
            batch.engine = engine
        sample_uniforms = partial(_sample_uniforms, batch.arrays, prompts, sample_prompts)
        decode_n_tokens(batch, processors, chunk_size, sample_uniforms)
        sample_prompts = sample_prompts[batch.drop_finished_samples()]
        # The first unfinished sample streams, and those after it wait.
        for hypothesis in itertools.islice(hypotheses, finished_count, None):
            yield hypothesis.pop_chunk()
            if not hypothesis.finish:
                break
            finished_count += 1


def prefill(
    engine: Engine,
    constraints: Constraints,
    seeds: list[str],
    label_ids: Ids,
    particle_count: int = 1,
) -> "Batch":
    """Runs the network over the seed of each sample, which gets `particle_count` rows."""
    model, labels = constraints.model, [None, *constraints.model.labels]
    hypotheses = [
        constraints.create_hypothesis(seed, labels[label_id])
        for seed, label_id in zip(seeds, label_ids.tolist(), strict=True)
    ]
    normalized = {seed: decoding.normalize(seed) for seed in set(seeds)}
    seeds = [normalized[seed] for seed in seeds for _ in range(particle_count)]
    texts = {seed: constraints.policy.get_prompt(model.mask.apply(seed)) for seed in set(seeds)}
    prompts = [texts[seed] for seed in seeds]
    logits, state, last_tokens = engine.prefill(prompts, label_ids.repeat(particle_count))
    last_tokens[[text.endswith(" ") for text in prompts]] = PAD  # so a word gets no second space
    return Batch(engine, constraints, seeds, prompts, hypotheses, logits, state, last_tokens)


@np.errstate(invalid="ignore")  # at a dead end, every logit is minus infinity
def decode_n_tokens(
    batch: "Batch",
    processors: list[LogitsProcessor],
    chunk_size: int,
    sample_uniforms: Callable[[int, int], Array],
) -> None:
    """Decodes a chunk on the device, and copies its final tokens to the hypotheses."""
    arrays, particles, xp = batch.arrays, batch.particles, batch.arrays.xp
    step_count = min(chunk_size, batch.remaining_steps - (particles.lag if particles else 0))
    max_steps = max(1, arrays.working_set // 4 // len(batch.logits) // batch.vocab_size)
    parts, matches = [], []
    for start in range(0, step_count, max_steps):
        noise = _sample_noise(batch, min(max_steps, step_count - start), sample_uniforms)
        model_logits, steps = xp.empty_like(noise), []
        for step_noise, step_logits in zip(noise, model_logits, strict=True):
            matches += [batch.get_matches()] if particles else []
            steps.append(decode_one_token(batch, processors, step_noise, step_logits))
        tokens = xp.concatenate(steps)
        model_logits = model_logits.reshape(len(tokens), -1)
        token_logits = arrays.select_columns(model_logits, tokens)
        parts.append((tokens, arrays.gather_log_probs(model_logits, tokens), token_logits))
    tokens, log_probs, token_logits = (
        xp.concatenate(x).reshape(step_count, -1) for x in zip(*parts, strict=True)
    )
    if particles:
        is_last = particles.lag + step_count == batch.remaining_steps
        (tokens, log_probs), rows = particles.resample(
            Chunk(tokens, log_probs),
            token_logits,
            xp.stack(matches),
            sample_uniforms(1, 2)[0],
            is_last,
        )
        batch.select_rows(rows)
    if len(tokens):
        batch.append_tokens(arrays.to_host(tokens), arrays.to_host(log_probs))


def decode_one_token(
    batch: "Batch", processors: list[LogitsProcessor], noise: Array, model_logits: Array
) -> Array:
    """Samples tokens (batch,) and runs the network on them. `model_logits` (batch, vocab) receives
    the logits before the processors."""
    model_logits[:] = batch.logits
    if batch.match_end:
        batch.match_end.merge_forbidden(model_logits)
    logits = batch.process_logits(batch.logits, processors)
    # Gumbel-max: the argmax of the noisy logits is a sample from their softmax.
    tokens = (logits + noise).argmax(1)
    batch.advance(
        Step(tokens, partial(_compute_log_prob_ratios, batch, logits, model_logits, tokens))
    )
    return tokens


class Batch:
    """The network state, logits processors and hypotheses of samples that are decoded together.

    A sample has one hypothesis, and a row of the network for each of its particles.
    """

    def __init__(
        self,
        engine: Engine,
        constraints: Constraints,
        seeds: list[str],
        prompts: list[str],
        hypotheses: list[Hypothesis],
        logits: Array,
        state: State,
        last_tokens: Ids,
    ) -> None:
        self.engine, self.arrays = engine, engine.arrays
        self.constraints, self.options = constraints, constraints.options
        self.tokenizer, self.vocab_size = constraints.tokenizer, len(constraints.tokenizer)
        self.seeds, self.prompts, self.prompt_ends = seeds, prompts, last_tokens  # of each row
        self.hypotheses, self.logits, self.state = hypotheses, logits, state
        self.particle_count = count = len(seeds) // len(hypotheses)
        self.last_tokens = last_tokens[::count]  # of each hypothesis
        self.particles = None
        if count > 1:
            model, eos_id = constraints.model, constraints.eos_id
            self.particles = ParticleSet(self.arrays, model, count, eos_id, len(seeds))
        self.matcher: Matcher | StringMatcher | None = None  # for a model without a copy head
        self.logit_bias = self.arrays.zeros((1, self.vocab_size))
        self.logit_bias[:, constraints.model.suppressed_token_ids] = -np.inf
        self.stateful_processors: list[StatefulProcessor] = []
        self.match_end: MatchEnd | None = None
        length = constraints.decode_length
        self.remaining_lengths = np.full(len(hypotheses), min(length, 2**60))
        self.remaining_steps = length * MAX_TOKENS_PER_WORD if self.tokenizer.words else length
        if constraints.has_items:
            self.remaining_steps += 1  # for the EOS token of an item of the full length

    def create_warpers(self) -> list[LogitsProcessor]:
        """Returns the format's biases, the loop guard and the temperature. None is infinite."""
        constraints, options, arrays = self.constraints, self.options, self.arrays
        policy, warpers = constraints.policy, list[LogitsProcessor]()
        if text_format := policy.text_format:
            tokenizer, seeds = self.tokenizer, self.seeds if policy.fits_edges else None
            bias = FormatBias(
                arrays, text_format, tokenizer, self.prompts, seeds, constraints.ending
            )
            warpers += [bias] if bias.has_effect else []
        is_sharpened = policy.temperature < 1 or options.has_filters
        if is_sharpened and not options.allow_loops:
            warpers.append(LoopGuard(arrays, constraints.model, self.prompt_ends, self.get_matches))
        if not options.greedy:
            warpers.append(partial(apply_temperature, temperature=policy.temperature))
        return self.register(warpers)

    def create_masks(self, masked: bool) -> list[LogitsProcessor]:
        masks = self.constraints.create_masks(self.arrays, self.seeds, self.prompt_ends, masked)
        return self.register(masks)

    def create_filters(self) -> list[LogitsProcessor]:
        if self.options.greedy or not self.options.has_filters:
            return []
        return [partial(truncate_logits, arrays=self.arrays, options=self.options)]

    def register(self, processors: list[LogitsProcessor]) -> list[LogitsProcessor]:
        """Subscribes `processors` to the sampled tokens and row selections, and returns them."""
        for processor in processors:
            if isinstance(processor, StatefulProcessor):
                self.stateful_processors.append(processor)
            if isinstance(processor, MatchEnd):
                self.match_end = processor
        return processors

    def process_logits(self, logits: Array, processors: Sequence[LogitsProcessor]) -> Array:
        logits += self.logit_bias
        for processor in processors:
            logits = processor(logits)
        return logits

    def advance(self, step: Step) -> None:
        """Feeds one token in each row to the processors and the network."""
        for processor in self.stateful_processors:
            processor.update(step)
        if self.matcher:
            self.matcher.read(step.tokens)
        self.logits, self.state = self.engine.step(step.tokens, self.state)

    def get_matches(self) -> Array:
        """Returns the copy head's, (batch, slots). Without one, only new tokens are matched."""
        if not (self.state.matcher or self.matcher):
            config = get_matcher_config(self.constraints.model)
            self.matcher = create_matcher(config, np.zeros((0, len(self.logits)), int), self.arrays)
        return (self.matcher or self.state.matcher).device_matches

    def append_tokens(self, tokens: Ids, log_probs: Floats) -> None:
        """Adds `tokens` (steps, samples) to the hypotheses. The unknown token ends a sample."""
        previous_tokens, self.last_tokens = self.last_tokens, tokens[-1]
        tokenizer, (step_count, batch_size) = self.tokenizer, tokens.shape
        is_eos = (tokens == UNKNOWN) | (tokens == self.constraints.eos_id)
        token_lengths = np.where(
            is_eos, 0, 1 if tokenizer.lengths is None else tokenizer.lengths[tokens]
        )
        total_lengths = token_lengths.cumsum(0)
        # Running text is complete with its last token, but an item still needs its EOS token.
        if tokenizer.has_items:
            is_over_length = total_lengths > self.remaining_lengths
        else:
            is_over_length = total_lengths - token_lengths >= self.remaining_lengths
        self.remaining_lengths -= total_lengths[-1]
        self.remaining_steps -= step_count
        # The index of each row's first EOS or over-length token, or `step_count` if it has none
        token_counts = np.vstack([is_eos | is_over_length, np.ones(batch_size, bool)]).argmax(0)
        end_index = np.minimum(token_counts, step_count - 1), np.arange(batch_size)
        has_ended = is_eos[end_index] & ~is_over_length[end_index]
        is_finished = (token_counts < step_count) | (self.remaining_steps <= 0)
        if not tokenizer.has_items:
            is_finished |= self.remaining_lengths <= 0
        # The end of an item or a match counts in `bits`. A dead end does not.
        is_end_scored = has_ended & ((tokens[end_index] != UNKNOWN) | bool(self.match_end))
        rows = zip((-log_probs.T).tolist(), (token_counts + is_end_scored).tolist(), strict=True)
        nlls = [row[:count] for row, count in rows]
        if tokenizer.words:
            nlls = [*map(self._align_word_nlls, nlls, tokens.T.tolist(), previous_tokens.tolist())]
        texts = tokenizer.decode_rows(tokens.T, token_counts, previous_tokens)
        finishes: list[Finish | None] = [None, "length", "end"]
        finish_indices = np.where(has_ended, 2, is_finished).tolist()
        for hypothesis, text, row_nlls, index in zip(
            self.hypotheses, texts, nlls, finish_indices, strict=True
        ):
            hypothesis.extend(text, row_nlls, finishes[index])

    def drop_finished_samples(self) -> Ids:
        """Returns the former indices of the samples that remain."""
        active, count = self._drop_finished_hypotheses(), self.particle_count
        if 0 < len(active) * count < len(self.logits):
            rows = (active[:, None] * count + np.arange(count)).ravel()
            self.select_rows(self.arrays.to_device(rows))
        return active

    def select_rows(self, rows: Array) -> None:
        self.logits, self.state = self.logits[rows], self.state.select(rows)
        self.matcher = self.matcher and self.matcher[rows]
        for part in filter(None, [*self.stateful_processors, self.particles]):
            part.select(rows)

    def compute_log_probs(
        self, warpers: Sequence[LogitsProcessor], masks: Sequence[LogitsProcessor]
    ) -> tuple[Floats, Floats, Floats]:
        """Returns (batch, vocab) arrays on the host: the model's, after `warpers`, and after
        `masks`. Masks do not renormalise, so a row's sum is the probability that they leave."""
        to_host, to_device = self.arrays.to_host, self.arrays.to_device
        log_probs = warped = Ops().log_softmax(to_host(self.logits))
        if warpers:
            warped = Ops().log_softmax(to_host(self.process_logits(self.logits, warpers)))
        masked = to_host(self.process_logits(to_device(warped.copy()), masks))
        if self.match_end:
            log_probs = to_host(self.match_end.merge_forbidden(to_device(log_probs)))
        elif not self.tokenizer.has_items:  # running text ends at no cost where no token is allowed
            is_dead_end = ~(masked.max(1) > -np.inf)
            log_probs[:, UNKNOWN] = masked[:, UNKNOWN] = np.where(is_dead_end, 0, -np.inf)
        return log_probs, warped, masked

    def fork_rows(
        self, rows: Ids, tokens: Ids, log_probs: Floats, sampling_log_probs: Floats
    ) -> list[Hypothesis]:
        """Appends each token to a copy of its row, and returns the hypotheses of all the copies.
        Only the unfinished copies stay in the batch and are run through the network."""
        hypotheses = self.hypotheses = [self.hypotheses[row].copy() for row in rows.tolist()]
        self.remaining_lengths, self.last_tokens = (
            self.remaining_lengths[rows],
            self.last_tokens[rows],
        )
        self.append_tokens(tokens[None], log_probs[None])
        active, to_device = self._drop_finished_hypotheses(), self.arrays.to_device
        if len(active):
            self.select_rows(to_device(rows[active]))
            ratios = (sampling_log_probs - log_probs)[active]
            self.advance(Step(to_device(tokens[active]), lambda index: to_device(ratios)[index]))
        return hypotheses

    def _align_word_nlls(self, nlls: list[float], tokens: list[int], previous: int) -> list[float]:
        """Assigns each word's NLL to its last character."""
        words = zip(nlls, self.tokenizer.decode_tokens(tokens, previous), strict=False)
        return [value for nll, word in words for value in [0.0] * (len(word) - 1) + [nll]]

    def _drop_finished_hypotheses(self) -> Ids:
        active = np.flatnonzero([not hypothesis.finish for hypothesis in self.hypotheses])
        self.hypotheses = [self.hypotheses[row] for row in active.tolist()]
        self.remaining_lengths = self.remaining_lengths[active]
        self.last_tokens = self.last_tokens[active]
        return active


def compute_label_probs(
    engine: Engine, label_id: int, seeds: Sequence[str]
) -> tuple[Ids, NDArray[np.float64]]:
    """Returns the label ids that a sample can have, and p(label | seed) as (seeds, labels)."""
    model = engine.model
    if label_id or not model.labels:
        return np.array([label_id]), np.ones((len(seeds), 1))
    prompts = [model.mask.apply(decoding.normalize(seed)) for seed in seeds]
    return 1 + np.arange(len(model.labels)), engine.compute_label_posterior(prompts)


def _sample_labels(engine: Engine, constraints: Constraints, prompts: Sequence[Prompt]) -> Ids:
    """Returns a label id for each row: sampled given its seed, or the likeliest if greedy."""
    seeds = [prompt.seed for prompt in prompts]
    label_ids, probs = compute_label_probs(engine, constraints.label_id, seeds)
    if constraints.options.greedy or constraints.label_id or not engine.model.labels:
        return label_ids[probs.argmax(1)].repeat([prompt.sample_count for prompt in prompts])
    indices = [
        bounds.searchsorted(prompt.rng.random(prompt.sample_count))
        for prompt, bounds in zip(prompts, probs.cumsum(1)[:, :-1], strict=True)
    ]
    return np.take(label_ids, np.concatenate(indices))


def _get_chunk_size(batch: Batch, stops_early: bool) -> int:
    """Returns the number of tokens between two checks for finished rows."""
    constraints = batch.constraints
    if batch.particles:
        return batch.particles.settings.interval
    if not constraints.has_items:
        return 4 if stops_early else 32
    corpus = constraints.model.corpus
    return 6 if corpus.items and corpus.train_tokens > 30 * corpus.items else 3


def _sample_uniforms(
    arrays: Arrays, prompts: Sequence[Prompt], sample_prompts: Ids, steps: int, width: int
) -> Array:
    """Returns (steps, samples, width), each sample's from the generator of its prompt."""
    shares_rng = prompts[0].rng is prompts[-1].rng
    counts = [len(sample_prompts)] if shares_rng else np.bincount(sample_prompts).tolist()
    parts = [
        arrays.uniform(prompt.rng, (steps, count, width))
        for prompt, count in zip(prompts, counts, strict=False)
        if count
    ]
    return arrays.xp.concatenate(parts, 1) if len(parts) > 1 else parts[0]


def _sample_noise(batch: Batch, steps: int, sample_uniforms: Callable[[int, int], Array]) -> Array:
    """Returns Gumbel noise (steps, batch, vocab)."""
    xp, shape = batch.arrays.xp, (steps, *batch.logits.shape)
    if batch.options.greedy:
        return batch.arrays.zeros(shape)
    noise = sample_uniforms(steps, batch.particle_count * batch.vocab_size).reshape(shape)
    noise += 1e-30
    for _ in range(2):  # -log(-log(u)), in place
        xp.negative(xp.log(noise, out=noise), out=noise)
    return noise


def _compute_log_prob_ratios(
    batch: Batch, logits: Array, model_logits: Array, tokens: Array, rows: Array
) -> Array:
    """Returns log(p_sample / p_model) of `tokens[rows]`. Under greedy decoding, p_sample is 1."""
    arrays, join = batch.arrays, batch.arrays.xp.concatenate
    both_logits = join([logits[rows], model_logits[rows]])
    log_probs = arrays.gather_log_probs(both_logits, join([tokens[rows]] * 2))
    sampling, model = log_probs.reshape(2, -1)
    return -model if batch.options.greedy else sampling - model
