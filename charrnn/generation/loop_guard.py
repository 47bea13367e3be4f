"""The rule that keeps a sample out of loops, at any temperature and under any filter."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from charrnn.checkpoint.model_file import Model
from charrnn.data.tokenizer import Ids
from charrnn.generation.format_bias import is_in_word
from charrnn.generation.logits_processors import StatefulProcessor, Step
from charrnn.inference.backend import Arrays
from charrnn.model.config import MATCH_KINDS, OCCURRENCES, ModelConfig
from charrnn.model.state import Array

# The matcher of a model without a copy head
_CONTEXT, _MATCH_LENGTHS, _WORD_MATCH_LENGTHS = 3000, (8, 16), (4, 6)


def get_matcher_config(model: Model) -> ModelConfig:
    """Returns the config of the decoder's matcher: the copy head's, if there is one."""
    if model.config.context:
        return model.config
    lengths = _WORD_MATCH_LENGTHS if model.tokenizer.words else _MATCH_LENGTHS
    return replace(model.config, state="carry", context=_CONTEXT, match_lengths=lengths)


class GuardSettings(NamedTuple):
    """The loop guard's constants, in nats. They were tuned on prose, source code and logs."""

    slots: list[int]
    """The match slots of the two longest match lengths."""
    scales: list[float]
    """Indexed by the previous token. Inside a word, a full penalty could cause a misspelling."""
    gain: float = 8.0
    max_penalty: float = 5.0
    repeat_decay: float = 0.99
    """Of the sum, after a token that extends a repeat."""
    decay: float = 0.8
    """After any other token."""

    @classmethod
    def from_model(cls, model: Model) -> "GuardSettings":
        slots = np.arange(get_matcher_config(model).match_slots).reshape(OCCURRENCES, -1)[:, -2:]
        symbols, has_words = model.tokenizer.symbols, model.tokenizer.words
        scales = [0.5 if is_in_word(symbol) and not has_words else 1.0 for symbol in symbols]
        return cls(slots.ravel().tolist(), scales)


class LoopGuard(StatefulProcessor):
    """Ends a repeat that the temperature or a filter has prolonged.

    It accumulates log(p_sample / p_model) over the tokens that extend a long match, and subtracts
    a multiple of the sum from the logits of such tokens. A repeat that the corpus has, such as a
    line of a log, is nearly certain under the model, so its sum stays near 0.
    """

    def __init__(
        self, arrays: Arrays, model: Model, previous_tokens: Ids, get_matches: Callable[[], Array]
    ) -> None:
        self.arrays, self.get_matches = arrays, get_matches
        self.settings = settings = GuardSettings.from_model(model)
        self.slots = arrays.to_device(np.array(settings.slots))
        self.scales = arrays.to_device(np.array(settings.scales, np.float32))
        self.previous_tokens = arrays.to_device(previous_tokens)
        self.ratio_sums = arrays.zeros((len(previous_tokens),))
        self.candidates: Array = None
        """The tokens that would extend a repeat, as (batch, slots). None if no row has any."""

    def __call__(self, logits: Array) -> Array:
        arrays, settings, matches = self.arrays, self.settings, self.get_matches()[:, self.slots]
        self.candidates = None
        if not arrays.is_known_zero(matches):
            # An empty slot names the unknown token, which is never drawn.
            self.candidates = matches // MATCH_KINDS
            penalties = arrays.minimum(settings.gain * self.ratio_sums, settings.max_penalty)
            penalties *= self.scales[self.previous_tokens]
            logits[arrays.create_range(len(matches)), self.candidates.T] -= penalties
        return logits

    def update(self, step: Step) -> None:
        arrays, settings, old_sums = self.arrays, self.settings, self.ratio_sums
        self.previous_tokens, self.ratio_sums = step.tokens, old_sums * settings.decay
        if self.candidates is not None:
            is_repeat = (self.candidates == step.tokens[:, None]).any(1)
            if not arrays.is_known_zero(is_repeat):
                rows = arrays.find_rows(is_repeat)
                sums = old_sums[rows] * settings.repeat_decay + step.get_log_prob_ratios(rows)
                sums = arrays.xp.where(sums > 0, sums, 0)  # also discards the NaN of a dead end
                self.ratio_sums[rows] = arrays.xp.where(
                    is_repeat[rows], sums, self.ratio_sums[rows]
                )

    def select(self, rows: Array) -> None:
        self.previous_tokens, self.ratio_sums = self.previous_tokens[rows], self.ratio_sums[rows]
        self.candidates = None if self.candidates is None else self.candidates[rows]
