import argparse
import dataclasses
import functools
import re
from pathlib import Path

import msgspec
import numpy as np
import pytest
from harness import has_loop
from samples import LOG, SONG, TABLE

import charrnn

MAX_WORD_BITS = 32  # of "the WORD " under demo; a misspelt word costs more


@functools.cache
def load_demo_without_copy_head():
    demo = charrnn.load("demo")
    config = msgspec.structs.replace(demo.config, context=0, match_lengths=())
    return dataclasses.replace(demo, config=config)


def compute_distinct_fraction(text):
    words = text.split()
    return len({tuple(words[index : index + 4]) for index in range(len(words) - 3)}) / (
        len(words) - 3
    )


@pytest.mark.parametrize("temperature", [0, 0.2])
def test_guard_without_copy_head_prevents_loops_without_misspelling(temperature):
    seeds = ["", "the", "hello world", "It is"]
    options = {"length": 3000, "temperature": temperature, "rng_seed": 0}
    unguarded, guarded = (
        charrnn.samples(load_demo_without_copy_head(), seeds, allow_loops=x, **options)
        for x in (True, False)
    )
    assert max(map(compute_distinct_fraction, unguarded)) < 0.8
    assert min(map(compute_distinct_fraction, guarded)) >= 0.85
    assert not any(map(has_loop, guarded))
    words = {f"the {word} " for text in guarded for word in re.findall("[a-z]+", text)[1:-1]}
    assert np.mean([score.bits > MAX_WORD_BITS for score in charrnn.score("demo", [*words])]) < 0.01


@pytest.mark.parametrize("options", [{"temperature": 0.8}, {"temperature": 1, "top_p": 0.95}])
def test_guard_does_not_make_ordinary_samples_less_likely(options):
    options |= {"length": 2000, "rng_seed": 1}
    unguarded, guarded = (
        charrnn.samples(load_demo_without_copy_head(), "", 8, allow_loops=x, **options)
        for x in (True, False)
    )
    bpc = [charrnn.evaluate("demo", text="\n".join(texts)).bpc for texts in (unguarded, guarded)]
    assert bpc[1] == pytest.approx(bpc[0], abs=0.05)


@pytest.mark.parametrize("context", [0, 2000])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 2}], ids=str)
def test_guard_prevents_loops_in_code(options, context, trained):
    code = f"# {'=' * 70}\n".join(
        Path(argparse.__file__).read_text("utf-8")[:60_000].split("\n\n\n")
    )
    model = trained(code, hidden="64", steps=400, context=context)
    texts = charrnn.samples(model, ["def ", "# ====="], length=3000, rng_seed=0, **options)
    assert min(map(compute_distinct_fraction, texts)) >= 0.85


@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.4}, {"min_p": 0.5}], ids=str)
def test_filters_cause_no_loop_without_copy_head(options):
    model = load_demo_without_copy_head()
    text = charrnn.sample(model, length=3000, temperature=1, rng_seed=0, **options)
    assert compute_distinct_fraction(text) >= 0.85 and not has_loop(text)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 0.3}, {"temperature": 1, "top_k": 2}], ids=str
)
def test_guard_with_copy_head_prevents_loops(options):
    options |= {"length": 3000, "rng_seed": 0}
    guarded = charrnn.samples("demo", ["", "It is", "no, no, no, no,"], **options)
    assert min(map(compute_distinct_fraction, guarded)) >= 0.85 and not any(map(has_loop, guarded))


def test_allow_loops_and_temperature_1_disable_guard():
    assert has_loop(charrnn.sample("demo", length=1500, temperature=0, allow_loops=True))
    unguarded, guarded = (
        charrnn.sample("demo", length=500, temperature=1, rng_seed=0, allow_loops=x)
        for x in (True, False)
    )
    assert unguarded == guarded


def test_guard_allows_copying_name_from_seed():
    seed = "Mr. Quorvex came in late. Everyone looked at Mr. Quorvex, and then Mr."
    samples = charrnn.samples("demo", seed, 50, length=8, rng_seed=0)
    assert samples.count(" Quorvex") > 25


def test_log_keeps_its_repetition_with_copy_head(trained):
    model = trained(LOG, hidden="48", steps=300)
    lines = charrnn.sample(model, length=5000, rng_seed=0).split("\n")[1:-1]
    assert model.config.context and np.mean([x + "\n" in LOG for x in lines]) > 0.97
    assert lines.count("GET /health 200 OK") > 0.85 * len(lines)


@pytest.mark.parametrize(
    ("text", "line", "temperature"),
    [
        *((LOG, "GET /health 200 OK", temperature) for temperature in (0, 0.2, 0.8)),
        (TABLE, r"\| \d\d (\| 0.00 ){3}\| none \|", 0.8),
        (SONG, "Hey ho, hey ho, hey ho, the wind and the rain", 0.8),
        ("aab" * 700, "aab", 0),
    ],
    ids=lambda value: str(value)[:6],
)
def test_guard_keeps_repetition_of_corpus(text, line, temperature, trained):
    model = trained(text, hidden="48", steps=300, context=0)
    unguarded, guarded = (
        charrnn.sample(model, length=5000, temperature=temperature, rng_seed=0, allow_loops=x)
        for x in (True, False)
    )
    assert len(re.findall(line, guarded)) >= 0.93 * len(re.findall(line, unguarded)) > 30


@pytest.mark.parametrize("context", [0, None])
def test_greedy_table_keeps_its_format(context, trained):
    model = trained(TABLE, hidden="48", steps=300, context=context)
    rows = charrnn.sample(model, TABLE[:70], length=3000, temperature=0).split("\n")[1:-1]
    assert np.mean([bool(re.fullmatch(r"\| \d\d (\| 0.00 ){3}\| none \|", x)) for x in rows]) == 1
