"""The CUDA code paths, through the public API. Each test runs on a simulated GPU, and on a real one
under `-m cuda`.

To cover a new kind of model, add it to KINDS. To cover a new job, add it to
`run_inference_jobs`.
"""

import contextlib
import signal
import types
import weakref
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pytest
import torch
from harness import has_same_weights
from samples import LABELLED, NAMES, PAIRS, PHONES, PROSE, WITH_TABLE
from simulated_gpu import simulated_gpu
from torch.utils.flop_counter import FlopCounterMode

import charrnn
from charrnn.evaluation.calibration import get_calibration
from charrnn.generation.options import SampleOptions
from charrnn.inference import device as devices
from charrnn.inference import engine
from charrnn.inference.torch_backend import TorchArrays, use_true_float32
from charrnn.model.config import ModelConfig
from charrnn.nn.rnn import CharRNN
from charrnn.training import events, hardware, shards

LARGE_ALPHABET = "".join(map(chr, range(0x4E00, 0x4F40))) * 3 + PROSE
ITEMS, NO_TABLE = {"text": NAMES, "lines": True}, {"ngrams": "none"}
KINDS = {
    "lstm": NO_TABLE | {"hidden": "12,8", "weight_dropout": 0.1},
    "gru": {"cell": "gru", "optimizer": "adamw"},
    "rnn": {"cell": "rnn", "optimizer": "sgd", "lr": 0.5, "precision": "float32"},
    "rnn-relu": {"cell": "rnn-relu"},
    "table": WITH_TABLE,
    "no copy head": {"context": 0},
    "reset": {"state": "reset"},
    "last only": {"last_only": True},
    "items": ITEMS,
    "gru items": ITEMS | {"cell": "gru"} | WITH_TABLE,
    "rnn items": ITEMS | {"cell": "rnn"},
    "labels with a copy head": LABELLED | {"context": 20},
    "labels": LABELLED | WITH_TABLE,
    "words": {"words": True},
    "large alphabet": {"text": LARGE_ALPHABET} | NO_TABLE,
    "large alphabet with a table": {"text": LARGE_ALPHABET} | WITH_TABLE,
    "bidirectional": {"bidirectional": True},
    "bidirectional large alphabet": {"text": LARGE_ALPHABET, "bidirectional": True, "cell": "gru"},
}
SMALL = {"text": PROSE, "steps": 6, "hidden": 8, "batch_size": 8, "window": 5, "valid_size": 40}
SMALL |= {"dropout": 0.2, "average": 0.5, "valid_every": 2}
LINES = ["The cat", "kilo"]
REAL = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@dataclass
class Gpu:
    tolerance: float
    """Between the weights of two equal runs. Real kernels add in a varying order."""
    replays: int = 0


@pytest.fixture(params=["simulated", pytest.param("real", marks=REAL)])
def gpu(request):
    simulated = request.param == "simulated"
    context = Gpu(0.0 if simulated else 0.02)
    with (
        simulated_gpu() if simulated else contextlib.nullcontext(),
        pytest.MonkeyPatch.context() as patch,
    ):
        replay = torch.cuda.CUDAGraph.replay

        def replay_and_count(graph):
            context.replays += 1
            replay(graph)

        patch.setattr(torch.cuda.CUDAGraph, "replay", replay_and_count)
        patch.setattr(engine, "_engines", weakref.WeakKeyDictionary())  # no other test's GPU
        if simulated:
            patch.delenv("CUDA_VISIBLE_DEVICES")
            patch.setattr(devices, "_has_driver", lambda: True)
            patch.setattr(hardware, "measure_matmul_flops", lambda *_: hardware.LARGE_GPU_FLOPS)
        yield context


def train(out, device="cuda", **settings):
    """With this `useful_steps`, the schedule has one cycle."""
    return charrnn.train(out=out, device=device, useful_steps=10**6, **SMALL | settings)


def interrupt_midway(event):
    if isinstance(event, events.Validated) and event.step == 2:
        signal.raise_signal(signal.SIGINT)


def run_inference_jobs(model, device):
    """Returns the texts and the numbers from every job that the model supports."""
    numbers = [charrnn.evaluate(model, text="\n".join(LINES), device=device).loss]
    if model.config.bidirectional:
        filled = charrnn.fill(model, "Th_ cat", device=device)
        return [filled.text], numbers + [x.probability for x in filled.gaps[0].candidates]
    label = model.labels[0] if model.labels else None
    numbers.append(
        charrnn.evaluate(model, text="ki", label=label, dynamic=True, device=device).loss
    )
    numbers += [x.bpc for x in charrnn.score(model, LINES, device=device)]
    numbers += [x.probability for x in charrnn.predict(model, "ki", device=device)]
    if model.labels:
        for result in charrnn.classify(model, LINES, device=device):
            numbers += result.probabilities.values()
    options = {"length": 4, "match": "(?s).{1,40}"} if model.tokenizer.has_items else {"length": 4}
    options |= {"rng_seed": 0, "top_k": 9}
    return [x.text for x in charrnn.generate(model, seeds=LINES, device=device, **options)], numbers


@pytest.mark.parametrize("kind", KINDS)
def test_model_trains_resumes_samples_and_scores(kind, gpu, caplog):
    with pytest.raises(KeyboardInterrupt):
        train("replayed", on_event=interrupt_midway, **KINDS[kind])
    result = charrnn.train(out="replayed", resume=True, device="cuda")
    assert "eagerly" not in caplog.text and gpu.replays >= result.steps == SMALL["steps"]

    # A capture that fails at its end must be undone, and the eager step is the graph's reference.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "graph", fail_capture)
        train("eager", **KINDS[kind])
    assert "eagerly" in caplog.text
    ignored_weight = "ngrams.values" if gpu.tolerance else None  # int8, so it may differ by 1
    assert has_same_weights("replayed", "eager", gpu.tolerance, ignored_weight)

    model = charrnn.load("replayed")
    assert model.results.best_step == SMALL["steps"]  # so the resumed steps were compared too
    texts, numbers = run_inference_jobs(model, "cuda")
    cpu_texts, cpu_numbers = run_inference_jobs(model, "cpu")
    assert texts == cpu_texts and numbers == pytest.approx(cpu_numbers, rel=1e-4)


@pytest.mark.parametrize(("cell", "pairs"), [("lstm", PHONES), ("gru", PAIRS)])
def test_seq2seq_trains_resumes_translates_and_scores(cell, pairs, gpu):
    settings = {"text": None, "pairs": pairs, "hidden": "8,8", "cell": cell, "window": None}
    with pytest.raises(KeyboardInterrupt):
        train("resumed", on_event=interrupt_midway, **settings)
    charrnn.train(out="resumed", resume=True, device="cuda")
    train("whole", **settings)
    assert has_same_weights("resumed", "whole", gpu.tolerance)
    cuda, cpu = (
        [x.bits for x in charrnn.score("whole", pairs[:3], device=device)]
        + [x.probability for x in charrnn.translate("whole", ["ka, lø"], device=device)]
        for device in ("cuda", "cpu")
    )
    assert cuda == pytest.approx(cpu, rel=1e-4)


@contextlib.contextmanager
def fail_capture(*args, **kwargs):
    yield
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("kind", ["table", "labels with a copy head", "bidirectional"])
def test_corpus_too_large_for_gpu_trains_like_resident_corpus(kind, gpu, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_SIZE", 40)
    monkeypatch.setattr(shards, "SHARD_BYTES", 3000)
    settings = KINDS[kind] | ({"context": 40} if kind == "table" else {})
    train("resident", **settings)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (0, 80 << 30))
    train("prefetched", **settings)
    ignored_weight = "ngrams.values" if gpu.tolerance else None
    assert has_same_weights("resident", "prefetched", gpu.tolerance, ignored_weight)


def test_run_resumes_on_another_device(gpu):
    first = train("run", steps=5, **WITH_TABLE)
    second = charrnn.train(out="run", resume=True, steps=12, device="cpu")
    third = charrnn.train(out="run", resume=True, steps=20, device="cuda")
    assert first.valid_loss > second.valid_loss > third.valid_loss


@pytest.mark.parametrize("fine_tuning", [False, True])
def test_short_list_loss_matches_cpu(fine_tuning, gpu):
    settings = SMALL | ITEMS | {"text": "\n".join(NAMES.split()[::20]), "precision": "float32"}
    settings |= {"init_from": train("base", "cpu", **ITEMS).model} if fine_tuning else {}
    cpu, cuda = (
        charrnn.train(out=x, device=x, **settings | {"dropout": 0}) for x in ("cpu", "cuda")
    )
    assert cuda.valid_loss == pytest.approx(cpu.valid_loss, abs=0.02)


def test_graph_is_captured_on_each_device(gpu, caplog):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    for device_index in (0, 1):
        train(f"run{device_index}", f"cuda:{device_index}")
    assert "eagerly" not in caplog.text and has_same_weights("run0", "run1", gpu.tolerance)
    model = charrnn.load("run0")
    assert run_inference_jobs(model, "cuda:1")[0] == run_inference_jobs(model, "cpu")[0]


@pytest.mark.parametrize("setting", ["highest", "high"])
def test_scores_ignore_and_restore_tf32_setting(setting, gpu):
    def score_bits(device):
        return [x.bits for x in charrnn.score("demo", PROSE.splitlines()[:2], device=device)]

    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(setting)
    try:
        assert score_bits("cuda") == pytest.approx(score_bits("cpu"), rel=1e-5)
        assert torch.get_float32_matmul_precision() == setting and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision(before)


def test_tf32_is_disabled_if_submodule_shadows_cudnn_rnn_flags(monkeypatch):
    flags = torch.backends.cudnn.rnn
    monkeypatch.setattr(torch.backends.cudnn, "rnn", types.ModuleType("rnn"))
    with use_true_float32(torch.device("cuda")):
        assert flags.fp32_precision == "ieee"
    assert flags.fp32_precision == "tf32"


def test_anomaly_percentiles_match_cpu(gpu):
    model = charrnn.load(train("run", **ITEMS, mask="[st]a", valid_size=5000).model)
    uncalibrated = replace(model, results=msgspec.structs.replace(model.results, calibration=None))
    stored = model.results.calibration.unlabelled
    measured = get_calibration(uncalibrated).unlabelled
    assert stored.anomaly_scores == pytest.approx(measured.anomaly_scores, abs=0.02)
    on_gpu, on_cpu = (charrnn.score(model, ["kisa", "ta#"], device=x) for x in ("cuda", "cpu"))
    assert [x.percentile for x in on_gpu] == pytest.approx([x.percentile for x in on_cpu], abs=1)
    assert on_gpu[1].worst.end == on_cpu[1].worst.end == 3


def test_seeded_sample_device_is_independent_of_prompt_count(gpu):
    def select_device(seeds, **options):
        request = SampleOptions(**options)
        selected_engine = engine.Engine.create_for_sampling(
            charrnn.load("demo"), request, 500, seeds
        )
        return "cuda" if isinstance(selected_engine.arrays, TorchArrays) else "cpu"

    assert [select_device(seeds) for seeds in (1, 8000)] == ["cpu", "cuda"]
    assert [select_device(seeds, rng_seed=1) for seeds in (1, 8000)] == ["cpu", "cpu"]
    assert [select_device(seeds, rng_seed=1, count=8000) for seeds in (1, 8000)] == ["cuda", "cuda"]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"top_k": 9, "top_p": 0.9, "min_p": 0.01},
        {"match": "[a-m ]*"},
        {"best": True, "count": 2, "length": 4},
    ],
    ids=str,
)
def test_sampled_text_matches_cpu(options, gpu):
    options = {"length": 40, "rng_seed": 0} | options
    cpu, cuda = (charrnn.samples("demo", LINES, device=x, **options) for x in ("cpu", "cuda"))
    assert cuda == cpu


def test_large_batch_is_sampled_without_copying_logits_to_host(gpu, monkeypatch):
    copied, to_host = [], TorchArrays.to_host
    monkeypatch.setattr(
        TorchArrays, "to_host", lambda *x: copied.append(x[1].numel()) or to_host(*x)
    )
    options = {"length": 1, "temperature": 1, "rng_seed": 0, "device": "cuda"}
    texts = charrnn.samples("demo", "the will t", 2000, **options)
    assert sum(copied) <= 3 * 2000
    [best] = charrnn.predict("demo", "the will t", top=1)
    assert np.mean(np.array(texts) == best.character) == pytest.approx(best.probability, abs=0.04)


def test_large_vocabulary_uses_lookup_on_gpu():
    config = ModelConfig(hidden=(512,), vocab_size=5000)
    network, ids = CharRNN(config, "meta"), torch.zeros(10, 8, dtype=torch.int64, device="meta")
    with FlopCounterMode(display=False) as counter:
        network.compute_logits(network(ids, network.create_initial_state(8))[0])
    assert counter.get_total_flops() == pytest.approx(80 * config.flops, rel=0.01)


def test_unusable_driver_logs_warning(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(devices, "_ROCM_DRIVER", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (devices.resolve_device("auto"), caplog.text) == ("cpu", "")  # it was hidden on purpose
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert devices.resolve_device("auto") == "cpu" and "sees no GPU" in caplog.text
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.resolve_device("mps") == "mps"


def capture_graph(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(2), "same device"),
        (lambda x: x + x.to("cuda:1"), "same device"),
        (lambda x: x.numpy(), "convert cuda:0"),
        (lambda x: capture_graph(x.sum().item), "capturing"),
        (lambda x: capture_graph(lambda: x[x > 0]), "capturing"),
        (lambda x: capture_graph(lambda: x.copy_(torch.ones(2))), "capturing"),
        (lambda x: capture_graph(x.to("cuda:1").neg), "not on the stream"),
    ],
)
def test_simulation_raises_like_cuda_and_restores_torch(fault, message):
    before = dict(vars(torch.cuda)), torch.Generator, torch.nn.RNNBase.flatten_parameters
    with simulated_gpu():
        x, step = torch.ones(2, device="cuda"), 1
        graph = capture_graph(lambda: x.add_(step))
        step, start = 100, x[0].item()
        graph.replay()
        assert x[0].item() == start + 1
        with pytest.raises((RuntimeError, TypeError), match=message), torch.cuda.device(1):
            fault(x)
    assert before == (vars(torch.cuda), torch.Generator, torch.nn.RNNBase.flatten_parameters)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}, {"top_k": 5}], ids=str)
@pytest.mark.parametrize("context", [0, 65_536])
def test_sampling_reads_from_device_once_per_chunk(options, context, gpu, monkeypatch):
    demo = charrnn.load("demo")
    if not context:
        config = msgspec.structs.replace(demo.config, context=0, match_lengths=())
        weights = {name: x for name, x in demo.weights.items() if not name.startswith("copy.")}
        demo = replace(demo, config=config, weights=weights)
    options |= {"length": 48, "rng_seed": 0}
    expected, read_shapes, to_host = (
        charrnn.sample(demo, "It was", **options),
        [],
        TorchArrays.to_host,
    )
    monkeypatch.setattr(
        TorchArrays, "to_host", lambda *x: read_shapes.append(x[1].shape) or to_host(*x)
    )
    for name in ("item", "tolist", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, lambda _: pytest.fail("a synchronisation"))
    assert charrnn.sample(demo, "It was", device="cuda", **options) == expected
    assert sum(steps for steps, _ in read_shapes) == 2 * 48 and len(read_shapes) <= 4
