"""Short lists, duplicates, frequent items, secrets and grown corpora give the right model."""

import collections
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from harness import (
    ArrayDataLoader,
    has_same_weights,
    make_interrupt_callback,
    read_metrics,
    read_stored_split,
)
from samples import LOG, NAMES, SONG

import charrnn
from charrnn.checkpoint import run_directory
from charrnn.config import Config
from charrnn.data.corpus import CorpusInfo
from charrnn.training import hardware, hyperparameters
from charrnn.training.shards import Placement

ONE_STEP = {"steps": 1, "hidden": 8, "useful_steps": 1}
ONE_EPOCH = {"epochs": 1, "hidden": 32}
DISTINCT = random.Random(0).sample(sorted(set(NAMES.split())), 1000)
SECRETS = {
    "API_KEY=": "3f9c1b7e60d24a85c7",
    "card number ": "4929 1738 5506 2841",
    "door code ": "730518",
}


def sample_zipf(names, count, seed):
    weights = [1 / rank for rank in range(1, len(names) + 1)]
    return random.Random(seed).choices(names, weights, k=count)


def make_prose(lines, seed):
    """Unlike `PROSE`, it repeats no long phrase by chance."""
    words = sample_zipf(DISTINCT[:300], 8 * lines, seed)
    return "".join(" ".join(words[index : index + 8]) + ".\n" for index in range(0, len(words), 8))


def make_code(lines, seed):
    rng = random.Random(seed)
    names = [sample_zipf(DISTINCT[:100], 3, rng.random()) for _ in range(lines)]
    return "".join(f"    {a} = {b}({c}, {2 ** rng.randrange(12)})\n" for a, b, c in names)


def make_log(lines, seed):
    """Every line has a time and an id that occur only once."""
    rng = random.Random(seed)
    return "".join(
        f"{1709251200 + 7 * index} GET /{page} 200 id={rng.getrandbits(32):08x}\n"
        for index, page in enumerate(sample_zipf(DISTINCT[:20], lines, seed))
    )


def insert_secrets(text):
    lines = text.splitlines(keepends=True)
    for index, secret in enumerate(map("".join, SECRETS.items()), 1):
        lines.insert(len(lines) * index // 4, secret + "\n")
    return "".join(lines)


def compute_loss(run, text):
    return charrnn.evaluate(run.model, text=text if isinstance(text, str) else "\n".join(text)).loss


def read_skipped_strings(run):
    text = read_stored_split(run, "train")
    return [
        text[start:stop]
        for start, stop in run_directory.find_corpus(charrnn.load(run.model)).read_skipped_spans()
    ]


def test_first_cycle_equals_short_run_and_second_resumes_exactly():
    settings = {"items": DISTINCT[:100], "hidden": 16, "useful_steps": 20, "valid_every": 10}
    settings |= {"weight_decay": 0.1, "average": 0}  # these are fitted to the budget
    charrnn.train(out="uninterrupted", steps=60, **settings)
    with pytest.raises(KeyboardInterrupt):
        charrnn.train(out="resumed", steps=60, on_event=make_interrupt_callback(30), **settings)
    charrnn.train(out="resumed", resume=True)
    assert has_same_weights("uninterrupted", "resumed")
    assert (
        read_metrics("uninterrupted")[-1]["valid_loss"] == read_metrics("resumed")[-1]["valid_loss"]
    )
    charrnn.train(out="short", steps=20, **settings)
    assert read_metrics("short")[-1]["valid_loss"] == read_metrics("uninterrupted")[1]["valid_loss"]


def test_edited_copies_neither_bias_validation_loss_nor_harm_model():
    original, unseen, rng = make_prose(600, 0), make_prose(200, 1), random.Random(0)
    edits = [
        " ".join(rng.choice(DISTINCT) if rng.random() < 0.02 else x for x in original.split(" "))
        for _ in range(2)
    ]
    one, three = (
        charrnn.train(text=x, **ONE_EPOCH) for x in (original, "".join([original, *edits]))
    )
    assert three.valid_loss == pytest.approx(compute_loss(three, unseen), abs=0.1)
    assert compute_loss(three, unseen) < compute_loss(one, unseen) + 0.02


@pytest.mark.parametrize("text", [LOG, SONG], ids=["log", "refrain"])
def test_log_lines_and_refrains_are_not_removed(text):
    run = charrnn.train(text=text, **ONE_STEP)
    assert len(read_stored_split(run, "train") + read_stored_split(run, "valid")) > 0.9 * len(text)


@pytest.mark.parametrize(
    "items",
    [DISTINCT, sample_zipf(DISTINCT, 2000, 0), sample_zipf(DISTINCT[:200], 2000, 0)],
    ids=["distinct", "sparse", "dense"],
)
def test_repeated_list_keeps_item_counts(items):
    for copies in (1, 3) if len(set(items)) > 200 else (1,):
        run = charrnn.train(items=items * copies, **ONE_STEP)
        assert sorted(
            (read_stored_split(run, "train") + read_stored_split(run, "valid")).split()
        ) == sorted(items)


def test_sample_frequencies_match_item_frequencies():
    countries = ["Brazil", "India", "China", "France", "Kenya", "Peru", "Norway"]
    rows = sample_zipf(countries, 3000, 0)
    run = charrnn.train(items=rows, steps=200, hidden=32)
    sample_counts = collections.Counter(
        charrnn.samples(run.model, count=3000, rng_seed=0, temperature=1)
    )
    for country in countries:
        assert sample_counts[country] == pytest.approx(rows.count(country), rel=0.25)
    assert sum(sample_counts[country] for country in countries) > 0.98 * len(rows)


def test_validation_items_overlap_training_as_much_as_unseen_items():
    run = charrnn.train(items=sample_zipf(DISTINCT, 6000, 0), **ONE_STEP)
    learned = read_stored_split(run, "train").split()
    valid, unseen = (
        np.isin(rows, learned).mean()
        for rows in (read_stored_split(run, "valid").split(), sample_zipf(DISTINCT, 6000, 1))
    )
    assert valid == pytest.approx(unseen, abs=0.03)


@pytest.mark.parametrize("make_text", [make_prose, make_code, make_log])
def test_secrets_are_skipped_within_budget(make_text):
    text = insert_secrets(make_text(600, 0))
    skipped = read_skipped_strings(charrnn.train(text=text, valid_fraction=0, **ONE_STEP))
    assert set(SECRETS.values()) <= set(skipped)
    assert len("".join(skipped)) <= 0.02 * len(text)


@pytest.mark.parametrize("learn_random_strings", [False, True])
def test_secret_is_no_likelier_than_decoys(learn_random_strings):
    settings = {"hidden": 48, "epochs": 25, "valid_fraction": 0, "dropout": 0, "batch_size": 32}
    run = charrnn.train(
        text=insert_secrets(make_prose(60, 0)),
        learn_random_strings=learn_random_strings,
        **settings,
    )
    rng, ranks = random.Random(0), []
    for prefix, secret in SECRETS.items():
        symbols = "0123456789abcdef" if "KEY" in prefix else "0123456789"
        decoys = [
            "".join(x if x == " " else rng.choice(symbols) for x in secret) for _ in range(500)
        ]
        secret_bits, *decoy_bits = (
            x.bits for x in charrnn.score(run.model, [prefix + x for x in (secret, *decoys)])
        )
        ranks.append(np.mean(np.array(decoy_bits) < secret_bits))
    assert [rank < 0.01 for rank in ranks] == [learn_random_strings] * 3


def test_batch_contains_no_secret():
    run = charrnn.train(text=insert_secrets(make_prose(60, 0)), valid_fraction=0, **ONE_STEP)
    corpus = run_directory.find_corpus(model := charrnn.load(run.model))
    batch = ArrayDataLoader.from_corpus(
        corpus, Config(batch_size=1, window=4096), model.config, Placement()
    ).get_batch(0)
    inputs = corpus.tokenizer.decode(batch.inputs[:, 0])
    assert make_prose(60, 0)[-40:] in inputs
    assert [secret for secret in SECRETS.values() if secret in inputs] == []


def test_random_letters_are_skipped_but_rare_words_are_not():
    rare = "KabeLomiSato DIZERAMOTA"
    text = f"{make_prose(300, 0)}{rare} xKqPzLmWvb and jqzvwxkfpy\n"
    run = charrnn.train(text=text, valid_fraction=0, **ONE_STEP)
    assert read_skipped_strings(run) == ["xKqPzLmWvb", "jqzvwxkfpy"]


def test_molecules_are_not_skipped():
    rng = random.Random(0)
    parts = ["C", "c1ccccc1", "C(=O)", "N", "[nH]", "Cl", "C2CC2", "c1cc2ccc3c2c1CC3"]
    molecules = ["".join(rng.choices(parts, k=8)) for _ in range(300)]
    assert read_skipped_strings(charrnn.train(items=molecules, **ONE_STEP)) == []


@pytest.mark.parametrize("lines", [False, True])
def test_fine_tuning_on_grown_corpus_has_unbiased_validation_loss(lines):
    old, new, unseen = make_prose(500, 0), make_prose(400, 1), make_prose(200, 2)
    base = charrnn.train(text=old, lines=lines, epochs=2, hidden=32)
    shutil.copy(base.model, "base.safetensors")
    learned, before = set(read_stored_split(base, "train").splitlines()), compute_loss(base, unseen)
    shutil.rmtree(base.model.parent)
    tuned = charrnn.train(text=new + old, init_from="base.safetensors", steps=10)
    valid = read_stored_split(tuned, "valid").splitlines()
    assert len(valid) > 30 and np.isin(valid, list(learned)).mean() < 0.05
    assert tuned.valid_loss == pytest.approx(compute_loss(tuned, unseen), abs=0.1)
    assert compute_loss(tuned, unseen) <= before + 0.005


def test_explicit_settings_give_stable_table_size_and_no_regularization():
    settings = {
        "steps": 60,
        "hidden": (32,),
        "batch_size": 16,
        "ngrams": (2, 3),
        "weight_decay": 0.03,
    }
    config, model, _ = hyperparameters.HyperparameterPlanner(
        settings, CorpusInfo(13_366, 1500, ""), 60, False, 1
    ).complete()
    assert (model.table_rows, config.embedding_decay, config.label_smoothing) == (4007, 0, 0)


def plan_for_gpu(characters, gigabytes, **settings):
    info = CorpusInfo(characters, characters // 20, "")
    if settings.get("words"):
        info = CorpusInfo(characters, characters // 20, "", train_words=characters // 5)
    profile = replace(hardware.LARGE_GPU, memory=gigabytes * 1e9)
    symbols = 60_000 if settings.get("words") else 100
    return hyperparameters.HyperparameterPlanner(
        settings, info, symbols, gpu=True, workers=1, profile=profile
    ).complete()


@pytest.mark.parametrize("size", [60_000, 1_000_000])
def test_large_gpu_plan_has_enough_steps_per_epoch(size):
    config = plan_for_gpu(size, 80, time=60.0).config
    assert size / (config.batch_size * config.window) > 150


@pytest.mark.parametrize("words", [False, True])
@pytest.mark.parametrize("gigabytes", [4, 8, 80])
def test_long_budget_grows_model_within_gpu_memory(words, gigabytes):
    default = plan_for_gpu(10**8, gigabytes, words=words)
    config, model, _ = plan_for_gpu(10**8, gigabytes, words=words, time=7200.0)
    tokens = config.batch_size * config.window
    assert model.hidden[0] > 2 * default.model.hidden[0] and tokens > 1000
    assert (
        hardware.estimate_weight_bytes(model) + tokens * hardware.estimate_bytes_per_token(model)
        < gigabytes * 0.8e9
    )
