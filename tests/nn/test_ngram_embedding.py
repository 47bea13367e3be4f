"""The n-gram embedding: its updates, and its reset at each epoch."""

from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    compute_reference_losses,
    has_same_weights,
    load_run,
    make_interrupt_callback,
    make_train_step,
    read_metrics,
)
from samples import CELLS, NAMES, PROSE, WITH_TABLE

import charrnn
from charrnn.model.config import ModelConfig
from charrnn.nn.ngram_embedding import (
    QuantizedNgramEmbedding,
    TrainableNgramEmbedding,
    quantize_rows,
)

SMALL = {"hidden": 16, "batch_size": 32, **WITH_TABLE}


def test_adagrad_updates_only_rows_that_were_read():
    config = ModelConfig(vocab_size=2, hidden=(1,), ngrams=(1, 2), table_rows=50, feature_width=3)
    embedding, rng = (
        TrainableNgramEmbedding(config, "cpu", lr=0.3, initial_accumulator=0.5),
        np.random.default_rng(0),
    )
    values, squares = np.zeros((50, 3)), np.full(50, 0.5)
    for _ in range(3):
        rows, gradient = rng.integers(20, size=(4, 2, 2)), rng.normal(size=(4, 2, 3))
        np.testing.assert_allclose(
            embedding(torch.tensor(rows)).detach(), values[rows].sum(2), atol=1e-5
        )
        embedding.update(torch.tensor(rows), torch.tensor(gradient).float())
        reads = [(row, gradient[at[:2]]) for at, row in np.ndenumerate(rows)]
        for row, row_gradient in reads:
            squares[row] += row_gradient @ row_gradient
        for row, row_gradient in reads:
            values[row] -= 0.3 * row_gradient / np.sqrt(squares[row])
    stored = QuantizedNgramEmbedding(*quantize_rows(embedding.values))
    np.testing.assert_allclose(
        stored.values * stored.scales[:, None], values, atol=abs(values).max() / 250
    )
    assert not stored.values[20:].any()


@pytest.mark.parametrize("cell", CELLS)
def test_embedding_lowers_loss_of_each_cell_in_first_epoch(cell):
    words = NAMES.split()[::10]
    text = " ".join(np.random.default_rng(0).choice(words, 6000))
    plain, with_ngrams = (
        charrnn.train(
            text=text, cell=cell, hidden=16, epochs=1, batch_size=16, ngrams=x, context=0
        ).valid_loss
        for x in ("none", "2,3,4,6")
    )
    assert with_ngrams < plain - 0.15


def test_repeated_epochs_do_not_memorise_noise():
    text = "".join(np.random.default_rng(0).choice(list("abcd"), 6000))
    result = charrnn.train(text=text, epochs=6, ngrams="8", hidden=8, batch_size=16)
    assert read_metrics(result.model.parent)[-1]["valid_loss"] < np.log(4) + 0.05


@pytest.mark.parametrize("valid_fraction", [0, 0.1])
def test_partial_epoch_never_replaces_full_epoch(valid_fraction, book):
    settings = {
        "out": "run",
        "resume": True,
        "steps": 200,
        "valid_every": 10,
        "valid_fraction": valid_fraction,
    }
    for stop in (120, 170):
        with pytest.raises(KeyboardInterrupt):
            charrnn.train(book, on_event=make_interrupt_callback(stop), **settings, **SMALL)
        assert (
            0 <= load_run("run").progress.epoch_start - charrnn.load("run").results.best_step <= 5
        )


@pytest.mark.parametrize("steps", [20, 100])
def test_finished_run_resumes_with_larger_budget(steps, book):
    first = charrnn.train(book, out="run", steps=steps, **SMALL)
    assert "table.values" not in load_run("run").step_state
    assert charrnn.train(out="run", resume=True, steps=2 * steps).valid_loss < first.valid_loss


def test_ngrams_do_not_span_items_in_training(trained):
    model = trained(lines=True, batch_size=1, dropout=0, **WITH_TABLE)
    items = ["bado", "kilemi", "za", "tomi"]
    ids = model.tokenizer.encode("\n" + "\n".join(items) + "\n")
    train_step = make_train_step(model, ids, {k: w.copy() for k, w in model.weights.items()})
    train_step.start_epoch(0)
    train_step.ngram_embedding.lr = 0
    for step in range(2):
        train_step.step(step, 0.0)
    expected = sum(compute_reference_losses(model, item + "\n").sum() for item in items)
    assert train_step.totals[0].item() == pytest.approx(expected, rel=1e-4)


def test_fine_tuning_resets_to_pretrained_embedding_and_resumes_exactly(trained):
    pretrained = trained(**WITH_TABLE)
    Path("new.txt").write_text(NAMES[:4000].upper())
    settings = {"init_from": pretrained, "steps": 60, "batch_size": 16}
    uninterrupted = charrnn.load(charrnn.train("new.txt", **settings).model)
    kept = (uninterrupted.weights["ngrams.values"] == pretrained.weights["ngrams.values"]).all(1)
    assert pretrained.weights["ngrams.values"][kept].any() and not kept.all()
    with pytest.raises(KeyboardInterrupt):
        charrnn.train("new.txt", out="resumed", on_event=make_interrupt_callback(30), **settings)
    assert has_same_weights(uninterrupted, charrnn.train(out="resumed", resume=True).model)
    assert not charrnn.load(
        charrnn.train("new.txt", init_from=trained(), steps=1).model
    ).config.ngrams


def test_dynamic_evaluation_starts_from_stored_embedding(trained):
    model = trained(**WITH_TABLE)
    static, dynamic = (charrnn.evaluate(model, text=PROSE[:60], dynamic=x) for x in (False, True))
    assert dynamic.loss == pytest.approx(static.loss, abs=1e-4)


@pytest.mark.parametrize("budget", [{"epochs": 1}, {"steps": 60}])
def test_short_first_epoch_does_not_freeze_best_model(budget, book):
    with pytest.raises(KeyboardInterrupt):
        charrnn.train(book, out="run", on_event=make_interrupt_callback(46), **budget, **SMALL)
    assert charrnn.load("run").results.best_step > 30


def test_truncated_last_epoch_is_kept_if_better(book):
    charrnn.train(book, out="run", steps=50, **SMALL)
    assert (
        charrnn.load(charrnn.train(out="run", resume=True, steps=85).model).results.best_step == 85
    )
