"""Scores are float32 unless int8 is requested. Only long samples use it by default."""

import dataclasses
import os
import random
import subprocess
import sys

import numpy as np
import pytest
from harness import compute_reference_losses, get_error_message, run_cli
from hypothesis import given
from hypothesis import strategies as st
from samples import CELLS, LABELLED, PAIRS, PROSE, WITH_TABLE

import charrnn
from charrnn.inference import engine
from charrnn.inference.onnx_runtime import CompiledFunction, quantize


@pytest.fixture
def force_long_job(monkeypatch):
    monkeypatch.setattr(engine, "_MIN_INT8_SECONDS", 0)


@given(st.integers(0, 2**32), st.integers(1, 70), st.sampled_from([1, 3, 40]))
def test_int8_matmul_is_exact_for_quantized_values(seed, width, rows):
    """Large neighbours of one sign would overflow the 16-bit sums of AVX2."""
    rng = np.random.default_rng(seed)
    weight = rng.normal(rng.choice([0, 9]), 1, (5, width)).astype(np.float32)
    weight[0] = 0
    x = rng.choice(np.float32([1, 1, -1, 0.3]), (rows, width))
    [actual] = CompiledFunction(lambda ops, x: [ops.linear(x, weight, bounded=True)], True)(x)
    values, scales = quantize(weight)
    rounded = values * scales[:, None]
    assert np.abs(rounded - weight).max() <= np.abs(weight).max() / 126
    np.testing.assert_allclose(actual, np.round(x * 127) / 127 @ rounded.T, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(
    "settings", [*({"cell": cell} for cell in CELLS), WITH_TABLE, {"state": "reset"}]
)
def test_evaluate_defaults_to_float32(settings, trained, force_long_job):
    model, text = trained(**settings), PROSE[:2500] + PROSE[:800][::-1]
    forced, exact, default = (
        charrnn.evaluate(model, text=text, precision=x).loss for x in ("int8", "float32", "auto")
    )
    assert exact == pytest.approx(compute_reference_losses(model, text).mean(), abs=2e-4)
    assert default == exact == pytest.approx(forced, abs=0.01)
    assert (abs(forced - exact) < 1e-7) == (settings.get("cell") == "rnn-relu")


def compute_bits_by_precision(model):
    """Returns the bits of one seeded sample in float32, by default and in int8."""
    return (
        [x.bits for x in charrnn.generate(model, precision=precision, rng_seed=0, length=600)]
        for precision in ("float32", "auto", "int8")
    )


def test_long_sample_defaults_to_int8(trained, force_long_job):
    exact, default, forced = compute_bits_by_precision(trained())
    assert default == forced != exact


def test_inaccurate_int8_falls_back_to_float32(trained, force_long_job):
    weights = {name: weight.copy() for name, weight in trained().weights.items()}
    # A dead unit with huge weights uses up the int8 range.
    weights["ahead.0.bias"][3 * 32] = -1e4
    weights["ahead.0.recurrent"][:, 0] = 300
    model = dataclasses.replace(trained(), weights=weights)
    exact, default, forced = compute_bits_by_precision(model)
    assert default == pytest.approx(exact, abs=1e-3) and default != pytest.approx(forced, abs=1e-3)


@pytest.mark.parametrize("settings", [{}, {"cell": "gru", "hidden": "21,13"}, WITH_TABLE, LABELLED])
def test_int8_score_is_independent_of_batch(settings, trained, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    model, rng = trained(**settings), random.Random(0)
    lines = [line[: rng.randrange(1, 80)] for line in PROSE.splitlines() * 2]
    batched_bits = [line.bits for line in charrnn.score(model, lines, precision="int8")]
    for index in range(0, 600, 75):
        [unbatched] = charrnn.score(model, [lines[index]], precision="int8")
        assert unbatched.bits == pytest.approx(batched_bits[index], rel=1e-6)
    exact = [line.bits for line in charrnn.score(model, lines)]
    assert batched_bits != exact and sum(batched_bits) == pytest.approx(sum(exact), rel=0.003)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"length": 99}, {"sentences": 20}])
def test_greedy_and_short_samples_use_float32(options, trained, force_long_job):
    chunks = (
        list(charrnn.generate(trained(), precision=x, rng_seed=1, **options))
        for x in ("auto", "float32")
    )
    assert next(chunks) == next(chunks)


def test_int8_sample_is_independent_of_other_prompts_and_threads(trained, monkeypatch):
    def draw_samples(prompts, threads, count):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        options = {"length": 100, "rng_seed": 1, "precision": "int8", "temperature": 1.2}
        return charrnn.samples(trained(**WITH_TABLE), prompts, count, **options)

    assert draw_samples(["The"], "1", 1) == draw_samples(["The", *["A dog sees"] * 300], "2", 1)[:1]
    texts = draw_samples(["The"], "1", 1100)
    assert texts == draw_samples(["The"], "3", 1100) and len(set(texts)) == 1100


def test_precision_option_is_applied_and_validated():
    lines = "the will to power\n"
    exact, quantized = (
        run_cli("score", "-m", "demo", *arguments, stdin=lines).stdout
        for arguments in ([], ["--precision=int8"])
    )
    assert exact != quantized and float(quantized.split()[0]) == pytest.approx(
        float(exact[:6]), abs=0.03
    )
    assert "float32" in get_error_message("sample", "-m", "demo", "--precision", "int4", status=2)
    with pytest.raises(charrnn.SettingError, match="int8"):
        charrnn.evaluate("demo", text="a", precision="half")


def test_compiling_writes_no_telemetry_and_leaves_onnx_importable(tmp_path):
    (home := tmp_path / "home").mkdir()
    env = {k: v for k, v in os.environ.items() if not k.startswith(("ORT_", "XDG_"))}
    code = """if True:
        import sys, charrnn
        charrnn.score("demo", ["a"], precision="int8")
        assert "onnxruntime" in sys.modules and "onnx" not in sys.modules
        import onnx
        model = onnx.load(charrnn.export("demo", "model.onnx"))
        onnx.checker.check_model(model)
        assert isinstance(model.graph.node[0], onnx.NodeProto)
    """
    subprocess.run([sys.executable, "-c", code], env=env | {"HOME": str(home)}, check=True)
    assert list(home.iterdir()) == []


def test_model_of_pairs_ignores_int8():
    model = charrnn.train(pairs=PAIRS, steps=3, hidden=8, useful_steps=10).model
    pairs = PAIRS[:4] * 300  # a full batch, so both jobs run in ONNX Runtime
    exact, requested = (
        [x.bits for x in charrnn.score(model, pairs, precision=precision)]
        for precision in ("float32", "int8")
    )
    assert requested == exact
