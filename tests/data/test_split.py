"""Which text is in the validation split, and that it is not in the training split too."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import compute_reference_losses, read_metrics, read_stored_split
from hypothesis import given
from hypothesis import strategies as st
from samples import LOG, NAMES, PROSE

import charrnn
from charrnn.checkpoint import run_directory
from charrnn.data import spans, split, token_sequence
from charrnn.data.token_sequence import TokenSequence
from charrnn.evaluation import bleu

QUICK = {"steps": 3, "hidden": 8}


@given(st.integers(1, 30_000), st.floats(0, 0.99), st.integers(2, 500))
def test_blocks_partition_text_by_fraction(size, fraction, line_length):
    text = TokenSequence(np.where(np.arange(size) % line_length, 1, 0), None, 0, has_items=False)
    result = split.split_blocks(text, fraction, (), spans.from_bounds())
    positions = spans.list_positions(np.concatenate([result.train, result.valid]))
    np.testing.assert_array_equal(np.sort(positions), np.arange(size))
    blocks, max_shift = split.plan_blocks(size, fraction)
    tolerance = len(blocks) * (2 * max_shift + 1) + 1
    assert abs(spans.sum_lengths(result.valid) - size * fraction) <= tolerance


@given(
    st.lists(st.lists(st.integers(1, 9), max_size=4), min_size=1, max_size=400),
    st.floats(0, 0.9),
    st.integers(0, 9),
)
def test_items_stay_whole_and_only_frequent_ones_are_in_both_splits(items, fraction, seed):
    ids = np.array([token_id for item in items for token_id in [*item, 0]], np.uint8)
    text = TokenSequence(ids, None, 0, has_items=True)
    result = split.split_items(text, fraction, (), seed, keep_repeats=True)
    train, valid = (ids[spans.list_positions(x)].tobytes().split(b"\0")[:-1] for x in result[:2])
    assert train and sorted(train + valid) == sorted(map(bytes, items))
    assert all(items.count(list(x)) >= min(5, len(items) / 50) for x in set(train) & set(valid))


def test_sharded_split_keeps_every_item_and_about_the_fraction(monkeypatch):
    monkeypatch.setattr(split, "SHARD_SIZE", 1000)
    items = sorted(set(NAMES.split()))
    result = charrnn.train(items=items, valid_fraction=0.2, **QUICK)
    train, valid = (read_stored_split(result, part).split() for part in ("train", "valid"))
    assert sorted(train + valid) == items
    assert len(valid) / len(items) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize("chunk_size", [1000, 1 << 22])
def test_validation_blocks_are_whole_lines_spread_over_all_files(chunk_size, book, monkeypatch):
    monkeypatch.setattr(token_sequence, "CHUNK_SIZE", chunk_size)
    Path("log.txt").write_text(LOG[:1900])
    model = charrnn.load(charrnn.train([book, "log.txt"], **QUICK).model)
    text, blocks = PROSE + LOG[:1900], model.corpus.valid_blocks
    is_valid = np.zeros(len(text), bool)
    for start, stop in blocks:
        is_valid[start:stop] = True
    characters = np.array(list(text))
    assert read_stored_split(model, "valid") == "".join(characters[is_valid])
    assert read_stored_split(model, "train") == "".join(characters[~is_valid])
    assert all(0.04 < part.mean() < 0.2 for part in np.array_split(is_valid, 6))
    assert is_valid[len(PROSE) :].mean() < 0.2
    assert np.mean([text[edge - 1] == "\n" for block in blocks for edge in block]) > 0.9
    assert model.settings["valid_fraction"] == pytest.approx(is_valid.mean(), abs=0.01)
    reseeded = charrnn.train([book, "log.txt"], rng_seed=5, **QUICK)
    assert charrnn.load(reseeded.model).corpus.valid_blocks == blocks


@pytest.mark.parametrize("context", [0, 300])
def test_each_block_is_scored_after_its_true_context(context, trained):
    model, size = trained(context=context), 128 + context
    losses = [
        compute_reference_losses(model, PROSE[start - size : stop])[size:]
        for start, stop in model.corpus.valid_blocks
    ]
    assert charrnn.evaluate(model).loss == pytest.approx(np.concatenate(losses).mean(), abs=1e-4)
    assert model.results.valid_loss == pytest.approx(np.concatenate(losses).mean(), abs=1e-4)


def test_bleu_excerpts_do_not_cross_block_boundaries(trained):
    model = trained()
    corpus = run_directory.find_corpus(model)
    pairs = bleu.select_excerpts([passage.text for passage in corpus.read_validation(128)])
    assert pairs and all(prompt + reference in PROSE for prompt, reference in pairs)
    joins = [
        PROSE[start - 25 : start] + PROSE[stop : stop + 25]
        for start, stop in model.corpus.valid_blocks
    ]
    joins = [join for join in joins if join not in PROSE]
    assert all(join in read_stored_split(model, "train") for join in joins)
    assert bleu.measure_copied_spans(joins, corpus) == 0


def test_tiny_validation_split_does_not_select_checkpoint(book):
    result = charrnn.train(book, valid_fraction=0.00006, hidden=16, steps=100, valid_every=10)
    model = charrnn.load(result.model)
    assert (model.corpus.valid_characters, model.results.best_step) == (1, 100)
    assert result.valid_loss == read_metrics(result.model.parent)[-1]["valid_loss"]


@pytest.mark.parametrize("lines", [False, True])
def test_duplicate_files_are_read_once_and_validation_file_is_excluded(lines):
    Path("texts").mkdir()
    Path("texts/a.txt").write_text(NAMES)
    Path("texts/b.txt").write_text(NAMES + "more\n")
    Path("texts/link.txt").symlink_to("a.txt")
    Path("texts/packed.gz").write_bytes(gzip.compress(NAMES.replace("\n", "\r\n").encode()))
    for name in ("valid.txt", "valid copy.txt"):
        Path("texts", name).write_text("bored\n")
    options = {"valid": "texts/valid.txt", "lines": lines, "out": "run", "resume": True, **QUICK}
    options["keep_repeats"] = True
    result = charrnn.train(["texts", "texts/a.txt"], **options)
    assert sorted(read_stored_split(result, "train").split()) == sorted(
        [*NAMES.split() * 2, "more"]
    )
    assert read_stored_split(result, "valid") == "bored\n"
    assert charrnn.train(["texts", "texts/a.txt"], **options) == result
    with pytest.raises(charrnn.CharrnnError, match="no text besides"):
        charrnn.train("texts/valid.txt", valid="texts/valid copy.txt")


@pytest.mark.parametrize("lines", [False, True])
def test_fine_tuning_on_same_text_reuses_split(lines, book):
    base = charrnn.train(book, lines=lines, valid_fraction=0.23, rng_seed=4, **QUICK)
    shutil.copy(base.model, "base.safetensors")
    tuned = charrnn.train(book, init_from="base.safetensors", steps=2)
    assert read_stored_split(tuned, "valid") == read_stored_split(base, "valid")
    assert charrnn.load(tuned.model).settings["valid_fraction"] == 0.23


@pytest.mark.parametrize("part", ["train", "valid"])
def test_damaged_corpus_file_raises(part):
    Path("list.txt").write_text(NAMES)
    charrnn.train("list.txt", lines=True, out="run", **QUICK)
    path = Path(f"run/encoded-corpus/{part}.bin")
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(charrnn.CharrnnError, match=f"{part}.bin is missing or damaged"):
        charrnn.sample("run", novel=True)
    with pytest.raises(charrnn.CharrnnError, match="damaged"):
        charrnn.train(out="run", resume=True, steps=9)
