"""What charrnn is measured against. Each baseline prints one JSON object.

baselines.py transformer CORPUS   nanoGPT's published shapes and schedule for this device
baselines.py sampler              the ordinary PyTorch sampler: one nn.LSTM call a character
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Recipe(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    batch: int
    dropout: float
    steps: int


SMALL = Recipe(layers=4, heads=4, width=128, context=64, batch=12, dropout=0.0, steps=2000)
LARGE = Recipe(layers=6, heads=6, width=384, context=256, batch=64, dropout=0.2, steps=5000)
WARMUP_STEPS = 100
UNTIMED_STEPS = 5


class Layer(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        width = recipe.width
        self.heads = recipe.heads
        self.dropout = nn.Dropout(recipe.dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix_out = nn.Linear(width, width, bias=False)
        self.widen = nn.Linear(width, 4 * width, bias=False)
        self.widen_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        qkv = self.qkv(self.norms[0](hidden_states)).unflatten(-1, (3, self.heads, -1))
        dropout = self.dropout.p if self.training else 0.0
        mixed = F.scaled_dot_product_attention(
            *qkv.permute(2, 0, 3, 1, 4), dropout_p=dropout, is_causal=True
        )
        hidden_states = hidden_states + self.dropout(self.mix_out(mixed.transpose(1, 2).flatten(2)))
        return hidden_states + self.dropout(
            self.widen_out(F.gelu(self.widen(self.norms[1](hidden_states))))
        )


class Transformer(nn.Module):
    def __init__(self, recipe: Recipe, vocab_size: int) -> None:
        super().__init__()
        self.token_embedding = nn.Parameter(torch.empty(vocab_size, recipe.width))
        self.position_embedding = nn.Parameter(torch.empty(recipe.context, recipe.width))
        self.body = nn.Sequential(
            nn.Dropout(recipe.dropout),
            *(Layer(recipe) for _ in range(recipe.layers)),
            nn.LayerNorm(recipe.width, bias=False),
        )
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                shrink = math.sqrt(2 * recipe.layers) if "_out" in name else 1
                nn.init.normal_(weight, std=0.02 / shrink)

    def forward(self, windows: Tensor) -> Tensor:
        """Mean loss in nats of predicting each character of `windows` from those before it."""
        hidden = self.body(
            F.embedding(windows[:, :-1], self.token_embedding) + self.position_embedding
        )
        return F.cross_entropy(
            F.linear(hidden, self.token_embedding).flatten(0, 1), windows[:, 1:].flatten()
        )


def train_transformer(corpus: Path, steps: int | None, device: str) -> dict[str, object]:
    cuda = device == "cuda"
    recipe = LARGE if cuda else SMALL
    text = corpus.read_text(encoding="utf-8-sig")
    alphabet, ids = torch.tensor([ord(c) for c in text], device=device).unique(return_inverse=True)
    boundary = int(0.9 * len(ids))
    train = ids[:boundary].unfold(0, recipe.context + 1, 1)
    valid = ids[boundary:].unfold(0, recipe.context + 1, recipe.context)

    model = Transformer(recipe, len(alphabet)).to(device)
    compiled_model = torch.compile(model) if cuda else model
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=cuda or None)
    precision = torch.autocast(device, torch.bfloat16, enabled=cuda)

    steps = steps or recipe.steps
    seconds, curve = 0.0, []
    for step in range(1, steps + 1):
        if step == UNTIMED_STEPS + 1:
            if cuda:
                torch.cuda.synchronize()
            seconds = 0.0
        start_time = time.perf_counter()
        progress = max(0, step - WARMUP_STEPS) / (recipe.steps - WARMUP_STEPS)
        lr_multiplier = min(step / WARMUP_STEPS, 0.55 + 0.45 * math.cos(math.pi * progress))
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * lr_multiplier
        with precision:
            loss = compiled_model(train[torch.randint(len(train), (recipe.batch,), device=device)])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        checkpoint = step % 250 == 0
        if cuda and (checkpoint or step == steps):
            torch.cuda.synchronize()
        seconds += time.perf_counter() - start_time
        if checkpoint:
            model.eval()
            with torch.no_grad(), precision:
                total = sum(model(part).item() * len(part) for part in valid.split(64))
            model.train()
            curve.append((round(total / len(valid), 4), round(seconds, 1)))

    best_loss, seconds_to_best = min(curve, default=(None, None))
    return {
        "device": torch.cuda.get_device_name() if cuda else "cpu",
        "best_loss": best_loss,
        "seconds_to_best": seconds_to_best,
        "full_run_seconds": round(seconds / (steps - UNTIMED_STEPS) * recipe.steps, 1),
    }


@torch.inference_mode()
def time_sampler(
    hidden: int, layers: int, length: int, count: int, device: str
) -> dict[str, object]:
    vocab_size = 65
    embedding = nn.Embedding(vocab_size, hidden, device=device)
    stack = nn.LSTM(hidden, hidden, layers, device=device)
    head = nn.Linear(hidden, vocab_size, device=device)
    last, state, drawn = torch.zeros(1, count, dtype=torch.long, device=device), None, []
    for step in range(UNTIMED_STEPS + length):
        if step == UNTIMED_STEPS:
            start_time = time.perf_counter()
        output, state = stack(embedding(last), state)
        last = torch.multinomial((head(output[0]) / 0.8).softmax(-1), 1).T
        drawn.append(last.tolist())
    return {"characters_per_second": round(count * length / (time.perf_counter() - start_time))}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    train = commands.add_parser("transformer")
    train.add_argument("corpus", type=Path)
    train.add_argument("--steps", type=int, help="time this many and project the whole run")
    train.add_argument("--device", default="cpu")
    train.set_defaults(run=train_transformer)
    sample = commands.add_parser("sampler")
    for name, default in (("hidden", 192), ("layers", 2), ("length", 200), ("count", 1)):
        sample.add_argument(f"--{name}", type=int, default=default)
    sample.add_argument("--device", default="cpu")
    sample.set_defaults(run=time_sampler)
    arguments = vars(parser.parse_args())
    torch.manual_seed(0)
    print(json.dumps(arguments.pop("run")(**arguments)))


if __name__ == "__main__":
    main()
