"""Budgets, the learning rate schedule and epoch boundaries."""

import math

import pytest
from harness import read_metrics

import charrnn
from charrnn.config import Config
from charrnn.training.lr_schedule import Position, Schedule


def test_epochs_and_time_budgets_are_spent(book):
    result = charrnn.train(book, epochs=2, batch_size=20, hidden=8)
    assert result.steps == math.ceil(2 * charrnn.load(result.model).corpus.train_characters / 200)
    result = charrnn.train(book, time="0.2s", hidden=8)
    assert result.seconds >= 0.2
    assert read_metrics(result.model.parent)[-1]["step"] == result.steps


@pytest.mark.parametrize(
    ("step", "fraction"), [(0, 0.1), (4, 0.5), (9, 1), (300, 1), (650, 0.5), (930, 0.1), (1000, 0)]
)
def test_lr_has_linear_warmup_and_decay(step, fraction):
    by_steps, by_time = (
        Schedule(Config(**x), 10**6, Position()) for x in ({"steps": 1000}, {"time": 50})
    )
    assert by_steps.get_lr_multiplier(Position(step)) == pytest.approx(fraction)
    assert by_time.get_lr_multiplier(Position(step, step / 20)) == pytest.approx(fraction)
    assert (
        Schedule(Config(steps=1000, schedule="constant"), 99, Position()).get_lr_multiplier(
            Position(step)
        )
        == 1
    )


def test_epochs_are_aligned_with_last_step():
    schedule = Schedule(Config(steps=250, batch_size=10, ngrams=(2,)), 10_050, Position())
    starts = [0]
    for step in range(1, 251):
        if schedule.is_reset_due(Position(step), starts[-1], None):
            starts.append(step)
    assert starts == [0, 50, 150]


@pytest.mark.parametrize("drift", [0.97, 1, 1.03])
@pytest.mark.parametrize("seconds", [9.5, 10.5, 14, 25, 61])
def test_last_epoch_is_full_under_time_budget(seconds, drift):
    schedule = Schedule(Config(time=seconds, batch_size=10, ngrams=(2,)), 10_000, Position())
    start = 0
    for step in range(1, round(10 * seconds) + 1):
        start = (
            step if schedule.is_reset_due(Position(step, step / 10), start, 10 * drift) else start
        )
    assert schedule.is_full_epoch(step - start) and step - start <= 112
