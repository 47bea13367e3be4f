"""The language model's loss: cross-entropy, mixed with the copy head, over a full or sampled
softmax. N is the number of targets in the batch."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from charrnn.checkpoint.model_file import Model
from charrnn.config import Config
from charrnn.data.tokenizer import Ids
from charrnn.model.config import MIN_PROB, ModelConfig
from charrnn.nn.rnn import CharRNN
from charrnn.training.dataloader import Batch, DataLoader, get_targets_per_step

MIN_SAMPLED_VOCAB_SIZE = 3000  # below this vocab_size, the sample would be most of the vocabulary
SOFTMAX_SAMPLE_SIZE = 1200
_UNIGRAM_POWER = 0.6  # rare words are sampled more often than they occur
_MAX_COUNTED_TOKENS = 1 << 24


class LossOutput(NamedTuple):
    """Sums over the targets of a batch. Only `loss` is differentiated."""

    loss: Tensor
    nll: Tensor
    correct_count: Tensor


class CrossEntropyLoss:
    def __init__(self, config: Config, masked_target_probs: Tensor) -> None:
        """A masked target is replaced by the distribution `masked_target_probs`. With no loss
        there, the model would be overconfident inside random strings."""
        self.config, self.masked_target_probs = config, masked_target_probs
        self.has_masked_targets = bool(masked_target_probs.any())
        self.sampled_ids: Tensor | slice = slice(None)  # the token of each column of the logits

    def set_step(self, step: int, batch: Batch) -> None:
        """Receives the batch of all ranks. A CUDA graph does not replay this."""

    def __call__(self, network: CharRNN, hidden_states: Tensor, batch: Batch) -> LossOutput:
        scored = slice(-len(batch.targets), None)  # all positions, unless `last_only` is set
        hidden_states = hidden_states[scored].flatten(0, 1)  # (N, width)
        targets = batch.targets.flatten()  # (N,)
        log_probs = self._compute_logits(network, hidden_states, targets).log_softmax(1)
        losses = nll = F.nll_loss(log_probs, self._to_columns(targets), reduction="none")
        if self.config.label_smoothing:
            losses = nll.lerp(-log_probs.mean(1), self.config.label_smoothing)
        if network.copy and batch.matches is not None:
            matches = batch.matches[scored].flatten(0, 1)  # (N, slots)
            candidates, slot_weights = network.copy(hidden_states, matches)
            # p(target) = (softmax(target) + copy_weight) / (1 + sum of all weights)
            copy_weight = (slot_weights * (candidates == targets[:, None])).sum(1)
            log_copy_weight = (copy_weight + MIN_PROB).log()
            log_copy_weight = log_copy_weight.masked_fill(copy_weight == 0, -math.inf)
            log_numerator = torch.logaddexp(-nll, log_copy_weight)
            # log p_mixture(target) - log p_softmax(target)
            copy_gain = nll + log_numerator - slot_weights.sum(1).log1p()
            # A fraction of the loss ignores the copy head, so that the layers stay good alone.
            losses = losses - (1 - self.config.plain_share) * copy_gain
            nll = nll - copy_gain
            with torch.no_grad():
                columns = self._to_columns(candidates)
                numerators = log_probs.exp().scatter_add_(1, columns, slot_weights)
                is_correct = log_numerator.exp() >= numerators.amax(1) * (1 - 1e-5)
        else:
            is_correct = -nll.detach() >= log_probs.detach().amax(1)  # argmax is slow
        if self.has_masked_targets:
            masked_losses = -(log_probs @ self.masked_target_probs[self.sampled_ids])
            losses = torch.where(batch.loss_mask.flatten(), losses, masked_losses)
        return LossOutput(losses.sum(), nll.detach().sum(), is_correct.sum())

    def _compute_logits(self, network: CharRNN, hidden_states: Tensor, targets: Tensor) -> Tensor:
        """Returns float32 logits, (N, columns). Here each token id is a column."""
        return network.compute_logits(hidden_states).float()

    def _to_columns(self, ids: Tensor) -> Tensor:
        return ids


class SampledSoftmax(CrossEntropyLoss):
    """For a large vocabulary on a CPU: the columns are the step's targets and a sample of the rest.

    Each sampled logit is corrected by the log of its probability of being in the sample.
    """

    def __init__(self, config: Config, masked_target_probs: Tensor, corpus_ids: Ids) -> None:
        super().__init__(config, masked_target_probs)
        stride = 1 + len(corpus_ids) // _MAX_COUNTED_TOKENS
        counts = np.bincount(corpus_ids[::stride], minlength=len(masked_target_probs)) + 0.5
        weights = counts**_UNIGRAM_POWER
        self.sample_probs = np.minimum(1, SOFTMAX_SAMPLE_SIZE * weights / weights.sum())
        non_target_probs = (1 - counts / counts.sum()) ** get_targets_per_step(config)
        absent_probs = (1 - self.sample_probs) * non_target_probs
        self.corrections = torch.from_numpy(-np.log1p(-absent_probs)).float()
        self.sampled_ids: Tensor

    def set_step(self, step: int, batch: Batch) -> None:
        rng = np.random.default_rng([self.config.rng_seed, step])
        is_sampled = rng.random(len(self.sample_probs)) < self.sample_probs
        is_sampled[np.asarray(batch.targets)] = True
        self.sampled_ids = torch.from_numpy(np.flatnonzero(is_sampled))
        # A token that is not in the sample maps to column 0.
        self.id_to_column = torch.from_numpy((is_sampled.cumsum() - 1) * is_sampled)

    def _compute_logits(self, network: CharRNN, hidden_states: Tensor, targets: Tensor) -> Tensor:
        head, ids = network.head, self.sampled_ids
        bias = head.bias[ids] + self.corrections[ids].to(hidden_states.dtype)
        logits = F.linear(hidden_states, F.embedding(ids, head.weight), bias).float()
        # A target is always in the sample, so it needs no correction.
        columns = self._to_columns(targets)[:, None]
        return logits.scatter_add_(1, columns, -self.corrections[targets, None])

    def _to_columns(self, ids: Tensor) -> Tensor:
        return self.id_to_column[ids]


def uses_sampled_softmax(model_config: ModelConfig, on_cpu: bool) -> bool:
    return on_cpu and model_config.tied and model_config.vocab_size >= MIN_SAMPLED_VOCAB_SIZE


def create_loss(config: Config, model: Model, loader: DataLoader, device: str) -> CrossEntropyLoss:
    masked_target_probs = torch.from_numpy(loader.random_probs).to(device)
    if uses_sampled_softmax(model.config, device == "cpu"):
        return SampledSoftmax(config, masked_target_probs, loader.text.ids)
    return CrossEntropyLoss(config, masked_target_probs)
