"""The interface between the engine and a network, and the backends that wrap another."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import NDArray

from charrnn.checkpoint.model_file import Model
from charrnn.data.tokenizer import PAD, Ids
from charrnn.model.config import ModelConfig
from charrnn.model.ops import Floats, Ops
from charrnn.model.state import Array, State

CorrectMask = NDArray[np.bool_]
Matches = Array | None


class Arrays(Ops):
    """The decoder's operations whose APIs differ between NumPy and torch. These are NumPy's."""

    working_set = 1 << 22  # the maximum number of elements in one array

    def use_inference_mode(self) -> AbstractContextManager[None]:
        return nullcontext()

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return np.zeros(shape, np.float32)

    def create_range(self, size: int) -> Array:
        return np.arange(size)

    def is_known_zero(self, x: Array) -> bool:
        """For skipping work. A GPU returns False, because it would have to synchronise."""
        return not np.count_nonzero(x)

    def find_rows(self, mask: Array) -> Array:
        """Returns an index that includes the true rows. A GPU includes all, for the same reason."""
        return np.flatnonzero(mask) if len(mask) > 1 else slice(None)

    def uniform(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.random(shape, np.float32)

    def sort_descending(self, rows: Array) -> Array:
        return np.sort(rows)[:, ::-1]

    def select_columns(self, rows: Array, columns: Array) -> Array:
        return rows[np.arange(len(rows)), columns]

    def gather_log_probs(self, logits: Array, tokens: Array) -> Array:
        """May overwrite `logits`."""
        logits -= self.select_columns(logits, logits.argmax(1))[:, None]
        selected = self.select_columns(logits, tokens)
        return selected - np.log(np.einsum("ij->i", np.exp(logits, logits)))  # faster than sum


class Backend(ABC):
    """Runs a network on `ids` (time, batch). PAD before a row's text leaves its state at zero.

    `matches` (..., slots) are the copy head's, for each position that gets logits. With None, that
    head is skipped. `ids` and `matches` may be on the host or on the device.
    """

    arrays = Arrays()
    max_batch, max_tokens = 512, 4096  # in one call
    min_batch = 8  # below which a shard does not pay for its thread
    needs_all_logits = False  # whether the state depends on the logits at every position
    tolerance = 0.0  # the mean error that rounding may add to a token's log-probability

    @abstractmethod
    def create_initial_state(self, batch_size: int, labels: Ids | None = None) -> State: ...

    @abstractmethod
    def forward(
        self, ids: Array, state: State, position: int = -1, matches: Matches = None
    ) -> tuple[Array, State]:
        """Returns the logits (batch, vocab) at `position`, as a new array, and the next state."""

    def score(
        self, ids: Array, targets: Ids, state: State, matches: Matches = None
    ) -> tuple[Floats, CorrectMask, State]:
        """For the last `len(targets)` positions, returns each target's log-probability and whether
        it was the most probable token, both (time, batch), and the next state."""
        raise NotImplementedError


class WindowedBackend(Backend):
    """`--state reset`: every prediction reads exactly the last `window` tokens, from a zero state.
    Only the state's `window` changes."""

    def __init__(self, inner: Backend, window: int) -> None:
        self.inner, self.window, self.arrays = inner, window, inner.arrays
        self.max_tokens = max(1, inner.max_tokens // window)
        self.max_batch = min(inner.max_batch, self.max_tokens)
        self.tolerance = inner.tolerance

    @classmethod
    def wrap_if_windowed(cls, backend: Backend, config: ModelConfig) -> Backend:
        return cls(backend, config.window) if config.windowed else backend

    def create_initial_state(self, batch_size: int, labels: Ids | None = None) -> State:
        window = self.arrays.to_device(np.full((batch_size, self.window - 1), PAD))
        return self.inner.create_initial_state(batch_size, labels).replace(window=window)

    def forward(
        self, ids: Array, state: State, position: int = -1, matches: Matches = None
    ) -> tuple[Array, State]:
        windows, state = self._stack_windows(ids, state)
        return self.inner.forward(windows[:, position], state.replace(window=None))[0], state

    def score(
        self, ids: Array, targets: Ids, state: State, matches: Matches = None
    ) -> tuple[Floats, CorrectMask, State]:
        windows, state = self._stack_windows(ids, state)
        log_probs, is_correct, _ = self.inner.score(
            windows[:, -len(targets) :].reshape(self.window, -1),
            targets.reshape(1, -1),
            state.replace(window=None).select(np.arange(targets.size) % targets.shape[1]),
        )
        return log_probs.reshape(targets.shape), is_correct.reshape(targets.shape), state

    def _stack_windows(self, ids: Array, state: State) -> tuple[Array, State]:
        """Returns the window that ends at each position, (window, time, batch), and the state."""
        xp = self.arrays.xp
        text = xp.concatenate([state.window.T, self.arrays.to_device(ids)])
        windows = xp.stack([text[start : start + len(ids)] for start in range(self.window)])
        return windows, state.replace(window=text[len(ids) :].T)


class LabelMixtureBackend(Backend):
    """Next-token probabilities with the label unknown: each label's, weighted by its posterior.

    Each part of its state is (batch, labels, width). It reads one token a call, on the host.
    """

    needs_all_logits = True

    def __init__(self, inner: Backend, model: Model) -> None:
        self.inner, self.label_count = inner, len(model.labels)
        self.log_prior = np.log(model.label_priors)[:, None].repeat(len(model.tokenizer), 1)
        self.max_batch = max(1, inner.max_batch // self.label_count)

    def create_initial_state(self, batch_size: int, labels: Ids | None = None) -> State:
        label_ids = np.tile(np.arange(1, self.label_count + 1), batch_size)
        state = self.inner.create_initial_state(len(label_ids), label_ids)
        return self._group_rows(state, np.tile(self.log_prior, (batch_size, 1, 1)))

    def forward(
        self, ids: Array, state: State, position: int = -1, matches: Matches = None
    ) -> tuple[Array, State]:
        [tokens] = ids
        ids, joint = tokens.repeat(self.label_count)[None], state.label_log_probs
        state = state.replace(label_log_probs=None).map(lambda x: x.reshape(ids.size, x.shape[2]))
        matches = None if matches is None else matches.repeat(self.label_count, 0)
        logits, state = self.inner.forward(ids, state, -1, matches)
        logits = self.inner.arrays.to_host(logits).reshape(joint.shape).astype(np.float64)
        posterior = joint[np.arange(len(tokens)), :, tokens]  # (batch, labels)
        posterior -= np.logaddexp.reduce(posterior, 1, keepdims=True)
        joint = posterior[..., None] + logits - np.logaddexp.reduce(logits, 2, keepdims=True)
        joint[tokens == PAD] = self.log_prior
        return np.logaddexp.reduce(joint, 1).astype(np.float32), self._group_rows(state, joint)

    def _group_rows(self, state: State, joint: NDArray[np.float64]) -> State:
        state = state.map(lambda x: x.reshape(len(joint), self.label_count, x.shape[1]))
        return state.replace(label_log_probs=joint)
