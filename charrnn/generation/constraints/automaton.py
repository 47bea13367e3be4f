"""Constraints as finite automata over a model's tokens, and the logits masks that follow one."""

import math
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from charrnn.data.tokenizer import UNKNOWN, Ids
from charrnn.generation.logits_processors import StatefulProcessor, Step
from charrnn.inference.backend import Arrays
from charrnn.model.state import Array

UNREACHABLE = 2**30
DEAD_STATE = 0


class Automaton(ABC):
    transitions: Ids
    """The next state, as (states, vocab)."""
    costs: Ids
    """Likewise, the minimum number of tokens to an accepting state, including this token."""
    is_accepting: NDArray[np.bool_]

    @abstractmethod
    def get_start_state(self, seed: str) -> int: ...

    def expand_state(self, state: int) -> None:  # noqa: B027
        """Fills in the rows of `state`, in an automaton that is built lazily."""

    def expand_states(self, states: Ids) -> None:  # noqa: B027
        """Does the same for a batch."""

    def accept(self, seed: str, tokens: Ids) -> bool:
        state = self.get_start_state(seed)
        for token in tokens.tolist():
            self.expand_state(state)
            state = self.transitions.item(state, token)
        return bool(self.is_accepting[state])


class AutomatonMask(StatefulProcessor):
    """Suppresses each token after which `automaton` could not accept within `length`, and `eos_id`
    in each state that does not accept."""

    def __init__(
        self,
        arrays: Arrays,
        automaton: Automaton,
        seeds: list[str],
        length: int,
        eos_id: int | None,
    ) -> None:
        self.arrays, self.automaton, self.eos_id = arrays, automaton, eos_id
        start_states = {seed: automaton.get_start_state(seed) for seed in set(seeds)}
        self.states: Ids = np.array([start_states[seed] for seed in seeds])
        self.remaining_length = min(length, UNREACHABLE - 1)

    def __call__(self, logits: Array) -> Array:
        logits[self.arrays.to_device(self._get_forbidden())] = -math.inf
        return logits

    def update(self, step: Step) -> None:
        self.states = self.automaton.transitions[self.states, self.arrays.to_host(step.tokens)]
        self.remaining_length -= 1

    def select(self, rows: Array) -> None:
        self.states = self.states[self.arrays.to_host(rows)]

    def _get_forbidden(self) -> NDArray[np.bool_]:
        self.automaton.expand_states(self.states)
        forbidden = self.automaton.costs.take(self.states, 0) > self.remaining_length
        if self.eos_id is not None:
            forbidden[:, self.eos_id] = ~self.automaton.is_accepting[self.states]
        return forbidden


class MatchEnd(AutomatonMask):
    """Gives running text an EOS token, which stands for all the tokens that leave the pattern.

    It uses the unknown token's column. If `masked`, it is allowed only in an accepting state.
    Otherwise the model's distribution is unchanged, and a mismatch ends early.
    """

    def __init__(
        self, arrays: Arrays, automaton: Automaton, seeds: list[str], length: int, masked: bool
    ) -> None:
        super().__init__(arrays, automaton, seeds, length, None)
        self.masked = masked

    def __call__(self, logits: Array) -> Array:
        logits = self.merge_forbidden(logits)
        if self.masked:
            is_mismatch = self.arrays.to_device(~self.automaton.is_accepting[self.states])
            logits[:, UNKNOWN][is_mismatch] = -math.inf
        return logits

    def merge_forbidden(self, logits: Array) -> Array:
        """Moves the probability of the forbidden tokens to the EOS token, in place."""
        forbidden = self._get_forbidden()
        forbidden_logits = np.where(forbidden, self.arrays.to_host(logits), -np.inf)
        logits[self.arrays.to_device(forbidden)] = -math.inf
        logits[:, UNKNOWN] = self.arrays.to_device(np.logaddexp.reduce(forbidden_logits, 1))
        return logits
