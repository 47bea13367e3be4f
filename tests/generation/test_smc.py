"""Constrained and labelled samples, against probabilities that are computed by brute force."""

import collections
import itertools
import math
import re

import numpy as np
import pytest
from harness import compute_reference_logits, compute_reference_losses
from samples import LABELLED

import charrnn
from charrnn.checkpoint.model_file import Model, Results
from charrnn.data.corpus import CorpusInfo
from charrnn.data.tokenizer import Tokenizer
from charrnn.generation import generate
from charrnn.model.config import ModelConfig


def create_random_model(characters, bias, scale):
    """With a scale of 0, each character has its probability in `bias`, whatever came before."""
    config, rng = ModelConfig(hidden=(4,), vocab_size=len(characters) + 1), np.random.default_rng(0)
    weights = {k: rng.normal(0, scale, v).astype(np.float32) for k, v in config.shapes.items()}
    weights["head.bias"][:] = np.log([1e-12, *bias])
    return Model(config, Tokenizer(characters), weights, CorpusInfo(0, 0, ""), Results())


TINY = create_random_model("abc\n", [0.5, 0.3, 0.15, 0.05], 1)


def use_particles(monkeypatch, size):
    monkeypatch.setattr(generate, "_get_budget", lambda constraints: generate._Budget(1, 2, size))


def compute_match_probs(pattern, seed, length, temperature=1):
    """Of each match: its text, and then a character that leads to no match within the length."""
    texts = ("".join(x) for n in range(length) for x in itertools.product("abc\n", repeat=n + 1))
    matches, probs = [text for text in texts if re.fullmatch(pattern, text)], {}
    for text in matches:
        ids = TINY.tokenizer.encode("\n" + seed + text)
        steps = np.exp(compute_reference_logits(TINY, ids)[len(seed) :] / temperature)
        steps /= steps.sum(1, keepdims=True)
        leaves = [not any(x.startswith(text + c) for x in matches) for c in "abc\n"]
        probs[text] = steps[np.arange(len(text)), ids[-len(text) :]].prod() * steps[-1, 1:] @ leaves
    return probs


def compute_total_variation(samples, weights):
    """The total variation distance between a sample and a distribution."""
    counts, total = collections.Counter(samples), sum(weights.values())
    assert counts.keys() <= weights.keys()
    return sum(abs(counts[x] / len(samples) - p / total) for x, p in weights.items()) / 2


@pytest.mark.parametrize("particles", [None, 16])
@pytest.mark.parametrize(
    ("pattern", "temperature"),
    [("cc|b\nc|aaa", 1), ("a|ab|abca", 1), ("[ab]+", 0.7), ("(?s)..[bc]c", 1)],
)
def test_short_matches_follow_conditional_distribution(
    pattern, temperature, particles, monkeypatch
):
    if particles:
        use_particles(monkeypatch, particles)
    options = {"match": pattern, "length": 4, "temperature": temperature, "rng_seed": 0}
    samples = charrnn.samples(TINY, "ba", 2500, **options)
    assert (
        compute_total_variation(samples, compute_match_probs(pattern, "ba", 4, temperature)) < 0.05
    )


@pytest.mark.parametrize("pattern", ["a|ab|abca", "[ab]+"])
def test_best_matches_and_bits_include_match_end(pattern):
    exact = compute_match_probs(pattern, "c", 5)
    results = list(charrnn.generate(TINY, "c", match=pattern, length=5, best=True, count=3))
    assert [x.text for x in results] == sorted(exact, key=exact.get, reverse=True)[:3]
    results += charrnn.generate(TINY, "c", match=pattern, length=5, count=30, rng_seed=0)
    assert [x.bits for x in results] == pytest.approx(
        [-math.log2(exact[x.text]) for x in results], abs=1e-3
    )
    assert charrnn.sample(TINY, "c", match=pattern, length=5, temperature=0) == results[0].text


def test_only_nullable_pattern_runs_to_length():
    star, plus, long = (
        [len(text) for text in charrnn.samples(TINY, count=20, match=x, length=200, rng_seed=0)]
        for x in ("[ab]*", "[ab]+", "[ab]{100,}")
    )
    assert set(star) == {200} and max(plus) < 100 <= min(long) and np.median(long) < 150


def test_rare_pattern_results_are_as_diverse_as_independent_draws():
    probs, rng = [0.4, 0.3, 0.2, 0.099, 0.001], np.random.default_rng(0)
    model = create_random_model("abcde", probs, 0)
    samples = charrnn.samples(model, count=600, match="[a-d]{6}eee", temperature=1, rng_seed=0)
    independent = rng.choice(4, (20, 600, 6), p=np.divide(probs[:4], 0.999))
    for size in (3, 6):
        expected = [len(np.unique(rows[:, :size], axis=0)) for rows in independent]
        distinct = len({text[:size] for text in samples})
        assert abs(distinct - np.mean(expected)) < 4 * np.std(expected)


@pytest.mark.parametrize(("pattern", "rate"), [(".*丙.*", 4e-3), (".*丙.*", 1e-5), ("甲.*", 1e-5)])
def test_matching_sentences_keep_mean_length(pattern, rate):
    model = create_random_model("甲乙丙。", [0.5, 0.4, rate, 0.1], 0)
    options = {"sentences": 1, "temperature": 1, "count": 300, "rng_seed": 0}
    plain, matching = (charrnn.samples(model, match=x, **options) for x in (None, pattern))
    assert all(re.fullmatch(pattern, text) for text in matching)
    assert 0.8 < len("".join(matching)) / len("".join(plain)) < 1.25


@pytest.mark.parametrize("match", [None, ".*"])
def test_label_is_sampled_from_posterior(match, trained, monkeypatch):
    model, seed = trained(**LABELLED), "kiloi"
    if match:
        use_particles(monkeypatch, 256)
    joint = {
        label: prior * math.exp(-compute_reference_losses(model, seed, label_id).sum())
        for label_id, (label, prior) in enumerate(
            zip(model.labels, model.label_priors, strict=True), 1
        )
    }
    samples = charrnn.generate(model, seed, count=2000, temperature=1, match=match, rng_seed=0)
    labels = [chunk.label for chunk in samples]
    assert compute_total_variation(labels, joint) < 0.04
    assert (
        compute_total_variation(labels, dict(zip(model.labels, model.label_priors, strict=True)))
        > 0.15
    )
    greedy = set(charrnn.generate(model, seed, count=20, temperature=0))
    assert {chunk.label for chunk in greedy} == {max(joint, key=joint.get)}
    assert len({chunk.text for chunk in greedy}) == 1
