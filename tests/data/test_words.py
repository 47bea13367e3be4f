import math
import re
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    compute_reference_logits,
    has_same_weights,
    make_interrupt_callback,
    run_cli,
    run_json,
)
from hypothesis import given
from hypothesis import strategies as st
from samples import LOG, PROSE

import charrnn
from charrnn.config import Config
from charrnn.data import words
from charrnn.training.dataloader import Batch
from charrnn.training.losses import SampledSoftmax


@pytest.fixture
def model(trained):
    return trained(words=True)


@given(st.text("ab1 ,.;'’\"(-_\n\té\u0301") | st.text(st.characters(codec="utf-8")))
def test_round_trip_restores_any_text(text):
    tokenizer = words.WordTokenizer("\n", None, [*dict.fromkeys(["\n", *words.split(text)])])
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_split_returns_words_and_punctuation():
    expected = ["Well", ",", "don't", ' "', "go", '"', ".", "\n", "No"]
    assert words.split('Well, don\'t "go".\nNo') == expected


def test_samples_are_spaced_and_length_counts_words(model):
    for length in (1, 7, 100):
        text = charrnn.sample(model, "The cat", length=length, rng_seed=0)
        assert len(re.findall(r"\w+", text)) == length and text.startswith(" ")
        assert set(re.findall(r"\w+", text)) <= set(re.findall(r"\w+", PROSE))
    assert charrnn.sample(model, "The old ", length=1, temperature=0) == "king"
    assert all(x[0].isalpha() or x[0] == '"' for x in charrnn.samples(model, "the moon ", 50))
    process = run_cli("sample", "-m", model.path, "--seed", "The zebra", "-n", 2)
    assert process.stdout.startswith("The zebra") and process.stderr.count("'zebra'") == 1
    assert charrnn.predict(model, "sees a brown", top=1)[0].character == "fox"
    assert charrnn.sample(model, "A dog sees her", sentences=1, best=True).startswith(" garden")


def test_perplexity_is_per_word_and_loss_includes_spelling(model):
    text = "The cat sees a zebra."
    ids = model.tokenizer.encode_prompt(text)
    logits = compute_reference_logits(model, ids[:-1])
    nll = (np.log(np.exp(logits).sum(1)) - logits[np.arange(6), ids[1:]]).sum()
    [result] = run_json("evaluate", "-m", model.path, "-", stdin=text)
    assert (result["words"], result["unknown"], result["characters"]) == (6, 1, len(text))
    assert result["word_perplexity"] == pytest.approx(math.exp(nll / 6), 1e-4)
    assert result["loss"] * len(text) > nll + 6 * 1.5
    assert next(charrnn.score(model, text)).bpc == pytest.approx(result["bpc"], 1e-4)
    assert charrnn.evaluate(model).loss == pytest.approx(model.results.valid_loss, abs=1e-4)


def test_spelling_probabilities_sum_to_at_most_one():
    tokenizer = words.WordTokenizer("\n", None, ["ab", "a", "bab"])
    spellings = [""]
    for spelling in spellings:
        if len(spelling) < 11:
            spellings += [spelling + letter for letter in "ab"]
    assert 0.85 < sum(math.exp(-tokenizer._compute_spelling_nll(word)) for word in spellings) <= 1


def test_labelled_items_support_resume_fine_tuning_and_report():
    lines = PROSE.splitlines() + LOG.splitlines()[:300]
    options = {
        "items": lines,
        "labels": ["prose"] * 300 + ["log"] * 300,
        "words": True,
        "steps": 80,
        "hidden": 16,
    }
    uninterrupted = charrnn.train(**options).model
    with pytest.raises(KeyboardInterrupt):
        charrnn.train(out="interrupted", on_event=make_interrupt_callback(33), **options)
    assert has_same_weights(
        uninterrupted, charrnn.train(out="interrupted", resume=True, **options).model
    )
    assert charrnn.sample(uninterrupted, label="log", temperature=0) == "GET /health 200 OK"
    assert next(charrnn.classify(uninterrupted, "My sister wants the moon.")).label == "prose"
    assert '" OK"' in charrnn.report(uninterrupted, "page.html", text="200 OK").read_text()
    tuned = charrnn.train(
        items=["Ahoy there sailor"] * 200,
        labels=["sea"] * 200,
        init_from=uninterrupted,
        steps=150,
        lr=0.03,
    )
    assert charrnn.sample(tuned.model, label="sea", temperature=0) == "Ahoy there sailor"


def test_unsupported_uses_raise(model):
    Path("chinese.txt").write_text("今天天气很好。\n" * 99, encoding="utf-8")
    with pytest.raises(charrnn.SettingError, match="Leave out `words`"):
        charrnn.train("chinese.txt", words=True)
    with pytest.raises(charrnn.SettingError, match="writes words"):
        charrnn.sample(model, match="a.*")


def test_sampled_softmax_approximates_full_softmax():
    rng = np.random.default_rng(0)
    text = np.minimum(rng.zipf(1.2, 100_000), 7999)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        head, features = torch.nn.Linear(16, 8000), torch.randn(200, 16)
        head.bias += torch.tensor(np.log(np.bincount(text) + 0.5)).float()
        targets = torch.tensor(text[:200])[None]
        batch = Batch(targets, targets, torch.ones(1, 200), None, None, None, None)
        softmax = SampledSoftmax(Config(batch_size=200, window=1), torch.zeros(8000), text)
        softmax.set_step(0, batch._replace(targets=text[:200]))
        output = softmax(types.SimpleNamespace(head=head, copy=None), features[None], batch)
        full_loss = torch.nn.functional.cross_entropy(head(features), targets[0])
    assert len(softmax.sampled_ids) < 2000
    assert output.nll.item() / 200 == pytest.approx(full_loss.item(), abs=0.02)


@pytest.mark.parametrize("alphabet_size", [0, 255])
def test_text_without_newline_trains_and_samples(alphabet_size):
    """With 255 characters, uint8 has no id left for the BOS token."""
    text = " ".join(re.findall("[a-z]+", PROSE))
    text += "".join(f" {chr(0x4E00 + n)}" for n in range(alphabet_size - len(set(text))))
    result = charrnn.train(text=text, words=True, steps=30, hidden=16, keep_repeats=True)
    sample = charrnn.sample(result.model, length=8, rng_seed=0)
    assert len(sample.split()) == 8 and set(sample.split()) <= set(text.split())
    assert alphabet_size or sample == sample.lstrip()
    assert charrnn.evaluate(result.model).loss == pytest.approx(result.valid_loss, abs=1e-3)
