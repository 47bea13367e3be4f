import collections
import dataclasses
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import compute_reference_losses, get_error_message, run_cli, run_json
from samples import LABELLED, NAMES, PROSE, SURNAMES
from sklearn import metrics

import charrnn
from charrnn.checkpoint.run_directory import find_corpus


def set_block_size(monkeypatch, size):
    for module in ("inference.engine", "evaluation.passages"):
        monkeypatch.setattr(f"charrnn.{module}.BLOCK_SIZE", size)


@pytest.mark.parametrize("state", ["carry", "reset"])
@pytest.mark.parametrize("size", [1, 2, 700, 5000])
def test_every_character_is_scored_once(state, size, trained, monkeypatch):
    set_block_size(monkeypatch, 3000)
    model, text = trained(state=state), ("Ж" + PROSE)[:size]
    result = charrnn.evaluate(model, text=text)
    assert result.loss == pytest.approx(compute_reference_losses(model, text).mean(), abs=2e-4)
    assert (result.characters, result.unknown) == (size, 1)
    assert result.perplexity == pytest.approx(2**result.bpc) == pytest.approx(math.exp(result.loss))


def test_items_are_scored_independently_with_eos(trained):
    model, items = trained(lines=True), NAMES.split()[::9]
    expected = np.concatenate([compute_reference_losses(model, item + "\n") for item in items])
    result = charrnn.evaluate(model, text="\n".join(items))
    assert (result.loss, result.characters) == (pytest.approx(expected.mean()), len(expected))
    bits = [line.bits for line in charrnn.score(model, items)]
    assert sum(bits) == pytest.approx(expected.sum() / math.log(2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_running_text_model_reads_each_item_from_initial_state(dynamic, trained):
    model, items = trained(), ["The cat", "A dog"]
    result = charrnn.evaluate(model, text="\n".join(items), lines=True, dynamic=dynamic)
    expected = np.concatenate([compute_reference_losses(model, item) for item in items])
    assert result.loss == pytest.approx(expected.mean(), abs=5e-3 if dynamic else 1e-5)


def test_chunked_loss_equals_sequential_loss_for_long_memory(trained, monkeypatch):
    set_block_size(monkeypatch, 7000)
    model = trained(context=0)
    weights = {name: weight.copy() for name, weight in model.weights.items()}
    # Unit 0 becomes a counter that grows for thousands of characters, and drives the logits.
    weights["ahead.0.table"][:, ::32] = 0
    weights["ahead.0.recurrent"][::32] = 0
    weights["ahead.0.bias"][::32] = [20, 20, 2e-4, 20]
    weights["head.weight"][:, 0] = np.linspace(-3, 3, len(model.tokenizer))
    model = dataclasses.replace(model, weights=weights)
    losses = compute_reference_losses(model, PROSE)
    assert losses[-1000:].mean() > losses[:1000].mean() + 0.1
    assert charrnn.evaluate(model, text=PROSE).loss == pytest.approx(losses.mean(), abs=0.002)

    long_line = PROSE[:5000].replace("\n", " ")
    short_score, long_score = charrnn.score(model, ["The cat", long_line])
    expected_loss = compute_reference_losses(model, long_line).mean()
    assert long_score.bpc * math.log(2) == pytest.approx(expected_loss, abs=0.002)
    expected_nll = compute_reference_losses(model, "The cat").sum()
    assert short_score.bits * math.log(2) == pytest.approx(expected_nll, 1e-4)


def test_empty_text_is_error():
    assert "no text" in get_error_message("evaluate", "-m", "demo", "-")


def test_two_models_are_compared_on_one_pipe(trained):
    shutil.copy(trained().path, "prose.safetensors")
    text = "A dog paints the moon.\nwhat is noble in the soul\n"
    output = run_cli("evaluate", "-", "-m", "demo", "-m", "prose.safetensors", stdin=text).stdout
    rows = [line.split() for line in output.splitlines()]
    assert [row[:2] for row in rows] == [["model", "cell"], ["demo", "lstm"], ["prose", "lstm"]]
    assert f"{charrnn.evaluate('prose.safetensors', text=text).bpc:.4f}" in rows[2]


def test_comparison_has_a_column_for_each_differing_setting(trained):
    def get_setting_columns(*models):
        output = run_cli("evaluate", *(x for model in models for x in ("-m", model.path))).stdout
        header, *rows = map(str.split, output.splitlines())
        columns = dict(zip(header[::-1], zip(*(x[::-1] for x in rows), strict=True), strict=False))
        return {key: columns[key] for key in header[header.index("accuracy") + 1 :]}

    first = trained(steps=2, dropout=0, clip=1)
    assert get_setting_columns(first, first) == {}
    second = trained(steps=2, dropout=0, clip=0.25, keep_repeats=True)
    expected = {"keep_repeats": ("false", "true", "false"), "clip": ("1", "0.25", "1")}
    assert get_setting_columns(first, second, first) == expected


def test_validation_items_are_scored_under_their_labels(trained):
    model = trained(**LABELLED)
    result = charrnn.evaluate(model)
    assert "known label" in run_cli("evaluate", "-m", model.path).stdout
    assert result.label_accuracy > 0.95
    assert result.loss == pytest.approx(model.results.valid_loss, abs=1e-4)
    unlabelled_text = "".join(find_corpus(model).read_chunks("valid"))
    assert result.loss < charrnn.evaluate(model, text=unlabelled_text).loss - 0.05
    assert charrnn.evaluate(model, dynamic=True).loss == pytest.approx(result.loss, abs=0.1)


def test_label_metrics_match_scikit_learn(trained):
    model, rng = trained(**LABELLED), random.Random(0)
    rows = [(name[: rng.randint(3, 7)], label) for name, label in SURNAMES[::5]]
    rows.append(("Παπάς", "Greek"))
    Path("test.csv").write_text("name,language\n" + "".join(f"{x},{y}\n" for x, y in rows), "utf-8")
    texts, targets = zip(*rows, strict=True)
    predictions = [result.label or "" for result in charrnn.classify(model, texts)]
    [record] = run_json("evaluate", "-m", model.path, "test.csv")
    scores = metrics.precision_recall_fscore_support(
        targets, predictions, labels=model.labels, average=None
    )
    for key, expected in zip(("precision", "recall", "f1", "support"), scores, strict=True):
        assert [record["labels"][label][key] for label in model.labels] == pytest.approx(expected)
    assert record["macro_f1"] == pytest.approx(scores[2].mean())
    assert record["label_accuracy"] == pytest.approx(metrics.accuracy_score(targets, predictions))
    counts = {(x, y): count for x, row in record["confusion"].items() for y, count in row.items()}
    assert counts == collections.Counter(zip(targets, predictions, strict=True))

    output = run_cli("evaluate", "-m", model.path, "test.csv").stdout
    table = [line.split() for line in output.splitlines()]
    assert [row[0] for row in table[:4]] == ["label", "Italian", "Russian", "Greek"]
    assert [row[-1] for row in table[:4]] == ["support", "120", "60", "21"]
    assert ["Greek", "(no", "label)", "1"] in table
