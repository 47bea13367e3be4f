"""The copy head: its effect on the loss, and its consistency across jobs."""

import math
import random
import string
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from harness import (
    compute_reference_losses,
    has_same_weights,
    make_dataloader,
    make_interrupt_callback,
)
from samples import PROSE

import charrnn
from charrnn.config import Config
from charrnn.data.token_sequence import TokenSequence
from charrnn.generation.stopping import join_chunks
from charrnn.inference import engine
from charrnn.model import suffix_match
from charrnn.model.config import ModelConfig
from charrnn.training import shards

LETTERS = string.ascii_lowercase


def generate_scene(rng):
    """Each scene has a unique name, which only the context can predict."""
    name = "".join(rng.choices(LETTERS, k=7))
    verbs = rng.choices(["sings", "waits", "leaves", "sleeps"], k=8)
    return "".join(f"then {name} {verb}. " for verb in verbs).strip() + "\n"


_rng = random.Random(0)
SCENES = "".join(generate_scene(_rng) for _ in range(150))
COPY_TASK = {"text": SCENES, "steps": 200, "learn_random_strings": True, "useful_steps": 200}
PROMPT = "then qzwxkvj sings. then qzwxkvj waits. "


@pytest.mark.parametrize("kind", [{}, {"cell": "gru", "lines": True}], ids=str)
def test_name_in_prompt_is_copied(kind, trained):
    model = trained(**COPY_TASK, **kind)
    assert model.config.context == 65_536
    texts = charrnn.samples(model, PROMPT, 30, length=400, stop=".", rng_seed=0)
    assert np.mean(["qzwxkvj" in text for text in texts]) > 0.7
    [best] = charrnn.samples(model, PROMPT + "then ", best=True, length=200, stop=" ")
    assert best == "qzwxkvj"


def test_copy_head_lowers_loss_and_is_optional(trained):
    with_head, without_head = trained(**COPY_TASK), trained(**COPY_TASK, context=0)
    assert with_head.results.valid_loss < 0.6 * without_head.results.valid_loss
    assert charrnn.info(without_head)["context"] == 0
    assert not [name for name in without_head.weights if name.startswith("copy")]


def test_random_text_loss_equals_entropy(trained):
    rng = random.Random(0)
    text, unseen_text = ("".join(rng.choices("abcd", k=20_000)) for _ in range(2))
    model = trained(text, steps=60, learn_random_strings=True)
    assert charrnn.evaluate(model, text=unseen_text).loss == pytest.approx(math.log(4), abs=0.01)


def test_matches_do_not_cross_texts(trained):
    model, line = trained(**COPY_TASK), "then qzwxkvj sings."
    expected = compute_reference_losses(model, line).sum() / math.log(2)
    assert [x.bits for x in charrnn.score(model, [line] * 3)] == pytest.approx([expected] * 3, 1e-4)


def test_stream_matches_across_blocks(trained, monkeypatch):
    monkeypatch.setattr(engine, "BLOCK_SIZE", 200)
    model, text = trained(**COPY_TASK), SCENES[:700]
    model = replace(model, config=msgspec.structs.replace(model.config, context=150))
    expected = compute_reference_losses(model, text).mean()
    assert charrnn.evaluate(model, text=text).loss == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(
    "options",
    [{"count": 1}, {"count": 9}, {"count": 3, "best": True}, {"count": 3, "match": "(?s).{59}q"}],
    ids=str,
)
def test_sample_bits_match_reference_for_each_decoder(options, trained):
    model = trained(**COPY_TASK)
    for sample in join_chunks(charrnn.generate(model, PROMPT, length=60, rng_seed=0, **options)):
        nll = compute_reference_losses(model, PROMPT + sample.text)[len(PROMPT) :].sum()
        assert sample.bits == pytest.approx(nll / math.log(2), abs=0.01)


def test_predict_marginalizes_labels_with_copy_head():
    items = SCENES.splitlines()[:60]
    labels = ["early" if item < "then m" else "late" for item in items]
    run = charrnn.train(items=items, labels=labels, steps=40, hidden=16, useful_steps=40)
    model = charrnn.load(run.model)
    joint = [
        sum(
            prior * np.exp(-compute_reference_losses(model, text, label).sum())
            for label, prior in enumerate(model.label_priors, 1)
        )
        for text in (PROMPT + "then q", PROMPT + "then ")
    ]
    probs = {x.character: x.probability for x in charrnn.predict(model, PROMPT + "then ", top=0)}
    assert model.config.context and probs["q"] == pytest.approx(joint[0] / joint[1], 1e-3)


def test_copy_head_is_limited_to_compatible_models(trained):
    kinds = [{"lines": True}, {"state": "reset"}, {"bidirectional": True}, {"words": True}]
    assert [bool(trained(steps=1, **x).config.context) for x in kinds] == [False] * 3 + [True]
    with pytest.raises(charrnn.SettingError, match="no copy head"):
        charrnn.train(text=PROSE, state="reset", context=100)
    with pytest.raises(charrnn.SettingError, match="context"):
        charrnn.train(text=PROSE, context=2**20 + 1)


def test_fine_tuning_keeps_adds_or_removes_copy_head(trained):
    def fine_tune(base, **settings):
        return charrnn.train(text=SCENES[::-1], init_from=base, steps=2, **settings).model

    with_head, without_head = trained(**COPY_TASK), trained(**COPY_TASK, context=0)
    models = [fine_tune(with_head), fine_tune(with_head, context=0), fine_tune(without_head)]
    assert [charrnn.info(x)["context"] for x in models] == [65_536, 0, 0]
    added, base = (
        charrnn.evaluate(x, text=PROMPT).loss
        for x in (fine_tune(without_head, context=99, lr=1e-9, table_lr=1e-9), without_head)
    )
    assert added == pytest.approx(base, abs=0.15) and added < base


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_SIZE", 500)
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)


def test_sharded_corpus_is_read_once_per_epoch(small_shards):
    """The tokens are their own positions, apart from a repeat in each block."""
    ids = np.arange(12_000)
    ids[ids % 500 >= 490] -= 100
    model = ModelConfig(vocab_size=12_000, hidden=(4,), context=200, match_lengths=(2, 3))
    batches = make_dataloader(ids, Config(batch_size=8, window=5), model=model)
    epoch = [batches.get_batch(step) for step in range(300)]
    assert batches.shards.count == 3
    assert sorted(np.concatenate([x.inputs.ravel() for x in epoch])) == sorted(ids)
    for batch in epoch:
        matches = batch.matches[..., 0]
        is_in_repeat = (matches > 0) & (batch.inputs % 500 < 399)
        assert (
            matches[is_in_repeat] // suffix_match.MATCH_KINDS == batch.targets[is_in_repeat]
        ).all()
    assert sum(np.count_nonzero(x.matches[..., 0]) for x in epoch) == 9 * 24


def test_resume_in_later_shard_is_exact(small_shards):
    Path("scenes.txt").write_text(SCENES)
    settings = {"steps": 30, "hidden": 8, "batch_size": 32, "context": 300}
    charrnn.train("scenes.txt", out="whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        charrnn.train("scenes.txt", out="parts", on_event=make_interrupt_callback(17), **settings)
    charrnn.train(out="parts", resume=True)
    assert has_same_weights("whole", "parts")


def test_training_includes_short_contexts():
    model = ModelConfig(vocab_size=9, hidden=(4,), context=65_536, match_lengths=(2,))
    text = TokenSequence(np.tile([1, 2, 3, 4, 5], 4000), None, 5, False)
    unmatched = shards.Shards(lambda: text, model)[0].matches[:, 0] == 0
    starts = np.flatnonzero(np.diff(unmatched.astype(int)) == 1) + 1
    assert len(starts) >= 5 and (text.ids[starts] == text.line_end).all()
    assert not unmatched[len(text) // 10 :].any()
