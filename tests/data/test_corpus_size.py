"""Training on very small and very large corpora and vocabularies."""

import tracemalloc
from pathlib import Path

import pytest
from harness import read_stored_split
from samples import NAMES, PROSE

import charrnn

TINY_SETTINGS = {"steps": 3, "hidden": 8}


def test_vocabulary_limit_keeps_frequent_characters(caplog):
    rare = "".join(map(chr, range(0x30000, 0x30000 + 50_000)))
    Path("vast.txt").write_text(rare + "\U000e0100" * 5, encoding="utf-8")
    model = charrnn.load(charrnn.train("vast.txt", batch_size=2, **TINY_SETTINGS).model)
    assert len(model.tokenizer) == 10_001 and "\U000e0100" in model.tokenizer.characters
    assert "40,001 rarest" in caplog.text
    assert "\ufffd" not in charrnn.sample(model, length=50, temperature=1)


def test_min_count_drops_rare_characters(book):
    book.write_text("§" + PROSE, encoding="utf-8")
    model = charrnn.load(charrnn.train(book, min_count=2, **TINY_SETTINGS).model)
    assert set(model.tokenizer.characters) == set(PROSE)


@pytest.mark.parametrize(
    ("size", "common_count", "rare_count", "user_value", "min_count"),
    [
        (3_000_000, 300, 400, None, 3),
        (3_000_000, 300, 400, 1, 1),
        (3_000_000, 100, 100, None, 1),
        (1_500_000, 300, 400, None, 1),
    ],
)
def test_default_min_count_depends_on_corpus_and_vocabulary_size(
    size, common_count, rare_count, user_value, min_count
):
    alphabet = "".join(map(chr, range(0x4E00, 0x4E00 + common_count + rare_count)))
    Path("wide.txt").write_text(
        alphabet + alphabet[:common_count] * (size // common_count), encoding="utf-8"
    )
    result = charrnn.train(
        "wide.txt", min_count=user_value, valid_fraction=0.001, context=0, **TINY_SETTINGS
    )
    model = charrnn.load(result.model)
    assert model.settings["min_count"] == min_count
    assert model.tokenizer.characters == (alphabet if min_count == 1 else alphabet[:common_count])


@pytest.mark.parametrize("fraction", [None, 0])
@pytest.mark.parametrize("size", [0, 1, 50, 1500])
def test_tiny_corpus_trains_or_error_names_min_size(size, fraction):
    Path("tiny.txt").write_text(PROSE[:size], encoding="utf-8")
    if size < 50:
        with pytest.raises(charrnn.CharrnnError, match=r"at least 1\d"):
            charrnn.train("tiny.txt", valid_fraction=fraction)
    else:
        result = charrnn.train("tiny.txt", valid_fraction=fraction)
        assert (result.valid_loss is None) == (fraction == 0)
        assert len(charrnn.sample(result.model, length=20)) == 20


@pytest.mark.parametrize("keep_repeats", [True, False])
def test_only_frequent_items_are_in_both_splits(keep_repeats):
    Path("list.txt").write_text(NAMES * 2)
    result = charrnn.train("list.txt", lines=True, keep_repeats=keep_repeats, **TINY_SETTINGS)
    train, valid = (read_stored_split(result, part).split() for part in ("train", "valid"))
    assert all((train + valid).count(frequent) >= 5 for frequent in set(train) & set(valid))
    assert sorted(train + valid) == sorted(NAMES.split() * (2 if keep_repeats else 1))
    assert len(set(valid)) / len(set(NAMES.split())) == pytest.approx(0.1, abs=0.02)


def test_memory_and_validation_size_are_bounded(monkeypatch):
    monkeypatch.setattr("charrnn.training.shards.SHARD_BYTES", 1 << 20)
    peaks = []
    for copies in (900, 2700):
        Path("big.txt").write_text(PROSE * copies, encoding="utf-8")
        tracemalloc.start()
        result = charrnn.train("big.txt", valid_size=5000, **TINY_SETTINGS)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert charrnn.load(result.model).corpus.valid_characters == pytest.approx(
            min(250_000, 50 * (copies * len(PROSE)) ** 0.5), rel=0.01
        )
    assert peaks[1] - peaks[0] < 0.5 * 1800 * len(PROSE)
