"""Creating a run from a preset, and resuming it with changed settings."""

import math

import pytest
from harness import load_run, read_metrics
from samples import NAMES, PROSE
from training_helpers import REGULARIZED, SMALL, train_until_interrupt

import charrnn
from charrnn import config


def test_resume_saves_changed_precision_for_other_ranks(book):
    train_until_interrupt(5, book, out="run", steps=9, **SMALL)
    recorded = []
    charrnn.train(
        out="run",
        resume=True,
        precision="float32",
        on_event=lambda _: recorded.append(load_run("run").config.precision),
    )
    assert recorded[0] == "float32"


def test_resume_starts_run_detects_completion_and_extends_budget(book):
    first = charrnn.train(book, out="run", resume=True, steps=30, **REGULARIZED)
    assert charrnn.train(book, out="run", resume=True, steps=30, **REGULARIZED) == first
    for change, cause in [
        ({"steps": 20}, "enlarge"),
        ({"lr": 0.5}, "`lr`"),
        ({"epochs": 0.01}, "enlarge"),
    ]:
        with pytest.raises(charrnn.SettingError, match=cause):
            charrnn.train(out="run", resume=True, **change)
    book.write_text(PROSE + "more", encoding="utf-8")
    with pytest.raises(charrnn.SettingError, match="not the text"):
        charrnn.train(book, out="run", resume=True)
    longer = charrnn.train(out="run", resume=True, steps=150)
    assert longer.steps == 150 and longer.valid_loss < first.valid_loss - 0.15
    run = load_run("run")
    assert run.schedule.get_lr_multiplier(run.progress.origin) == pytest.approx(0.1)


@pytest.mark.parametrize("preset", config.list_presets())
def test_presets_train(preset, book):
    result = charrnn.train(book, config=preset, steps=2, batch_size=4)
    assert result.steps == 2 and math.isfinite(result.valid_loss)


def test_tutorial_preset_has_expected_size_and_validates_each_epoch(book):
    book.write_text(PROSE[:3000], encoding="utf-8")
    result = charrnn.train(book, config="tutorial", epochs=2, useful_steps=10**6)
    k = len(set(PROSE[:3000])) + 1
    assert result.parameters == 4 * 30 * (k + 30 + 1) + k * 31
    first, second = read_metrics(result.model.parent)
    assert (first["epoch"], second["epoch"]) == pytest.approx((1, 2), abs=0.01)
    assert first["train_accuracy"] < second["train_accuracy"]


@pytest.mark.parametrize(
    ("corpus", "has_notice"),
    [
        ({"text": "Vlak jel ráno údolím a nikdo neřekl ani slovo. Cesta byla dlouhá.\n"}, True),
        ({"items": ["emma", "olivia", "isabella"]}, True),
        ({"items": NAMES.split()[::40]}, False),
        ({"text": NAMES[:3000], "lines": False}, False),
    ],
)
def test_notice_names_text_too_short_to_learn_from(corpus, has_notice, caplog):
    caplog.set_level("INFO")
    charrnn.train(**corpus, steps=1)
    assert ("too short to learn from" in caplog.text) == has_notice
