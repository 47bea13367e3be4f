"""Hashed n-gram embeddings in torch: int8 for inference, and float32 for training.

Both sum the rows that `NgramHash` selects: (time, batch, orders) -> (time, batch, feature_width).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from charrnn.model import ngrams
from charrnn.model.config import ModelConfig

_CPU_CHUNK_ROWS = 1 << 13  # fits in the cache


class NgramHash(nn.Module):
    """Hashes the n-gram of each order that ends at each position to a row index."""

    token_weights: Tensor
    label_weights: Tensor
    offsets: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.row_count = config.table_rows
        for name, array in ngrams.Hash.from_config(config)._asdict().items():
            self.register_buffer(name, torch.from_numpy(array))

    def forward(
        self, ids: Tensor, history: Tensor, keep_mask: Tensor | None, labels: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the indices (time, batch, orders) and the next `history` (batch, max_order)."""
        max_order = history.shape[1]
        windows = _stack_windows(torch.cat([history.flip(1).T, ids + 1]), max_order)
        if keep_mask is None:
            history = windows[-1]
        else:  # a token counts only if the state has not been reset since it was read
            reset_counts = F.pad((~keep_mask).long().cumsum(0), (0, 0, max_order + 1, 0))
            segment_ids = _stack_windows(reset_counts[:-1], max_order)
            windows = windows * (segment_ids == segment_ids[..., :1])
            history = windows[-1] * keep_mask[-1, :, None]
        hashes = (windows[..., None] * self.token_weights).sum(2) + self.offsets
        if labels is not None:
            hashes = hashes + labels[..., None] * self.label_weights
        return hashes % self.row_count, history


def _stack_windows(sequence: Tensor, size: int) -> Tensor:
    """(size + time, batch) -> (time, batch, size): the latest entries, with the newest first."""
    return sequence[1:].unfold(0, size, 1).flip(2)


class QuantizedNgramEmbedding(nn.Module):
    """int8 values (rows, feature_width), with a float32 scale for each row."""

    values: Tensor
    scales: Tensor

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", values)
        self.register_buffer("scales", scales)

    def forward(self, indices: Tensor) -> Tensor:
        return (F.embedding(indices, self.values) * self.scales[indices][..., None]).sum(-2)


class TrainableNgramEmbedding:
    """Trained by sparse Adagrad. It is no `nn.Parameter`, so that autograd never builds a dense
    gradient: the caller differentiates with respect to `output`, and passes that to `update`."""

    def __init__(
        self, config: ModelConfig, device: str, lr: float, initial_accumulator: float
    ) -> None:
        self.lr, self.initial_accumulator = lr, initial_accumulator
        shape = (config.table_rows, config.feature_width)
        self.values = torch.zeros(shape, dtype=torch.float32, device=device)
        self.accumulators = self.values.new_full(shape[:1], initial_accumulator)
        self.indices = self.output = torch.empty(0)  # of the latest call

    def __call__(self, indices: Tensor) -> Tensor:
        if indices.device.type == "cpu":  # the fused kernel matters only there
            sums = F.embedding_bag(indices.flatten(0, 1), self.values, mode="sum")
        else:
            sums = F.embedding(indices.flatten(0, 1), self.values).sum(1)
        self.indices, self.output = indices, sums.unflatten(0, indices.shape[:2]).requires_grad_()
        return self.output

    def update(self, indices: Tensor, gradient: Tensor) -> None:
        """`gradient` (time, batch, feature_width) is that of the summed loss."""
        indices, gradient = indices.flatten(0, 1), gradient.flatten(0, 1)
        apply_sparse_adagrad(self.values, self.accumulators, indices, gradient, self.lr)

    def reset(self, source: QuantizedNgramEmbedding | None = None, inertia: float = 0.0) -> None:
        """Restarts from zeros or `source`. Each accumulator gains inertia * |row|^2."""
        self.accumulators.fill_(self.initial_accumulator)
        if source is None:
            self.values.zero_()
        else:
            self.values.copy_(source.values).mul_(source.scales.to(self.values.device)[:, None])
            self.accumulators.add_(self.values.norm(dim=1).square_(), alpha=inertia)


def apply_sparse_adagrad(
    weight: Tensor, accumulators: Tensor, indices: Tensor, gradient: Tensor, lr: float
) -> None:
    """Adagrad with one accumulator for each row of `weight` (rows, width).

    `gradient[i]` (width,) applies to every row in `indices[i]` (bag_size,).
    """
    squared_norms = gradient.square().sum(1, keepdim=True).expand(indices.shape)
    accumulators.index_add_(0, indices.flatten(), squared_norms.flatten())
    step_sizes = accumulators[indices].rsqrt_().mul_(-lr)
    updates = step_sizes[..., None] * gradient[:, None]  # (count, bag_size, width)
    weight.index_add_(0, indices.flatten(), updates.flatten(0, 1))


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int8 values, and a scale for each row."""
    values, scales = torch.empty_like(matrix, dtype=torch.int8), matrix.new_empty(len(matrix))
    chunk_size = _CPU_CHUNK_ROWS if matrix.device.type == "cpu" else len(matrix)
    for start in range(0, len(matrix), chunk_size):
        chunk = slice(start, start + chunk_size)
        torch.div(matrix[chunk].abs().amax(1), ngrams.LARGEST_VALUE, out=scales[chunk])
        values[chunk] = (matrix[chunk] / scales[chunk].clamp(min=1e-20)[:, None]).round_()
    return values, scales
