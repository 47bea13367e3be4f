"""The state of a run: its progress, its best model, and the files that store them."""

import math
import re
from dataclasses import dataclass, field, replace

import msgspec

from charrnn.checkpoint import migrations
from charrnn.checkpoint.model_file import Header, Model, Results
from charrnn.checkpoint.run_directory import RunDirectory
from charrnn.checkpoint.storage import load_tensors, save_tensors
from charrnn.config import BUDGETS, Config, Settings
from charrnn.data.corpus import Corpus
from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.evaluation.metrics import Evaluation
from charrnn.model.ops import Tensors
from charrnn.training.dataloader import get_targets_per_step
from charrnn.training.events import Validated
from charrnn.training.lr_schedule import Position, Schedule

ROLLBACK_LR_FACTOR = 0.3
_BEST_PREFIX, _BASE_PREFIX = "best.", "base."  # of tensor names in the state file
_CURVE_RESOLUTION = 50  # the gap between a curve's points is at least 1/50 of the steps so far


class Progress(msgspec.Struct):
    position: Position = msgspec.field(default_factory=Position, name="now")
    origin: Position = msgspec.field(default_factory=Position)  # where the budget was last set
    # Set by an explicit `init_from`, whose weights are a candidate for the best model
    validates_step_zero: bool = msgspec.field(default=False, name="fine_tuning")
    step_zero_loss: float | None = msgspec.field(default=None, name="base_loss")
    rollback_count: int = msgspec.field(default=0, name="rollbacks")
    epoch_start: int = msgspec.field(default=0, name="pass_start")  # the last n-gram reset
    smoothed_loss: float = msgspec.field(default=0.0, name="recent_loss")
    # Since the last validation
    loss_sum: float = msgspec.field(default=0.0, name="loss")
    accuracy_sum: float = msgspec.field(default=0.0, name="accuracy")
    step_count: int = msgspec.field(default=0, name="steps")
    train_curve: list[tuple[int, float]] = []
    valid_curve: list[tuple[int, float]] = []


class StateHeader(msgspec.Struct):
    model: Header
    progress: Progress


@dataclass
class Run:
    """The state file stores all of a run. The model file is derived from it."""

    directory: RunDirectory
    best_model: Model
    progress: Progress
    pretrained_ngrams: Tensors = field(default_factory=dict)
    step_state: Tensors = field(default_factory=dict)  # the loaded `TrainStep.state_dict`
    saved_step: int = 0

    def __post_init__(self) -> None:
        try:
            self.config = Config.from_stored(self.best_model.settings)
        except msgspec.ValidationError as error:
            message = f"{self.directory.path} has unknown settings ({error}). Upgrade charrnn."
            raise CharrnnError(message) from error

    @property
    def step(self) -> int:
        return self.progress.position.step

    @property
    def seconds(self) -> float:
        return self.progress.position.seconds

    @property
    def corpus(self) -> Corpus:
        return self.directory.active.open_corpus(self.best_model)

    # The budget

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.config, self.best_model.corpus.train_tokens, self.progress.origin)

    @property
    def is_finished(self) -> bool:
        return self.schedule.is_finished(self.progress.position)

    @property
    def lr_multiplier(self) -> float:
        rollback_factor = ROLLBACK_LR_FACTOR**self.progress.rollback_count
        return rollback_factor * self.schedule.get_lr_multiplier(self.progress.position)

    def update_config(self, **changes: object) -> None:
        self.config = msgspec.structs.replace(self.config, **changes)
        self.best_model = replace(self.best_model, settings=msgspec.to_builtins(self.config))

    def extend_budget(self, budget: Settings) -> None:
        old_config, old_last_step = self.config, self.schedule.last_step
        self.update_config(**budget)
        if self.config.time:
            growth = self.config.time - (old_config.time or 0)
        else:
            growth = self.schedule.last_step - old_last_step
            if not self.config.valid_every:  # validation was scheduled by the clock
                self.update_config(valid_every=max(100, self.step // 10))
        if growth < 0 or self.is_finished:
            key = next(key for key in BUDGETS if getattr(old_config, key))
            raise SettingError(
                f"{format_option_name('resume')} can only enlarge the budget. This run has"
                f" {format_option_name(key)} {getattr(old_config, key)} and is at step {self.step};"
                " give more, or no budget."
            )
        if growth:  # the learning rate schedule restarts here
            self.progress.origin = msgspec.structs.replace(self.progress.position)

    # Checkpoints

    @classmethod
    def load(cls, directory: RunDirectory) -> "Run":
        header, tensors = load_tensors(directory.active.state, "training state", StateHeader)
        best_tensors = _pop_prefixed(tensors, _BEST_PREFIX)
        pretrained_ngrams = _pop_prefixed(tensors, _BASE_PREFIX)
        model = Model.assemble(header.model, best_tensors, directory.active.model)
        progress = header.progress
        return cls(directory, model, progress, pretrained_ngrams, tensors, progress.position.step)

    def reload(self) -> None:
        vars(self).update(vars(Run.load(self.directory)))

    def save(self, step_state: Tensors) -> None:
        self.step_state = {}
        self.save_state(step_state)
        self.save_model()

    def save_state(self, step_state: Tensors | None = None) -> None:
        tensors = dict(step_state or self.step_state)
        tensors |= {_BEST_PREFIX + name: array for name, array in self.best_model.tensors.items()}
        tensors |= {_BASE_PREFIX + name: array for name, array in self.pretrained_ngrams.items()}
        header = StateHeader(self.best_model.build_header(), self.progress)
        save_tensors(self.directory.active.state, "training state", header, tensors)
        self.saved_step = self.step

    def save_model(self) -> None:
        progress, results = self.progress, self.best_model.results
        valid_curve = dict(progress.valid_curve)
        if results.valid_loss is not None:  # thinning may have removed the best point
            valid_curve[results.best_step] = round(results.valid_loss, 4)
        results = msgspec.structs.replace(
            results,
            steps=self.step,
            seconds=round(self.seconds, 3),
            train_curve=tuple(progress.train_curve),
            valid_curve=tuple(sorted(valid_curve.items())),
        )
        replace(self.best_model, results=results).save(self.directory.active.model)
        self._promote_if_better()

    def recover_model_file(self) -> None:
        """Completes a save that was interrupted after the state file was written."""
        try:
            saved_model = Model.load(self.directory.active.model)
        except (CharrnnError, OSError):
            saved_model = None
        if saved_model and saved_model.results.steps == self.step:
            self.best_model = migrations.select_best_model(self.best_model, saved_model)
            self._promote_if_better()
        elif self.step:
            self.save_model()

    def _promote_if_better(self) -> None:
        """A run started with `force` replaces the old run once it is finished or better."""
        is_replacement = self.directory.active is not self.directory
        if is_replacement and (self.is_finished or self._is_better_than_old_model()):
            self.directory.promote()

    def _is_better_than_old_model(self) -> bool:
        try:
            old_model = Model.load(self.directory.model)
        except (CharrnnError, OSError):
            return not self.directory.model.exists()
        new_loss, old_loss = self.best_model.results.valid_loss, old_model.results.valid_loss
        if not (self._selects_by_validation and new_loss and old_loss):
            return False
        is_comparable = _get_validation_key(old_model) == _get_validation_key(self.best_model)
        return is_comparable and new_loss < old_loss

    # Model selection

    @property
    def validation_size(self) -> int:
        return min(self.best_model.corpus.valid_characters, self.config.valid_size)

    @property
    def _selects_by_validation(self) -> bool:
        """With init_from="auto", an early step may have the lowest loss and still generate text
        like the pretrained model's, so only a `valid` file selects the best step."""
        config = self.config
        if config.init_from == "auto" and self.best_model.corpus.base and not config.valid:
            return False
        return self.validation_size >= get_min_validation_size(config)

    def is_improvement(self, evaluation: Evaluation | None) -> bool:
        """Whether the weights of the current step are to replace those of `best_model`."""
        progress, useful_steps = self.progress, self.config.useful_steps
        best_loss = self.best_model.results.valid_loss
        # Whether the n-gram embedding has been trained on as much text as in any earlier epoch
        epoch_steps = self.step - progress.epoch_start
        is_trained = epoch_steps >= progress.epoch_start or self.schedule.is_full_epoch(epoch_steps)
        if evaluation is None or best_loss is None:
            return is_trained
        if self._selects_by_validation or (useful_steps is None and progress.origin.step):
            return evaluation.loss < best_loss
        # The validation loss is too noisy to select by, and the planner expects the loss to fall
        # until `useful_steps`. After that, only a significant improvement counts.
        if useful_steps is None or self.step <= useful_steps:
            return is_trained and evaluation.loss < (progress.step_zero_loss or math.inf)
        return evaluation.loss < best_loss * (1 - 1 / math.sqrt(evaluation.characters))

    def set_best_weights(self, weights: Tensors, evaluation: Evaluation | None) -> None:
        results = Results(
            best_step=self.step,
            valid_loss=evaluation.loss if evaluation else None,
            valid_accuracy=evaluation.accuracy if evaluation else None,
        )
        self.best_model = replace(self.best_model, weights=weights, results=results)

    # Metrics

    def record_steps(self, step_count: int, nll: float, correct_count: float) -> None:
        """Adds the latest steps to the running metrics, or raises `DivergedError`."""
        progress, info = self.progress, self.best_model.corpus
        targets_per_step = get_targets_per_step(self.config)
        loss = nll / targets_per_step / step_count
        loss *= info.train_tokens / info.train_characters  # all losses are per character
        has_spiked = self.step > step_count and loss > 2 * progress.smoothed_loss + 5
        # One long outlier can fill a batch of pairs, so there a spike is no divergence.
        if (has_spiked and not self.config.has_pairs) or not math.isfinite(loss):
            raise DivergedError
        progress.loss_sum += loss * step_count
        progress.accuracy_sum += correct_count / targets_per_step
        progress.step_count += step_count
        weight = min(1.0, step_count * _CURVE_RESOLUTION / self.step)
        progress.smoothed_loss += weight * (loss - progress.smoothed_loss)
        _add_point(progress.train_curve, self.step, progress.smoothed_loss)

    def record_validation(self, evaluation: Evaluation | None) -> Validated:
        """Returns the metrics since the previous validation, and resets their sums."""
        progress = self.progress
        record = Validated(
            step=self.step,
            epoch=round(self.step / self.schedule.steps_per_epoch, 4),
            seconds=round(self.seconds, 3),
            train_loss=progress.loss_sum / progress.step_count,
            train_accuracy=progress.accuracy_sum / progress.step_count,
            valid_loss=evaluation.loss if evaluation else None,
            valid_accuracy=evaluation.accuracy if evaluation else None,
            valid_characters=evaluation.characters if evaluation else 0,
            lr=self.config.lr * self.lr_multiplier,
        )
        progress.loss_sum, progress.accuracy_sum, progress.step_count = 0.0, 0.0, 0
        if evaluation:
            _add_point(progress.valid_curve, self.step, evaluation.loss)
        return record

    def append_metrics(self, record: Validated) -> None:
        path = self.directory.active.metrics
        try:
            with path.open("ab") as file:
                file.write(msgspec.json.encode(record) + b"\n")
        except OSError as error:
            raise CharrnnError(f"cannot write {path}: {error.strerror}.") from error

    def truncate_metrics(self) -> None:
        """Drops the records after the current step, and an incomplete last line."""
        if not (path := self.directory.active.metrics).exists():
            return
        with path.open("r+b") as file:
            for line in file:
                match = re.match(rb'\{.*"step": ?(\d+)', line)
                if not line.endswith(b"\n") or (match and int(match[1]) > self.step):
                    file.truncate(file.tell() - len(line))
                    return


class DivergedError(Exception):
    """The loss has spiked, or the loss or the weights are no longer finite."""


def get_min_validation_size(config: Config) -> int:
    """With fewer characters, noise selects the best step. A `valid` file defines the target."""
    return 200 if config.valid else 1000


def _get_validation_key(model: Model) -> tuple[object, ...]:
    """Equal for models whose validation losses are comparable."""
    info, is_bidirectional = model.corpus, model.config.bidirectional
    size = min(info.valid_characters, model.settings.get("valid_size", 0))
    return info.sha256, info.validation_key, size, is_bidirectional, model.tokenizer.eos_token


def _pop_prefixed(tensors: Tensors, prefix: str) -> Tensors:
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}


def _add_point(curve: list[tuple[int, float]], step: int, loss: float) -> None:
    """Replaces the last point while it is too close to the one before."""
    if len(curve) > 1 and (curve[-1][0] - curve[-2][0]) * _CURVE_RESOLUTION < step:
        curve.pop()
    curve.append((step, round(loss, 4)))
