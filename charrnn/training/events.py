"""The events that `train` passes to its `on_event` callback, and its result."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from charrnn.checkpoint.model_file import Model


@dataclass(frozen=True)
class Started:
    model: Model
    folder: Path
    device: str
    processes: int
    step: int


@dataclass(frozen=True)
class Forecast:
    """Sent once, as soon as the throughput is known."""

    seconds_left: float


@dataclass(frozen=True)
class Stepped:
    step: int
    done: float  # the fraction of the budget that is spent
    loss: float
    characters_a_second: float
    seconds_left: float


@dataclass(frozen=True)
class Validated:
    """A line of metrics.jsonl. The training metrics cover the steps since the previous line."""

    step: int
    epoch: float
    seconds: float
    train_loss: float
    train_accuracy: float
    valid_loss: float | None
    valid_accuracy: float | None
    valid_characters: int = 0
    lr: float = 0.0


@dataclass(frozen=True)
class Sampled:
    """A sample from the current weights, sent at each validation if `previews` is set."""

    step: int
    text: str


Event = Started | Forecast | Stepped | Validated | Sampled
OnEvent = Callable[[Event], None]


@dataclass(frozen=True)
class TrainResult:
    model: Path
    valid_loss: float | None
    valid_accuracy: float | None
    steps: int
    parameters: int
    seconds: float
