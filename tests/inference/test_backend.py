import numpy as np
import pytest
from harness import compute_reference_logits
from samples import CELLS
from torch import nn

from charrnn.checkpoint.model_file import Model, Results
from charrnn.data.corpus import CorpusInfo
from charrnn.data.tokenizer import PAD, Tokenizer
from charrnn.inference.backend import WindowedBackend
from charrnn.inference.cpu_backend import CpuBackend
from charrnn.inference.device import Workers
from charrnn.inference.engine import Engine
from charrnn.inference.torch_backend import TorchBackend
from charrnn.model.config import ModelConfig
from charrnn.nn.rnn import CharRNN


def create_random_model(rng, vocab_size, **settings):
    config = ModelConfig(
        vocab_size=vocab_size,
        hidden=tuple(rng.integers(1, 20, rng.integers(1, 4)).tolist()),
        **settings,
    )
    weights = {
        name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in config.shapes.items()
    }
    if config.ngrams:
        weights["ngrams.values"] = rng.integers(-127, 128, (config.table_rows, 5), np.int8)
        weights["ngrams.scales"] = rng.random(config.table_rows, np.float32) / 200
    tokenizer = Tokenizer("".join(map(chr, range(10, 9 + vocab_size))))
    return Model(config, tokenizer, weights, CorpusInfo(0, 0, ""), Results())


def create_backends(model):
    torch_backend = TorchBackend(CharRNN.from_model(model, "cpu"))
    return [CpuBackend(model), CpuBackend(model, "float32"), torch_backend]


def create_threaded_engine(model):
    backend = WindowedBackend.wrap_if_windowed(CpuBackend(model, "float32"), model.config)
    backend.min_batch = 4
    return Engine(model, backend, Workers(2))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("vocab_size", [2, 30, 700])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"state": "reset"},
        {"state": "reset", "labels": 3, "feature_width": 5},
        {"ngrams": (1,), "table_rows": 500_009, "feature_width": 5},
        {"ngrams": (2, 3, 10), "table_rows": 101, "feature_width": 5},
        {
            "ngrams": (4,),
            "label_ngrams": (1, 5),
            "labels": 3,
            "table_rows": 97,
            "feature_width": 5,
            "embedding": 4,
        },
    ],
)
def test_backends_match_reference_equations(cell, vocab_size, settings):
    rng = np.random.default_rng([CELLS.index(cell), vocab_size])
    model = create_random_model(rng, vocab_size, cell=cell, window=5, **settings)
    state, labels = model.config.state, rng.integers(model.config.labels + 1, size=19)
    ids = rng.integers(vocab_size, size=(12, 19))
    padding = rng.integers(12, size=19)
    texts = [ids[padding[row] :, row][-5 if state == "reset" else 0 :] for row in range(19)]
    expected = np.array(
        [compute_reference_logits(model, *pair)[-1] for pair in zip(texts, labels, strict=True)]
    )
    ids[np.arange(12)[:, None] < padding] = PAD
    targets = rng.integers(vocab_size, size=(1, 19))
    for backend in create_backends(model):
        backend = WindowedBackend.wrap_if_windowed(backend, model.config)
        _, midway_state = backend.forward(ids[:7], backend.create_initial_state(19, labels))
        np.testing.assert_allclose(backend.forward(ids[7:], midway_state)[0], expected, atol=1e-4)
        log_probs, is_correct, _ = backend.score(ids[7:], targets, midway_state)
        expected_nll = np.log(np.exp(expected).sum(1)) - expected[np.arange(19), targets[0]]
        np.testing.assert_allclose(-log_probs[0], expected_nll, atol=1e-4)
        assert (is_correct[0] == (expected.argmax(1) == targets[0])).all()
        state = midway_state
        for tokens in ids[7:]:  # a single token takes a separate code path
            logits, state = backend.forward(tokens[None], state)
        np.testing.assert_allclose(logits, expected, atol=1e-4)
    engine = create_threaded_engine(model)
    state = engine.backend.create_initial_state(19, labels)
    for tokens in ids:
        logits, state = engine.step(tokens, state)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("position", [0, 4, 8])
def test_bidirectional_logits_exclude_the_target_token(cell, position):
    rng = np.random.default_rng(5)
    model = create_random_model(rng, 12, cell=cell, bidirectional=True, state="reset")
    ids = np.repeat(rng.integers(1, 11, size=(9, 1)), 10, axis=1)
    ids[np.arange(9), np.arange(9)] += 1  # column i differs from the last column only in row i
    padded = np.pad(ids, ((2, 3), (0, 0)), constant_values=PAD)
    engines = [Engine(model, backend) for backend in create_backends(model)]
    results = [
        np.asarray(engine.compute_logits_at(inputs, position + offset))
        for engine in (*engines, create_threaded_engine(model))
        for inputs, offset in ((ids, 0), (padded, 2))
    ]
    for logits in results:
        np.testing.assert_allclose(logits, results[0], atol=1e-5)
        change = np.abs(logits - logits[-1]).max(1)
        assert change[position] < 1e-6
        assert all(
            change[neighbor] > 1e-4
            for neighbor in (position - 1, position + 1)
            if 0 <= neighbor < 9
        )


@pytest.mark.parametrize("cell", CELLS)
def test_parameter_count_matches_torch(cell):
    model = create_random_model(np.random.default_rng(2), 85, cell=cell)
    network = CharRNN.from_model(model, "cpu")
    assert model.parameters == sum(p.numel() for p in network.parameters() if p.requires_grad)
    assert all(isinstance(layer.rnn, nn.RNNBase) for layer in network.layers)
    for layer in model.summarize_layers():
        formula = layer.formula.replace("d(", "*d*(").lstrip("*")
        assert eval(formula, {"k": layer.inputs, "d": layer.units}) == layer.weights
