"""Dynamic evaluation: a copy of the model takes a gradient step on each window after scoring it."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from charrnn.checkpoint.model_file import Model
from charrnn.data.corpus import Passage
from charrnn.data.tokenizer import PAD, UNKNOWN, Ids
from charrnn.evaluation.passages import get_context, score_passages, split_passage
from charrnn.inference.backend import Backend, CorrectMask, Matches, WindowedBackend
from charrnn.inference.device import choose_learning_device
from charrnn.inference.engine import Engine
from charrnn.inference.scoring import Scores, Totals
from charrnn.inference.torch_backend import TorchBackend, enable_autograd, use_true_float32
from charrnn.model.ops import Floats
from charrnn.model.state import Array, State
from charrnn.model.suffix_match import find_matches
from charrnn.nn.ngram_embedding import QuantizedNgramEmbedding, TrainableNgramEmbedding
from charrnn.nn.rnn import CharRNN

INTERPOLATION_WEIGHTS = np.array([0, 0.25, 0.5, 0.75, 1])
WINDOW = 128  # tokens per gradient step; 64 gives the same loss and takes 30% longer
LR, WARMUP_STEPS, RMSPROP_ALPHA = 1.5e-3, 10, 0.999
WEIGHT_DECAY = 2e-3  # toward the trained weights, so that old text is forgotten
NGRAM_LR, NGRAM_INITIAL_ACCUMULATOR = 0.15, 1.0


def score_dynamically(
    engine: Engine, passages: Iterable[Passage], label_id: int, device: str, character_count: int
) -> Totals:
    """Interpolates each token's probability between the static `engine` and the dynamic copy.

    It uses the best of `INTERPOLATION_WEIGHTS`. One is 0, so the static loss is an upper bound.
    """
    model, weights = engine.model, INTERPOLATION_WEIGHTS[:, None]
    static_passages, dynamic_passages = itertools.tee(passages)
    static_scores = score_passages(engine, static_passages, label_id)
    static_log_probs = itertools.chain.from_iterable(x.log_probs for x in static_scores)
    totals, nlls = Totals(), np.zeros(len(weights))
    with enable_autograd(), np.errstate(divide="ignore"):
        dynamic_backend = DynamicBackend(model, choose_learning_device(device, character_count))
        backend = WindowedBackend.wrap_if_windowed(dynamic_backend, model.config)
        for scores in _score_sequentially(model, backend, dynamic_passages, label_id):
            static = np.fromiter(static_log_probs, np.float64, len(scores.log_probs))
            mixed = np.logaddexp(np.log(1 - weights) + static, np.log(weights) + scores.log_probs)
            nlls -= mixed.sum(1)
            totals = Totals.sum([totals, scores.compute_totals()])
    return totals._replace(nll=float(nlls.min()))


def _score_sequentially(
    model: Model, backend: Backend, passages: Iterable[Passage], default_label_id: int
) -> Iterator[Scores]:
    """`Engine` scores the chunks of a text in parallel, which a learning back end cannot do."""
    config, tokenizer, previous_label_id = model.config, model.tokenizer, None
    for passage in passages:
        examples = split_passage(model, passage, default_label_id)
        for label_id, group in itertools.groupby(examples, lambda example: example[1]):
            if passage.context or label_id != previous_label_id:
                context = tokenizer.encode_prompt(get_context(model, passage))
                state = backend.create_initial_state(1, np.array([label_id]))
                if len(warmup_ids := context[-config.warmup_length - 1 : -1, None]):
                    _, state = backend.forward(warmup_ids, state)
            text = "".join(text + (tokenizer.eos_token or "") for text, _ in group)
            tokens = tokenizer.encode_many([text])
            targets, spelling = tokens.ids[1:-1], tokens.spelling[1:-1]
            ids, positions = np.append(context, targets), slice(len(context) - 1, -1)
            is_start = (ids == tokenizer.start) & tokenizer.has_items
            matches = find_matches(config, ids, is_start)[positions] if config.context else None
            log_probs, is_correct = np.zeros(len(targets), np.float32), np.zeros(len(targets), bool)
            for start in range(0, len(targets), backend.max_tokens):
                window = slice(start, start + backend.max_tokens), None  # (time, 1)
                window_matches = None if matches is None else matches[window]
                log_probs[window], is_correct[window], state = backend.score(
                    ids[positions][window], targets[window], state, window_matches
                )
            is_correct &= targets != UNKNOWN
            yield Scores(log_probs, spelling, is_correct, tokens.lengths, np.array([len(text)]))
            context, previous_label_id = ids[-config.context_length - 1 :], label_id


class DynamicBackend(TorchBackend):
    """Scores one text in order, and updates only its private copy of the weights."""

    def __init__(self, model: Model, device: str) -> None:
        super().__init__(CharRNN.from_model(model, device))
        self.network.train()  # cuDNN differentiates only in this mode
        self.max_batch, self.max_tokens = 1, WINDOW * model.config.reads_per_token
        self.eos_id = PAD if model.tokenizer.end is None else model.tokenizer.end
        self.weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        self.trained_weights = [weight.detach().clone() for weight in self.weights]
        self.mean_squares = [torch.zeros_like(weight) for weight in self.weights]
        self.step_count = 0
        self.ngram_embedding = None
        stored_embedding = getattr(self.network, "ngram_embedding", None)
        if isinstance(stored_embedding, QuantizedNgramEmbedding):
            self.ngram_embedding = TrainableNgramEmbedding(
                model.config, device, NGRAM_LR, NGRAM_INITIAL_ACCUMULATOR
            )
            self.ngram_embedding.reset(stored_embedding)
            del self.network.ngram_embedding  # torch replaces a submodule only with another
            self.network.ngram_embedding = self.ngram_embedding

    def score(
        self, ids: Array, targets: Ids, state: State, matches: Matches = None
    ) -> tuple[Floats, CorrectMask, State]:
        inputs, embedding = self.arrays.to_device(ids), self.ngram_embedding
        next_ids = torch.cat([inputs[1:], self.arrays.to_device(targets[-1:])])
        keep_mask = (inputs != PAD) & (next_ids != self.eos_id)
        with use_true_float32(self.device):
            hidden_states, state = self.network.forward(
                inputs.clamp(min=0), state, None if keep_mask.all() else keep_mask
            )
            log_probs, is_correct = self._compute_log_probs(hidden_states, targets, matches)
            leaves = [*self.weights, embedding.output] if embedding else self.weights
            gradients = torch.autograd.grad(-log_probs.sum() / WINDOW, leaves)
        self._apply_rmsprop(gradients[: len(self.weights)])
        if embedding:
            embedding.update(embedding.indices, gradients[-1] * WINDOW)
        return self.arrays.to_host(log_probs), is_correct, state.map(torch.Tensor.detach)

    @torch.no_grad()
    def _apply_rmsprop(self, gradients: tuple[torch.Tensor, ...]) -> None:
        """Epsilon grows with a tensor's mean RMS, to damp the updates of rarely used weights."""
        self.step_count += 1
        ema_weight = max(1 - RMSPROP_ALPHA, 1 / self.step_count)
        lr = LR * min(1, self.step_count / WARMUP_STEPS)
        for weight, trained_weight, mean_square, gradient in zip(
            self.weights, self.trained_weights, self.mean_squares, gradients, strict=True
        ):
            mean_square.mul_(1 - ema_weight).addcmul_(gradient, gradient, value=ema_weight)
            rms = mean_square.sqrt()
            weight.addcdiv_(gradient, rms.add_(0.1 * rms.mean() + 1e-8), value=-lr)
            weight.lerp_(trained_weight, WEIGHT_DECAY)
