"""Baselines whose whole training step is one CUDA graph. Each prints one JSON object.

gpu_baselines.py lstm                      the throughput of a bare loop over nn.LSTM
gpu_baselines.py transformer TRAIN VALID   the loss of a transformer after a fixed time

The transformer has charrnn's n-gram embedding and copy head, and is trained with NorMuon, so that
the comparison is between the layers and between the training loops.
"""

import argparse
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from charrnn.model.config import ModelConfig
from charrnn.model.suffix_match import find_matches
from charrnn.nn.copy_head import CopyHead
from charrnn.nn.ngram_embedding import NgramHash, TrainableNgramEmbedding
from charrnn.training import sizing

LOSS_SCALE, LEARNING_RATE, WEIGHT_DECAY, PLAIN_SHARE = 1024.0, 0.02, 0.035, 0.3
HEAD_WIDTH, MAX_VOCAB_SIZE, TABLE_ROWS = 64, 256, 1_048_573
WARMUP_STEPS, CALIBRATION_STEPS = 30, 20


def read_clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def capture_step(take_step: Callable[[], None], device: str) -> Callable[[], None]:
    if device != "cuda":
        return take_step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            take_step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        take_step()
    return graph.replay


def time_steps(take_step: Callable[[], None], step_count: int, device: str) -> float:
    start_time = read_clock(device)
    for _ in range(step_count):
        take_step()
    return read_clock(device) - start_time


def time_lstm(width: int, window: int, batch_size: int, steps: int, device: str) -> dict:
    """Trains two layers on one batch of random tokens, in float16 with float32 master weights."""
    dtype, vocab_size = torch.float16 if device == "cuda" else torch.float32, 72
    layers = [nn.Linear(vocab_size, width), nn.LSTM(width, width, 2), nn.Linear(width, vocab_size)]
    embedding, lstm, head = network = nn.ModuleList(layers).to(device, dtype)
    parameters = list(network.parameters())
    masters = [parameter.detach().float().clone() for parameter in parameters]
    options = {"fused": True, "capturable": True} if device == "cuda" else {}
    optimizer = torch.optim.AdamW(masters, lr=1e-4, **options)
    tokens = torch.randint(vocab_size, (window + 1, batch_size), device=device)
    one_hot = F.one_hot(tokens[:-1], vocab_size).to(dtype)

    def take_step() -> None:
        logits = head(lstm(embedding(one_hot))[0]).float()
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten())
        gradients = torch.autograd.grad(loss * LOSS_SCALE, parameters)
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient.float()
        optimizer.step()
        with torch.no_grad():
            for parameter, master in zip(parameters, masters, strict=True):
                parameter.copy_(master)

    seconds = time_steps(capture_step(take_step, device), steps, device)
    return {"tokens_per_second": round(steps * window * batch_size / seconds)}


class Dataset:
    """A text on the device, with each token's matches and rows of the n-gram embedding.

    Each block of `block_size` tokens is matched separately.
    """

    def __init__(self, ids: np.ndarray, config: ModelConfig, block_size: int, device: str) -> None:
        self.ids = torch.from_numpy(ids).to(device).long()
        blocks = np.split(ids, range(block_size, len(ids), block_size))
        with ThreadPoolExecutor(8) as executor:
            results = executor.map(
                lambda x: find_matches(config, x, np.zeros(len(x), bool)), blocks
            )
        matches = np.concatenate(list(results))
        self.matches = torch.from_numpy(matches.astype(np.int16)).to(device)
        ngram_hash, rows = NgramHash(config).to(device), []
        history = self.ids.new_zeros(1, config.history)
        for chunk in self.ids.split(1 << 20):
            indices, history = ngram_hash(chunk[:, None], history, None, None)
            rows.append(indices[:, 0].int())
        self.ngram_rows = torch.cat(rows)


def normalize(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-5)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.projection = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)
        nn.init.zeros_(self.projection.weight)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` is (time, batch, width). `cos` and `sin` are the rotary position embedding."""
        q, k, v = self.qkv(normalize(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 1, 3, 0, 4)
        q, k = (y * cos + y.roll(HEAD_WIDTH // 2, -1) * sin for y in (normalize(q), normalize(k)))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.permute(2, 0, 1, 3).flatten(2))
        return x + self.down(F.gelu(self.up(normalize(x))))


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, device: str) -> None:
        super().__init__()
        width, half = config.hidden[0], HEAD_WIDTH // 2
        self.ngram_embedding = TrainableNgramEmbedding(config, device, 0.25, 2.5)
        self.embedding = nn.Linear(config.vocab_size, width, bias=False)
        self.ngram_projection = nn.Linear(config.feature_width, width, bias=False)
        self.blocks = nn.ModuleList(Block(width) for _ in config.hidden)
        self.head, self.copy = nn.Linear(width, config.vocab_size), CopyHead(config)
        nn.init.normal_(self.embedding.weight, std=0.3)
        nn.init.normal_(self.copy.kinds.weight, std=0.03)
        nn.init.constant_(self.copy.gate.bias, -3)
        angles = torch.arange(config.window)[:, None] * 1e4 ** -(torch.arange(half) / half)
        self.register_buffer("cos", angles.cos().repeat(1, 2))
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], 1))
        self.register_buffer("vocabulary", torch.arange(config.vocab_size))

    def forward(self, data: Dataset, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each target's negative log-likelihood, with the copy head and without it."""
        targets, dtype = data.ids[positions + 1], self.cos.dtype
        x = self.embedding((data.ids[positions][..., None] == self.vocabulary).to(dtype))
        features = self.ngram_embedding(data.ngram_rows[positions].long())
        x = x + self.ngram_projection(features.to(dtype))
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        x = 0.3 * normalize(x)
        logits = self.head(x).float().flatten(0, 1)
        plain = F.cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets)
        candidates, weights = self.copy(x, data.matches[positions].long())
        copy_weight = (weights * (candidates == targets[..., None])).sum(-1)
        return weights.sum(-1).log1p() - torch.logaddexp(-plain, (copy_weight + 1e-30).log()), plain


def orthogonalize(x: Tensor) -> Tensor:
    """Five Newton-Schulz iterations on a batch of matrices."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-20)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.float()


class ParameterGroup:
    """Parameters of one shape, updated as a batch: by Adam with `adam_factor`, or by NorMuon."""

    def __init__(self, parameters: list[Tensor], adam_factor: float | None) -> None:
        self.parameters, self.adam_factor = parameters, adam_factor
        self.initial_weights = torch.stack(parameters).detach().float()
        self.weights, self.mean, self.square = (self.initial_weights.clone() for _ in range(3))
        self.reset()

    def reset(self) -> None:
        self.weights.copy_(self.initial_weights)
        self.mean.zero_()
        self.square.zero_()
        self._load_weights()

    def update(self, lr: Tensor, step: Tensor) -> None:
        gradient = torch.stack([each.grad for each in self.parameters]).float().nan_to_num(0, 0, 0)
        if self.adam_factor:
            mean = self.mean.lerp_(gradient, 0.2) / (1 - 0.8**step)
            square = self.square.lerp_(gradient.square(), 0.01) / (1 - 0.99**step)
            self.weights -= self.adam_factor * lr * mean / (square.sqrt() + 1e-6)
        else:
            update = orthogonalize(gradient.lerp(self.mean.lerp_(gradient, 0.05), 0.95))
            row_squares = self.square[..., :1].lerp_(update.square().mean(2, keepdim=True), 0.05)
            update /= row_squares.sqrt() + 1e-12
            update *= lr * update.shape[1] ** 0.5 / (update.norm(dim=(1, 2), keepdim=True) + 1e-12)
            self.weights.mul_(1 - lr * WEIGHT_DECAY).sub_(update)
        self._load_weights()

    def _load_weights(self) -> None:
        for parameter, weight in zip(self.parameters, self.weights, strict=True):
            parameter.detach().copy_(weight)


def create_groups(network: Transformer) -> list[ParameterGroup]:
    matrices, groups = {}, []
    for name, parameter in network.named_parameters():
        if name.startswith("blocks."):
            matrices.setdefault(parameter.shape, []).append(parameter)
        elif name in ("head.weight", "copy.hidden.weight", "ngram_projection.weight"):
            factor = 0.5 * min(1, 256 / network.head.in_features)
            groups.append(ParameterGroup([parameter], factor))
        else:
            groups.append(ParameterGroup([parameter], 1.5 if name == "embedding.weight" else 0.5))
    return groups + [ParameterGroup(parameters, None) for parameters in matrices.values()]


def encode_texts(*paths: Path) -> list[np.ndarray]:
    """The first file's most frequent characters have their own ids, and the rest share id 0."""
    texts = [path.read_text(encoding="utf-8") for path in paths]
    codes = [np.frombuffer(text.encode("utf-32-le"), np.int32) for text in texts]
    counts = np.bincount(codes[0], minlength=0x110000)
    frequent = np.argsort(-counts)[: min(MAX_VOCAB_SIZE - 1, np.count_nonzero(counts))]
    lookup = np.zeros(len(counts), np.uint8)
    lookup[frequent] = np.arange(1, len(frequent) + 1)
    return [lookup[each] for each in codes]


@torch.no_grad()
def measure_loss(network: Transformer, data: Dataset) -> float:
    """The windows overlap by half, and each token is scored once."""
    window, size, total = len(network.cos), len(data.ids) - 1, 0.0
    offsets = torch.arange(window, device=data.ids.device)[:, None]
    for firsts in torch.arange(0, size, window // 2, device=data.ids.device).split(64):
        positions = (firsts - window // 2).clamp(min=0) + offsets
        is_scored = (positions >= firsts) & (positions < (firsts + window // 2).clamp(max=size))
        total += network(data, positions.clamp(max=size - 1))[0][is_scored].sum().item()
    return total / size


def train_transformer(
    paths: list[Path],
    seconds: float,
    layers: int,
    width: int,
    window: int,
    batch_size: int,
    device: str,
) -> dict:
    encoded_texts = encode_texts(*paths)
    config = ModelConfig(
        vocab_size=(int(encoded_texts[0].max()) + 8) // 8 * 8,
        hidden=(width,) * layers,
        window=window,
        ngrams=sizing.ORDERS,
        table_rows=TABLE_ROWS,
        feature_width=sizing.FEATURE_WIDTH,
        context=sizing.CONTEXT,
        match_lengths=sizing.MATCH_LENGTHS,
    )
    train = Dataset(encoded_texts[0], config, config.context, device)
    valid = Dataset(encoded_texts[1], config, len(encoded_texts[1]), device)
    dtype = torch.float16 if device == "cuda" else torch.float32
    network = Transformer(config, device).to(device, dtype)
    embedding, groups = network.ngram_embedding, create_groups(network)
    steps_per_epoch = (len(train.ids) - window) // (batch_size * window)
    starts = train.ids.new_zeros(steps_per_epoch, batch_size)
    offsets, epoch_step = torch.arange(window, device=device)[:, None], train.ids.new_zeros(1)
    step, total_steps = torch.zeros((), device=device), torch.full((), 1000.0, device=device)

    def start_epoch() -> None:
        order = torch.randperm(starts.numel(), device=device).view_as(starts)
        starts.copy_(order * window + int(torch.randint(window, ())))
        embedding.reset()

    def take_step() -> None:
        mixed, plain = network(train, starts.index_select(0, epoch_step) + offsets)
        (mixed.lerp(plain, PLAIN_SHARE).mean() * LOSS_SCALE).backward()
        with torch.no_grad():
            step.add_(1)
            epoch_step.add_(1).remainder_(steps_per_epoch)
            decay = ((1 - step / total_steps) / 0.7).clamp(0, 1)
            lr = LEARNING_RATE * torch.minimum(step / WARMUP_STEPS, decay)
            gradient = embedding.output.grad * (batch_size * window / LOSS_SCALE)
            embedding.update(embedding.indices, gradient.nan_to_num(0, 0, 0))
            for group in groups:
                group.update(lr, step)
        network.zero_grad()

    start_epoch()
    replay_step = capture_step(take_step, device)
    step_seconds = time_steps(replay_step, CALIBRATION_STEPS, device) / CALIBRATION_STEPS
    step_count = max(1, round(seconds / step_seconds))
    for group in groups:
        group.reset()
    step.zero_()
    epoch_step.zero_()
    total_steps.fill_(step_count)
    # Each epoch resets the n-gram embedding, so the partial epoch comes first.
    full_epochs, remainder = divmod(step_count, steps_per_epoch)
    elapsed_seconds = 0.0
    for count in [remainder] + [steps_per_epoch] * full_epochs:
        start_epoch()
        elapsed_seconds += time_steps(replay_step, count, device)
    embedding.values *= 0.92
    return {
        "loss": round(measure_loss(network, valid), 4),
        "seconds": round(elapsed_seconds, 1),
        "epochs": round(step_count / steps_per_epoch, 2),
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    lstm, transformer = commands.add_parser("lstm"), commands.add_parser("transformer")
    lstm.add_argument("--steps", type=int, default=500)
    lstm.set_defaults(run=time_lstm)
    transformer.add_argument("paths", nargs=2, type=Path)
    transformer.add_argument("--seconds", type=float, default=60)
    transformer.add_argument("--layers", type=int, default=4)
    transformer.set_defaults(run=train_transformer)
    for command, window, batch_size in ((lstm, 40, 256), (transformer, 512, 32)):
        command.add_argument("--width", type=int, default=512)
        command.add_argument("--window", type=int, default=window)
        command.add_argument("--batch-size", type=int, default=batch_size)
        command.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    arguments = vars(parser.parse_args())
    torch.manual_seed(0)
    print(json.dumps(arguments.pop("run")(**arguments)))


if __name__ == "__main__":
    main()
