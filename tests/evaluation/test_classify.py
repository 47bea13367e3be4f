import collections
import math
import random
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from harness import (
    ROOT,
    compute_reference_logits,
    compute_reference_losses,
    get_error_message,
    make_interrupt_callback,
    run_cli,
    run_json,
)
from samples import LABELLED, LOG, PROSE, SURNAMES

import charrnn
from charrnn.checkpoint import run_directory
from charrnn.evaluation.classify import MIN_SHORTLIST_RATIO
from charrnn.inference.engine import Engine
from charrnn.model.linear_classifier import Mix, MixWeights

LABEL_PRIORS = np.array([0.1, 0.6, 0.3])
FEW_STEPS = {"steps": 2, "useful_steps": 99}
FAST_SETTINGS = FEW_STEPS | {"hidden": 8}


def predict_labels(model, texts, **options):
    return [x.label for x in charrnn.classify(model, texts, **options)]


@pytest.fixture
def model(trained):
    return trained(**LABELLED)


@pytest.fixture(scope="module")
def running_text_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("texts")
    for name, text in (("prose/a.txt", PROSE), ("log/b.txt", LOG[:9000])):
        (directory / name).parent.mkdir()
        (directory / name).write_text(text, encoding="utf-8")
    settings = {"steps": 200, "hidden": 32, "device": "cpu", "out": directory / ".run"}
    return charrnn.load(charrnn.train(directory, label_by="folder", **settings).model)


def test_sample_uses_label_or_draws_it_from_prior(model):
    assert (
        np.mean([x.endswith("ov") for x in charrnn.samples(model, count=99, label="russian")]) > 0.9
    )
    records = run_json("sample", "-m", model.path, "-n", 2000, "--rng-seed", 0)
    counts = collections.Counter(x["label"] for x in records)
    np.testing.assert_allclose([counts[x] / 2000 for x in model.labels], LABEL_PRIORS, atol=0.03)
    assert np.mean([x["text"].endswith("is") for x in records if x["label"] == "Greek"]) > 0.8
    assert "nearest are Italian" in get_error_message(
        "sample", "-m", model.path, "--label", "Itlian", status=2
    )
    assert "no labels" in get_error_message("classify", "-m", "demo", stdin="a")


def test_unknown_label_is_marginalized(model):
    joint_probs = LABEL_PRIORS * [
        math.exp(-compute_reference_losses(model, "kilo\n", n).sum()) for n in (1, 2, 3)
    ]
    assert next(charrnn.score(model, "kilo")).bits == pytest.approx(
        -math.log2(joint_probs.sum()), 1e-4
    )
    assert next(charrnn.score(model, "kilo", label="Greek")).bits == pytest.approx(
        -math.log2(joint_probs[0] / 0.1), 1e-4
    )
    assert charrnn.evaluate(model, text="kilo").loss == pytest.approx(
        -math.log(joint_probs.sum()) / 5, 1e-4
    )
    tempered = joint_probs ** (1 / 1.5)
    results = msgspec.structs.replace(model.results, label_temperature=1.5)
    model_without_head = replace(model, linear=None, results=results)
    probabilities = next(charrnn.classify(model_without_head, "kilo")).probabilities
    np.testing.assert_allclose(
        [probabilities[x] for x in model.labels], tempered / tempered.sum(), atol=1e-4
    )

    ids = model.tokenizer.encode_prompt("kilo")
    probs = np.exp([compute_reference_logits(model, ids, n)[-1] for n in (1, 2, 3)])
    prefix_probs = LABEL_PRIORS * [
        math.exp(-compute_reference_losses(model, "kilo", n).sum()) for n in (1, 2, 3)
    ]
    expected = prefix_probs / prefix_probs.sum() @ (probs / probs.sum(1, keepdims=True))
    for candidate in charrnn.predict(model, "kilo", top=0):
        index = model.tokenizer.index(candidate.character or "\n")
        assert candidate.probability == pytest.approx(expected[index], abs=1e-5)


def test_classify_prints_one_row_per_item(model):
    rows = run_cli("classify", "-m", model.path, stdin="kilaov\n\nbadoini\n").stdout.split("\n")[
        :-1
    ]
    assert [row.split("\t")[::2] for row in rows[::2]] == [
        ["Russian", "kilaov"],
        ["Italian", "badoini"],
    ]
    assert len(rows) == 3 and float(rows[0].split("\t")[1]) > 0.9


def test_probabilities_are_calibrated_under_label_noise():
    rng = random.Random(0)
    names = [name for name, label in SURNAMES if label != "Greek"] * 4
    names = [name + str(rng.randrange(99)) for name in names]
    labels = ["ab"[("ov" in name) != (rng.random() < 0.15)] for name in names]
    model = charrnn.train(
        items=names[::2], labels=labels[::2], epochs=4, hidden=24, valid_fraction=0.25
    ).model
    results = list(charrnn.classify(model, names[1::2]))
    accuracy = np.mean([x.label == label for x, label in zip(results, labels[1::2], strict=True)])
    assert np.mean([x.probabilities[x.label] for x in results]) == pytest.approx(accuracy, abs=0.06)


def test_split_puts_every_frequent_label_in_both_parts():
    pairs = [
        (f"{label}x{n}", f"L{label}") for label in range(150) for n in range(6 if label else 1)
    ]
    result = charrnn.train(
        items=(x for x, _ in pairs), labels=(x for _, x in pairs), steps=1, hidden=4
    )
    corpus = run_directory.find_corpus(charrnn.load(result.model))
    assert [len(np.unique(corpus.map_part(part).labels)) for part in ("train", "valid")] == [
        150,
        149,
    ]


@pytest.mark.parametrize("count", [100, 5000])
def test_id_column_is_rejected_as_label(count):
    with pytest.raises(charrnn.CharrnnError, match="not an ID"):
        charrnn.train(items=["same"] * count, labels=range(count))


def test_label_conditions_all_of_running_text(running_text_model):
    for label, word in (("log", "200 OK"), ("prose", "the ")):
        text = charrnn.sample(running_text_model, length=1500, label=label, rng_seed=0)
        assert word in text[1200:] and ("GET" in text) == (label == "log")
    assert [x.label for x in charrnn.classify(running_text_model, ["GET /health", "The cat"])] == [
        "log",
        "prose",
    ]
    assert charrnn.evaluate(running_text_model).label_accuracy > 0.8
    joint_probs = np.log(running_text_model.label_priors) - [
        compute_reference_losses(running_text_model, LOG[:300], n).sum() for n in (1, 2)
    ]
    assert charrnn.evaluate(running_text_model, text=LOG[:300]).loss == pytest.approx(
        -np.logaddexp(*joint_probs) / 300, 1e-3
    )


@pytest.mark.parametrize("settings", [LABELLED, {"lines": True}, {"lines": True, "ngrams": "2,3"}])
def test_fine_tuning_adds_labels(settings, trained):
    pretrained = trained(**settings)
    Path("new.csv").write_text(
        "n,l\n" + "".join(f"{name[:4]}sen,Danish\n{name},{label}\n" for name, label in SURNAMES)
    )
    model = charrnn.load(
        charrnn.train(
            "new.csv", column="n", label_column="l", init_from=pretrained, steps=150
        ).model
    )
    assert model.labels[: len(pretrained.labels)] == pretrained.labels and len(model.labels) == 4
    assert (
        np.mean([x.endswith("sen") for x in charrnn.samples(model, count=50, label="Danish")]) > 0.8
    )
    assert model.linear and predict_labels(model, ["bakosen", "bakoov"]) == ["Danish", "Russian"]


def test_fine_tuning_on_label_subset_preserves_other_labels(model):
    names, labels = zip(*((x[:4] + "enko", "Russian") for x, _ in SURNAMES[:99]), strict=True)
    tuned_model = charrnn.load(
        charrnn.train(items=names, labels=labels, init_from=model, **FEW_STEPS).model
    )
    label_indices = tuned_model.linear.compute_logits(["bakoenko", "bakoini", "bakois"]).argmax(1)
    assert [tuned_model.labels[x] for x in label_indices] == ["Russian", "Italian", "Greek"]
    # A head cannot learn to separate a new label from labels that have no examples.
    extended_model = charrnn.train(
        items=names, labels=["Ukrainian"] * 99, init_from=model, **FEW_STEPS
    ).model
    assert charrnn.load(extended_model).linear is None and predict_labels(
        extended_model, ["BAKOINI"]
    ) == ["Italian"]


def test_network_redistributes_probability_within_shortlist(model):
    texts = ["kilo", "bakoin", "zetoi", "dao", "s", "badoini"]
    mix, rescored = Mix(scale=2.0, original=MixWeights(0.7, 1.5, 0.03)), set()
    for text, result in zip(texts, charrnn.classify(replace(model, mix=mix), texts), strict=True):
        probs = np.exp(mix.scale * model.linear.compute_logits([text])[0].astype(float))
        probs /= probs.sum()
        shortlist = np.flatnonzero(probs >= MIN_SHORTLIST_RATIO * probs.max())
        nlls = np.array(
            [compute_reference_losses(model, text + "\n", n + 1).sum() for n in shortlist]
        )
        network_scores = (np.log(LABEL_PRIORS[shortlist]) - nlls) / math.sqrt(len(text) + 1)
        mixed = probs[shortlist] ** mix.original.linear * np.exp(
            mix.original.recurrent * network_scores
        )
        probs[shortlist] = probs[shortlist].sum() * mixed / mixed.sum()
        np.testing.assert_allclose([*result.probabilities.values()], 0.97 * probs + 0.01, atol=1e-4)
        rescored.add(len(shortlist) > 1)
    assert rescored == {True, False}


def test_many_labels_bound_head_width_and_rescoring(monkeypatch):
    rng = random.Random(0)
    stems = ["".join(rng.choices("abcdefgh", k=6)) for _ in range(100)]
    items = [f"{stem} {end}" for stem in stems for end in ("up", "to", "on", "in", "my", "so")]
    result = charrnn.train(
        items=items, labels=[x[:6] for x in items], valid_fraction=0, **FAST_SETTINGS
    )
    model, scored_texts, score = charrnn.load(result.model), [], Engine.score
    monkeypatch.setattr(Engine, "score", lambda *x: scored_texts.extend(x[1]) or score(*x))
    monkeypatch.delattr(Engine, "compute_label_log_joint")
    assert model.linear.values.shape[1] == 64
    assert np.mean(np.equal(predict_labels(model, [f"{x} us" for x in stems]), stems)) > 0.95
    predict_labels(model, ["up"] * 100)
    assert 0 < len(scored_texts) <= 3 * 200


def test_top_and_threshold_limit_labels(model):
    texts = ["kilo", "badoini", "Παπαδόπουλος"]
    full_results, stdin = charrnn.classify(model, texts), "\n".join(texts)
    ranked = [sorted(x.probabilities.items(), key=lambda pair: -pair[1]) for x in full_results]
    assert [[*x.probabilities.items()] for x in charrnn.classify(model, texts, top=2)] == [
        x[:2] for x in ranked
    ]
    threshold = (full_results[0].probability + full_results[1].probability) / 2
    assert predict_labels(model, texts, threshold=threshold) == [None, "Italian", None]
    result = run_cli(
        "classify", "-m", model.path, "--top", 2, "--threshold", threshold, stdin=stdin
    )
    rows = [row.split("\t") for row in result.stdout.splitlines()]
    assert [row[::2] for row in rows] == [
        ["", "", texts[0]],
        ["Italian", "", texts[1]],
        ["", "", texts[2]],
    ]
    assert rows[0][1::2] == [f"{x:.4f}" for _, x in ranked[0][:2]] and rows[2][1::2] == ["nan"] * 2
    Path("names.csv").write_text("name\n" + stdin, encoding="utf-8")
    table = "".join(charrnn.classify(model, file="names.csv", append=True, threshold=threshold))
    assert [row.split(",")[1] for row in table.splitlines()] == ["label", "", "Italian", ""]
    for invalid_options in (
        {"top": 0},
        {"threshold": 1.5},
        {"threshold": math.nan},
        {"top": 2, "append": True},
    ):
        with pytest.raises(charrnn.SettingError, match=f"`{next(iter(invalid_options))}`"):
            charrnn.classify(model, file="names.csv", **invalid_options)


def test_unreadable_text_gets_no_label(model):
    for source in (model, ROOT / "tests/fixtures/format-2/run"):
        results = charrnn.classify(source, ["Παπαδόπουλος", "李", "", " ", "12?", "Ивановa"])
        assert [(x.label, x.probabilities) for x in results] == [(None, {})] * 6
        assert None not in predict_labels(source, ["bakoïni", "bakoini 1234567890"])


def test_text_is_recased_to_corpus_casing(model):
    lower, *others = charrnn.classify(model, ["bakoin", "BAKOIN", "Bakoin"])
    assert lower.label and all(x.probabilities == lower.probabilities for x in others)


def test_case_is_kept_if_it_distinguishes_labels():
    names = [name for name, _ in SURNAMES[::2]]
    items = [name.upper() if index % 2 else name for index, name in enumerate(names)]
    labels = ["loud" if item.isupper() else "quiet" for item in items]
    settings = {"items": items, "labels": labels, **FAST_SETTINGS, "steps": 40}
    uninterrupted = charrnn.load(charrnn.train(out="uninterrupted", **settings).model)
    assert predict_labels(uninterrupted, ["BAKOINI", "bakoini"]) == ["loud", "quiet"]

    # An interrupted run also fits its mix, which must not affect the final fit.
    with pytest.raises(KeyboardInterrupt):
        charrnn.train(out="stopped", on_event=make_interrupt_callback(30), **settings)
    resumed = charrnn.load(charrnn.train(out="stopped", resume=True).model)
    assert resumed.mix == uninterrupted.mix
    np.testing.assert_equal(resumed.tensors, uninterrupted.tensors)


def test_rare_label_survives_corpus_subsampling(monkeypatch):
    monkeypatch.setattr("charrnn.training.linear_head.MAX_TOKENS", 8192)
    rare = [f"qwx{n}yy" for n in range(4)]
    rng = random.Random(0)
    common = [rng.choice(SURNAMES[:600])[0] + rng.choice(SURNAMES[:600])[0] for _ in range(12_000)]
    labels = ["common"] * len(common) + ["rare"] * len(rare)
    model = charrnn.train(
        items=common + rare, labels=labels, valid_fraction=0, **FAST_SETTINGS
    ).model
    assert predict_labels(model, [*rare, common[0]]) == ["rare"] * 4 + ["common"]
