"""Compares the module's default decoder in Node with the Python implementation."""

import itertools
import json
import random
import sys
import textwrap
import unicodedata

import numpy as np
import pytest
from node_harness import evaluate_in_node, needs_node
from samples import LABELLED, LOG, PROSE, WITH_TABLE

import charrnn
from charrnn.data.text_format import get_category
from charrnn.generation import decoder
from charrnn.generation.constraints import Constraints
from charrnn.generation.format_bias import FormatBias
from charrnn.generation.options import SampleOptions
from charrnn.inference.backend import Arrays

pytestmark = needs_node

_PARAGRAPHS = PROSE.replace("the moon", "the moon (or ‘the sun’)").replace("her ", "René’s ")
WRAPPED = "\n\n".join(
    textwrap.fill(" ".join(lines), 50) for lines in itertools.batched(_PARAGRAPHS.splitlines(), 3)
)
LONG_ITEMS = {"text": PROSE, "lines": True}
MODULUS, MULTIPLIER = 2**31 - 1, 48271
# Draws a token as Python does, by Gumbel-max, from the uniform numbers of `generate_uniforms`.
# In Python, a particle that has ended still consumes its numbers.
REPLAY = f"""(() => {{
  const invert = invertCdf, step = Decoder.prototype.step, {{ vocabulary }} = engine.config;
  let noise = [], drawUniform;
  Decoder.prototype.step = function (isLast) {{
    const rows = this.particles.map(() => vocabulary.map(drawUniform));
    noise = rows.filter((_, index) => !this.particles[index].hasEnded);
    this.random = () => (noise.length ? null : drawUniform());
    return step.call(this, isLast);
  }};
  invertCdf = (weights, fraction) => {{
    if (fraction !== null) return invert(weights, fraction);
    return argmax(noise.shift().map((uniform, token) => weights[token] / -Math.log(uniform)));
  }};
  globalThis.replay = (state, options) => {{
    drawUniform = () => (state = (state * {MULTIPLIER}) % {MODULUS}) / {MODULUS};
    return model.sample(options);
  }};
}})()"""


def generate_uniforms(state):
    while True:
        state = state * MULTIPLIER % MODULUS
        yield state / MODULUS


def replay_in_python(monkeypatch, model, state, options):
    uniforms = generate_uniforms(state)

    def sample_uniforms(arrays, prompts, sample_prompts, steps, width):
        return np.fromiter(uniforms, np.float32, steps * width).reshape(steps, 1, width)

    monkeypatch.setattr(decoder, "_sample_uniforms", sample_uniforms)
    return charrnn.sample(model, **options)


def assert_replays_match(monkeypatch, model, requests):
    """One sample may differ, because float32 and float64 can break a near tie differently."""
    calls = [f"replay({state}, {json.dumps(x)})" for state, x in enumerate(requests, 1000)]
    _, *samples = evaluate_in_node(model, REPLAY, *calls)
    mismatches = [
        (options, actual, expected)
        for state, (options, actual) in enumerate(zip(requests, samples, strict=True), 1000)
        if actual != (expected := replay_in_python(monkeypatch, model, state, options))
    ]
    assert len(mismatches) <= 1 and all(x[1][:5] == x[2][:5] for x in mismatches), mismatches


def sample_in_node(model, count, **options):
    call = f"model.sample({{rngSeed, ...{json.dumps(options)}}})"
    return evaluate_in_node(model, f"Array.from({{length: {count}}}, (_, rngSeed) => {call})")[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"text": WRAPPED},
        {"text": WRAPPED, "context": 0},
        {"cell": "gru", "hidden": "13,9", "steps": 40, **WITH_TABLE},
        {"state": "reset"},
        {"words": True, **WITH_TABLE},
        {"text": LOG},
    ],
    ids=["copy", "no_copy", "gru", "reset", "words", "log"],
)
def test_same_random_numbers_give_same_sample(settings, trained, monkeypatch):
    requests = [
        {},
        {"seed": "A dog", "length": 20},
        {"seed": "The old ki", "length": 75},
        {"seed": WRAPPED[:700] + ' (René "', "length": 60},
        {"seed": "My sister ", "particles": 3, "length": 50},
        {"seed": "😀 ‘The cat", "particles": 1},
        {"particles": 1, "length": 40},
        {"temperature": 1.2, "particles": 4, "length": 50},
        {"stop": ["moon", "fox.", "OK\nP"]},
    ]
    assert_replays_match(monkeypatch, trained(**settings), requests)


@pytest.mark.parametrize(
    ("settings", "options"),
    [(LONG_ITEMS, {}), (LABELLED, {"particles": 5, "label": "Greek"})],
    ids=["long", "labels"],
)
def test_same_random_numbers_give_same_item(settings, options, trained, monkeypatch):
    # At this length no item is rejected, after which Python would draw several at once.
    requests = [options | {"seed": x, "length": 10_000} for x in ("", "", "ba", '"The')] * 2
    assert_replays_match(monkeypatch, trained(**settings), requests)


def test_demo_gives_same_sample_for_same_random_numbers(monkeypatch):
    requests = [{"seed": seed, "length": 50} for seed in ("hello world", "once upon a t", "")]
    assert_replays_match(monkeypatch, charrnn.load("demo"), requests)


@pytest.mark.parametrize(
    "settings",
    [{"text": WRAPPED}, {"text": LOG}, {"words": True, **WITH_TABLE}],
    ids=["prose", "log", "words"],
)
def test_ending_matches_python(settings, trained):
    model, rng = trained(**settings), random.Random(0)
    ending = Constraints(model, SampleOptions()).ending._replace(min_length=12)
    parts = [
        *" " * 8,
        *'.....!?…。\n\n"()‘’»,—😀\x85',
        "--",
        "MR",
        "No",
        "é.g",
        "É",
        "It",
        "a",
        "٣",
    ]
    cases, max_part_count = [], 200 if model.tokenizer.words else 70
    for _ in range(1500):
        seed, text = ("".join(rng.choices(parts, k=rng.randint(0, x))) for x in (3, max_part_count))
        cases.append((seed, text, text[: rng.randint(0, len(text))]))
    _, prefixes = evaluate_in_node(
        model,
        "void Object.assign(engine.ending, {minLength: 12, maxLength: 24})",
        f"{json.dumps(cases)}.map(([seed, text, final]) =>"
        " text.slice(0, engine.ending.findEnd(seed, text, final.length) ?? 0))",
    )
    assert prefixes == [x[: ending.find_end(seed, x, len(final)) or 0] for seed, x, final in cases]
    assert sum(map(bool, prefixes)) > 300


def test_first_token_biases_match_python(trained):
    model, seeds = trained(text=WRAPPED), ["", "René", "The cat ", "4", "猫", '("A', "a" * 60] * 30
    text_format = Constraints(model, SampleOptions()).policy.text_format
    logits = np.random.default_rng(0).normal(0, 4, (len(seeds), len(model.tokenizer)))
    [actual] = evaluate_in_node(
        model,
        f"""{json.dumps(logits.tolist())}.map((row, index) => {{
          const {{ format }} = engine, seed = {json.dumps(seeds)}[index];
          format.biasFirstToken(row, seed);
          format.addBiases(row, format.scan(seed), 0);
          return row;
        }})""",
    )
    expected = FormatBias(Arrays(), text_format, model.tokenizer, seeds, seeds, None)(logits)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_character_categories_match_python(trained):
    characters = [chr(x) for x in range(1, sys.maxunicode, 7)] + [*map(chr, range(1, 0x3100))]
    # Node and Python may have different versions of Unicode.
    old_category = unicodedata.ucd_3_2_0.category
    characters = [x for x in characters if old_category(x) == unicodedata.category(x)]
    characters = [x for x in characters if old_category(x) not in ("Cn", "Co", "Cs", "Lm")]
    [categories] = evaluate_in_node(
        trained(),
        f"{json.dumps(characters)}.map((x) => 'a' + x).map((text) =>"
        " engine.format.tables.contexts[engine.format.scan(text).context])",
    )
    differences = {x for x, y in zip(characters, categories, strict=True) if y != get_category(x)}
    assert differences - {"ʕ"} == {'"'}  # U+0295 is caseless from Unicode 17; '"' is in a pair


@pytest.mark.parametrize("settings", [{}, {"words": True, **WITH_TABLE}, {"lines": True}], ids=str)
def test_stop_matches_python(settings, trained):
    model, rng = trained(**settings), random.Random(0)
    options = {"seed": "ba" if model.tokenizer.has_items else "A", "temperature": 0, "length": 80}
    text = charrnn.sample(model, **options)
    substrings = [text[x : x + rng.randint(1, 9)] for x in rng.choices(range(len(text)), k=30)]
    stops = ["absent", text[-1] + "absent", "e\u0301", [], *substrings[:6]]
    stops += map(list, itertools.batched(substrings, 3))
    samples = evaluate_in_node(
        model, *(f"[...model.stream({json.dumps(options | {'stop': x})})]" for x in stops)
    )
    expected = [charrnn.sample(model, stop=stop, **options) for stop in stops]
    assert [*map("".join, samples)] == expected and all(map(all, samples))


def test_buffered_text_never_splits_a_surrogate_pair(trained):
    _, chunks = evaluate_in_node(
        trained(),
        "globalThis.hypothesis = new Hypothesis('', ['😀c'])",
        "['a😀', '😀b', '😀'].map((text) => hypothesis.extend(text, false))",
    )
    assert chunks == ["a", "😀😀", "b"]


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"lines": True}, {}),
        ({"lines": True}, {"minLength": 7}),
        (LABELLED, {"particles": 4, "seed": "ba"}),
    ],
    ids=["names", "min_length", "labels"],
)
def test_item_distribution_matches_python(settings, options, trained):
    model, count = trained(**settings), 250
    actual = sample_in_node(model, count, **options)
    seed, min_length = options.get("seed", ""), options.get("minLength", 0)
    expected = charrnn.samples(
        model, seed, count, min_length=min_length, particles=options.get("particles"), rng_seed=0
    )
    assert min(map(len, actual)) >= min_length
    scores = (
        [x.bpc for x in charrnn.score(model, [seed + x for x in y])] for y in (actual, expected)
    )
    for first, second in (scores, ([*map(len, actual)], [*map(len, expected)])):
        standard_error = np.sqrt((np.var(first) + np.var(second)) / count)
        assert abs(np.mean(first) - np.mean(second)) < 4 * standard_error


@pytest.mark.parametrize("temperature", [None, 0])
def test_rare_min_length_is_reached(temperature, trained):
    names = sample_in_node(trained(lines=True), 3, minLength=30, temperature=temperature)
    assert all(30 <= len(name) < 45 for name in names)


def test_rng_seed_repeats_with_particles(trained):
    first, other, streamed = evaluate_in_node(
        trained(),
        "model.sample({rngSeed: 1})",
        "model.sample({rngSeed: 2})",
        "[...model.stream({rngSeed: 1})].join('')",
    )
    assert first == streamed != other and 500 <= len(first) <= 1000


def test_endless_stream_keeps_bounded_state(trained):
    [[step_count, length, pending_count, history_length]] = evaluate_in_node(
        trained(text=WRAPPED, context=0),
        """(() => {
          const step = Decoder.prototype.step;
          let decoder;
          Decoder.prototype.step = function (isLast) { return step.call((decoder = this), isLast) };
          const stream = model.stream({length: Infinity, particles: 2, rngSeed: 0, stop: '#'});
          const text = stream.take(4000).toArray().join(''), [particle] = decoder.particles;
          const historyLength = Math.max(particle.state.history.length, particle.generated.length);
          return [decoder.stepCount, text.length, particle.pending.length, historyLength];
        })()""",
    )
    assert length == 4000 and step_count < 4100 and pending_count < 100 and history_length < 3500
