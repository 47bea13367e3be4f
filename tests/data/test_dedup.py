"""Only exact duplicates are removed, and text that shares a passage stays in one split."""

import collections
import logging
import random
import string

import pytest
from harness import read_stored_split

import charrnn

ONE_STEP = {"steps": 1, "hidden": 8}


def make_text(rng, word_count):
    words = ("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(word_count))
    return " ".join(words)


def read_items(result, part):
    eos_token = charrnn.load(result.model).tokenizer.eos_token
    return read_stored_split(result, part).split(eos_token)[:-1]


def make_groups(kind, rng):
    """Lists of distinct items. The items of a list share a passage."""
    for index in range(60):
        passage = make_text(rng, 80)
        if kind == "mail":
            yield [passage, f"{make_text(rng, 10)}\n\nYou wrote:\n> {passage}"]
        elif kind == "thread":  # the first and the last item share nothing
            reply = make_text(rng, 50)
            yield [passage, f"{reply}\n> {passage}", f"{make_text(rng, 5)}\n> {reply}"]
        else:
            yield [f"{passage[:220]}\nQuestion {index}: {make_text(rng, 4)}?" for _ in range(5)]


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("kind", ["mail", "thread", "questions"])
def test_items_that_share_passage_are_kept_on_one_side(kind, has_labels):
    rng = random.Random(0)
    groups = list(make_groups(kind, rng))
    items = [item for group in groups for item in group]
    rng.shuffle(items)
    labels = rng.choices(["yes", "no"], k=len(items)) if has_labels else None
    result = charrnn.train(items=items, labels=labels, **ONE_STEP)
    train, valid = read_items(result, "train"), read_items(result, "valid")
    assert sorted(train + valid) == sorted(items)
    assert charrnn.load(result.model).corpus.items == len(items)
    assert len(valid) == pytest.approx(0.1 * len(items), rel=0.2)
    assert all(len({item in valid for item in group}) == 1 for group in groups)


def test_template_in_every_item_does_not_link_them():
    rng = random.Random(0)
    template = make_text(rng, 100)
    items = [f"{template} {make_text(rng, 10)}" for _ in range(100)]
    result = charrnn.train(items=items, **ONE_STEP)
    assert (len(read_items(result, "train")), len(read_items(result, "valid"))) == (90, 10)


@pytest.mark.parametrize("rng_seed", range(3))
def test_group_that_dominates_corpus_is_in_training_split(rng_seed):
    rng = random.Random(rng_seed)
    passage = make_text(rng, 100)
    variants = [f"{make_text(rng, 3)} {passage}" for _ in range(6)]
    others = [make_text(rng, 100) for _ in range(4)]
    result = charrnn.train(
        items=variants + others, rng_seed=rng_seed, valid_fraction=0.5, **ONE_STEP
    )
    valid = read_items(result, "valid")
    assert valid and set(valid) <= set(others)


@pytest.mark.parametrize("separator", ["\n", ". "], ids=["lines", "sentences"])
@pytest.mark.parametrize("seed", range(3))
def test_running_text_keeps_edits_and_validates_only_unedited_text(separator, seed):
    rng = random.Random(seed)
    original = [make_text(rng, 10) for _ in range(400)]
    lines, edited = list(original), set()
    for _ in range(2):
        for line in original:
            if rng.random() < 0.05:
                lines.append(make_text(rng, 4))
            if rng.random() < 0.1:
                edited.add(line)
                line = f"{line[:30]}{make_text(rng, 1)} {line[30:]}"
            lines.append(line)
    result = charrnn.train(text="".join(line + separator for line in lines), **ONE_STEP)
    train, valid = read_stored_split(result, "train"), read_stored_split(result, "valid")
    corpus = charrnn.load(result.model).corpus
    restored, position = "", 0
    for start, stop in corpus.valid_blocks:
        train_length = start - len(restored)
        restored += train[position : position + train_length]
        position += train_length
        restored += valid[len(restored) - position :][: stop - start]
    restored += train[position:]
    assert [line for line in lines if line not in restored] == []
    assert len(restored) < 1.02 * sum(len(line + separator) for line in set(lines))
    assert len(valid) > 0.08 * len(restored)
    assert [line for line in edited if line[:30] in valid and line[:30] in train] == []


def test_counts_and_warning_describe_items_that_are_used(caplog):
    rng = random.Random(0)
    items = [make_text(rng, 2) for _ in range(100)]
    labels = rng.choices(["a", "b"], k=100)
    with caplog.at_level(logging.WARNING, "charrnn"):
        result = charrnn.train(items=items * 3, labels=labels * 3, **ONE_STEP)
    corpus = charrnn.load(result.model).corpus
    assert (corpus.items, corpus.mean_item) == (100, 12)
    assert dict(zip(corpus.labels, corpus.label_counts, strict=True)) == collections.Counter(labels)
    assert "left out 200 of 300 items" in caplog.text
