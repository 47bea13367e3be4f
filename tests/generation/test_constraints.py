"""Python's `re` judges every result, and enumeration judges their distribution."""

import collections
import itertools
import math
import random
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from harness import compute_reference_losses, get_error_message, run_cli, run_json
from samples import LABELLED, NAMES, PROSE, SONG, WITH_TABLE

import charrnn
from charrnn.data.tokenizer import Tokenizer
from charrnn.generation import beam_search, generate
from charrnn.generation.constraints.pattern import Pattern
from charrnn.generation.stopping import SentenceSplitter

_rng = random.Random(1)
SHORT = "".join(
    "".join(_rng.choices("abc", [5, 3, 1], k=_rng.randint(1, 5))) + "\n" for _ in range(900)
)
ATOMS = ["a", "b", "e", " ", ".", "[a-k]", "[^a]", r"\w", r"\s", "(?i:A)", r"\b", "^", "$"]
LINE_ATOMS = ["a", "\n", "\n", r"\s", "$", "$", "^", r"\Z", r"\A", r"\b", r"\B", "(?m:$)", "(?m:^)"]


def make_random_pattern(rng, depth=3, atoms=ATOMS):
    if not depth:
        return rng.choice(atoms)
    one, other = (make_random_pattern(rng, depth - 1, atoms) for _ in range(2))
    repeat = rng.choice(["*", "+", "?", "{2}", "{1,3}", "*?"])
    return rng.choice([one + other, one + other, f"(?:{one}|{other})", f"({one}){repeat}"])


@pytest.fixture
def small_model(trained):
    return trained(SHORT, lines=True, hidden="8")


def compute_item_probs(model, max_length=5):
    """The probability of every item of up to so many letters."""
    items = [
        "".join(x) for n in range(1, max_length + 1) for x in itertools.product("abc", repeat=n)
    ]
    return {item: math.exp(-compute_reference_losses(model, item + "\n").sum()) for item in items}


@pytest.mark.parametrize("seed", range(40))
def test_pattern_accepts_same_texts_as_re(seed):
    pattern, tokenizer = make_random_pattern(random.Random(seed)), Tokenizer("abA é")
    automaton = Pattern(pattern, tokenizer)
    for text in ("".join(x) for n in range(5) for x in itertools.product("abA é", repeat=n)):
        assert automaton.accept("", tokenizer.encode(text)) == bool(re.fullmatch(pattern, text)), (
            text
        )


def test_pattern_anchors_match_re_around_newlines():
    rng, tokenizer = random.Random(0), Tokenizer("a\n ")
    texts = ["".join(x) for n in range(5) for x in itertools.product("a\n ", repeat=n)]
    for pattern in [
        "a$\n",
        "a$\n\n",
        *(make_random_pattern(rng, 2, LINE_ATOMS) for _ in range(600)),
    ]:
        automaton = Pattern(pattern, tokenizer)
        accepted = [text for text in texts if automaton.accept("", tokenizer.encode(text))]
        assert accepted == [text for text in texts if re.fullmatch(pattern, text)], pattern
    assert charrnn.sample("demo", match="a$\n") == "a\n"


@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_results_match_random_pattern(seed, lines, trained):
    rng = random.Random(seed)
    pattern, start = "b" * lines + make_random_pattern(rng), rng.choice(["", "b"])
    options = rng.choice([{}, {"temperature": 0}, {"top_k": 2}, {"best": True}])
    try:
        texts = charrnn.samples(
            trained(lines=lines), start, length=12, match=pattern, rng_seed=0, **options
        )
    except charrnn.SettingError:
        letters = itertools.product("abe " if not lines else "abe", repeat=3)
        assert not any(re.fullmatch(pattern, "b" * lines + "".join(x)) for x in letters)
    else:
        assert re.fullmatch(pattern, start * lines + texts[0]) and len(texts[0]) <= 12


@pytest.mark.parametrize("particles", [False, True])
def test_constrained_items_follow_conditional_distribution(particles, small_model, monkeypatch):
    if particles:
        monkeypatch.setattr(generate, "_get_budget", lambda constraints: generate._Budget(1, 2, 16))
    exact = {
        x: p
        for x, p in compute_item_probs(small_model).items()
        if re.fullmatch(".*c[ab]", x) and len(x) > 2
    }
    options = {"match": ".*c[ab]", "min_length": 3, "length": 5, "temperature": 1, "rng_seed": 0}
    samples = collections.Counter(charrnn.samples(small_model, count=5000, **options))
    assert samples.keys() <= exact.keys()
    assert (
        sum(abs(samples[x] / 5000 - p / sum(exact.values())) for x, p in exact.items()) / 2 < 0.06
    )


@pytest.mark.parametrize("extra_options", [{}, {"top_p": 0.9}])
def test_rare_pattern_gives_short_distinct_items(extra_options, trained):
    items = charrnn.samples(
        trained(lines=True), count=100, match=".*zzk", novel=True, rng_seed=0, **extra_options
    )
    assert len(set(items)) == 100 and all(x.endswith("zzk") for x in items)
    assert np.mean(list(map(len, items))) < 11


@pytest.mark.parametrize("pattern", [".*", ".*cc.?"])
def test_best_equals_exhaustive_search(pattern, small_model):
    exact = {x: p for x, p in compute_item_probs(small_model).items() if re.fullmatch(pattern, x)}
    results = run_json(
        "sample", "-m", small_model.path, "--best", "-n", 20, "-l", 5, "--match", pattern
    )
    assert [x["text"] for x in results] == sorted(exact, key=exact.get, reverse=True)[:20]
    assert [x["bits"] for x in results] == pytest.approx(
        [-math.log2(exact[x["text"]]) for x in results], abs=1e-3
    )


def test_best_running_text_equals_exhaustive_search(trained):
    model = trained(SHORT, hidden="8")
    texts = ["".join(x) for x in itertools.product("abc\n", repeat=4)]
    texts.sort(key=lambda text: compute_reference_losses(model, "ab" + text).sum())
    assert charrnn.samples(model, "ab", 7, best=True, length=4) == texts[:7]


def test_best_marginalizes_labels(trained):
    results = list(charrnn.generate(trained(**LABELLED), "ki", best=True, count=5))
    scores = charrnn.score(trained(**LABELLED), ["ki" + x.text for x in results])
    assert np.ptp([score.bits - x.bits for score, x in zip(scores, results, strict=True)]) < 1e-3


@pytest.mark.parametrize("extra_options", [["--best"], ["--novel"]])
def test_partial_results_are_printed_before_error(extra_options, trained):
    process = run_cli(
        "sample",
        "-m",
        trained(lines=True).path,
        "--match",
        "k[ai]z",
        "-n",
        5,
        *extra_options,
        status=1,
    )
    assert sorted(process.stdout.split()) == ["kaz", "kiz"] and "only 2 of 5" in process.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"match": "(a"}, "not a valid"),
        ({"match": r"(a)\1"}, "back-references"),
        ({"match": "(?=a).*"}, "look-ahead"),
        ({"match": "Ж.*"}, "model's characters"),
        ({"match": "a{30}", "length": 9}, "30 characters"),
        ({"match": "a{1,3}", "min_length": 4}, "`min_length`"),
        ({"match": ".*a.{30}"}, "too large"),
        ({"match": "(a{999}){999}"}, "too large"),
        ({"known_words": True}, "no spaces"),
        ({"sentences": 1}, "no sentence terminator"),
    ],
)
def test_unsatisfiable_constraint_error_names_cause(options, cause, trained):
    with pytest.raises(charrnn.SettingError, match=cause):
        charrnn.sample(trained(lines=True), **options)


def test_random_pattern_compiles_or_raises_setting_error():
    rng, tokenizer, outcomes = random.Random(0), Tokenizer("ab1 "), set()
    for _ in range(1500):
        pattern = "".join(rng.choices(r"ab1.*+?|(){}[]^$\-,:!<=#ib", k=rng.randrange(9)))
        try:
            outcomes.add(Pattern(pattern, tokenizer).find_min_length(1, 3) is None)
        except charrnn.SettingError:
            outcomes.add("refused")
    assert outcomes == {True, False, "refused"}


def test_pattern_includes_unknown_seed_characters(trained):
    assert charrnn.sample(trained(lines=True), "Ж", match="Ж[ab]o") in ("ao", "bo")


def test_masked_running_text_streams():
    chunks = charrnn.stream("demo", match="[^e]*", length=10**9)
    assert "e" not in "".join(itertools.islice(chunks, 20))


@pytest.mark.parametrize(
    "parts",
    [
        ["Mr. Smith paid 3.14 to J. R. Jones, e.g. Tom.", " So did I.", " Fine!"],
        ['"Why?" he said.', ' "Because."', "\n\n(It was late...)", " ‘Go!’"],
        ["他说：“好。”", "她走了！", "为什么？"],
        ['See No. 5 and "Mr." Smith.', "--It was the year\n1812.", " So."],
        ["यह घर है।", " वह गया।"],
        ["ما هذا؟", " هذا بيت."],
    ],
)
def test_splitter_finds_sentence_ends(parts):
    assert SentenceSplitter().find_ends("".join(parts)) == [*itertools.accumulate(map(len, parts))]


def test_lowercase_splitter_skips_abbreviations_and_quoted_questions():
    parts = ["mr. smith paid 3.14, e.g. for tea.", ' "why?" he said.', " well... fine!", "\nno."]
    ends = SentenceSplitter(allows_lowercase=True).find_ends("".join(parts))
    assert ends == [*itertools.accumulate(map(len, parts))]


@pytest.mark.parametrize("options", [{"count": 20}, {"best": True}, {"temperature": 0}], ids=str)
def test_sentences_follow_lowercase_corpus(options, trained):
    model = trained(PROSE.lower() + "I\n", steps=400)  # a capital in the alphabet changes nothing
    samples = charrnn.samples(model, sentences=2, rng_seed=0, **options)
    assert all(re.fullmatch(r'([^.]*(\."?|\?")\s*){2}', x) and x.count(".") <= 2 for x in samples)


def test_sentences_fit_within_length(trained):
    texts = charrnn.samples(trained(steps=400), count=30, sentences=2, length=60, rng_seed=0)
    assert all(re.fullmatch(r'("?[A-Z][^.?]*[.?]"?\s*){2}', x) and x == x.strip() for x in texts)
    assert max(map(len, texts)) <= 60
    assert re.fullmatch(
        r"[^.]*[.?]\"?", charrnn.sample(trained(steps=400), "The cat", sentences=1, temperature=0)
    )


@pytest.mark.parametrize(
    "extra_options",
    [{}, {"match": "[^o]*"}, {"stop": "n"}, {"novel": True}, {"sentences": 1}, {"best": True}],
)
def test_known_words_gives_complete_corpus_words(extra_options, trained):
    model = trained(steps=30)
    texts = charrnn.samples(
        model,
        "A dog s",
        3,
        length=70,
        known_words=True,
        temperature=1.2,
        rng_seed=0,
        **extra_options,
    )
    words = {word for text in texts for word in re.findall(r"\w+", "A dog s" + text)}
    assert words <= set(re.findall(r"\w+", PROSE))
    assert all(re.fullmatch(extra_options.get("match", "(?s).*"), text) for text in texts)


def test_dictionary_needs_no_run_directory():
    Path("words.txt").write_bytes("\ufeffthe\r\nwill\r\nman’s\r\nof\r\n".encode())
    text = run_cli("sample", "-m", "demo", "--dictionary", "words.txt").stdout
    assert set(re.findall(r"\w+(?:'\w+)*", text.lower().replace("’", "'"))) <= {
        "the",
        "will",
        "man's",
        "of",
    }
    assert "run directory" in get_error_message("sample", "-m", "demo", "--known-words")


@pytest.mark.parametrize("mode", [WITH_TABLE, {"words": True}])
def test_novel_text_copies_no_fifty_characters(mode, trained):
    song = SONG[:9000]

    def count_copied_spans(**options):
        text = charrnn.sample(
            trained(song, **mode),
            seed=song[:200],
            length=600,
            temperature=0.5,
            rng_seed=0,
            allow_loops=True,
            **options,
        )
        return sum(text[index : index + 50] in song for index in range(len(text) - 49))

    assert count_copied_spans(novel=True) == 0 < count_copied_spans()


def test_predict_matches_reference_probabilities(trained):
    model = trained(lines=True)
    [results] = run_json("predict", "-m", model.path, "kilo", "--top", 0)
    for candidate in results["candidates"]:
        nll = compute_reference_losses(model, "kilo" + (candidate["character"] or "\n"))[-1]
        assert candidate["probability"] == pytest.approx(math.exp(-nll), abs=1e-5)
    assert len(results["candidates"]) == len(set(NAMES))
    rows = run_cli("predict", "-m", model.path, "--top", 2, stdin="kilo\nb\n").stdout.split("\n")
    assert rows[0] == f"{results['candidates'][0]['probability']:.6f}\tnull" and len(rows) == 6


def test_best_sentences_are_sorted_by_bits():
    for seed, sentence_count in (("", 1), ("The will", 1), ("", 2)):
        results = list(charrnn.generate("demo", seed, best=True, count=6, sentences=sentence_count))
        assert len({x.text for x in results}) == 6
        assert all(
            SentenceSplitter().has_sentence_count(x.text, sentence_count, seed) for x in results
        )
        assert [x.bits for x in results] == sorted(x.bits for x in results)
    assert SentenceSplitter().has_sentence_count(
        charrnn.sample("demo", sentences=1, temperature=0), 1, ""
    )


def test_greedy_novel_items_equal_exhaustive_search(trained):
    model = trained("a\nb\naa\nab\nba\nc\n" * 50, lines=True, hidden="8", valid_fraction=0)
    new = {
        x: p
        for x, p in compute_item_probs(model, 4).items()
        if x not in ["a", "b", "aa", "ab", "ba", "c"]
    }
    results = charrnn.samples(model, count=3, novel=True, temperature=0, length=4)
    assert results == sorted(new, key=new.get, reverse=True)[:3]


def test_best_reaches_rare_suffix_with_short_items(trained):
    results = charrnn.samples(trained(lines=True, steps=400), "ka", 3, best=True, match=".*zzkk")
    assert max(map(len, results)) < 10


def measure_search_peak_bytes(model, count, **options):
    tracemalloc.start()
    results = charrnn.samples(model, count=count, best=True, **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(results)) == count
    return peak_bytes


def test_best_with_labels_stays_within_memory_limit(trained, monkeypatch):
    model = trained(**LABELLED)
    charrnn.samples(model, count=300, best=True)  # compiles the network
    assert measure_search_peak_bytes(model, 1000) > 6_000_000
    monkeypatch.setattr(beam_search, "MAX_BYTES", 3_000_000)
    assert measure_search_peak_bytes(model, 1000) < 6_000_000
    with pytest.raises(charrnn.SettingError, match="has memory for"):
        charrnn.samples(model, count=10_000, best=True)


def test_wide_beam_stays_within_max_bytes(monkeypatch):
    model = charrnn.load("demo")
    charrnn.samples(model, count=1500, best=True, length=2)  # builds the engine
    monkeypatch.setattr(beam_search, "MAX_BYTES", 50_000_000)
    assert measure_search_peak_bytes(model, 2000, length=4) < beam_search.MAX_BYTES


def test_best_score_includes_stop_string(trained):
    assert set(charrnn.samples(trained(steps=400), "A dog f", 2, best=True, stop=" ")) == {
        "ollows",
        "orgets",
    }


def test_conflicting_constraints_raise(trained):
    with pytest.raises(charrnn.CharrnnError, match="found only 0"):
        charrnn.sample(trained(lines=True), match=".*ia", stop="i", length=8)
    with pytest.raises(charrnn.SettingError, match="finish the seed"):
        charrnn.sample(trained(), "A dog foll", known_words=True, length=1)
