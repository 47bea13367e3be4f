"""Runs charrnn as a whole process.

If KEEP_RUNS names a directory, each run is copied there.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from charrnn import api

MAX_VALIDATION_LENGTH = 500_000
FROM_SCRATCH = ("--init-from", "none")  # as the peers are
_SCRATCH = tempfile.TemporaryDirectory()
SCRATCH = Path(_SCRATCH.name)


class TrainedRun(NamedTuple):
    seconds: float
    loss: float
    model: Path

    def __str__(self) -> str:
        return f"{self.loss:.4f} in {self.seconds:.1f} s, {self.model.stat().st_size / 1e6:.1f} MB"


def run_process(*arguments: object, **options: Any) -> tuple[float, str]:
    """Returns the wall time and stdout."""
    start_time = time.perf_counter()
    completed = subprocess.run(
        [*map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True, **options
    )
    return time.perf_counter() - start_time, completed.stdout


def run_charrnn(*arguments: object, **options: Any) -> tuple[float, str]:
    return run_process(sys.executable, "-P", "-m", "charrnn", *arguments, **options)


def train(*arguments: object) -> TrainedRun:
    directory = tempfile.mkdtemp(dir=SCRATCH)
    seconds, output = run_charrnn("train", *arguments, "-o", directory, "-q", "--json")
    result = json.loads(output)
    model, info = Path(result["model"]), api.info(result["model"])
    is_fully_validated = info["settings"]["valid_size"] >= info["corpus"]["valid_characters"]
    if archive_directory := os.environ.get("KEEP_RUNS"):
        shutil.copytree(directory, Path(archive_directory, Path(directory).name))
    return TrainedRun(
        seconds, result["valid_loss"] if is_fully_validated else api.evaluate(model).loss, model
    )


def split(corpus: Path) -> tuple[Path, Path]:
    """The first 90% of a text, and the start of the rest."""
    text, directory = corpus.read_text(encoding="utf-8-sig"), Path(tempfile.mkdtemp(dir=SCRATCH))
    boundary = int(0.9 * len(text))
    for name, part in (
        ("train", text[:boundary]),
        ("valid", text[boundary : boundary + MAX_VALIDATION_LENGTH]),
    ):
        (directory / name).write_text(part, encoding="utf-8")
    return directory / "train", directory / "valid"


def measure_median_seconds(function: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def show(name: str, result: object) -> None:
    print(f"{name:52} {result}", flush=True)
