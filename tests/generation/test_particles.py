import collections
import itertools
import math
import re

import numpy as np
import pytest
from harness import compute_reference_losses, get_error_message, has_loop, run_json
from samples import CELLS, LOG, PROSE, SURNAMES_CSV
from test_generate import PROBS, create_constant_model

import charrnn
from charrnn.generation.particles import ParticleSettings
from charrnn.generation.stopping import join_chunks

SENTENCES = re.sub(r'(?<=[."]) (?=\S)', "\n", PROSE).replace("\n", " and then some.\n")


def draw_results(model, seed="", **options):
    return [*join_chunks(charrnn.generate(model, seed, **{"rng_seed": 0} | options))]


def test_many_particles_sample_from_tempered_distribution():
    model = create_constant_model(PROBS)
    texts = charrnn.samples(model, "", 1500, length=8, temperature=1, particles=256, rng_seed=0)
    expected = PROBS ** (1 + ParticleSettings.from_model(model).power)
    fractions = [np.mean([text.count(letter) for text in texts]) / 8 for letter in "abcdef"]
    np.testing.assert_allclose(fractions, expected / expected.sum(), atol=0.015)


@pytest.mark.parametrize(
    "settings",
    [*({"cell": cell} for cell in CELLS), {"context": 0}, {"context": 50}, {"state": "reset"}],
    ids=str,
)
def test_bits_are_those_of_the_text_and_fewer_than_plain(settings, trained):
    model = trained(**settings)
    results, plain_results = (
        draw_results(model, "A dog", count=6, length=101, particles=x) for x in (None, 1)
    )
    for result in results[:2]:
        nll = compute_reference_losses(model, "A dog" + result.text)[5:].sum()
        assert len(result.text) == 101
        assert result.bits == pytest.approx(nll / math.log(2), abs=0.01)
    assert sum(x.bits for x in results) < sum(x.bits for x in plain_results)


def test_demo_writes_fewer_non_words_and_does_not_loop():
    def count_suspect_words(**options):
        """A non-word is improbable even in a fresh context."""
        texts = charrnn.samples("demo", "It was ", 8, length=500, rng_seed=0, **options)
        assert not any(map(has_loop, texts))
        words = [f"the {word} " for text in texts for word in re.findall("[a-z]{5,}", text)[1:-1]]
        return sum(score.bits > 32 for score in charrnn.score("demo", words))

    assert count_suspect_words() < 0.6 * count_suspect_words(temperature=0.8)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.8}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}],
    ids=str,
)
def test_temperature_or_filter_selects_plain_sampling(options, trained):
    implicit, plain, explicit = (
        charrnn.sample(trained(), length=200, rng_seed=0, particles=x, **options)
        for x in (None, 1, 4)
    )
    assert implicit == plain != explicit


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        (PROSE, {}, 6),
        (PROSE, {"words": True}, 6),
        (SENTENCES, {"lines": True}, 6),
        (None, {"lines": True}, 1),
        (LOG, {"hidden": "48", "steps": 300}, 1),
    ],
    ids=["prose", "words", "sentences", "names", "log"],
)
def test_fitted_count_depends_on_kind_of_text(text, settings, expected, trained):
    fitted, explicit = (
        charrnn.samples(trained(text, **settings), "", 3, rng_seed=0, particles=x)
        for x in (None, expected)
    )
    assert fitted == explicit


def test_long_items_keep_their_length(trained):
    model = trained(SENTENCES, lines=True)
    items, plain_items = (
        charrnn.samples(model, "", 300, rng_seed=0, particles=x) for x in (None, 1)
    )
    mean_length, plain_length = (np.mean([*map(len, x)]) for x in (items, plain_items))
    expected = model.corpus.mean_item - 1
    assert 0.9 * expected < mean_length < 1.1 * max(expected, plain_length)


def test_particles_share_the_label_of_their_sample(trained):
    model = trained(SURNAMES_CSV, corpus_name="names.csv", column="name", label_column="language")
    suffixes = {"Italian": "ini", "Russian": "ov", "Greek": "is"}
    results = draw_results(model, count=200, particles=4)
    assert np.mean([x.text.endswith(suffixes[x.label]) for x in results]) > 0.9
    assert collections.Counter(x.label for x in results)["Italian"] == pytest.approx(120, abs=25)


@pytest.mark.parametrize("words", [False, True])
def test_constraints_hold_with_particles(words, trained):
    model, options = trained(words=words), {"rng_seed": 0, "length": 150, "particles": 8}
    for text in charrnn.samples(model, "", 3, novel=True, **options):
        assert not any(text[start : start + 50] in PROSE for start in range(len(text) - 49))
    for text in charrnn.samples(model, "", 3, known_words=True, **options):
        assert set(re.findall(r"\w+", text)) <= set(re.findall(r"\w+", PROSE))
    for pattern in () if words else ("[^e]*", r"The \w+ s"):
        texts = charrnn.samples(model, "", 3, match=pattern, **options)
        assert all(re.fullmatch(pattern, text) for text in texts)


def test_seeded_text_is_independent_of_how_seeds_arrive(trained):
    seeds, options = ["A dog", "", "The old king sees the river. " * 9, "M"], {"rng_seed": 3}
    together = charrnn.samples(trained(), seeds, 2, **options)
    chunks = charrnn.generate(trained(), seeds=iter(seeds), count=2, **options)
    assert "".join(chunk.text for chunk in chunks) == "".join(together)
    assert charrnn.samples(trained(), seeds[:1], 2, **options) == together[:2]


def test_text_streams_after_a_bounded_lag(trained, monkeypatch):
    engine_type, step_counter = charrnn.inference.engine.Engine, itertools.count()
    step = engine_type.step
    monkeypatch.setattr(engine_type, "step", lambda *x: (next(step_counter), step(*x))[1])
    chunks = itertools.islice(charrnn.stream(trained(), length=10**9, precision="float32"), 20)
    assert sum(map(len, chunks)) > next(step_counter) - 48


def test_command_takes_particles():
    words = ["sample", "-m", "demo", "-l", 30, "--rng-seed", 0]
    assert (
        run_json(*words) == run_json(*words, "--particles", 6) != run_json(*words, "--particles", 2)
    )
    for extra in ("0", "257", "2 --best", "2 -t 0"):
        assert "--particles" in get_error_message(*words, "--particles", *extra.split(), status=2)
