"""The training budget, the learning rate schedule, and the resets of the n-gram embedding."""

import math

import msgspec

from charrnn.config import Config
from charrnn.training.dataloader import get_steps_per_epoch

WARMUP_STEPS = 10
DECAY_FRACTION = 0.7
FULL_EPOCH_FRACTION = 0.9  # a `time` budget cannot align the last epoch exactly
MIN_EPOCH_FRACTION = 0.05  # a shorter first epoch is merged into the second


class Position(msgspec.Struct):
    step: int = 0
    seconds: float = 0.0


class Schedule:
    """Runs from `origin`, where the current budget was set, to the end of the budget.

    A budget of more than `useful_steps` has two cycles. The first equals a complete run of that
    length, so the rest of the budget cannot make the best model worse.

    The n-gram embedding is reset at each epoch, or it would memorise the corpus. A model is
    therefore best at the end of an epoch, and the last epoch is aligned with the end of the cycle.
    """

    def __init__(self, config: Config, token_count: int, origin: Position) -> None:
        self.config, self.origin = config, origin
        self.steps_per_epoch = get_steps_per_epoch(config, token_count)
        budget_steps = math.ceil(round((config.epochs or 0) * self.steps_per_epoch, 6))
        self.last_step = config.steps or budget_steps
        useful_steps = config.useful_steps or 0
        restarts = origin.step < useful_steps and (config.time or useful_steps < self.last_step)
        self.restart_step = useful_steps if restarts else origin.step
        self.reset_interval = max(1, int(self.steps_per_epoch)) if config.ngrams else math.inf

    def get_spent_fraction(self, position: Position) -> float:
        if self.config.time:
            return _get_fraction(position.seconds, self.origin.seconds, self.config.time)
        return _get_fraction(position.step, self.origin.step, max(1, self.last_step))

    def is_finished(self, position: Position) -> bool:
        return self.get_spent_fraction(position) == 1

    def get_lr_multiplier(self, position: Position) -> float:
        """The multiplier of `lr`: linear warmup, a plateau, and linear decay to zero."""
        if self.config.schedule == "constant":
            return 1.0
        start, spent = self.restart_step, self.get_spent_fraction(position)
        if position.step < self.restart_step:
            start = self.origin.step
            spent = max(spent, _get_fraction(position.step, start, self.restart_step))
        warmup = min(1, (position.step - start + 1) / WARMUP_STEPS)
        return warmup * min(1, (1 - spent) / DECAY_FRACTION)

    def is_full_epoch(self, step_count: int) -> bool:
        return step_count >= FULL_EPOCH_FRACTION * self.reset_interval

    def is_reset_due(
        self, position: Position, epoch_start: int, steps_per_second: float | None
    ) -> bool:
        """Whether to reset the n-gram embedding, last reset at `epoch_start`, after this step."""
        epoch_steps, interval = position.step - epoch_start, self.reset_interval
        if not epoch_steps or interval == math.inf or self.is_finished(position):
            return False
        is_first_cycle = position.step <= self.restart_step
        if is_first_cycle or not self.config.time:
            cycle_end = self.restart_step if is_first_cycle else self.last_step
            is_aligned = (cycle_end - position.step) % interval == 0
            return is_aligned and (epoch_start > 0 or epoch_steps > MIN_EPOCH_FRACTION * interval)
        if not steps_per_second:
            return epoch_steps >= interval
        steps_left = (self.config.time - position.seconds) * steps_per_second
        if epoch_steps + steps_left <= interval / FULL_EPOCH_FRACTION:  # this is the last epoch
            return False
        # The second to last epoch is truncated, so that the last one is complete.
        return epoch_steps >= interval or (interval / 2 < steps_left <= interval)


def _get_fraction(value: float, start: float, end: float) -> float:
    return 1.0 if value >= end else (value - start) / (end - start)
