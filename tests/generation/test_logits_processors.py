import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from charrnn.checkpoint.model_file import Model, Results
from charrnn.data.corpus import CorpusInfo
from charrnn.data.tokenizer import Tokenizer
from charrnn.generation.logits_processors import Step, apply_temperature, truncate_logits
from charrnn.generation.loop_guard import LoopGuard, get_matcher_config
from charrnn.generation.options import SampleOptions
from charrnn.inference.backend import Arrays
from charrnn.inference.torch_backend import TorchArrays
from charrnn.model.config import ModelConfig
from charrnn.model.suffix_match import Matcher


@pytest.mark.parametrize(
    "arrays", [Arrays(), TorchArrays(torch.device("cpu"))], ids=["numpy", "torch"]
)
@given(
    logits=st.lists(st.integers(-60, 60), min_size=1, max_size=12, unique=True),
    temperature=st.floats(0.3, 3),
    top_k=st.none() | st.integers(1, 15),
    top_p=st.none() | st.floats(0.01, 0.99),
    min_p=st.none() | st.floats(0.01, 0.99),
)
def test_truncate_logits_matches_definitions(arrays, logits, temperature, top_k, top_p, min_p):
    probs = np.exp(np.array(logits) / 10 / temperature)
    ranked = sorted(range(len(probs)), key=lambda index: -probs[index])[:top_k]
    before = (np.cumsum(probs[ranked]) - probs[ranked]) / probs[ranked].sum()
    ratios = probs[ranked] / probs.max()
    assume(not np.isclose(before, top_p or 9).any() and not np.isclose(ratios, min_p or 9).any())
    expected = {
        index
        for index, mass, ratio in zip(ranked, before, ratios, strict=True)
        if mass < (top_p or 9) and ratio >= (min_p or 0)
    }
    row = arrays.to_device(np.array([logits], np.float32) / 10)
    options = SampleOptions(top_k=top_k, top_p=top_p, min_p=min_p)
    row = truncate_logits(apply_temperature(row, temperature), arrays, options)
    [result] = arrays.to_host(row)
    assert set(np.flatnonzero(np.isfinite(result))) == expected
    np.testing.assert_allclose(np.exp(result[[*expected]]), probs[[*expected]], rtol=1e-4)


@given(st.lists(st.text("ab ", min_size=1, max_size=5), min_size=1, max_size=6), st.data())
def test_loop_guard_state_follows_selected_rows(phrases, data):
    rows = data.draw(st.lists(st.integers(0, len(phrases) - 1), min_size=1, max_size=6))
    config = ModelConfig(hidden=(1,), vocab_size=4)
    model = Model(config, Tokenizer("ab "), {}, CorpusInfo(0, 0, ""), Results())

    def create_guard(phrases):
        tokens = np.array([model.tokenizer.encode((x * 60)[:60]) for x in phrases], int).T
        matchers = [Matcher(get_matcher_config(model), tokens[:1])]
        guard = LoopGuard(Arrays(), model, tokens[0], lambda: matchers[0].matches)
        for next_tokens in tokens[1:]:
            guard(np.zeros((len(phrases), 4), np.float32))
            guard.update(Step(next_tokens, np.ones(len(phrases), np.float32).__getitem__))
            matchers[0].read(next_tokens)
        return guard, matchers

    reordered, matchers = create_guard(phrases)
    direct, _ = create_guard([phrases[row] for row in rows])
    reordered.select(np.array(rows))
    matchers[0] = matchers[0][np.array(rows)]
    actual, expected = (
        guard(np.zeros((len(rows), 4), np.float32)) for guard in (reordered, direct)
    )
    assert np.array_equal(actual, expected)
    for logits, row in zip(actual, rows, strict=True):
        assert logits[model.tokenizer.index((phrases[row] * 61)[60])] < 0
