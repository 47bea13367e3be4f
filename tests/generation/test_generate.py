import collections
import functools
import itertools
import json
import math
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from harness import (
    compute_reference_logits,
    compute_reference_losses,
    get_error_message,
    run_cli,
    run_json,
    start_cli,
)
from samples import NAMES

import charrnn
from charrnn.checkpoint.model_file import Model, Results
from charrnn.data.corpus import CorpusInfo
from charrnn.data.tokenizer import Tokenizer
from charrnn.model.config import ModelConfig

PROBS = np.array([0.1, 0.4, 0.02, 0.25, 0.05, 0.18])


def make_policy(temperature, **filters):
    return {"temperature": temperature, **filters}


@functools.cache
def sample_without_stop(model, rng_seed):
    return charrnn.sample(model, rng_seed=rng_seed)


def create_constant_model(probs):
    """A model that gives the letters a, b, c... these probabilities, whatever it has read."""
    config = ModelConfig(hidden=(1,), vocab_size=len(probs) + 1)
    weights = {k: np.zeros(v, np.float32) for k, v in config.shapes.items()}
    weights["head.bias"][1:] = np.log(probs) + 3
    return Model(
        config, Tokenizer("abcdefgh"[: len(probs)]), weights, CorpusInfo(0, 0, ""), Results()
    )


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (make_policy(1), PROBS),
        (make_policy(0.5), PROBS**2),
        (make_policy(100), PROBS**0.01),
        (make_policy(0), [0, 1, 0, 0, 0, 0]),
        (make_policy(1e-9), [0, 1, 0, 0, 0, 0]),
        (make_policy(1, top_k=2), PROBS * [0, 1, 0, 1, 0, 0]),
        (make_policy(1, top_k=99, top_p=1, min_p=0), PROBS),
        (make_policy(1, top_p=0.7), PROBS * [0, 1, 0, 1, 0, 1]),
        (make_policy(0.5, top_p=0.7), PROBS**2 * [0, 1, 0, 1, 0, 0]),
        (make_policy(1, top_p=1e-9), [0, 1, 0, 0, 0, 0]),
        (make_policy(1, min_p=0.2), PROBS * [1, 1, 0, 1, 0, 1]),
        (make_policy(0.5, min_p=0.1), PROBS**2 * [0, 1, 0, 1, 0, 1]),
        (make_policy(1, top_k=3, top_p=0.7, min_p=0.01), PROBS * [0, 1, 0, 1, 0, 0]),
    ],
)
def test_frequencies_match_exact_probabilities(policy, expected):
    expected = np.array(expected) / np.sum(expected)
    texts = charrnn.samples(
        create_constant_model(PROBS), "", 500, length=200, rng_seed=0, allow_loops=True, **policy
    )
    fractions = np.array(["".join(texts).count(letter) for letter in "abcdef"]) / 100_000
    assert (np.abs(fractions - expected) <= 4 * np.sqrt(expected * (1 - expected) / 100_000)).all()


def test_samples_follow_model_softmax(trained):
    model = trained()
    probs = np.exp(compute_reference_logits(model, model.tokenizer.encode("\nA dog f"))[-1, 1:])
    samples = collections.Counter(
        charrnn.samples(model, "A dog f", 4000, length=1, temperature=1, rng_seed=0)
    )
    fractions = [samples[character] / 4000 for character in model.tokenizer.characters]
    np.testing.assert_allclose(fractions, probs / probs.sum(), atol=0.03)


@pytest.mark.parametrize("state", ["carry", "reset"])
def test_batched_seeds_equal_single_seeds(state, trained):
    model = trained(state=state)
    seeds = ["", "The old", "M", "René sees the river. " * 300, "The old", "A d"]
    together = charrnn.samples(model, seeds, 2, length=40, temperature=0)
    assert together == [
        charrnn.sample(model, s, length=40, temperature=0) for s in seeds for _ in "12"
    ]


@pytest.mark.parametrize(
    "words",
    [
        "-t -1",
        "-t nan",
        "-t inf",
        "--top-p 0",
        "--top-k 0",
        "--min-p 2",
        "-l -1",
        "-n 0",
        "--rng-seed -1",
        "--stop=",
        "--seed a --seeds -",
    ],
)
def test_out_of_range_values_are_usage_errors(words):
    assert "--" in get_error_message("sample", "-m", "demo", *words.split(), status=2)


@pytest.mark.parametrize(
    "stops", [["."], ["the", "e r"], ["sees the river", "s t"], ["\n"], ["never"]]
)
def test_text_is_cut_before_first_stop_string(stops, trained):
    for rng_seed in range(8):
        full = sample_without_stop(trained(), rng_seed)
        ends = (full[: end - len(s)] for end in range(501) for s in stops if full[:end].endswith(s))
        assert charrnn.sample(trained(), rng_seed=rng_seed, stop=stops) == next(ends, full)


def test_output_is_seed_text_and_newline():
    words = ["sample", "-m", "demo", "--seed", "hello world", "-l", 70, "--rng-seed", 3]
    process = run_cli(*words)
    assert (len(process.stdout), process.stderr) == (11 + 70 + 1, "")
    assert "hello world" + run_cli(*words, "--no-echo").stdout == process.stdout
    [record] = run_json(*words)
    bits = compute_reference_losses(charrnn.load("demo"), process.stdout[:-1])[
        11:
    ].sum() / math.log(2)
    assert record.pop("bits") == pytest.approx(bits, abs=0.01)
    assert record == {"seed": "hello world", "text": process.stdout[11:-1], "finish": "length"}
    texts = [record["text"] for record in run_json(*words, "-n", 3)]
    assert len(set(texts)) == 3
    assert run_cli(*words, "-n", 3, "--no-echo").stdout == "\n---\n".join(texts) + "\n"
    assert run_cli(*words[:5], "-l", 0).stdout == "hello world\n"
    assert charrnn.sample("demo") != charrnn.sample("demo")


def test_unknown_seed_characters_are_echoed_with_one_warning_in_any_locale():
    ascii_locale = {"LC_ALL": "POSIX", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    process = run_cli("sample", "-m", "demo", "--seed", "тест🙂", "-n", 2, env=ascii_locale)
    assert process.stdout.startswith("тест🙂")
    assert process.stderr.count("\n") == 1 and "'🙂'" in process.stderr


def test_seeds_are_read_from_files():
    Path("seeds.txt").write_bytes("one \r\n\r\nthree".encode("utf-16"))
    words = ["sample", "-m", "demo", "-l", 5]
    assert [x["seed"] for x in run_json(*words, "--seeds", "seeds.txt")] == ["one ", "", "three"]
    assert [x["seed"] for x in run_json(*words, "--seed-file", "-", stdin="a\nb\n")] == ["a\nb\n"]


def test_seeds_file_is_unescaped(trained):
    Path("seeds.txt").write_text("A dog\\nThe\\t\n")
    for model, expected in (
        (trained(), "A dog\nThe\t"),
        (trained("\\times \\nu\n" * 99), r"A dog\nThe\t"),
    ):
        [record] = run_json("sample", "-m", model.path, "--seeds", "seeds.txt", "-l", 1)
        assert record["seed"] == expected


@pytest.mark.parametrize(
    "size_arguments",
    [["-l", 10**12], ["-n", 10**12], ["-n", 999, "-l", 30_000], ["-l", 10**12, "-n", 5, "--json"]],
)
def test_closed_pipe_exits_silently(size_arguments, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with start_cli("sample", "-m", "demo", *size_arguments) as process:
        assert len(process.stdout.read(100)) == 100
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (141, "")


@pytest.mark.parametrize("context", [0, 50])
def test_memory_is_constant_while_streaming(context, trained):
    characters = itertools.chain.from_iterable(
        charrnn.stream(trained(context=context), length=10**9)
    )
    tracemalloc.start()
    sizes = []
    for _ in range(2):
        collections.deque(itertools.islice(characters, 4800), 0)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 5000 + 500 * context


def test_sorted_list_gives_complete_items_with_mixed_initials(trained):
    model = trained(lines=True)
    items = run_cli("sample", "-m", model.path, "-n", 500, "-t", 1).stdout.split("\n")[:-1]
    initials = collections.Counter(item[0] for item in items)
    assert len(items) == 500 and min(initials[letter] for letter in "bdklmnrstz") > 15
    assert all(charrnn.samples(model, "", 300, temperature=50, length=5))
    assert all(charrnn.samples(model, "", 50, stop="b"))
    assert model.results.valid_loss < (3 * math.log(40) + math.log(3)) / 7 + 0.15


def test_novel_items_are_new_and_distinct(trained):
    items = charrnn.samples(trained(lines=True), ["ba", "ki"], 400, novel=True, rng_seed=0)
    whole = ["ba" + item for item in items[:400]] + ["ki" + item for item in items[400:]]
    assert len(set(whole)) == 800 and not set(whole) & set(NAMES.split())


def test_novel_items_can_reach_max_length(trained):
    items = charrnn.samples(trained(lines=True), "", 300, novel=True, length=6, rng_seed=0)
    assert max(map(len, items)) == 6


def test_novel_fails_when_items_are_exhausted(trained):
    model = trained("yes\nno\n" * 25, lines=True, valid_fraction=0)
    assert "found only 0 of 3" in get_error_message(
        "sample", "-m", model.path, "--novel", "-n", 3, "-t", 0.2
    )
    assert "run directory" in get_error_message("sample", "-m", "demo", "--novel")


def test_truncated_items_are_rejected(trained):
    model = trained(lines=True, steps=400)
    items = charrnn.samples(model, "", 200, length=5, temperature=0.5, rng_seed=0)
    assert collections.Counter(map(len, items))[4] > 190  # the list has no items of odd length
    assert "Raise --length" in get_error_message("sample", "-m", model.path, "-l", 1, "-t", 0)


def test_default_length_follows_longest_item(trained):
    rng = random.Random(0)
    long = "".join("ab" * round(rng.expovariate(1 / 200) + 1) + "\n" for _ in range(100))
    items = charrnn.samples(trained(long, lines=True), "", 60, temperature=1, rng_seed=0)
    assert max(map(len, items)) > 500


def test_escapes_are_decoded_unless_vocabulary_has_backslash(trained):
    [plain] = run_json("sample", "-m", trained().path, "--seed", r"loud\t", "--stop", r"\n")
    assert plain["seed"] == "loud\t" and "\n" not in plain["text"] and len(plain["text"]) < 500
    process = run_cli(
        "sample", "-m", trained("\\times \\nu\n" * 99).path, "--seed", r"\times", "-l", 0
    )
    assert process.stdout == "\\times\n" and process.stderr.count("$'\\n'") == 1


@pytest.mark.parametrize("extra_options", [[], ["-t", 0.2, "-n", 2], ["--novel", "-n", 40]])
def test_streamed_seeds_equal_batched_seeds(extra_options, trained):
    model = trained(lines="--novel" in extra_options)
    words = ["sample", "-m", model.path, "--seeds", "-", "--rng-seed", 3, "--json", *extra_options]
    seeds, streamed_output = ["ba", "", "ki", "ba"], ""
    with start_cli(*words) as process:
        for seed in seeds:
            print(seed, file=process.stdin, flush=True)
            streamed_output += "".join(
                process.stdout.readline() for _ in range(extra_options[-1] if extra_options else 1)
            )
        process.stdin.close()
    batched_records = run_json(*words, stdin="\n".join(seeds))
    assert [*map(json.loads, streamed_output.splitlines())] == [
        pytest.approx(x, abs=1e-3) for x in batched_records
    ]


def test_novel_is_refused_after_pretraining_on_other_items(trained):
    Path("more.txt").write_text("".join(NAMES.splitlines(True)[:400]).upper())
    tuned = charrnn.train("more.txt", init_from=trained(lines=True), steps=2).model
    assert "fine-tuned from a model of other items" in get_error_message(
        "sample", "-m", tuned, "--novel"
    )


def test_novel_is_allowed_after_pretraining_on_running_text(trained):
    Path("names.txt").write_text(NAMES)
    tuned = charrnn.train("names.txt", lines=True, init_from=trained(), steps=60).model
    process = run_cli("sample", "-m", tuned, "--novel", "-n", 20)
    assert len(set(process.stdout.splitlines()) - set(NAMES.split())) == 20 and not process.stderr
