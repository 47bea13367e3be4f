import random
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import LABELLED, PROSE, SURNAMES

import charrnn
from charrnn.checkpoint import storage
from charrnn.model import linear_classifier

FAST_SETTINGS = {"steps": 1, "useful_steps": 9, "hidden": 8}


def mix_bits(value):
    value = value * 0x9E3779B97F4A7C15 % 2**64
    return (value ^ value >> 32) * 0x9E3779B97F4A7C15 % 2**64


def compute_reference_rows(text, rows):
    """By the formula in docs/formats.md."""
    text = "\0" + text.upper().casefold().replace("\n", " ") + "\0"
    words = re.findall(r"(?:[^\W_]|\ufffd)+|[^ ]", text)
    row_indices, split = set(), int(0.6 * rows)
    for symbols, max_order, first, count in ((text, 5, 0, split), (words, 2, split, rows - split)):
        for start in range(len(symbols)):
            value = 0
            for symbol in symbols[start : start + max_order]:
                if "\ufffd" in symbol:
                    break
                word_hash = sum(mix_bits(2**32 * i + ord(x)) for i, x in enumerate(symbol))
                value = mix_bits(value + (word_hash if symbols is words else ord(symbol)) + 1)
                row_indices.add(first + (value >> 32) * count // 2**32)
    return sorted(row_indices)


@given(st.lists(st.text("abAB1 ßİé李.,_\n\t\ufffd😀", max_size=12), min_size=1, max_size=4))
def test_bags_match_reference_in_any_batch(texts):
    [bags] = linear_classifier.extract_bags(texts, 100_003)
    actual = [x.tolist() for x in np.split(bags.rows, bags.starts[1:])]
    assert actual == [compute_reference_rows(text, 100_003) for text in texts]


def test_logits_match_stored_tensors(trained):
    model, texts = trained(**LABELLED), ["bakoini", "Kilo ov!", "s"] * 1000
    params = {name.removeprefix("linear."): x.astype(float) for name, x in model.tensors.items()}
    for text, logits in zip(texts[:3], model.linear.compute_logits(texts)[-3:], strict=True):
        rows = compute_reference_rows(text, len(params["idf"]))
        weights = params["idf"][rows] / np.linalg.norm(params["idf"][rows])
        expected = (
            params["output"] @ ((weights * params["scales"][rows]) @ params["values"][rows])
            + params["bias"]
        )
        np.testing.assert_allclose(logits, expected, atol=1e-5)
        np.testing.assert_equal(logits, model.linear.compute_logits([text])[0])


@pytest.mark.parametrize("settings", [{}, {"words": True}, {"mask": "KEY=\\w+"}])
def test_head_is_independent_of_secrets(settings):
    lines, rng = PROSE.splitlines(), random.Random(0)
    labels, heads = ["early" if line < "The" else "late" for line in lines], []
    for out in ("one", "other"):
        secret = "".join(rng.sample("0123456789abcdef", 16))
        items = [f"The cat KEY={secret} sees the moon.", *lines[1:]]
        result = charrnn.train(
            items=items, labels=labels, out=out, valid_fraction=0, **FAST_SETTINGS | settings
        )
        heads.append(charrnn.load(result.model).linear.tensors)
    np.testing.assert_equal(*heads)


def test_head_counts_toward_max_size():
    names, labels = zip(*SURNAMES, strict=True)
    path = charrnn.train(items=names, labels=labels, max_size="120KB", **FAST_SETTINGS).model
    assert path.stat().st_size <= 120_000 and charrnn.info(path)["linear_parameters"]


def test_mismatched_head_is_rejected(trained):
    model = trained(**LABELLED)
    for change in ({"linear.bias": np.zeros(2, "f4")}, {"linear.idf": np.zeros(1, "f4")}):
        storage.save_tensors(Path("bad"), "model", model.build_header(), model.tensors | change)
        with pytest.raises(charrnn.CharrnnError, match="damaged"):
            charrnn.load("bad")
