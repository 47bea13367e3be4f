"""The entry point of training: rank 0 opens the run, and then every rank trains it."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import cast

from charrnn.checkpoint import run_directory
from charrnn.checkpoint.run_directory import RunDirectory
from charrnn.errors import CharrnnError, MainRankFailedError, format_option_name, quote_argument
from charrnn.inference.torch_backend import enable_autograd
from charrnn.io import sources
from charrnn.training import hardware, setup, tensorboard
from charrnn.training.distributed import DistributedContext, init_distributed
from charrnn.training.events import OnEvent, Started, TrainResult
from charrnn.training.request import TrainRequest
from charrnn.training.run import Run
from charrnn.training.trainer import Trainer, defer_signals

log = logging.getLogger(__name__)


def train(request: TrainRequest, device: str, on_event: OnEvent, previews: bool) -> TrainResult:
    with (
        enable_autograd(),
        init_distributed(device) as distributed,
        warnings.catch_warnings(),
        ExitStack() as stack,
    ):
        run = _share_run(request, distributed, stack)
        get_signal = stack.enter_context(defer_signals(allow_abort=distributed.size == 1))
        # cuDNN expects bfloat16 weights in one contiguous block, which torch does not provide.
        warnings.filterwarnings("ignore", "RNN module weights are not part")
        if not run.is_finished:
            if not distributed.is_main:
                on_event = lambda event: None  # noqa: E731
            elif run.config.tensorboard:
                on_event = stack.enter_context(tensorboard.record_events(run, on_event))
            path = run.directory.path
            on_event(Started(run.best_model, path, distributed.device, distributed.size, run.step))
            with hardware.convert_memory_errors(run.config, run.best_model.config):
                Trainer(run, distributed, on_event, previews).fit(get_signal)
            # A divergence in the last steps triggers no rollback.
            loss = run.best_model.results.valid_loss or run.progress.smoothed_loss
            uniform_loss = math.log(len(run.best_model.tokenizer.alphabet))
            if distributed.is_main and loss > 1.1 * uniform_loss:
                message = "the model is worse than guessing. Try a lower %s or more text."
                log.warning(message, format_option_name("lr"))
        distributed.barrier()
        if not distributed.is_main:
            run.reload()
        model, seconds = run.best_model, round(run.seconds, 3)
        metrics = model.results.valid_loss, model.results.valid_accuracy
        return TrainResult(run.directory.model, *metrics, run.step, model.parameters, seconds)


def _share_run(request: TrainRequest, distributed: DistributedContext, stack: ExitStack) -> Run:
    """Rank 0 opens the run on `stack` and broadcasts its directory, or None if it fails."""
    if not distributed.is_main:
        if directory := distributed.broadcast(cast(RunDirectory | None, None)):
            return Run.load(directory)
        distributed.close()
        raise MainRankFailedError("rank 0 could not open the run")
    try:
        run = stack.enter_context(_open_run(request, distributed))
    except (CharrnnError, OSError):
        distributed.broadcast(None)
        distributed.close()
        raise
    distributed.broadcast(run.directory)
    return run


@contextmanager
def _open_run(request: TrainRequest, distributed: DistributedContext) -> Iterator[Run]:
    """Yields a run whose state is on disk, while its directory is locked."""
    if request.settings.get("tensorboard"):
        tensorboard.import_writer()  # fails before the corpus is read
    resume, force, out = map(format_option_name, ("resume", "force", "out"))
    with _lock_directory(request) as directory:
        path = quote_argument(str(directory.path))
        if request.resume and directory.active.state.exists():
            yield setup.resume_run(request, directory)
            return
        if request.resume and (directory.has_run() or not request.source_names):
            raise CharrnnError(f"{path} has no {directory.state.name} to resume from. Check {out}.")
        if directory.has_run() and not request.force:
            raise CharrnnError(
                f"{path} already holds a run. Add {resume} to continue it or {force} to replace it."
            )
        run = setup.create_run(request, directory, distributed)
        try:
            yield run
        except Exception:
            if not run.saved_step:  # no step is lost, so restore the directory
                directory.discard_active()
            raise


def _lock_directory(request: TrainRequest) -> AbstractContextManager[RunDirectory]:
    if request.output_directory:
        return RunDirectory(request.output_directory).claim()
    if not request.resume:
        return run_directory.claim_new(sources.get_display_name(request.corpus_names[0]))
    latest = run_directory.find_latest_resumable()
    if not latest or request.init_from not in ("auto", "none"):
        resume, out = map(format_option_name, ("resume", "out"))
        raise CharrnnError(f"{resume} cannot tell which run to continue. Name it with {out}.")
    return latest.claim()
