import dataclasses
import random
import re
import textwrap

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import LOG, NAMES, PROSE

import charrnn
from charrnn.data.text_format import TextFormat
from charrnn.data.tokenizer import Tokenizer
from charrnn.generation.format_bias import FormatBias
from charrnn.generation.logits_processors import Step
from charrnn.inference.backend import Arrays

_rng = random.Random(0)
_SENTENCES = re.findall(r"[A-Z][^.?]+", PROSE)


def make_book(opener, closer, width=50):
    """Returns wrapped paragraphs, with quotes that are far longer than a training window."""
    paragraphs = []
    for _ in range(150):
        parts = [". ".join(_rng.sample(_SENTENCES, _rng.randint(1, 3))) + "." for _ in range(3)]
        parts[1] = opener + parts[1] + closer
        paragraphs.append(textwrap.fill(" ".join(_rng.sample(parts, 3)), width))
    return "\n\n".join(paragraphs) + "\n"


BOOK = make_book("“", "”")


def has_nested_pairs(text, pairs):
    marks = "".join(character for character in text if character in "".join(pairs))
    while (reduced := re.sub("|".join(map(re.escape, pairs)), "", marks)) != marks:
        marks = reduced
    return not marks


@pytest.mark.parametrize(
    ("opener", "closer", "expected"),
    [
        ('"', '"', '""'),
        ("‘", "’", "‘’"),
        ("„", "“", "„“”"),
        ("»", "«", "»«"),
        ("« ", " »", "«»"),
        ("(", ")", "()"),
    ],
)
def test_measure_finds_the_pair_that_corpus_uses(opener, closer, expected):
    text = make_book(opener, closer).replace("dog sees", "dog’s paw can't see")
    text_format = TextFormat.measure(text, None)
    assert text_format.pairs == (expected,)
    assert (text_format.is_prose, text_format.has_sentences) == (True, True)
    assert text_format.prefix == ".\n\n"


def test_measure_ignores_marks_that_corpus_leaves_open():
    text = PROSE.replace("The cat", "'Tis the cat").replace("A dog", "A dog :(")
    assert TextFormat.measure(text, None).pairs == ('""',)
    assert not TextFormat.measure(LOG, None).is_prose


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("‘I don’t know,’ she said.", True),
        ("‘I don’t know, she said.", False),
        ("It said ‘Drink me’ on it.", True),
        ("The dogs’ tails (so ’tis).", True),
        ("(a ‘b) c’", False),
        ("No,’ she said.", False),
        ("‘Open.\n\nA new paragraph.", True),
    ],
)
def test_apostrophes_are_not_quotes(text, expected):
    assert TextFormat(True, pairs=("()", "‘’")).is_balanced(text) == expected


@given(st.text("()[]a \n", max_size=24))
def test_scan_agrees_with_reduction(text):
    pairs = ("()", "[]")
    assert TextFormat(False, pairs=pairs).is_balanced(text) == has_nested_pairs(text, pairs)


@given(st.text('()‘’"aA., ', max_size=14), st.text('()‘’"aA., ', max_size=14))
def test_tables_give_the_same_state_as_scanning_the_prompt(prompt, text):
    text_format, tokenizer = TextFormat(True, pairs=("()", "‘’", '""')), Tokenizer('()‘’"aA., \n')
    stepped, scanned = (
        FormatBias(Arrays(), text_format, tokenizer, [x], None, None)
        for x in (prompt[:7], prompt[:7] + text[:7])
    )
    for token in tokenizer.encode(text[:7]):
        stepped.update(Step(np.array([token]), None))
    assert (stepped.stacks, stepped.states) == (scanned.stacks, scanned.states)


@pytest.mark.parametrize("options", [{}, {"particles": 1}, {"top_k": 9}], ids=str)
def test_default_sample_follows_format_of_corpus(options, trained):
    model = trained(BOOK, steps=300)
    for text in charrnn.samples(model, "", 20, rng_seed=0, **options):
        assert 500 <= len(text) <= 1000
        assert re.fullmatch(r"(?s)“?[A-Z].*\.”?", text) and has_nested_pairs(text, ["“”"])
        assert max(map(len, text.split("\n"))) <= 50 + 10


def test_word_model_ends_after_a_sentence(trained):
    for text in charrnn.samples(trained(BOOK, steps=300, words=True), "", 10, rng_seed=0):
        assert 100 <= len(re.findall(r"\w+", text)) <= 200
        assert re.search(r"\.”?\Z", text) and has_nested_pairs(text, ["“”"])


def test_explicit_temperature_enforces_nothing(trained):
    texts = charrnn.samples(trained(BOOK, steps=300), "", 20, rng_seed=0, temperature=0.8)
    assert {*map(len, texts)} == {500}
    assert not all(has_nested_pairs(text, ["“”"]) for text in texts)
    assert max(len(line) for text in texts for line in text.split("\n")) > 70


def test_sample_closes_quote_of_seed(trained):
    seed = "The cat sees. “A dog follows the river. My sister"
    for text in charrnn.samples(trained(BOOK, steps=300), seed, 10, rng_seed=0):
        assert has_nested_pairs(seed + text, ["“”"])


@pytest.mark.parametrize("options", [{}, {"temperature": 1}], ids=str)
def test_sentences_balance_their_quotes(options, trained):
    texts = charrnn.samples(trained(BOOK, steps=300), "", 40, sentences=2, rng_seed=0, **options)
    assert any("“" in text for text in texts)
    assert all(has_nested_pairs(text, ["“”"]) for text in texts)


def test_text_without_sentences_ends_with_a_line(trained):
    text = charrnn.sample(trained(LOG, hidden="48", steps=300), rng_seed=0)
    assert 500 <= len(text) < 560 and text.split("\n")[-1] + "\n" in LOG


def test_list_keeps_its_casing(trained):
    model = trained("".join(NAMES.title().splitlines(True)[::22]), lines=True, steps=20)
    default, plain = (
        charrnn.samples(model, "", 300, rng_seed=0, temperature=x) for x in (None, 0.8)
    )
    assert all(map(str.istitle, default)) and not all(map(str.istitle, plain))
    assert charrnn.sample(model, match="[a-z]+", rng_seed=0).islower()


def test_last_word_of_seed_stays_whole_only_if_plausible():
    def count_extensions(seed, **options):
        texts = charrnn.samples("demo", seed, 40, length=1, rng_seed=0, **options)
        return sum(map(str.isalpha, texts))

    assert count_extensions("hello world") == 0 < count_extensions("hello world", temperature=1)
    assert count_extensions("once upon a t") == count_extensions("hello wor") == 40


def test_format_of_older_model_is_measured(trained, tmp_path):
    model = trained(BOOK, steps=300)
    older = dataclasses.replace(
        model, corpus=msgspec.structs.replace(model.corpus, text_format=None)
    )
    assert charrnn.sample(older, rng_seed=0) == charrnn.sample(model, rng_seed=0)
    without_corpus = dataclasses.replace(older, path=tmp_path / "alone.safetensors")
    for text in charrnn.samples(without_corpus, "", 5, rng_seed=0):
        assert re.search(r"\.”?\Z", text)
