"""Each update rule against its formula, in float64."""

import numpy as np
import pytest
import torch

from charrnn.config import Config
from charrnn.model.config import ModelConfig
from charrnn.training.optim import Optimizer, orthogonalize, unflatten_weights

MODEL = ModelConfig(hidden=(6, 5), vocab_size=7)
MATRICES = {"ahead.0.recurrent", "ahead.1.input", "ahead.1.recurrent"}


def run_optimizer(steps, gradient_size=1.0, **settings):
    """The optimiser after some random gradients, with each step's gradients and weights."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(MODEL.parameters, generator=generator)
    optimizer = Optimizer(Config(**{"clip": 0} | settings), MODEL, weights, torch.float32)
    gradients, history = [], [weights.double()]
    for step in range(steps):
        optimizer.gradient.normal_(generator=generator).mul_(gradient_size)
        gradients.append(unflatten_weights(optimizer.gradient.double(), MODEL.shapes))
        optimizer.set_step(step, 0.5)
        optimizer.step()
        history.append(weights.double())
    return optimizer, gradients, history


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_each_optimizer_converges_at_default_lr(optimizer, trained):
    assert trained(optimizer=optimizer).results.valid_loss < 1.0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(64, 16), (16, 64), (1, 1)])
def test_orthogonalize_approximates_polar_factor(shape, dtype):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    actual = orthogonalize(matrix.to(dtype)).float()
    assert torch.cosine_similarity(actual.flatten(), (u @ v).flatten(), 0) > 0.98
    assert not orthogonalize(torch.zeros(shape, dtype=dtype)).any()


@pytest.mark.parametrize("name", ["muon", "adamw", "sgd"])
def test_weight_decay_scales_only_hidden_matrices(name):
    _, _, history = run_optimizer(3, gradient_size=0, optimizer=name, lr=0.2, weight_decay=0.3)
    first, last = (unflatten_weights(history[index], MODEL.shapes) for index in (0, -1))
    for key in first:
        factor = (1 - 0.5 * 0.2 * 0.3) ** 3 if key in MATRICES else 1
        np.testing.assert_allclose(last[key], first[key] * factor, rtol=1e-5)


@pytest.mark.parametrize("key", sorted(MATRICES))
def test_muon_update_matches_normuon_with_nesterov_momentum(key):
    _, gradients, history = run_optimizer(4, lr=0.2)
    momentum = second = 0
    for step, gradient in enumerate(x[key].numpy() for x in gradients):
        momentum = 0.95 * momentum + 0.05 * gradient
        u, s, vt = np.linalg.svd(0.05 * gradient + 0.95 * momentum, full_matrices=False)
        s /= np.linalg.norm(s)
        scale = np.sqrt(1.02 * np.linalg.norm(s**2))
        s /= scale
        for a, b, c in ((5.6037, -13.8837, 9.7334), (2.1306, -1.5116, 0.402)):
            s = a * s + b * s**3 + c * s**5
        update = u * s * scale @ vt
        second = 0.95 * second + 0.05 * (update**2).mean(1, keepdims=True)
        update /= np.sqrt(second)
        update *= 0.1 * np.sqrt(len(update)) / np.linalg.norm(update)
        weight_change = unflatten_weights(history[step] - history[step + 1], MODEL.shapes)[key]
        np.testing.assert_allclose(weight_change, update, atol=1e-4)


def test_ema_has_shorter_span_during_warmup():
    optimizer, _, history = run_optimizer(260, average=0.9, optimizer="sgd")
    average = 0
    for count, weights in enumerate(history[1:], 1):
        fraction = 1 if count <= 20 else 20 / count if count < 200 else 0.1
        average = (1 - fraction) * average + fraction * weights
    np.testing.assert_allclose(optimizer.average, average, atol=1e-5)
