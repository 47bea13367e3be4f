"""The training loop: resuming, signals, rollbacks, and the cost of saving and validation."""

import os
import random
import signal
import subprocess
import time
import types
from pathlib import Path

import numpy as np
import pytest
from forked import ForkedCli
from harness import (
    COMMAND,
    has_same_weights,
    load_run,
    make_interrupt_callback,
    read_metrics,
    run_cli,
    wait_until,
)
from samples import NAMES
from training_helpers import (
    REGULARIZED,
    REGULARIZED_OPTIONS,
    SMALL,
    generate_surnames,
    train_until_interrupt,
)

import charrnn
from charrnn.evaluation import evaluate
from charrnn.io.atomic import FileInUseError
from charrnn.training import events, precision, trainer
from charrnn.training.run import Run
from charrnn.training.train_step import TrainStep


def read_metrics_without_seconds(directory):
    return [{**line, "seconds": 0} for line in read_metrics(directory)]


@pytest.mark.parametrize(("validation_seconds", "save_seconds"), [(0.5, 0.1), (55, 1), (80, 40)])
def test_saving_and_validation_take_under_tenth_of_time_budget(
    validation_seconds, save_seconds, book, monkeypatch
):
    clock = types.SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now

    def add_duration(seconds, owner, name):
        original = getattr(owner, name)

        def call_slowly(*arguments, **options):
            clock.now += seconds
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, call_slowly)

    monkeypatch.setattr(trainer, "time", clock)
    add_duration(5, TrainStep, "step")
    add_duration(validation_seconds, evaluate, "measure_loss")
    add_duration(save_seconds, Run, "save")
    result = charrnn.train(book, time="1h", hidden=4, batch_size=4, context=0)
    assert 5 * result.steps > 0.9 * clock.now
    assert len(read_metrics(result.model.parent)) >= (19 if validation_seconds < 1 else 2)


def test_forecast_matches_remaining_time(monkeypatch):
    clock, forecasts = types.SimpleNamespace(now=0.0), []
    clock.perf_counter = lambda: clock.now

    def advance_clock(event):
        if isinstance(event, events.Stepped):
            clock.now += 0.1
        elif isinstance(event, events.Forecast):
            forecasts.append(clock.now + event.seconds_left)

    monkeypatch.setattr(trainer, "time", clock)
    charrnn.train(items=NAMES.split()[::100], on_event=advance_clock)
    assert forecasts == [pytest.approx(clock.now, rel=0.05)]


@pytest.mark.parametrize("redirection", ["2>&1 | head -1", "2>/dev/full"])
def test_training_continues_when_log_is_unwritable(redirection, book):
    arguments = " ".join([*COMMAND, "train book.txt -o run --steps 60 --valid-every 20 --hidden 8"])
    subprocess.run(f"{arguments} {redirection}", shell=True, capture_output=True)
    assert charrnn.load("run").results.steps == 60


def ignore_sighup():
    """This is all that `nohup` does to a process whose output is not a terminal."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def test_sighup_stays_ignored_under_nohup(book):
    arguments = ["train", book, "-o", "run", "--steps", 200, "--valid-every", 20, "--hidden", 8]
    child = ForkedCli(*arguments, setup=ignore_sighup)
    wait_until(lambda: read_metrics("run"))
    child.send_signal(signal.SIGHUP)
    assert (child.wait()[0], charrnn.load("run").results.steps) == (0, 200)


@pytest.mark.parametrize("step", [30, 31])
def test_signal_in_last_step_is_raised(step, book):
    train_until_interrupt(step, book, out="run", steps=30, **SMALL)
    assert charrnn.load("run").results.steps == 30


def test_repeated_sigterm_still_saves(book):
    with pytest.raises(KeyboardInterrupt):
        twice = make_interrupt_callback(33, signals=2, number=signal.SIGTERM)
        charrnn.train(book, out="run", steps=99, on_event=twice, **SMALL)
    assert load_run("run").step == 33


@pytest.mark.parametrize("locked_step", [20, 40])
def test_locked_file_fails_only_the_last_save(locked_step, book, monkeypatch, caplog):
    save_model = Run.save_model

    def save_unless_locked(run):
        if run.step == locked_step:
            raise FileInUseError("model.safetensors is in use.")
        save_model(run)

    monkeypatch.setattr(trainer, "SAVE_ALLOWANCE", 1e9)
    monkeypatch.setattr(Run, "save_model", save_unless_locked)
    if locked_step == 40:
        with pytest.raises(FileInUseError):
            charrnn.train(book, out="run", steps=40, **SMALL)
    else:
        charrnn.train(book, out="run", steps=40, **SMALL)
        assert "is in use" in caplog.text and charrnn.load("run").results.steps == 40
    assert load_run("run").step == 40


@pytest.mark.parametrize(
    "mode",
    [
        {"steps": 80},
        {"epochs": 0.4, "cell": "gru", "optimizer": "adamw"},
        {"steps": 60, "state": "reset", "optimizer": "sgd"},
        {"steps": 60, "lines": True},
        {"steps": 150, "ngrams": "2,4", "window": 40, "valid_every": None},
        {"steps": 70, "ngrams": "2,4", "window": 50, "lines": True, "cell": "gru"},
        {"steps": 60, "bidirectional": True},
    ],
)
def test_resumed_run_is_bitwise_identical(mode, book, monkeypatch):
    # Where the CPU has bfloat16, the runs with Muon use it as a large model would.
    if "optimizer" not in mode:
        monkeypatch.setattr(precision, "MIN_BFLOAT16_CPU_FLOPS", 0)
    charrnn.train(book, out="uninterrupted", **REGULARIZED | mode)
    for step in (2, 25, 27, 52):
        with pytest.raises(KeyboardInterrupt):
            charrnn.train(
                book,
                out="resumed",
                resume=True,
                on_event=make_interrupt_callback(step),
                **REGULARIZED | mode,
            )
        assert charrnn.load("resumed").results.steps == step
    book.unlink()
    charrnn.train(out="resumed", resume=True)
    assert has_same_weights("uninterrupted", "resumed")
    assert read_metrics_without_seconds("uninterrupted") == read_metrics_without_seconds("resumed")
    uninterrupted, resumed = load_run("uninterrupted").step_state, load_run("resumed").step_state
    assert all(np.array_equal(uninterrupted[name], resumed[name]) for name in uninterrupted)


def test_second_sigint_aborts_without_saving(book):
    with pytest.raises(KeyboardInterrupt):
        charrnn.train(
            book,
            out="run",
            steps=99,
            on_event=make_interrupt_callback(30, signals=2),
            **REGULARIZED,
        )
    assert load_run("run").step == 25


def test_periodic_saves_leave_few_files(book, monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_INTERVAL", 0)
    monkeypatch.setattr(trainer, "SAVE_ALLOWANCE", 1e9)
    with pytest.raises(KeyboardInterrupt):
        charrnn.train(
            book,
            out="run",
            steps=999,
            on_event=make_interrupt_callback(112, signals=2),
            **REGULARIZED,
        )
    assert load_run("run").step == 110
    assert len(list(Path("run").rglob("*"))) <= 9


def test_time_budget_resumes_with_remaining_time(book):
    with pytest.raises(KeyboardInterrupt):
        charrnn.train(
            book, out="run", time="1h", on_event=make_interrupt_callback(40), **REGULARIZED
        )
    spent, recorded = load_run("run").progress.position.seconds, []

    def record_event(event):
        recorded.append(event)
        make_interrupt_callback(42)(event)

    with pytest.raises(KeyboardInterrupt):
        charrnn.train(out="run", resume=True, on_event=record_event)
    step = next(event for event in recorded if isinstance(event, events.Stepped))
    assert step.step == 41 and step.seconds_left < 3600 - spent


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_saves_locked_run_and_prints_resume_command(number, book):
    options = ["-o", "my run", "--time", "1h", "--valid-every", 20, *REGULARIZED_OPTIONS]
    child = ForkedCli("train", book, *options)
    try:
        wait_until(lambda: read_metrics("my run"))
        with pytest.raises(charrnn.CharrnnError, match="another training"):
            charrnn.train(book, out="my run", force=True)
    finally:
        child.send_signal(number)
    status, output, errors = child.wait()
    assert (status, output) == (128 + number, "")
    step = load_run("my run").step
    assert f"step {step}. To go on: charrnn train --resume -o 'my run'" in errors


def test_sigkill_at_random_times_does_not_change_result(book):
    arguments = [
        "train",
        book,
        "--steps",
        150,
        "--valid-every",
        1,
        "--valid-fraction",
        0.005,
        *REGULARIZED_OPTIONS,
    ]
    run_cli(*arguments, "-o", "uninterrupted")
    rng = random.Random(0)
    for _ in range(6):
        before = len(read_metrics("resumed"))
        child = ForkedCli(*arguments, "-o", "resumed", "--resume", "-q")
        wait_until(lambda: len(read_metrics("resumed")) > before or not child.process.is_alive())  # noqa: B023
        time.sleep(rng.random() * 0.05)  # most of the time is spent in saving
        child.process.kill()
        assert child.wait()[2] == ""
        assert not load_run("resumed").step > 1 or charrnn.sample("resumed", length=5)
    run_cli(*arguments, "-o", "resumed", "--resume")
    assert has_same_weights("uninterrupted", "resumed") and read_metrics_without_seconds(
        "uninterrupted"
    ) == read_metrics_without_seconds("resumed")
    assert sorted(os.listdir("uninterrupted")) == sorted(os.listdir("resumed"))  # noqa: PTH208


@pytest.mark.parametrize("weight_factor", [float("nan"), 1000.0])
@pytest.mark.parametrize("failure_count", [1, 99])
def test_divergence_rolls_back_with_lower_lr(
    weight_factor, failure_count, book, monkeypatch, caplog
):
    lr_multipliers, step = [], TrainStep.step

    def corrupt_step(self, number, lr_multiplier):
        if number == 30:
            lr_multipliers.append(lr_multiplier)
            if len(lr_multipliers) <= failure_count:
                self.weights *= -weight_factor
        step(self, number, lr_multiplier)

    monkeypatch.setattr(TrainStep, "step", corrupt_step)
    if failure_count == 1:
        assert charrnn.train(book, out="run", steps=60, **REGULARIZED).steps == 60
        assert [line["step"] for line in read_metrics("run")] == [25, 50, 60]
        peak = charrnn.load("run").settings["lr"]
        assert read_metrics("run")[1]["lr"] == pytest.approx(0.3 * peak * (10 / 60) / 0.7)
    else:
        with pytest.raises(charrnn.CharrnnError, match="last good model"):
            charrnn.train(book, out="run", steps=60, **REGULARIZED)
    assert len(lr_multipliers) == min(failure_count + 1, 5) and lr_multipliers[1] == pytest.approx(
        0.3 * lr_multipliers[0]
    )
    assert "going back to step 25" in caplog.text
    assert charrnn.evaluate("run").loss < 3


def test_weights_depend_on_seed_and_not_on_validation(book):
    def train(**options):
        return charrnn.train(
            book, steps=30, hidden=16, dropout=0.2, valid_fraction=0, **options
        ).model

    assert has_same_weights(train(), train(valid_every=1))
    assert not has_same_weights(train(), train(rng_seed=1))


@pytest.mark.parametrize("budget", [{"steps": 7}, {"time": 0.05}])
def test_no_step_is_taken_outside_the_budget(budget, monkeypatch):
    step_indices, take_step = [], TrainStep.step

    def record_step(train_step, index, lr_multiplier):
        step_indices.append(index)
        take_step(train_step, index, lr_multiplier)

    monkeypatch.setattr(TrainStep, "step", record_step)
    result = charrnn.train(items=generate_surnames(200), **budget)
    assert step_indices == list(range(result.steps))
