"""Runs the pseudocode of docs/models.md, and compares it with the package's hashes."""

import re

import torch
from harness import ROOT

from charrnn.model import linear_classifier
from charrnn.model.config import ModelConfig
from charrnn.nn.ngram_embedding import NgramHash

FUNCTIONS = {}
for code in re.findall("```python\n(.*?)```", (ROOT / "docs/models.md").read_text("utf-8"), re.S):
    exec(code, FUNCTIONS)


def test_ngram_hash_matches_pseudocode():
    orders = {"ngrams": (2, 8), "label_ngrams": (3,), "table_rows": 10_007, "feature_width": 4}
    config, ids = ModelConfig(vocab_size=99, hidden=(4,), labels=2, **orders), [7, 0, 98, 41, 5]
    inputs, history = torch.tensor(ids)[:, None], torch.zeros(1, 8, dtype=torch.int64)
    rows, _ = NgramHash(config)(inputs, history, None, torch.full_like(inputs, 2))
    expected = [FUNCTIONS["hash_ngram"](ids, n, 10_007, y) for n, y in ((2, 0), (8, 0), (3, 2))]
    assert rows[-1, 0].tolist() == expected


def test_linear_head_hash_matches_pseudocode():
    characters = [*map(ord, "\0né, ok\0")]
    words = [*map(FUNCTIONS["hash_word"], ["\0", "né", ",", "ok", "\0"])]
    expected = {
        FUNCTIONS["hash_feature"](codes[start : start + order], rows)
        for codes, max_order, rows in (
            (characters, 5, range(6000)),
            (words, 2, range(6000, 10_000)),
        )
        for order in range(1, max_order + 1)
        for start in range(len(codes) - order + 1)
    }
    [bags] = linear_classifier.extract_bags(["Né, ok"], 10_000)
    assert set(bags.rows.tolist()) == expected
