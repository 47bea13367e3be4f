"""The training loop: take a step, validate and save when due, and roll back a divergence."""

import itertools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import msgspec
import torch

from charrnn.errors import CharrnnError, Interrupted, format_option_name, quote_argument
from charrnn.evaluation import calibration, evaluate
from charrnn.evaluation.metrics import Evaluation
from charrnn.generation.generate import format_preview
from charrnn.generation.options import SampleOptions
from charrnn.inference.engine import Engine
from charrnn.inference.torch_backend import create_network
from charrnn.io.atomic import FileInUseError
from charrnn.training import hardware
from charrnn.training.dataloader import DataLoader, get_targets_per_step
from charrnn.training.distributed import DistributedContext
from charrnn.training.events import Event, Forecast, OnEvent, Sampled, Stepped
from charrnn.training.hyperparameters import RELATIVE_SCORING_COST
from charrnn.training.run import DivergedError, Run
from charrnn.training.seq2seq_step import Seq2SeqStep
from charrnn.training.train_step import LanguageModelStep, TrainStep, to_host

MAX_ROLLBACKS = 4
GPU_STEPS_PER_SYNC = 16  # reading the loss makes the host wait for the GPU
UNTIMED_STEPS = 3  # the first steps load kernels and allocate memory
FORECAST_SECONDS = 1.0
# Saving may take SAVE_ALLOWANCE seconds plus SAVE_FRACTION of the run.
SAVE_INTERVAL, SAVE_FRACTION, SAVE_ALLOWANCE = 60.0, 0.015, 0.5
# Under a `time` budget without `valid_every`
VALIDATION_FRACTION, VALIDATION_COUNT, MAX_VALIDATION_INTERVAL = 0.04, 20, 600.0
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]

log = logging.getLogger(__name__)


class Trainer:
    """Every rank has one. Only rank 0 evaluates the model and writes files."""

    def __init__(
        self, run: Run, distributed: DistributedContext, on_event: OnEvent, previews: bool
    ) -> None:
        model, config, corpus = run.best_model, run.config, run.corpus
        self.run, self.distributed, self.on_event = run, distributed, on_event
        self.schedule, self.is_main = run.schedule, distributed.is_main
        can_sample = not (config.bidirectional or config.has_pairs)
        self.has_previews = can_sample and (previews or config.tensorboard)
        self.train_step: TrainStep
        if config.has_pairs:
            self.train_step = Seq2SeqStep(model, corpus.map_part("train"), distributed)
        else:
            placement = hardware.choose_placement(config, model.config, distributed)
            loader = DataLoader.from_corpus(corpus, config, model.config, placement)
            self.train_step = LanguageModelStep(model, loader, distributed, run.pretrained_ngrams)
            if distributed.device.startswith("cuda"):
                self.train_step.capture()
        # The state file of step 0 has no optimiser state, so a rollback to it needs this copy.
        state = {} if run.step_state else self.train_step.state_dict(with_ngrams=False)
        self.initial_state = {name: array.copy() for name, array in state.items()}
        self.passages = []
        if distributed.is_main:  # validation uses a separate float32 network
            context_length = model.config.context_length
            self.passages = list(corpus.read_validation(context_length, config.valid_size))
            self.network = create_network(model.config, distributed.device)
            self.engine = Engine.from_network(model, self.network)
        self.validation_timer = TaskTimer(run, distributed)
        self.save_timer = TaskTimer(run, distributed)
        self.first_step = run.step
        self.timing_origin = msgspec.structs.replace(run.progress.position)
        self.seconds_left, self.has_sent_forecast = 0.0, False
        if run.progress.validates_step_zero and not run.step_state:
            self._validate_pretrained_weights()
        self._restore_state()

    def fit(self, get_signal: Callable[[], int]) -> None:
        run = self.run
        while not run.is_finished:
            try:
                ends_epoch, signal_number = self._train_steps(get_signal)
                is_last = bool(signal_number) or run.is_finished
                validates = self._is_validation_due(run.progress.step_count, ends_epoch)
                events = self._validate() if validates else []
                if ends_epoch:
                    run.progress.epoch_start = run.step
                    self.train_step.start_epoch(run.step)
                interval = -math.inf if validates else SAVE_INTERVAL
                if is_last or self.save_timer.is_due(interval, SAVE_FRACTION, SAVE_ALLOWANCE):
                    self._save_checkpoint(is_last)
            except DivergedError as error:
                error.__traceback__ = None  # its frames would keep the corpus mapped
                self._roll_back()
                continue
            for event in events:  # after the save, so that the callback can load the model
                self.on_event(event)
            if signal_number and not run.is_finished:
                if self.is_main:
                    message = "stopped and saved at step %d. To go on: charrnn train --resume -o %s"
                    log.warning(message, run.step, quote_argument(str(run.directory.path)))
                self.distributed.close()  # waits for rank 0, since torchrun kills all if one exits
                raise Interrupted(signal_number)

    def _train_steps(self, get_signal: Callable[[], int]) -> tuple[bool, int]:
        """Takes one step, or several on a GPU. Returns whether an epoch ends, and any signal."""
        progress, position = self.run.progress, self.run.progress.position
        # An epoch ends when the n-gram embedding is reset, so never in a model without one. Under
        # a `time` budget that depends on the measured speed, so it is checked again below.
        max_steps = 1 if self.distributed.device == "cpu" else GPU_STEPS_PER_SYNC
        for step_count in range(1, max_steps + 1):
            self.train_step.step(position.step, self.run.lr_multiplier)
            position.step += 1
            ends_epoch = self.schedule.is_reset_due(position, progress.epoch_start, None)
            if ends_epoch or self._is_validation_due(progress.step_count + step_count, False):
                break
        # One all-reduce gives every rank the same loss, clock (rank 0's) and signals.
        totals = self.train_step.totals.tolist()  # waits for the device, before the clock is read
        self.train_step.totals.zero_()
        totals.append(time.perf_counter() - self.start_time if self.is_main else 0.0)
        totals += [get_signal() == number for number in STOP_SIGNALS]
        if self.distributed.size > 1:
            tensor = torch.tensor(totals, dtype=torch.float64, device=self.distributed.device)
            totals = self.distributed.all_reduce(tensor).tolist()
        nll, correct_count, position.seconds, *signal_flags = totals
        self.run.record_steps(step_count, nll, correct_count)
        steps_per_second = self._report_throughput()
        ends_epoch = self.schedule.is_reset_due(position, progress.epoch_start, steps_per_second)
        return ends_epoch, next(itertools.compress(STOP_SIGNALS, signal_flags), 0)

    def _report_throughput(self) -> float | None:
        """Sends `Stepped`. Returns the steps per second, once `UNTIMED_STEPS` have passed."""
        config, position = self.run.config, self.run.progress.position
        elapsed = max(1e-9, position.seconds - self.timing_origin.seconds)
        steps_per_second = max(1, position.step - self.timing_origin.step) / elapsed
        if config.time:
            self.seconds_left = max(0.0, config.time - position.seconds)
        else:
            self.seconds_left = (self.schedule.last_step - position.step) / steps_per_second
        if elapsed > FORECAST_SECONDS:
            self._send_forecast_once()
        fraction, loss = self.schedule.get_spent_fraction(position), self.run.progress.smoothed_loss
        throughput = steps_per_second * get_targets_per_step(config)
        self.on_event(Stepped(position.step, fraction, loss, throughput, self.seconds_left))
        if position.step > self.first_step + UNTIMED_STEPS:
            return steps_per_second
        self.timing_origin = msgspec.structs.replace(position)
        return None

    def _send_forecast_once(self) -> None:
        if not self.has_sent_forecast:
            self.has_sent_forecast = True
            self.on_event(Forecast(self.seconds_left))

    # Validation

    def _is_validation_due(self, steps_since_validation: int, ends_epoch: bool) -> bool:
        run, config, schedule = self.run, self.run.config, self.schedule
        if run.step == schedule.restart_step or run.is_finished:
            return True
        if schedule.is_full_epoch(run.progress.epoch_start):
            if not (ends_epoch or config.valid_mid_pass):
                return False
        elif ends_epoch and schedule.is_full_epoch(run.step):
            return True  # the first full epoch may be the only one for a long time
        if every := config.valid_every:
            interval = schedule.steps_per_epoch if every == "epoch" else every
            previous_index = int(round((run.step - steps_since_validation) / interval, 9))
            return int(round(run.step / interval, 9)) > previous_index
        if not config.time:
            return False
        timer, allowance = self.validation_timer, 0.0
        if not timer.total_duration:  # estimate the duration until one has been measured
            step_seconds = (run.seconds - timer.start_time) / (run.step - self.first_step or 1)
            token_count = run.validation_size * RELATIVE_SCORING_COST
            timer.last_duration = step_seconds * token_count / get_targets_per_step(config)
            allowance = VALIDATION_FRACTION * config.time / 2
        interval = min(MAX_VALIDATION_INTERVAL, config.time / VALIDATION_COUNT)
        return timer.is_due(interval, VALIDATION_FRACTION, allowance)

    def _validate(self) -> list[Event]:
        weights = self.train_step.get_ema_weights() if self.is_main else {}
        evaluation = self._evaluate_weights(weights)
        if not self.train_step.is_finite() or (evaluation and not math.isfinite(evaluation.loss)):
            raise DivergedError
        record = self.run.record_validation(evaluation)
        if not self.is_main:
            return []
        if self.run.is_improvement(evaluation):
            self.run.set_best_weights(to_host(weights), evaluation)
        self.run.append_metrics(record)
        self._send_forecast_once()
        return [record, self._generate_preview(weights)] if self.has_previews else [record]

    def _validate_pretrained_weights(self) -> None:
        """Makes step 0 a candidate, so that fine-tuning never raises the validation loss."""
        weights = self.run.best_model.weights
        tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
        if evaluation := self._evaluate_weights(tensors):
            self.run.set_best_weights(weights, evaluation)
            self.run.progress.step_zero_loss = evaluation.loss
            self.run.progress.valid_curve = [(0, round(evaluation.loss, 4))]
        if self.is_main:
            self.run.save_state()

    def _evaluate_weights(self, weights: dict[str, torch.Tensor]) -> Evaluation | None:
        with self.validation_timer.measure():
            evaluation = None
            if self.passages:
                self.network.load(weights)
                evaluation = evaluate.measure_loss(self.engine, self.passages)
            return self.distributed.broadcast(evaluation)

    def _generate_preview(self, weights: dict[str, torch.Tensor]) -> Sampled:
        model, step = replace(self.run.best_model, weights=to_host(weights)), self.run.step
        count, length = 1, 16 if model.tokenizer.words else 80
        if model.tokenizer.has_items:
            count, length = 6, 60
        options = SampleOptions(count=count, length=length, rng_seed=step, device="cpu")
        return Sampled(step, format_preview(model, options, ", "))

    # Saving and restoring

    def _save_checkpoint(self, is_last: bool) -> None:
        if not self.train_step.is_finite():
            raise DivergedError
        run, results = self.run, self.run.best_model.results
        # Until there is a validation loss to select by, the model file has the latest weights.
        is_stale = results.valid_loss is None and results.best_step < run.step
        if self.is_main and is_stale and run.is_improvement(None):
            run.set_best_weights(to_host(self.train_step.get_ema_weights()), None)
        if self.is_main and is_last:
            self._calibrate_best_model()
        with self.save_timer.measure():
            # At the end of an epoch the n-gram embedding is reset, or is already in the model.
            is_mid_epoch = run.step > run.progress.epoch_start and not run.is_finished
            state = self.train_step.state_dict(with_ngrams=is_mid_epoch)
            try:
                if self.is_main:
                    run.save(state)
            except FileInUseError as error:  # on Windows, another process has the file open
                if is_last:
                    raise
                log.warning("%s Training continues, and the next save will retry.", error)

    def _calibrate_best_model(self) -> None:
        model = self.run.best_model
        self.network.load_model(model)
        temperature, mix = calibration.calibrate_labels(self.engine, self.passages)
        percentiles = calibration.calibrate_percentiles(self.engine, self.passages)
        results = msgspec.structs.replace(
            model.results, label_temperature=temperature, calibration=percentiles
        )
        self.run.best_model = replace(model, results=results, mix=mix)

    def _restore_state(self) -> None:
        """Sets the training step, the metrics file and the clock to the saved step."""
        run, progress, initial_ngrams = self.run, self.run.progress, None
        is_mid_epoch = run.step > progress.epoch_start
        if run.config.ngrams and is_mid_epoch and "table.values" not in run.step_state:
            # A finished run, which stores only the model's n-gram embedding, has a larger budget.
            if progress.epoch_start or self.schedule.is_full_epoch(run.step):
                progress.epoch_start = run.step
            else:
                initial_ngrams = run.best_model.weights
        self.train_step.start_epoch(progress.epoch_start, initial_ngrams)
        self.train_step.load_state_dict(run.step_state or self.initial_state)
        self.train_step.load_batch(run.step)  # finds the first matches before the clock starts
        if self.is_main:
            run.truncate_metrics()
        self.start_time = time.perf_counter() - run.seconds

    def _roll_back(self) -> None:
        run, step, count = self.run, self.run.step, self.run.progress.rollback_count
        self.distributed.barrier()  # rank 0 may still be saving
        run.reload()
        if count >= MAX_ROLLBACKS:
            self.distributed.close()
            path = run.directory.active.model
            saved_model = f" {path} holds the last good model." if run.saved_step else ""
            raise CharrnnError(
                f"training diverged at step {step} after {count} rollbacks (lr={run.config.lr:g})."
                f"{saved_model} Start a run with a lower {format_option_name('lr')}."
            )
        run.progress.rollback_count = count + 1
        self._restore_state()
        for tensor in self.train_step.state:  # the divergence may have begun there
            tensor.zero_()
        if self.is_main:
            message = "training diverged at step %d; going back to step %d with a lower %s"
            log.warning(message, step, run.step, format_option_name("lr"))


class TaskTimer:
    """Times a recurring task. Every rank gets rank 0's durations, so that all decide alike."""

    def __init__(self, run: Run, distributed: DistributedContext) -> None:
        self.run, self.distributed = run, distributed
        self.start_time = self.last_end_time = run.seconds
        self.last_duration = self.total_duration = 0.0

    @contextmanager
    def measure(self) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.last_duration = self.distributed.broadcast(time.perf_counter() - start_time)
        self.total_duration += self.last_duration
        self.last_end_time = self.run.seconds + self.last_duration

    def is_due(self, interval: float, fraction: float, allowance: float) -> bool:
        """Whether `interval` has passed since the last call, and one more keeps the task within
        `allowance` plus `fraction` of the run."""
        limit = allowance + fraction * (self.run.seconds - self.start_time)
        is_affordable = self.total_duration + self.last_duration <= limit
        return is_affordable and self.run.seconds - self.last_end_time >= interval


@contextmanager
def defer_signals(allow_abort: bool) -> Iterator[Callable[[], int]]:
    """Yields a function that returns the number of the pending stop signal, or 0.

    With `allow_abort`, a second SIGINT raises at once. The other signals are always deferred,
    because schedulers, torchrun and `timeout` deliver them twice.
    """
    pending_signal = 0

    def handle_signal(number: int, _frame: object) -> None:
        nonlocal pending_signal
        if allow_abort and pending_signal == number == signal.SIGINT:
            raise Interrupted(number)
        pending_signal = pending_signal or number

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            # `nohup` ignores a signal deliberately, and a C handler could not be restored.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous_handlers[number] = signal.signal(number, handle_signal)
    try:
        yield lambda: pending_signal
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if pending_signal:  # training had already finished, but the caller must still stop
        raise Interrupted(pending_signal)
