"""The batches and the training step of a model of pairs.

The batches vary in shape, so the step is never a CUDA graph.
"""

import math

import numpy as np
import torch
from torch import Tensor

from charrnn.checkpoint.model_file import Model
from charrnn.config import Config
from charrnn.data import spans
from charrnn.data.token_sequence import TokenSequence
from charrnn.data.tokenizer import PAD, Ids
from charrnn.model.pair_codec import pad_sequences
from charrnn.model.seq2seq import Seq2Seq, shift_right
from charrnn.nn.seq2seq import Seq2SeqNetwork
from charrnn.training.dataloader import get_steps_per_epoch, get_targets_per_step
from charrnn.training.distributed import DistributedContext
from charrnn.training.losses import LossOutput
from charrnn.training.train_step import TrainStep

# Pairs are bucketed by source length to within 10%, and then sorted by total length with jitter,
# so that the batches differ in each epoch.
BUCKET_RATIO, LENGTH_JITTER = 1.1, 0.3
# In this fraction of the pairs, one copied token is replaced by an out-of-vocabulary id.
OUT_OF_VOCABULARY_FRACTION = 0.1
_MASK_POOL_SIZE = 1 << 20


class PairDataLoader:
    """A batch has pairs of similar lengths, with about `batch_size * window` tokens."""

    def __init__(self, text: TokenSequence, config: Config, vocab_size: int) -> None:
        self.text, self.config, self.vocab_size = text, config, vocab_size
        self.pair_spans = text.find_lines()
        self.delimiter_positions = text.find_sources(self.pair_spans)[:, 1]
        step_count = max(1, round(get_steps_per_epoch(config, len(text))))
        self.steps_per_epoch = min(len(self.pair_spans), step_count)
        self._epoch, self._batches = -1, list[Ids]()

    def get_batch(self, step: int) -> tuple[Ids, Ids]:
        """Returns the sources and the targets, each (time, batch) and padded with `PAD`."""
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._shuffle_batches(epoch)
        pair_indices = self._batches[index % len(self._batches)]
        starts, stops = self.pair_spans[pair_indices].T
        target_starts = self.delimiter_positions[pair_indices] + 1
        sources, targets = self._gather(starts, target_starts), self._gather(target_starts, stops)
        sources[sources == self.text.pair_delimiter] = self.text.line_end

        rng = np.random.default_rng([self.config.rng_seed, step, 1])
        tokens = sources[rng.integers(target_starts - 1 - starts), np.arange(len(pair_indices))]
        in_source, in_target = sources == tokens, targets == tokens
        is_copied = in_source.sum(0) == in_target.sum(0)
        is_replaced = is_copied & (rng.random(len(pair_indices)) < OUT_OF_VOCABULARY_FRACTION)
        sources[in_source & is_replaced] = targets[in_target & is_replaced] = self.vocab_size
        return sources, targets

    def _gather(self, starts: Ids, stops: Ids) -> Ids:
        positions = spans.list_positions(spans.from_bounds(starts, stops))
        return pad_sequences(self.text.ids[positions], stops - starts)

    def _shuffle_batches(self, epoch: int) -> list[Ids]:
        """Returns the indices of the pairs in each batch."""
        rng = np.random.default_rng([self.config.rng_seed, epoch])
        lengths = spans.get_lengths(self.pair_spans)
        buckets = np.log1p(self.delimiter_positions - self.pair_spans[:, 0]) // np.log(BUCKET_RATIO)
        order = np.lexsort((lengths * (1 + LENGTH_JITTER * rng.random(len(lengths))), buckets))
        offsets = lengths[order].cumsum()
        boundaries = np.arange(1, self.steps_per_epoch) * offsets[-1] / self.steps_per_epoch
        batches = np.split(order, offsets.searchsorted(boundaries, "right"))
        batches = [batch for batch in batches if len(batch)]
        return [batches[index] for index in rng.permutation(len(batches))]


class Seq2SeqStep(TrainStep):
    def __init__(self, model: Model, text: TokenSequence, distributed: DistributedContext) -> None:
        self.network = Seq2SeqNetwork(model.config, distributed.device)
        super().__init__(model, self.network, distributed)
        self.loader = PairDataLoader(text, self.config, model.pair_codec.vocab_size)
        self.seq2seq = Seq2Seq(model.config, model.pair_codec, self.network)
        if dropout := self.config.dropout:
            # Each mask is a slice of one pool, since drawing each would take a third of the step.
            is_kept = np.random.default_rng(self.config.rng_seed).random(_MASK_POOL_SIZE) >= dropout
            self.mask_pool = self.network.to_device(is_kept / (1 - dropout))
            self.network.dropout = self._apply_dropout

    def load_batch(self, step: int) -> None:
        sources, target_characters = self.loader.get_batch(step)
        targets, is_token_start = self.seq2seq.codec.merge_words(target_characters)
        # Rows with no targets are added until every rank has one.
        padding = ((0, 0), (0, max(0, self.distributed.size - sources.shape[1])))
        self.sources = np.pad(sources, padding, "edge")
        self.targets = np.pad(targets, padding, constant_values=PAD)
        self.character_count, self.token_count = len(is_token_start), int(is_token_start.sum())
        self.local_rows = self.distributed.shard(self.sources.shape[1])
        self.rng = np.random.default_rng([self.config.rng_seed, step, 2])

    def _apply_dropout(self, inputs: Tensor) -> Tensor:
        """`inputs` is (time, local batch, width). The mask covers the global batch."""
        shape = (self.sources.shape[1], len(inputs), inputs.shape[2])
        size, start = math.prod(shape), int(self.rng.integers(_MASK_POOL_SIZE))
        repeat_count = math.ceil((start + size) / _MASK_POOL_SIZE)
        pool = self.mask_pool.repeat(repeat_count) if repeat_count > 1 else self.mask_pool
        return inputs * pool[start : start + size].view(shape)[self.local_rows].swapaxes(0, 1)

    def _compute_gradients(self) -> None:
        self._load_weights()
        sources, targets = self.sources[:, self.local_rows], self.targets[:, self.local_rows]
        decoder_inputs = shift_right(targets, self.seq2seq.codec.end)
        logits, _ = self.seq2seq.decode(decoder_inputs, self.seq2seq.encode(sources))
        loss, nll, correct_count = self._compute_loss(logits, sources.T, targets.T)
        # The sums are divided by `targets_per_step`, which a batch of pairs has only roughly.
        per_token = get_targets_per_step(self.config) / self.token_count
        per_character = get_targets_per_step(self.config) / self.character_count
        self._backward(LossOutput(loss * per_token, nll * per_character, correct_count * per_token))

    def _compute_loss(self, logits: Tensor, sources: Ids, targets: Ids) -> LossOutput:
        """`logits` is (batch, time, vocab_size + source length). A target's probability sums over
        its vocabulary column and each of its positions in the source."""
        vocab_size, to_device = self.seq2seq.codec.vocab_size, self.network.to_device
        vocabulary_ids = np.broadcast_to(np.arange(vocab_size), (len(sources), vocab_size))
        column_ids, target_ids = to_device(np.hstack([vocabulary_ids, sources])), to_device(targets)
        target_mask = target_ids != PAD
        # Padding matches every column, and so costs nothing.
        is_match = (column_ids[:, None] == target_ids[..., None]) | ~target_mask[..., None]
        log_probs = logits.float().log_softmax(2)
        losses = nll = -torch.where(is_match, log_probs, -torch.inf).logsumexp(2) * target_mask
        if smoothing := self.config.label_smoothing:
            losses = nll.lerp(-log_probs[..., :vocab_size].mean(2) * target_mask, smoothing)
        predictions = log_probs.detach().argmax(2, keepdim=True)
        is_correct = is_match.gather(2, predictions)[..., 0] & target_mask
        return LossOutput(losses.sum(), nll.detach().sum(), is_correct.sum())
