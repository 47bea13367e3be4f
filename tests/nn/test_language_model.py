"""`Model.encode`, `Model.decode` and `Model.to_torch`, against `score`, which runs in NumPy."""

import contextlib
import copy
import math
import pickle

import numpy as np
import pytest
import torch
from harness import compute_reference_logits
from hypothesis import given
from hypothesis import strategies as st
from samples import LABELLED, MASKED_LOG, PAIRS_TSV, PROSE, WITH_TABLE, generate_log
from simulated_gpu import simulated_gpu
from torch import nn

import charrnn

LINE = "The cat sees the river. A dog sees the river. The cat sees the moon."
COPYING = {"context": 30, "steps": 20, **WITH_TABLE}
REAL_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
KINDS = {
    "lstm": ({}, LINE),
    "gru": ({"cell": "gru", "hidden": "12,8", "steps": 20}, LINE),
    "rnn": ({"cell": "rnn", "steps": 20}, LINE),
    "rnn-relu": ({"cell": "rnn-relu", "steps": 20}, LINE),
    "copy head": (COPYING, LINE),
    "reset": ({"state": "reset"}, LINE),
    "words": ({"words": True, **WITH_TABLE}, LINE),
    "items": ({"lines": True, **COPYING}, "bakobakobako"),
    "reset items": ({"lines": True, "state": "reset", "window": 4, "steps": 20}, "bakomira"),
    "labels": (LABELLED, "bakoini"),
    "labels and copy head": (LABELLED | COPYING, "bakobakoov"),
    "mask": (MASKED_LOG, generate_log(1, 1)[0]),
}


def encode_line(model, line):
    """Appends the end of an item, which `score` counts too."""
    return model.encode(line) + model.encode("") * model.tokenizer.has_items


def compute_bits(logits, ids):
    """Returns the cost of each token of `ids` (batch, time) after the first."""
    losses = nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none")
    return losses / math.log(2)


def get_expected_bits(model, line, **options):
    [score] = charrnn.score(model, [line], tokens=True, **options)
    return [token.bits for token in score.tokens]


@pytest.fixture(params=KINDS)
def model_and_line(request, trained):
    settings, line = KINDS[request.param]
    return trained(**settings), line


def test_logits_match_score(model_and_line):
    model, line = model_and_line
    ids = torch.tensor([encode_line(model, line)])
    logits, hidden_states, _ = model.to_torch()(ids)
    assert logits.shape == (*ids.shape, len(model.tokenizer))
    assert hidden_states.shape == (*ids.shape, model.config.hidden[-1])
    expected = get_expected_bits(model, line)
    assert compute_bits(logits, ids)[0].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("chunk_size", [1, 7])
def test_batch_in_several_calls_equals_each_row_in_one(model_and_line, chunk_size):
    model, line = model_and_line
    module, ids = model.to_torch(), torch.tensor(encode_line(model, line) * 3)
    batch, state, outputs = torch.stack([ids, ids.roll(3)]), None, []
    for chunk in batch.split(chunk_size, 1):
        module(chunk.flip(0), state)  # must not modify the state
        *output, state = module(chunk, state)
        outputs.append(output)
    for row, row_ids in enumerate(batch):
        actual = [torch.cat(parts, 1)[row, None] for parts in zip(*outputs, strict=True)]
        torch.testing.assert_close(actual, module(row_ids[None])[:2], atol=1e-4, rtol=1e-4)


def test_gradients_reach_recurrent_layers(model_and_line):
    model, line = model_and_line
    module, ids = model.to_torch(), torch.tensor([encode_line(model, line)])
    compute_bits(module(ids).logits, ids).sum().backward()
    layers = [layer for layer in module.modules() if isinstance(layer, nn.RNNBase)]
    assert len(layers) == len(model.config.hidden)
    assert all(layer.weight_hh_l0.grad.any() and layer.weight_ih_l0.grad.any() for layer in layers)
    assert all(x.grad.isfinite().all() for x in module.parameters() if x.requires_grad)
    assert not any(layer.training for layer in module.modules())


@pytest.mark.parametrize("kind", ["items", "reset items", "labels", "labels and copy head"])
def test_start_token_begins_an_independent_item(kind, trained):
    model, items = trained(**KINDS[kind][0]), ["bakobako", "mi", "bakoini"]
    ids = torch.tensor([encode_line(model, "\n".join(items))])
    expected = [bits for item in items for bits in get_expected_bits(model, item)]
    actual = compute_bits(model.to_torch()(ids).logits, ids)[0]
    assert actual.tolist() == pytest.approx(expected, abs=1e-3)


def test_label_applies_to_its_row_and_stays_in_state(trained):
    model, labels = trained(**LABELLED), ["Greek", "Russian"]
    module, ids = model.to_torch(), torch.tensor([encode_line(model, "bakoov")] * 2)
    first = module(ids[:, :3], label=labels)
    logits = torch.cat([first.logits, module(ids[:, 3:], first.state).logits], 1)
    expected = [get_expected_bits(model, "bakoov", label=label) for label in labels]
    np.testing.assert_allclose(compute_bits(logits, ids).detach(), expected, atol=1e-3)
    torch.testing.assert_close(module(ids, label="Greek").logits[1], logits[0])


def test_demo_matches_reference_with_copy_head():
    model = charrnn.load("demo")
    ids = model.encode("Zorblax met Quill. Then Zorblax met")
    actual = model.to_torch()(torch.tensor([ids])).logits[0].detach()
    np.testing.assert_allclose(actual, compute_reference_logits(model, ids), atol=1e-3)
    assert abs(actual.numpy() - compute_reference_logits(model, ids, copying=False)).max() > 1


def test_bidirectional_logits_match_evaluate(trained):
    model = trained(bidirectional=True, steps=20)
    module, ids = model.to_torch(), torch.tensor([model.encode(LINE)[1:]])
    logits, _, state = module(ids)
    expected = charrnn.evaluate(model, text=LINE).loss
    assert nn.functional.cross_entropy(logits[0], ids[0]).item() == pytest.approx(expected, 1e-4)
    with pytest.raises(charrnn.SettingError, match=r"`state`.*bidirectional"):
        module(ids, state)


def test_state_can_be_detached_and_reordered(trained):
    model = trained(**LABELLED | COPYING)
    module, ids = model.to_torch(), torch.tensor([model.encode("bakoba"), model.encode("miraro")])
    state = module(ids[:, :4]).state.map(torch.detach).select([1, 1, 0])
    assert not any(part.requires_grad for part in state)
    expected = module(ids).logits[[1, 1, 0], 4:]
    torch.testing.assert_close(module(ids[[1, 1, 0], 4:], state).logits, expected)


@pytest.mark.parametrize("gpu", ["simulated", pytest.param("real", marks=REAL_GPU)])
def test_gpu_matches_score_and_has_gradients_in_eval_mode(model_and_line, gpu):
    model, line = model_and_line
    expected = get_expected_bits(model, line, device="cpu")
    with simulated_gpu() if gpu == "simulated" else contextlib.nullcontext():
        for module in (model.to_torch("cuda"), model.to_torch().to("cuda")):
            ids = torch.tensor([encode_line(model, line)]).to("cuda")
            first = module(ids[:, :3])
            logits = torch.cat([first.logits, module(ids[:, 3:], first.state).logits], 1)
            bits = compute_bits(logits, ids)[0]
            bits.sum().backward()
            assert bits.detach().cpu().tolist() == pytest.approx(expected, abs=0.02)
            assert module.network.layers[0].rnn.weight_hh_l0.grad.any()


def test_module_owns_its_weights(trained):
    model = trained(**COPYING)
    weights, ids = copy.deepcopy(model.weights), torch.tensor([model.encode(LINE)])
    module = model.to_torch()
    expected = module(ids).logits
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)), model.to_torch().double()]
    for tensor in module.state_dict().values():
        tensor.zero_()
    np.testing.assert_equal(model.weights, weights)
    for other in [*copies, model.to_torch()]:
        torch.testing.assert_close(other(ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_device_is_interpreted_by_torch(trained):
    assert trained().to_torch(torch.device("cpu")).network.head.bias.is_cpu
    with pytest.raises(RuntimeError, match=r"device.*gpu"):
        trained().to_torch("gpu")


def test_pairs_are_refused(trained):
    model = trained(PAIRS_TSV, source_column="given", target_column="tidy", steps=1)
    with pytest.raises(charrnn.CharrnnError, match=r"to_torch.*translate"):
        model.to_torch()


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda module, ids: module(ids[0]), r"\(batch, time\), got torch.int64 of shape \(3,\)"),
        (lambda module, ids: module(ids[:, :0]), r"shape \(2, 0\)"),
        (lambda module, ids: module(ids.float()), "float32"),
        (lambda module, ids: module(ids.tolist()), "Tensor, got list"),
        (lambda module, ids: module(-ids), r"expected 0 to \d+, got -1"),
        (lambda module, ids: module(ids * 999), "got 999"),
        (lambda module, ids: module(ids[:1], module(ids).state), "expected 2 rows, got 1"),
        (lambda module, ids: module(ids, module(ids)), "`state`: expected a State, got Lang"),
        (lambda module, ids: module(ids, label="Welsh"), "no label 'Welsh'"),
        (lambda module, ids: module(ids, label=["Greek"]), "expected 2 labels, got 1"),
        (lambda module, ids: module(ids, label=["Greek", None]), "`label`.*str"),
        (lambda module, ids: module(ids, module(ids).state, "Greek"), "`label`.*`state`"),
    ],
)
def test_invalid_input_is_named(call, expected, trained):
    with pytest.raises(charrnn.SettingError, match=expected):
        call(trained(**LABELLED).to_torch(), torch.ones(2, 3, dtype=torch.int64))


@given(st.text(sorted(set(PROSE))))
def test_decode_inverts_encode(trained, text):
    model = trained()
    ids = model.encode(text)
    assert ids == [model.tokenizer.characters.index(x) + 1 for x in "\n" + text]
    for container in (list, iter, np.array, torch.tensor):
        assert model.decode(container(ids)) == text


def test_encode_normalises_masks_and_marks_unknown_tokens(trained):
    for model, text, expected in (
        (trained(), "cafe\u0301\r\nЖ", "café\n\ufffd"),
        (trained(**KINDS["words"][0]), "The cat sees Bob.\nA dog", "The cat sees \ufffd.\nA dog"),
        (trained(**MASKED_LOG), "10:11:12 ann id=f00", "\ufffc ann id=\ufffc"),
    ):
        assert model.decode(model.encode(text)) == expected
        assert model.decode([]) == ""


@pytest.mark.parametrize("ids", [[-1], [9999], [1.5], [[1, 2]], "text", torch.ones(1, 2).long()])
def test_decode_rejects_invalid_ids(ids, trained):
    with pytest.raises(charrnn.SettingError, match="`ids`"):
        trained().decode(ids)
