"""Compares each matcher with a brute-force search."""

import numpy as np
import pytest
import torch
from harness import find_reference_matches
from hypothesis import given
from hypothesis import strategies as st

from charrnn.data.tokenizer import PAD
from charrnn.inference.torch_backend import TorchArrays
from charrnn.model import suffix_match
from charrnn.model.config import ModelConfig
from charrnn.model.ops import Ops
from charrnn.model.suffix_match import Matcher, create_matcher


def create_config(context, lengths=(2, 3, 5), vocab_size=256):
    return ModelConfig(vocab_size=vocab_size, hidden=(4,), context=context, match_lengths=lengths)


def compute_expected_matches(config, ids):
    return [25 * candidate + kind for candidate, kind in find_reference_matches(config, ids)]


configs = st.builds(
    create_config,
    st.sampled_from([1, 2, 7, 40, 1000]),
    st.sampled_from([(1,), (1, 2, 4), (2, 3, 5, 8, 16)]),
    st.sampled_from([256, 65_536]),
)
texts = st.lists(st.sampled_from([0, 1, 255]), min_size=1, max_size=90)


@given(configs, st.lists(texts, min_size=1, max_size=3), st.sampled_from([16, 1 << 17]))
def test_find_matches_equals_brute_force(config, parts, chunk_size):
    ids = np.concatenate(parts)
    is_start = np.concatenate([np.arange(len(part)) == 0 for part in parts])
    mask = np.random.default_rng(len(ids)).random(len(ids)) < 0.8
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suffix_match, "_CHUNK_SIZE", chunk_size)
        actual = suffix_match.find_matches(config, ids, is_start, mask)
    expected = [
        compute_expected_matches(config, part[: end + 1])
        for part in parts
        for end in range(len(part))
    ]
    assert actual[mask].tolist() == np.array(expected)[mask].tolist()


@given(
    configs,
    st.lists(texts, min_size=1, max_size=3),
    st.integers(0, 99),
    st.sampled_from([Ops(), TorchArrays(torch.device("cpu"))]),
)
def test_matcher_equals_brute_force_as_rows_are_reordered(config, rows, seed, ops):
    rng, rows = np.random.default_rng(seed), [[*row] for row in rows]
    max_length = max(map(len, rows))
    prompts = np.array([[PAD] * (max_length - len(row)) + row for row in rows]).T
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suffix_match, "_GROWTH", 5)
        matcher = create_matcher(config, prompts, ops)
        for step in range(25):
            assert matcher.matches.tolist() == [
                compute_expected_matches(config, row) for row in rows
            ]
            if step > 15:
                indices = rng.integers(len(rows), size=3)
                matcher, rows = matcher[indices], [rows[row] for row in indices]
            tokens = rng.choice([0, 1, 255], len(rows))
            rows = [[*row, token] for row, token in zip(rows, tokens, strict=True)]
            matcher.read(ops.to_device(tokens))


def test_scan_equals_sort_on_long_runs_and_old_matches():
    rng, config = np.random.default_rng(0), create_config(20_000, (2, 3, 5, 8, 16))
    passage = rng.integers(1, 40, 700)
    ids = np.concatenate(
        [passage, np.ones(600, int), rng.integers(1, 40, 17_000), passage, passage]
    )
    ids = np.concatenate([ids, ids[:4000]])
    expected = suffix_match.find_matches(config, ids, np.zeros(len(ids), bool))
    matcher, string_matcher = (
        create(config, np.zeros((0, 1), int)) for create in (Matcher, create_matcher)
    )
    for index, token in enumerate(ids[:, None]):
        matcher.read(token)
        string_matcher.read(token)
        assert (
            matcher.matches[0].tolist()
            == string_matcher.matches[0].tolist()
            == expected[index].tolist()
        )
    assert expected[18_500].tolist() == compute_expected_matches(config, ids[:18_501])
    assert matcher.text.nbytes + matcher.runs.nbytes < 4 * config.context
