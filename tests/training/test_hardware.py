"""Device profiles and memory limits."""

from pathlib import Path

import pytest
import torch
from training_helpers import create_plan

import charrnn
from charrnn.model.config import ModelConfig
from charrnn.training import hardware
from charrnn.training.train_step import TrainStep


def test_out_of_memory_error_names_setting(book, monkeypatch):
    with pytest.raises(charrnn.CharrnnError, match="Lower `batch_size`"):
        charrnn.train(book, batch_size=1_000_000, window=4000)
    with pytest.raises(charrnn.CharrnnError, match="Lower `hidden`"):
        charrnn.train(book, hidden=[16_000] * 30)
    monkeypatch.setattr(TrainStep, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(charrnn.CharrnnError, match="out of memory. Lower `"):  # noqa: RUF043
        charrnn.train(book, steps=5)
    assert not list(Path("checkpoints").iterdir())


def test_gpu_speed_changes_default_plan_but_not_steps_budget():
    def fit(flops, **settings):
        profile, settings = hardware.scale_gpu_profile(flops), settings | {"ngrams": ()}
        return create_plan(settings, 10**7, 10**5, gpu=True, workers=1, profile=profile).config

    def count_flops(config):
        return config.steps * config.batch_size * ModelConfig.from_settings(config, 60).flops

    assert 16 < count_flops(fit(6e14)) / count_flops(fit(1e13)) < 64
    assert fit(6e14) == fit(6.5e14) and fit(6e14, steps=500) == fit(1e13, steps=500)
    assert hardware.measure_matmul_flops("cpu", torch.float32, 64) > 0


def test_memory_limit_includes_ancestor_cgroups(book, monkeypatch):
    for name, content in {
        "proc/self/cgroup": "0::/slurm/job\n4:memory:/docker\n3:cpu:/other\n",
        "sys/fs/cgroup/slurm/job/memory.max": "max\n",
        "sys/fs/cgroup/slurm/memory.max": "2000000\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "3000000\n",
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    limits = list(hardware.read_cgroup_limits(Path()))
    assert limits == [2_000_000, 3_000_000]
    monkeypatch.setattr(hardware, "read_cgroup_limits", lambda: limits)
    with pytest.raises(charrnn.CharrnnError, match="out of memory"):
        charrnn.train(book, hidden=256, steps=1)
