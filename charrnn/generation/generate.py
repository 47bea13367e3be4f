"""The `sample` job: from seeds to chunks of text.

A plain sample goes from `generate` through `Sampler.sample` to `decoder.generate_batch`. Results
that can violate a constraint come from rejection sampling, the particle filter or beam search.
"""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from charrnn.checkpoint.model_file import Model
from charrnn.data.tokenizer import ITEM_END
from charrnn.errors import CharrnnError, format_option_name
from charrnn.generation import beam_search, smc
from charrnn.generation.constraints import Constraints
from charrnn.generation.decoder import INITIAL_LENGTH, Prompt, generate_batch
from charrnn.generation.loop_guard import get_matcher_config
from charrnn.generation.options import SampleOptions
from charrnn.generation.stopping import SampleChunk, join_chunks
from charrnn.inference.engine import Engine
from charrnn.io import decoding
from charrnn.model.suffix_match import Matcher

_MIN_THREAD_BATCH_SIZE = 32
_MAX_BUFFERED_CHARACTERS = 1 << 24  # a batch's later samples wait in memory for the first to end
_MAX_MATCHER_BYTES = 1 << 25
_MAX_CONSECUTIVE_REJECTIONS = 4000
_CHARACTERS_PER_REJECTION = 80  # a long sample counts as several rejections
_LENGTH_ESTIMATE_DRAWS = 64
_TYPICAL_SEARCH_BATCH_SIZE = 64  # by which the engine chooses its runtime

log = logging.getLogger(__name__)


class _Budget(NamedTuple):
    """When the particle filter replaces rejection sampling, and with how many particles."""

    trial_draws: int
    min_acceptance_rate: float
    particle_count: int


class _ExhaustedError(Exception):
    """No more results can be found. Its message, if any, is advice for the user."""


def generate(
    model: Model,
    seed_batches: Iterable[Sequence[str]],
    options: SampleOptions,
    encoding: str = "utf-8",
    keep_going: bool = False,
    seed_errors: Mapping[int, str] | None = None,
) -> Iterator[SampleChunk]:
    """Yields `options.count` samples for each seed, in order.

    With `keep_going`, a seed that fails is logged, and its missing samples finish with "error".
    `seed_errors` has the message of each unreadable seed, by index, once its batch has been read.
    """
    constraints, sampler = Constraints(model, options, encoding), None
    for seeds in seed_batches:
        sampler = sampler or Sampler(constraints, seeds, keep_going)
        yield from sampler.generate(seeds, seed_errors or {})


def draw_samples(
    model: Model, seeds: Sequence[str], options: SampleOptions
) -> Iterator[SampleChunk]:
    """Yields whole samples with no rejection, so an item may be cut off by the length."""
    sampler = Sampler(Constraints(model, options), seeds)
    return join_chunks(sampler.sample(sampler.create_prompts(seeds), masked=True))


def format_preview(model: Model, options: SampleOptions, separator: str | None = None) -> str:
    """Returns samples for display, even from a model that cannot end its items yet."""
    ellipsis = "…" if model.tokenizer.has_items else ""
    separator = separator or ("\n\n" if model.tokenizer.eos_token == ITEM_END else "\n")
    samples = draw_samples(model, [""], options)
    return separator.join(x.text + ellipsis if x.finish == "length" else x.text for x in samples)


class Sampler:
    """The state of one job. Its engine is chosen for the first batch of `seeds`."""

    def __init__(
        self, constraints: Constraints, seeds: Sequence[str], keep_going: bool = False
    ) -> None:
        self.constraints, self.model = constraints, constraints.model
        self.options, self.keep_going = constraints.options, keep_going
        particles = constraints.policy.particle_count
        if constraints.needs_search or (constraints.is_conditioned and constraints.mask_count):
            particles = math.ceil(_TYPICAL_SEARCH_BATCH_SIZE / self.options.count)
        seed_length = max(map(len, seeds), default=0)
        length = constraints.ending.min_length if constraints.ending else constraints.length
        self.engine = engine = Engine.create_for_sampling(
            self.model, self.options, length, len(seeds), particles, seed_length
        )
        # NumPy needs no compilation, and gives the same text as ONNX Runtime in float32.
        self.initial_engine = None
        if engine.arrays.xp is np and not engine.backend.tolerance and constraints.can_stream:
            options = replace(self.options, device="cpu", precision="float32")
            self.initial_engine = Engine.create_for_sampling(
                self.model, options, INITIAL_LENGTH, len(seeds), particles, seed_length
            )
        # Each thread runs its own batch, and a large vocabulary needs more memory for a row.
        memory_limit = engine.arrays.working_set // 16 // len(self.model.tokenizer)
        thread_limit = engine.max_batch // engine.threads
        self.max_batch_size = min(max(_MIN_THREAD_BATCH_SIZE, memory_limit), thread_limit)
        self.matcher_config = get_matcher_config(self.model)
        self.seed_indices, self.has_warned = itertools.count(), False

    def generate(
        self, seeds: Sequence[str], seed_errors: Mapping[int, str]
    ) -> Iterator[SampleChunk]:
        prompts = self.create_prompts(seeds)
        errors: dict[str, CharrnnError] = {}
        for seed in dict.fromkeys(seeds):
            try:
                self.constraints.check_seed(decoding.normalize(seed))
            except CharrnnError as seed_error:
                if not self.keep_going:
                    raise
                errors[seed] = seed_error
        for error, group in itertools.groupby(
            prompts, lambda prompt: seed_errors.get(prompt.seed_index) or errors.get(prompt.seed)
        ):
            if error:
                for prompt in group:
                    yield from self._report_failure(prompt, str(error), prompt.sample_count)
            elif self.constraints.can_stream:
                yield from self.sample(group, masked=True)
            else:
                yield from self._generate_constrained(list(group))

    def create_prompts(self, seeds: Sequence[str]) -> list[Prompt]:
        """Each seed gets its own generator. If results need not repeat, a shared one is faster."""
        self._warn_of_unknown_tokens(seeds)
        rng_seed = None if self.options.greedy else self.options.rng_seed
        prompts, rng = [], np.random.default_rng()
        for seed, index in zip(seeds, self.seed_indices, strict=False):
            if rng_seed is not None:
                rng = np.random.default_rng([rng_seed, index])
            prompts.append(Prompt(seed, index, rng, self.options.count))
        return prompts

    def sample(self, prompts: Iterable[Prompt], masked: bool) -> Iterator[SampleChunk]:
        """Decodes in batches. Unless `masked`, the caller must check the constraints."""
        constraints, initial_engine = self.constraints, self.initial_engine
        self.initial_engine = None  # later seeds find `engine` ready
        jobs = (
            generate_batch(self.engine, constraints, batch, masked, initial_engine)
            for batch in self._group_prompts(prompts)
        )
        # Masks share caches that are not thread-safe, and very long samples must stream.
        has_masks = (masked and constraints.mask_count) or constraints.unweighted_lexicon
        row_count = self._get_max_batch_size(0) * constraints.policy.particle_count
        if has_masks or row_count < _MIN_THREAD_BATCH_SIZE:
            return itertools.chain.from_iterable(jobs)
        return self.engine.chain(jobs)

    def _group_prompts(self, prompts: Iterable[Prompt]) -> Iterator[list[Prompt]]:
        """Groups rows so that there is little padding and little buffered text.

        How a prompt is split depends only on itself. Its parts share no batch and no generator.
        """
        batch: list[Prompt] = []
        row_count = max_length = total_length = 0
        for seed, index, rng, sample_count in prompts:
            part_size = self._get_max_batch_size(len(seed))
            for start in range(0, sample_count, part_size):
                count = min(part_size, sample_count - start)
                row_count, total_length = row_count + count, total_length + len(seed)
                max_length = max(max_length, len(seed))
                is_mostly_padding = (len(batch) + 1) * (max_length - 64) > 4 * total_length
                is_full = row_count > self._get_max_batch_size(max_length)
                if batch and (is_mostly_padding or is_full):
                    yield batch
                    batch, row_count = [], count
                    max_length = total_length = len(seed)
                batch.append(Prompt(seed, index, rng.spawn(1)[0] if start else rng, count))
        if batch:
            yield batch

    def _get_max_batch_size(self, seed_length: int) -> int:
        """Returns a number of samples."""
        length = 1 + seed_length + self.constraints.length
        row_bytes = Matcher.estimate_row_bytes(self.matcher_config, length)
        memory_limit = min(_MAX_BUFFERED_CHARACTERS // length, _MAX_MATCHER_BYTES // row_bytes)
        row_count = min(self.max_batch_size, memory_limit)
        return max(1, row_count // self.constraints.policy.particle_count)

    def _generate_constrained(self, prompts: Sequence[Prompt]) -> Iterator[SampleChunk]:
        """Yields whole results. The first draws of all the prompts share batches."""
        constraints, count = self.constraints, self.options.count
        draw_count = min(count, self.max_batch_size)
        if constraints.has_length_penalty:
            draw_count = max(draw_count, _LENGTH_ESTIMATE_DRAWS)
        first_prompts = (prompt._replace(sample_count=draw_count) for prompt in prompts)
        first_draws = join_chunks(self.sample(first_prompts, not constraints.is_conditioned))
        for prompt in prompts:
            if constraints.needs_search:
                results = self._search_best(prompt.seed)
            else:
                draws = list(itertools.islice(first_draws, draw_count))
                results = self._sample_by_rejection(prompt, draws)
            result_count = 0
            try:
                for result in itertools.islice(results, count):
                    result_count += 1
                    constraints.record_result(result)
                    yield result
            except _ExhaustedError as error:
                message = self._format_shortfall(prompt.seed, result_count, str(error))
                yield from self._report_failure(prompt, message, count - result_count)

    def _sample_by_rejection(
        self, prompt: Prompt, draws: list[SampleChunk]
    ) -> Iterator[SampleChunk]:
        """Yields the draws that meet the constraints, and switches method if too few do."""
        constraints, options = self.constraints, self.options
        masked, budget = not constraints.is_conditioned, _get_budget(constraints)
        can_steer = constraints.mask_count > (1 if masked else 0)
        # With one candidate a step, running text is the same in every draw.
        is_greedy = options.greedy or (options.top_k == 1 and constraints.sentence_count)
        twist = smc.Twist(constraints, draws) if constraints.has_length_penalty else None
        accepted_count = draw_count = rejection_count = 0
        while True:
            for draw in draws:
                draw_count += 1
                rejection_count += 1 + len(draw.text) // _CHARACTERS_PER_REJECTION
                if constraints.accept(draw) and (not twist or twist.accept(draw, prompt.rng)):
                    accepted_count, rejection_count = accepted_count + 1, 0
                    yield draw
            remaining = prompt._replace(sample_count=prompt.sample_count - accepted_count)
            if is_greedy and not accepted_count and (can_steer or constraints.sentence_count):
                yield from self._search_best(prompt.seed)
            is_rare = accepted_count < budget.min_acceptance_rate * draw_count + 0.5
            if can_steer and is_rare and draw_count >= budget.trial_draws:
                yield from smc.sample_particles(
                    self.engine, constraints, remaining, draws, twist, budget.particle_count
                )
                raise _ExhaustedError
            if rejection_count > (0 if options.greedy else _MAX_CONSECUTIVE_REJECTIONS):
                if 2 * sum(draw.finish == "length" for draw in draws) <= len(draws):
                    raise _ExhaustedError
                raise _ExhaustedError(
                    f"Most did not end within a length of {constraints.length:,}."
                    f" Raise {format_option_name('length')}."
                )
            estimate = remaining.sample_count * (draw_count + 1) // (accepted_count + 1) + 1
            next_prompt = prompt._replace(sample_count=min(self.engine.max_batch, estimate))
            draws = list(join_chunks(self.sample([next_prompt], masked)))

    def _search_best(self, seed: str) -> Iterator[SampleChunk]:
        count = self.options.count if self.options.best or self.constraints.item_index else 1
        results = beam_search.search_best(self.engine, self.constraints, seed, count)
        yield from results if count > 1 else itertools.cycle(results)
        raise _ExhaustedError(f"Lower {format_option_name('count')}, or relax the constraints.")

    def _warn_of_unknown_tokens(self, seeds: Sequence[str]) -> None:
        tokenizer = self.model.tokenizer
        texts = (self.model.mask.apply(decoding.normalize(seed)) for seed in seeds)
        if not self.has_warned and (unknown := set().union(*map(tokenizer.find_missing, texts))):
            self.has_warned = True
            noun = "words" if tokenizer.words else "characters"
            listing = format_token_list(unknown)
            log.warning("the model has never seen %s, and reads such %s as unknown", listing, noun)

    def _format_shortfall(self, seed: str, result_count: int, advice: str) -> str:
        noun = "items" if self.constraints.has_items else "samples"
        if self.options.novel:
            noun = f"new {noun}"
        if seed and not self.keep_going:
            noun += f" for the seed {seed[:40]!r}"
        count, temperature = map(format_option_name, ["count", "temperature"])
        advice = advice or f"Lower {count}, raise {temperature}, or relax the constraints."
        return f"found only {result_count} of {self.options.count} {noun}. {advice}"

    def _report_failure(self, prompt: Prompt, message: str, count: int) -> Iterator[SampleChunk]:
        if not self.keep_going:
            raise CharrnnError(message)
        log.warning("seed %d, %r: %s", prompt.seed_index + 1, prompt.seed[:40], message)
        return itertools.repeat(SampleChunk(prompt.seed, "", "error", math.nan), count)


def format_token_list(tokens: set[str]) -> str:
    listing = ", ".join(map(repr, sorted(tokens)[:20]))
    return f"{listing} and others" if len(tokens) > 20 else listing


def _get_budget(constraints: Constraints) -> _Budget:
    if constraints.has_items:
        return _Budget(1000, 0.005, 2048)
    if not constraints.is_conditioned:
        return _Budget(32, 0.06, 64)
    if constraints.sentence_count or (constraints.pattern and constraints.pattern.is_unbounded):
        return _Budget(192, 0.008, 64)
    return _Budget(200, 0.02, 256)
