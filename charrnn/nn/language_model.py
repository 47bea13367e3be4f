"""The module that `Model.to_torch` returns: `CharRNN` behind a batch-first interface."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from charrnn.checkpoint.model_file import Model
from charrnn.config import convert
from charrnn.data.tokenizer import PAD
from charrnn.errors import SettingError
from charrnn.model.state import State
from charrnn.model.suffix_match import find_matches
from charrnn.nn.rnn import CharRNN


class LanguageModelOutput(NamedTuple):
    logits: Tensor
    """(batch, time, vocab_size), for the next token. A bidirectional model's are for the token at
    the same position."""
    hidden_states: Tensor
    """(batch, time, width): the input of the output head."""
    state: State


class LanguageModel(nn.Module):
    """Each row is run once for every label that it may have: all labels if the model has some and
    none is passed, and otherwise one. Each part of the state is (batch, those labels, ...)."""

    def __init__(self, model: Model, device: str) -> None:
        super().__init__()
        self.metadata = replace(model, weights={}, linear=None)
        self.network = CharRNN(model.config, device, portable=True)
        self.network.load({name: torch.tensor(array) for name, array in model.weights.items()})
        self.eval()

    def forward(
        self, ids: Tensor, state: State | None = None, label: str | Sequence[str] | None = None
    ) -> LanguageModelOutput:
        """Reads `ids` (batch, time) after the text of `state`, which is not modified.

        `label` is one label or one for each row, and a `state` keeps its own. Without one, the
        outputs are the mean over the labels, weighted by their posterior given the text so far.
        """
        self._validate(ids, state, label)
        # cuDNN differentiates only in training mode, which changes no output.
        self.network.train(self.training or (ids.is_cuda and torch.is_grad_enabled()))
        ids, config = ids.long(), self.network.config
        if config.bidirectional:
            hidden_states = self.network(ids.T, State([]))[0].transpose(0, 1)
            logits = self.network.compute_logits(hidden_states)
            return LanguageModelOutput(logits, hidden_states, State([]))

        state = state or self._create_initial_state(len(ids), label)
        label_count, previous_log_probs = state.window.shape[1], state.label_log_probs
        text = torch.cat([state.window[:, 0], ids], 1)
        state = state.replace(window=None, label_log_probs=None).map(lambda x: x.flatten(0, 1))
        hidden_states, state = self._run_layers(
            text.repeat_interleave(label_count, 0), ids.shape[1], state
        )
        # From here, the shapes are (batch, labels, time, ...).
        hidden_states = hidden_states.unflatten(0, (-1, label_count))
        state = state.map(lambda x: x.unflatten(0, (-1, label_count)))
        state.window = text[:, None, -config.context_length :].expand(-1, label_count, -1)
        matches = None
        if config.context:
            matches = self._find_matches(text, ids.shape[1]).expand(-1, label_count, -1, -1)
        logits = self.network.compute_logits(hidden_states, matches)
        if label_count == 1:
            return LanguageModelOutput(logits[:, 0], hidden_states[:, 0], state)

        log_probs = logits.log_softmax(-1)
        log_posterior = self._compute_log_posterior(ids, log_probs, previous_log_probs)[..., None]
        log_joint = log_posterior + log_probs
        state.label_log_probs = log_joint[:, :, -1]
        hidden_states = (log_posterior.exp() * hidden_states).sum(1)
        return LanguageModelOutput(log_joint.logsumexp(1), hidden_states, state)

    def _validate(self, ids: Tensor, state: State | None, label: object) -> None:
        config = self.network.config
        if not isinstance(ids, Tensor):
            raise SettingError(f"bad `ids`: expected a Tensor, got {type(ids).__name__}")
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
            raise SettingError(
                "bad `ids`: expected integers of a nonempty shape (batch, time), got"
                f" {ids.dtype} of shape {tuple(ids.shape)}"
            )
        self.metadata.require_token_ids([int(ids.min()), int(ids.max())])
        if state is None:
            return
        if not isinstance(state, State):
            raise SettingError(f"bad `state`: expected a State, got {type(state).__name__}")
        if config.bidirectional:
            raise SettingError("bad `state`: expected None, since the model is bidirectional")
        if label is not None:
            raise SettingError(f"bad `label`: expected None with a `state`, got {label!r:.40}")
        if len(state.window) != len(ids):
            raise SettingError(f"bad `ids`: expected {len(state.window)} rows, got {len(ids)}")

    def _create_initial_state(self, batch_size: int, label: str | Sequence[str] | None) -> State:
        if label is None:
            label_ids = [[*range(1, len(self.metadata.labels) + 1)] or [0]] * batch_size
        else:
            labels = [label] * batch_size if isinstance(label, str) else label
            label_ids = [[self.metadata.get_label_id(convert("`label`", x, str))] for x in labels]
        if len(label_ids) != batch_size:
            raise SettingError(f"bad `label`: expected {batch_size} labels, got {len(label_ids)}")
        label_tensor = torch.tensor(label_ids, device=self.network.head.bias.device)[..., None]
        state = self.network.create_initial_state(label_tensor.numel())
        state = state.map(lambda x: x.unflatten(0, (batch_size, -1)))
        label_part = label_tensor if self.metadata.labels else None
        return state.replace(label=label_part, window=label_tensor[..., :0])

    def _is_start(self, ids: Tensor) -> Tensor:
        """In a model of items, the start token begins a new text wherever it occurs."""
        return (ids == self.metadata.tokenizer.start) & self.metadata.tokenizer.has_items

    def _run_layers(self, text: Tensor, step_count: int, state: State) -> tuple[Tensor, State]:
        """Returns the hidden states (rows, step_count, width) of the last tokens of `text`."""
        config = self.network.config
        if not config.windowed:
            hidden_states, state = self._read(text[:, -step_count:], state)
            return hidden_states.transpose(0, 1), state
        windows = F.pad(text, (config.window - 1, 0), value=PAD).unfold(1, config.window, 1)
        initial_state = state.map(lambda x: x.repeat_interleave(step_count, 0))
        hidden_states, _ = self._read(windows[:, -step_count:].flatten(0, 1), initial_state)
        return hidden_states[-1].unflatten(0, (-1, step_count)), state

    def _read(self, ids: Tensor, state: State) -> tuple[Tensor, State]:
        """Runs the network on `ids` (rows, time), with a reset before each item and after PAD."""
        continues = ~self._is_start(ids)
        state = state.map(lambda x: x * continues[:, :1]).replace(label=state.label)
        keep_mask = (F.pad(continues[:, 1:], (0, 1), value=True) & (ids != PAD)).T
        result: tuple[Tensor, State] = self.network(
            ids.clamp(min=0).T, state, None if keep_mask.all() else keep_mask
        )
        return result

    def _find_matches(self, text: Tensor, step_count: int) -> Tensor:
        """Returns the copy head's input for the last tokens, (batch, 1, step_count, slots)."""
        ids, is_start = text.cpu().numpy(), self._is_start(text).cpu().numpy()
        is_new = np.zeros_like(is_start)
        is_start[:, 0] = is_new[:, -step_count:] = True
        matches = find_matches(self.network.config, ids.ravel(), is_start.ravel(), is_new.ravel())
        matches = matches.reshape(len(ids), 1, ids.shape[1], -1)[:, :, -step_count:]
        return torch.from_numpy(matches.astype(np.int64)).to(text.device)

    def _compute_log_posterior(
        self, ids: Tensor, log_probs: Tensor, previous_log_probs: Tensor | None
    ) -> Tensor:
        """Returns log p(label | the text up to each position), (batch, labels, time).

        `log_probs` is (batch, labels, time, vocab_size), and `previous_log_probs` is the state's.
        """
        log_prior = log_probs.new_tensor(np.log(self.metadata.label_priors))
        log_posterior, log_posteriors = log_prior.expand(len(ids), -1), []
        rows, is_start = torch.arange(len(ids), device=ids.device), self._is_start(ids)
        for step, step_log_probs in enumerate(log_probs.unbind(2)):
            if previous_log_probs is not None:
                log_posterior = previous_log_probs[rows, :, ids[:, step]].log_softmax(1)
            log_posterior = torch.where(is_start[:, step, None], log_prior, log_posterior)
            log_posteriors.append(log_posterior)
            previous_log_probs = log_posterior[..., None] + step_log_probs
        return torch.stack(log_posteriors, 2)
