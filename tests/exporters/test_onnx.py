import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from harness import compute_reference_logits
from samples import CELLS, LABELLED, PROSE, WITH_TABLE

import charrnn
from charrnn.nn.rnn import CharRNN


@pytest.mark.parametrize(
    ("cell", "extra_characters"), [*((cell, 0) for cell in CELLS), ("lstm", 400), ("gru", 400)]
)
def test_logits_and_state_match_reference(cell, extra_characters, trained):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + extra_characters))) + PROSE
    model = trained(text, cell=cell, hidden="12,9,7", steps=20)
    charrnn.export(model, Path("model.onnx"))
    onnx.checker.check_model("model.onnx", full_check=True)
    session = onnxruntime.InferenceSession("model.onnx")
    vocabulary = json.loads(session.get_modelmeta().custom_metadata_map["vocabulary"])
    ids = np.array([[vocabulary.index(c) for c in text] for text in ("The cat", "René se")])
    state = np.zeros((2, session.get_inputs()[1].shape[1]), np.float32)
    for symbols in ids.T:
        logits, state = session.run(None, {"symbol": symbols, "state": state})
    np.testing.assert_allclose(
        logits, [compute_reference_logits(model, row)[-1] for row in ids], atol=1e-4
    )
    network = CharRNN.from_model(model, "cpu")
    expected = torch.cat([*network(torch.tensor(ids.T), network.create_initial_state(2))[1]], 1)
    np.testing.assert_allclose(state[:, : expected.shape[1]], expected.detach(), atol=1e-4)
    assert str(Path(charrnn.__file__).parent).encode() not in Path("model.onnx").read_bytes()


def test_label_metadata_holds_initial_states(trained):
    model = trained(**LABELLED)
    session = onnxruntime.InferenceSession(charrnn.export(model, "model.onnx"))
    onnx.checker.check_model("model.onnx", full_check=True)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    state = np.array([metadata["labels"]["Russian"], metadata["labels"]["Greek"]], np.float32)
    ids = model.tokenizer.encode_prompt("kilomaribadozateni")
    for symbol in ids:
        logits, state = session.run(None, {"symbol": np.full(2, symbol, np.int64), "state": state})
    expected = [compute_reference_logits(model, ids, label)[-1] for label in (3, 1)]
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert metadata["vocabulary"][metadata["end"]] == "\n"


def assert_export_equals_predict(model, text, label=None):
    """Follows docs/formats.md, and compares the probabilities after `text`."""
    path = charrnn.export(model, "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert b"Exported by charrnn." in path.read_bytes()[:48]
    session = onnxruntime.InferenceSession(path)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    state += metadata["labels"].get(label, 0)
    ids = model.tokenizer.encode_prompt(text).astype(np.int64)
    for symbol in ids[-(metadata["window"] or 0) :, None]:
        logits, state = session.run(None, {"symbol": symbol, "state": state})
    probs = np.exp(logits[0]) / np.exp(logits[0]).sum()
    symbols = [
        None if index == metadata["end"] else x for index, x in enumerate(metadata["vocabulary"])
    ]
    candidates = charrnn.predict(model, text, top=0, label=label)
    expected = {x.character: x.probability for x in candidates}
    assert dict(zip(symbols[1:], probs[1:], strict=True)) == pytest.approx(expected, abs=1e-4)
    return symbols[probs.argmax()]


def test_export_of_demo_copies_a_name():
    text = "Zorblax met Quenthia. Then Zorblax smiled, and Quenthia waved at Zorbl"
    assert assert_export_equals_predict(charrnn.load("demo"), text) == "a"


@pytest.mark.parametrize(
    "settings",
    [
        WITH_TABLE,
        {"context": 0},
        {"context": 1},
        {"context": 25, "cell": "gru"},
        {"state": "reset"},
        {"words": True},
        {"lines": True, "context": 30},
        LABELLED | WITH_TABLE | {"context": 30},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_export_equals_predict(settings, trained):
    model = trained(**settings, steps=20)
    text = "the cat sees " * 4 + "a dog and aaaaaaaaaaaaaaaaaaaaaa the cat"
    assert_export_equals_predict(model, text, model.labels[-1] if model.labels else None)
