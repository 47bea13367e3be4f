import numpy as np
import pytest
from harness import get_error_message, run_cli, run_json
from samples import PROSE

import charrnn
from charrnn.inference.engine import Engine


@pytest.fixture
def model(trained):
    return trained(bidirectional=True, steps=300, hidden="48")


@pytest.mark.parametrize(
    "gapped",
    [
        "The old king sees a br_wn fox.",
        "The o_d k_ng s_es a brown f_x.",
        "The old k___ sees a b__wn fox.",
        "_he old king sees a brown fox.",
        "The old king sees a brown fox.",
    ],
)
def test_gaps_are_restored(gapped, model):
    filled = charrnn.fill(model, gapped)
    assert filled.text == "The old king sees a brown fox."
    assert [gap.position for gap in filled.gaps] == [
        index for index, c in enumerate(gapped) if c == "_"
    ]


def test_fill_uses_right_context_and_fills_line_end(model):
    lines = "A dog sees the _iver\n\nA dog sees the _oon\nЖ_Ж\nA dog sees the moo_\n" + "_" * 99
    results = run_json("fill", "-m", model.path, stdin=lines)
    assert [results[i]["text"][15:] for i in (0, 1, 2, 4)] == ["river", "", "moon", "moon"]
    assert results[3]["text"][::2] == "ЖЖ" and "_" not in results[5]["text"]
    probs = [candidate["probability"] for candidate in results[0]["gaps"][0]["candidates"]]
    assert probs == sorted(probs, reverse=True) and 0.5 < sum(probs) <= 1.0001
    assert run_cli("fill", "-m", model.path, "--gap", "?", "her gar?en_").stdout == "her garden_\n"


def test_evaluate_reports_two_sided_loss(model):
    ids = model.tokenizer.encode(PROSE[:2000]).astype(int)[:, None]
    backend = Engine.create_for_scoring(model, "cpu").backend
    unchunked_loss = -np.mean(backend.score(ids, ids, backend.create_initial_state(1))[0])
    assert charrnn.evaluate(model, text=PROSE[:2000]).loss == pytest.approx(
        unchunked_loss, abs=0.005
    )
    assert "Two-sided" in run_cli("evaluate", "-m", model.path).stdout


@pytest.mark.parametrize(
    "words",
    [
        "sample",
        "score",
        "report -o x.html",
        "export -o x.onnx",
        "evaluate --bleu",
        "evaluate --dynamic",
    ],
)
def test_other_commands_reject_bidirectional_model(words, model):
    assert "bidirectional" in get_error_message(*words.split(), "-m", model.path)


def test_fill_rejects_unidirectional_model():
    assert "--bidirectional" in get_error_message("fill", "-m", "demo", "a_c")
