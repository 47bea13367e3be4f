"""Logits processors: callables that modify the logits before a token is drawn.

Logits (batch, vocab), tokens and row indices are arrays of the back end's own type, so they stay on
its device. A processor may overwrite the logits. One that depends on the generated tokens is a
`StatefulProcessor`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from charrnn.data.tokenizer import Ids
from charrnn.generation.options import SampleOptions
from charrnn.inference.backend import Arrays
from charrnn.model.state import Array

LogitsProcessor = Callable[[Array], Array]


class Step(NamedTuple):
    tokens: Array
    """The token that each row has just drawn."""
    get_log_prob_ratios: Callable[[Array], Array]
    """Computes log(p_sample / p_model) of the tokens in the given rows."""


class StatefulProcessor(ABC):
    @abstractmethod
    def __call__(self, logits: Array) -> Array: ...

    @abstractmethod
    def update(self, step: Step) -> None: ...

    @abstractmethod
    def select(self, rows: Array) -> None:
        """Keeps the state of `rows`, in that order. A row may be repeated."""


def apply_temperature(logits: Array, temperature: float) -> Array:
    logits *= 1 / temperature
    return logits


def truncate_logits(logits: Array, arrays: Arrays, options: SampleOptions) -> Array:
    """Applies top-k, then top-p over the remaining tokens, and min-p, with one sort."""
    xp, top_p = arrays.xp, options.top_p
    cutoff = xp.amax(logits, 1)[:, None] + (math.log(options.min_p) if options.min_p else -math.inf)
    if options.top_k or top_p:
        sorted_logits = arrays.sort_descending(logits)[:, : options.top_k]
        last_logits = sorted_logits[:, -1]
        if top_p and top_p < 1:
            cumulative_mass = xp.exp(sorted_logits - sorted_logits[:, :1]).cumsum(1)
            last_indices = (cumulative_mass < cumulative_mass[:, -1:] * top_p).sum(1)
            last_logits = arrays.select_columns(sorted_logits, last_indices)
        cutoff = xp.maximum(cutoff, last_logits[:, None])
    return xp.where(logits < cutoff, -math.inf, logits)


class SuppressAtStart(StatefulProcessor):
    """Suppresses the tokens of `mask` (vocab,) until each row has its minimum length. A token
    counts as 1, or as its entry in `token_lengths`."""

    def __init__(
        self,
        arrays: Arrays,
        mask: ArrayLike,
        min_lengths: ArrayLike,
        token_lengths: Ids | None = None,
    ) -> None:
        self.arrays, self.mask = arrays, arrays.to_device(np.array(mask, bool))
        self.token_lengths = None if token_lengths is None else arrays.to_device(token_lengths)
        self.remaining = arrays.to_device(np.array(min_lengths, int))

    def __call__(self, logits: Array) -> Array:
        if self.arrays.is_known_zero(is_too_short := self.remaining > 0):
            return logits
        return self.arrays.xp.where(is_too_short[:, None] & self.mask, -math.inf, logits)

    def update(self, step: Step) -> None:
        self.remaining -= 1 if self.token_lengths is None else self.token_lengths[step.tokens]

    def select(self, rows: Array) -> None:
        self.remaining = self.remaining[rows]
