"""The choice of the compute dtype, and loss scaling."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from harness import make_train_step
from samples import CELLS, LABELLED, PROSE, WITH_TABLE

from charrnn.config import Config
from charrnn.model.config import ModelConfig
from charrnn.training import precision
from charrnn.training.precision import choose_compute_dtype

MODES = [{}, {"state": "reset"}, {"lines": True}, {"bidirectional": True}, WITH_TABLE, LABELLED]
EACH_CELL_AND_MODE = [
    *(("lstm", x) for x in MODES),
    *((x, y) for x in CELLS[1:] for y in MODES[::2]),
]


def run_steps(model):
    ids = model.tokenizer.encode(PROSE)
    train_step = make_train_step(model, ids, labels=1 + ids % 3 if model.labels else None)
    for step in range(6):
        train_step.step(step, 0.1 * (step + 1))
    return train_step


def replace_settings(model, **settings):
    return replace(model, settings=model.settings | settings)


@pytest.mark.parametrize("native", [False, True])
def test_cpu_uses_bfloat16_only_if_native_and_step_is_large(native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native}, False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    small, large = (Config(hidden=(width,), batch_size=128) for width in (32, 256))
    assert choose_compute_dtype(small, ModelConfig.from_settings(small, 60), "cpu") == torch.float32
    assert choose_compute_dtype(large, ModelConfig.from_settings(large, 60), "cpu") == (
        torch.bfloat16 if native else torch.float32
    )


@pytest.mark.parametrize(("cell", "mode"), EACH_CELL_AND_MODE)
@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_mixed_precision_loss_is_close_to_float32(cell, mode, name, trained, monkeypatch):
    model = trained(cell=cell, hidden="32,16", dropout=0.2, average=0.9, steps=8, **mode)
    exact = run_steps(model)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # few processors give it these
    mixed = run_steps(replace_settings(model, precision=name))
    assert mixed.network.head.weight.dtype == getattr(torch, name)
    assert mixed.totals[0].item() == pytest.approx(exact.totals[0].item(), rel=0.02)


def test_float16_overflow_halves_loss_scale_and_keeps_weights_finite(trained):
    train_step = make_train_step(
        replace_settings(trained(), precision="float16"), np.arange(99) % 9
    )
    train_step.optimizer.scaler.scale.fill_(2.0**20)
    train_step.weights.mul_(3)
    for step in range(12):
        train_step.step(step, 0.1)
    assert train_step.is_finite() and 1 < train_step.optimizer.scaler.scale < 2**19
    assert train_step.optimizer.momentum.any() and "loss_scale" in train_step.state_dict()


@pytest.mark.parametrize(
    ("capability", "cudnn", "lstm", "relu"),
    [
        ((6, 1), 91300, torch.float32, torch.float32),
        ((7, 5), 91300, torch.float16, torch.float32),
        ((9, 0), 91200, torch.float16, torch.float32),
        ((9, 0), 91900, torch.float16, torch.bfloat16),
    ],
)
def test_gpu_dtype_depends_on_capability_and_cudnn_version(
    capability, cudnn, lstm, relu, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: capability >= (8, 0))
    dtypes = [
        precision.choose_compute_dtype(
            Config(), ModelConfig(cell=x, hidden=(9,), vocab_size=60), "cuda:0"
        )
        for x in ("lstm", "rnn-relu")
    ]
    assert dtypes == [lstm, relu]
