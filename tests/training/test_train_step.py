"""The training step, against reference implementations."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from harness import compute_reference_losses, make_dataloader, make_train_step
from samples import CELLS, PROSE
from torch import nn

import charrnn


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("state", ["carry", "reset"])
def test_each_cell_learns_periodic_sequence(cell, state, trained):
    model = trained("aab" * 700, cell=cell, state=state, context=0, useful_steps=120)
    assert model.results.valid_loss < 0.1
    assert (
        charrnn.sample(model, "aabaab", length=150, temperature=0, allow_loops=True) == "aab" * 50
    )


def test_carried_state_spans_more_than_one_window(trained):
    text = ("a" * 11 + "b") * 300
    carry, reset = (
        trained(text, state=s, window=10, steps=400, dropout=0, context=0, useful_steps=400)
        for s in ("carry", "reset")
    )
    assert reset.results.valid_loss > 2 * math.log(2) / 12 * 0.9  # ten a's leave it a coin toss
    assert carry.results.valid_loss < 0.03


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("extra", ["", "".join(map(chr, range(0x4E00, 0x4F90)))])
def test_steps_match_reference_pytorch(optimizer, extra, trained):
    model = trained(
        extra + PROSE,
        average=0,
        dropout=0,
        optimizer=optimizer,
        hidden="12",
        steps=1,
        lr=0.01,
        clip=0.1,
        weight_decay=0,
        embedding_decay=0,
        label_smoothing=0,
        learn_random_strings=True,
        context=0,
    )
    ids = model.tokenizer.encode(PROSE)
    train_step = make_train_step(model, ids)
    vocab_size, w = len(model.tokenizer), {k: torch.tensor(v) for k, v in model.weights.items()}
    lstm, head = nn.LSTM(vocab_size, 12), nn.Linear(12, vocab_size)
    pairs = {
        "ahead.0.table": (lstm.weight_ih_l0, 4),
        "ahead.0.recurrent": (lstm.weight_hh_l0, 1),
        "ahead.0.bias": (lstm.bias_ih_l0, 1),
        "head.weight": (head.weight, 2),
        "head.bias": (head.bias, 1),
    }
    w["ahead.0.table"] = w["ahead.0.table"].T
    for name, (parameter, _) in pairs.items():
        parameter.data.copy_(w[name])
    lstm.bias_hh_l0.requires_grad_(False).zero_()
    parameters = [parameter for parameter, _ in pairs.values()]
    groups = [{"params": [p], "lr": 0.01 * factor} for p, factor in pairs.values()]
    reference = torch.optim.SGD(parameters, 0.01)
    if optimizer == "adamw":
        reference = torch.optim.AdamW(groups, betas=(0.8, 0.999), weight_decay=0)
    state = None
    for step in range(4):
        train_step.step(step, 1.0)
        inputs, targets = map(
            torch.tensor, make_dataloader(ids, train_step.config).get_batch(step)[:2]
        )
        output, state = lstm(nn.functional.one_hot(inputs, vocab_size).float(), state)
        state = tuple(part.detach().index_fill(1, torch.tensor([step + 1]), 0) for part in state)
        reference.zero_grad()
        nn.functional.cross_entropy(head(output).flatten(0, 1), targets.flatten()).backward()
        nn.utils.clip_grad_norm_(parameters, 0.1)
        reference.step()
    for name, weight in train_step.get_ema_weights().items():
        expected = pairs[name][0].detach().numpy()
        np.testing.assert_allclose(weight, expected.T if "table" in name else expected, atol=2e-4)


def test_state_is_reset_between_items(trained):
    model = trained(lines=True, batch_size=1, dropout=0)
    items = ["bado", "kilemi", "za", "tomi"]
    train_step = make_train_step(model, model.tokenizer.encode("\n" + "\n".join(items) + "\n"))
    for step in range(2):
        train_step.step(step, 0.0)
    expected = sum(compute_reference_losses(model, item + "\n").sum() for item in items)
    assert train_step.totals[0].item() == pytest.approx(expected, rel=1e-4)


def test_dropout_zeroes_expected_fraction_and_preserves_mean(trained):
    model = trained(dropout=0.25, hidden="64,32", steps=1)
    train_step = make_train_step(model, model.tokenizer.encode(PROSE))
    train_step.step(0, 0.0)
    factors = torch.cat(train_step.dropout.get_output_masks(slice(None), torch.float32), 1)
    assert (factors == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert factors.mean() == pytest.approx(1, abs=0.04)


def test_get_ema_weights_returns_average(trained):
    model = trained(average=0.9)
    train_step = make_train_step(model, model.tokenizer.encode(PROSE))
    for step in range(30):
        train_step.step(step, 1.0)
    kept = torch.cat([weight.flatten() for weight in train_step.get_ema_weights().values()])
    assert torch.equal(kept, train_step.optimizer.average) and not torch.equal(
        kept, train_step.weights
    )


def test_weight_dropout_masks_forward_and_backward(trained):
    settings = {"weight_dropout": 0.3, "dropout": 0, "clip": 0, "optimizer": "sgd", "batch_size": 1}
    model = trained(steps=1, **settings)
    train_step = make_train_step(model, model.tokenizer.encode("\n" + PROSE))
    train_step.step(0, 0.0)
    dropped = (train_step.optimizer.parameter_states["ahead.0.recurrent"].gradient == 0).numpy()
    assert dropped.mean() == pytest.approx(0.3, abs=0.03)
    dropped_weights = {"ahead.0.recurrent": model.weights["ahead.0.recurrent"] * ~dropped / 0.7}
    expected = compute_reference_losses(
        replace(model, weights=model.weights | dropped_weights), PROSE[:10]
    )
    assert train_step.totals[0].item() == pytest.approx(expected.sum(), rel=1e-5)
