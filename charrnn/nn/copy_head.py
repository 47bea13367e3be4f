"""The copy head: a mixture of the softmax and of the tokens that followed earlier suffix matches.

    p(token) is proportional to softmax(logits)[token] + sum of exp(gate[slot]) over the slots
    whose candidate is that token.

The matches are an input, each encoded as candidate * MATCH_KINDS + kind, or 0 for an empty slot.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from charrnn.model.config import COPY_WIDTH, MATCH_KINDS, MAX_GATE, MIN_PROB, ModelConfig


class CopyHead(nn.Module):
    slot_offsets: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        slot_count = config.match_slots
        self.kinds = nn.Embedding(slot_count * MATCH_KINDS, COPY_WIDTH)
        self.hidden = nn.Linear(config.hidden[-1], COPY_WIDTH)
        self.gate = nn.Linear(COPY_WIDTH, slot_count)
        self.register_buffer("slot_offsets", torch.arange(slot_count) * MATCH_KINDS)

    def forward(self, hidden_states: Tensor, matches: Tensor) -> tuple[Tensor, Tensor]:
        """(..., width), (..., slots) -> the candidates and their float32 weights, (..., slots)."""
        candidates = matches // MATCH_KINDS
        kind_indices = matches - candidates * MATCH_KINDS + self.slot_offsets
        features = (self.hidden(hidden_states) + self._embed_kinds(kind_indices)).relu()
        gates = self.gate(features).float().clamp(max=MAX_GATE)
        return candidates, gates.exp() * (matches > 0)

    def mix_logits(self, logits: Tensor, hidden_states: Tensor, matches: Tensor) -> Tensor:
        """Returns the mixture's logits, (..., vocab_size)."""
        candidates, weights = self(hidden_states, matches)
        probs = logits.softmax(-1, weights.dtype) + MIN_PROB
        return probs.scatter_add(-1, candidates, weights).log()

    def _embed_kinds(self, indices: Tensor) -> Tensor:
        """(..., slots) -> the sum of the embeddings, (..., COPY_WIDTH)."""
        weight = self.kinds.weight
        if torch.is_grad_enabled():  # a product has a far faster backward pass than a lookup
            multi_hot = weight.new_zeros(*indices.shape[:-1], len(weight)).scatter_(-1, indices, 1)
            return multi_hot @ weight
        sums = F.embedding_bag(indices.flatten(0, -2), weight, mode="sum")
        return sums.view(*indices.shape[:-1], COPY_WIDTH)
