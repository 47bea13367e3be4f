"""The run directory: its files, its lock and its crash-safe replacement, and model lookup."""

import functools
import itertools
import math
import re
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from charrnn.checkpoint import migrations
from charrnn.checkpoint.model_file import Model
from charrnn.data.corpus import FILE_NAMES, Corpus
from charrnn.data.token_sequence import close_maps
from charrnn.errors import CharrnnError, NoRunError, format_option_name
from charrnn.io import atomic
from charrnn.io.atomic import PARTIAL_SUFFIX
from charrnn.io.ownership import (
    CORPUS_DIRECTORY,
    MANIFEST_FILE,
    METRICS_FILE,
    MODEL_FILE,
    STATE_FILE,
    is_charrnn_file,
    read_manifest,
    write_manifest,
)

CHECKPOINTS = Path("checkpoints")
PACKAGED_MODELS = {
    name: Path(__file__).with_name(f"{name}.safetensors") for name in ("demo", "multilingual")
}
DEMO = PACKAGED_MODELS["demo"]
LOCK_FILE = ".lock"
# A large model loads faster if it is mapped, but on Windows training could then not replace it.
_MIN_MAPPED_BYTES = math.inf if sys.platform == "win32" else 16 << 20
_SAVED_FILES = (METRICS_FILE, STATE_FILE, MODEL_FILE)  # rewritten during training


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self.model, self.state = path, path / MODEL_FILE, path / STATE_FILE
        self.metrics, self.corpus = path / METRICS_FILE, path / CORPUS_DIRECTORY

    @property
    def staging(self) -> "RunDirectory":
        """Holds a new run during setup, so that bad input leaves an existing run intact."""
        return RunDirectory(self.path / f".staging{PARTIAL_SUFFIX}")

    @property
    def replacement(self) -> "RunDirectory":
        """Holds a run that was started with --force until it is promoted."""
        return RunDirectory(self.path / ".replacement")

    @property
    def active(self) -> "RunDirectory":
        """The run that training writes to."""
        return self.replacement if self.replacement.state.exists() else self

    @property
    def _incoming(self) -> "RunDirectory":
        """Exists only while the files of a new run are being moved in."""
        return RunDirectory(self.path / ".incoming")

    def open_corpus(self, model: Model) -> Corpus:
        return migrations.migrate_corpus(Corpus(self.corpus, model.tokenizer, model.corpus))

    def has_run(self) -> bool:
        return self.model.exists() or self.state.exists() or self.metrics.exists()

    def adopt_staging(self) -> None:
        """Makes `staging` the active run, without modifying an existing run."""
        self._close_maps()
        if self.replacement.path.exists():
            shutil.rmtree(self.replacement.path)
        if self.has_run():
            self.staging.path.rename(self.replacement.path)
        else:
            self._commit_staging()

    def promote(self) -> None:
        """Replaces the existing run by `replacement`. After a crash, `claim` completes this."""
        # The new corpus is copied, because training has it mapped and Windows could not move it.
        for name in self.replacement._list_corpus_files():
            atomic.copy_file(self.replacement.path / name, self.staging.path / name)
        self._commit_staging()

    def _commit_staging(self) -> None:
        write_manifest(self.staging.path, {*self.staging._list_corpus_files(), *_SAVED_FILES})
        self.staging.path.rename(self._incoming.path)
        self._move_incoming_files()

    def _list_corpus_files(self) -> set[str]:
        return {f"{CORPUS_DIRECTORY}/{path.name}" for path in self.corpus.glob("*")}

    def _move_incoming_files(self) -> None:
        """Idempotent, so that it can be repeated after a crash at any point."""
        incoming = self._incoming
        old_names, new_names = read_manifest(self.path), read_manifest(incoming.path)
        write_manifest(self.path, old_names | new_names)
        self.corpus.mkdir(exist_ok=True)
        for name in sorted(incoming._list_corpus_files()):
            atomic.replace_file(incoming.path / name, self.path / name)
        for name in _SAVED_FILES:
            source, target = incoming.path / name, self.path / name
            if (self.replacement.path / name).exists():
                atomic.replace_file(self.replacement.path / name, source)
            if source.exists():
                if target.exists():
                    shutil.copymode(target, source)
                atomic.replace_file(source, target)
        for name in self._list_corpus_files() & (old_names - new_names):
            (self.path / name).unlink()
        write_manifest(self.path, new_names)
        incoming.path.rename(self.staging.path)  # one atomic step ends the move
        shutil.rmtree(self.staging.path)

    def discard_active(self) -> None:
        """Removes a run that failed before it saved a step. Files outside the manifest stay."""
        self._close_maps()
        active = self.active
        names = active._list_corpus_files() & read_manifest(active.path)
        with suppress(OSError):
            for name in (*reversed(_SAVED_FILES), *names, MANIFEST_FILE):
                (active.path / name).unlink(missing_ok=True)
            active.corpus.rmdir()

    @contextmanager
    def claim(self, created: bool = False) -> Iterator["RunDirectory"]:
        """Locks and repairs the directory. If it is new and gets no run, it is removed on exit."""
        from filelock import FileLock, Timeout

        created = created or not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK_FILE)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise CharrnnError(
                f"another training is writing to {self.path}. Wait for it, or choose another"
                f" {format_option_name('out')}."
            ) from None
        try:
            shutil.rmtree(self.staging.path, ignore_errors=True)
            if self._incoming.path.exists():
                self._move_incoming_files()
            self._remove_stale_files()
            migrations.add_manifest(self.path)
            self._reject_foreign_files()
            yield self
        finally:
            self._close_maps()
            self._remove_stale_files()
            lock.release()
            if created and not self.has_run():
                with suppress(OSError):
                    (self.path / LOCK_FILE).unlink(missing_ok=True)
                    self.path.rmdir()

    def _reject_foreign_files(self) -> None:
        paths = [self.corpus / name for name in FILE_NAMES]
        paths += [self.path / name for name in _SAVED_FILES]
        for path in [self.corpus] if self.corpus.is_file() else paths:
            if path.exists() and not is_charrnn_file(path):
                raise CharrnnError(
                    f"{path} is another tool's file, or is damaged, so it is not overwritten."
                    f" Choose another {format_option_name('out')}, or move the file."
                )

    def _remove_stale_files(self) -> None:
        """Removes partial saves, and the remains of a replacement that has been promoted."""
        stale_paths = [self.staging.path]
        if self.active is self and not self._incoming.path.exists():
            stale_paths.append(self.replacement.path)
        for run in (self, self.replacement):
            for name in (MODEL_FILE, STATE_FILE, MANIFEST_FILE):
                stale_paths += run.path.glob(f".{name}.*{PARTIAL_SUFFIX}")
        for path in stale_paths:
            if path.is_file():
                path.unlink()
            shutil.rmtree(path, ignore_errors=True)

    def _close_maps(self) -> None:
        # The frames of a traceback hold views of the maps, and a notebook keeps the traceback.
        if isinstance(error := sys.exception(), CharrnnError | KeyboardInterrupt):
            traceback.clear_frames(error.__traceback__)
        close_maps(self.path)


@contextmanager
def claim_new(corpus_name: str) -> Iterator[RunDirectory]:
    """Claims the first free name among checkpoints/<corpus>, <corpus>-2 and so on."""
    stem = re.sub(r"[^\w-]+", "-", corpus_name.lstrip(".").partition(".")[0]).strip("-") or "run"
    CHECKPOINTS.mkdir(exist_ok=True)
    for index in itertools.count(1):
        path = CHECKPOINTS / (stem if index == 1 else f"{stem}-{index}")
        with suppress(FileExistsError):
            path.mkdir()  # atomic, so concurrent trainings get different names
            break
    with RunDirectory(path).claim(created=True) as directory:
        yield directory


def load_latest() -> Model:
    """Loads the most recently saved model that has been trained for at least one step."""
    for path in _list_newest_first(MODEL_FILE):
        if not path.parent.name.startswith(".") and (model := _load_file(path)).results.steps:
            return model
    raise NoRunError(f"no trained model in ./{CHECKPOINTS}. Run `charrnn train`, or try -m demo.")


def find_latest_resumable() -> RunDirectory | None:
    for path in _list_newest_first(STATE_FILE):
        outer = RunDirectory(path.parent.parent)
        if path == outer.replacement.state:
            return outer
        if not path.parent.name.startswith("."):
            return RunDirectory(path.parent)
    return None


def _list_newest_first(file_name: str) -> list[Path]:
    paths = filter(is_charrnn_file, CHECKPOINTS.rglob(file_name))
    return sorted(paths, key=lambda path: -path.stat().st_mtime_ns)


def load(source: Model | str | Path | None = None) -> Model:
    """Loads a run directory, a model file or a packaged model. The default is the latest run."""
    if isinstance(source, Model):
        return source
    if not source:
        return load_latest()
    path = Path(source)
    is_local = path.is_file() or is_charrnn_file(path / MODEL_FILE)
    if not is_local and is_charrnn_file(CHECKPOINTS / path / MODEL_FILE):
        path = CHECKPOINTS / path
    if path.is_dir():
        path /= MODEL_FILE
        if path.with_name(STATE_FILE).exists() and not path.exists():
            raise CharrnnError(
                f"{source} has no model yet. Wait for its training to save one, or run"
                " `charrnn train --resume`."
            )
    if source in PACKAGED_MODELS and not is_charrnn_file(path):
        path = PACKAGED_MODELS[str(source)]
    if not path.is_file():
        names = " or ".join(PACKAGED_MODELS)
        raise CharrnnError(f"no model at {path}. Name a run directory, a model file, {names}.")
    return _load_file(path)


def load_packaged(name: str) -> Model:
    """Loads a packaged model, even if a run has its name."""
    return _load_file(PACKAGED_MODELS[name])


def _load_file(path: Path) -> Model:
    """An unchanged file gives the same Model, so that repeated calls reuse its engine."""
    stat = path.stat()
    return _load_cached(path, stat.st_size, (path.resolve(), stat.st_ino, stat.st_mtime_ns))


@functools.lru_cache(maxsize=4)
def _load_cached(path: Path, size: int, version: object) -> Model:
    model = Model.load(path, mapped=size >= _MIN_MAPPED_BYTES)
    for array in model.tensors.values():  # every caller shares them
        array.flags.writeable = False
    return model


def find_corpus(model: Model) -> Corpus | None:
    """Returns the corpus of `model`, if it is still in the directory of the model file."""
    if model.path is None:
        return None
    corpus = RunDirectory(model.path.resolve().parent).open_corpus(model)
    return corpus if corpus.is_present() else None
