"""Tests and times charrnn on one GPU.

python benchmarks/gpu.py --large-corpus FILE ...   the five targets, in about seven minutes
python benchmarks/gpu.py tests list labels pairs   the other kinds of model, in under five
python benchmarks/gpu.py --device cpu --small      checks this script without a GPU

Name any parts to run only those. A run's seconds are those of its training loop, with the whole
process's beside them. A missed target is reported, and is not a failure.

Each part has its own timeout, and a failure does not stop the later parts. The report is written
line by line, so an interrupted run keeps its results. The exit status is 1 if any part failed.
"""

import argparse
import contextlib
import csv
import json
import lzma
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

ROOT = Path(__file__).resolve().parent.parent
BASELINES = ROOT / "benchmarks" / "baselines.py"
GPU_BASELINES = ROOT / "benchmarks" / "gpu_baselines.py"
SMALL_CORPUS_LENGTH, SMALL_STEP_COUNT = 30_000, 20
LABEL_COUNT = 4
LARGE_VALID_FRACTION = 0.005  # of the end of each file
SHAKESPEARE_LOSS, DEFAULT_RUN_LOSS, DEFAULT_RUN_SECONDS = 1.441, 1.235, 30
NANOGPT_STEPS = 2250  # of its 5,000. Its best loss is near step 1,750.

STEPS_ONLY = ("--init-from", "none", "--valid-fraction", 0, "--valid-every", 10**9)

# Prints the characters per second of the second of two calls, so that start-up is excluded.
SAMPLING_SCRIPT = """
import sys, time, charrnn
model, device, count, length = charrnn.load(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:])
for sample_length in (10, length):
    start_time = time.perf_counter()
    charrnn.samples(model, "", count, length=sample_length, temperature=0.8, device=device)
print(count * length / (time.perf_counter() - start_time))
"""
ENVIRONMENT_SCRIPT = """
import os, platform, torch
device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
print(f"{device}, {os.cpu_count()} CPUs, Python {platform.python_version()},"
      f" torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
"""


class CommandError(Exception):
    """A subprocess failed or exceeded its part's timeout."""


@dataclass
class Benchmark:
    device: str
    is_small: bool
    text: str
    directory: Path
    report: TextIO
    large_corpus: list[Path]
    deadline: float = float("inf")

    def write_line(self, line: str) -> None:
        for stream in (sys.stdout, self.report):
            print(line, file=stream, flush=True)

    def write_result(self, name: str, result: object) -> None:
        self.write_line(f"  {name:44} {result}")

    def write_target(self, target: str, is_met: bool) -> None:
        self.write_result(f"target: {target}", "met" if is_met else "MISSED")

    def write_file(self, name: str, text: str) -> Path:
        path = self.directory / name
        path.write_text(text, encoding="utf-8")
        return path

    def write_table(self, name: str, header: list[str], rows: list[tuple[str, str]]) -> Path:
        path = self.directory / name
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        return path

    def run_python(self, *arguments: object) -> tuple[float, str]:
        """Returns the wall time and stdout. Kills the process group at the deadline."""
        command, start_time = [sys.executable, *map(str, arguments)], time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,
        )
        try:
            stdout, stderr = process.communicate(timeout=min(self.deadline - start_time, 3600))
            failure = process.returncode and f"exit status {process.returncode}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            (stdout, stderr), failure = process.communicate(), "timeout"
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        if failure:
            output = stdout[-30_000:] + stderr[-5000:]
            raise CommandError(f"{failure}: {' '.join(command[1:])}\n{output}")
        for line in stderr.splitlines():
            self.write_result("stderr", line)
        return time.perf_counter() - start_time, stdout

    def run_charrnn(self, *arguments: object) -> tuple[float, str]:
        return self.run_python("-m", "charrnn", *arguments, "--device", self.device, "-q")

    def run_baseline(self, script: Path, *arguments: object) -> dict[str, Any]:
        seconds, output = self.run_python(script, *arguments, "--device", self.device)
        self.write_result(f"baseline {arguments[0]}", f"{output.strip()}, process {seconds:.1f} s")
        return dict(json.loads(output))

    def time_training(self, name: str, *arguments: object) -> dict[str, Any]:
        """Returns the record of `train --json`."""
        if self.is_small and not {"--time", "--steps"} & set(arguments):
            arguments = (*arguments, "--steps", SMALL_STEP_COUNT)
        run_directory = tempfile.mkdtemp(dir=self.directory)
        seconds, output = self.run_charrnn("train", *arguments, "-o", run_directory, "--json")
        record: dict[str, Any] = json.loads(output)
        loss = "" if record["valid_loss"] is None else f"loss {record['valid_loss']:.4f}, "
        self.write_result(
            name,
            f"{loss}{record['steps']:,} steps of"
            f" {record['parameters']:,} parameters in {record['seconds']:.1f} s,"
            f" process {seconds:.1f} s",
        )
        return record

    def time_command(self, model: str, command: str, *arguments: object) -> None:
        seconds, output = self.run_charrnn(command, *arguments, "-m", model)
        name = " ".join([command, *(Path(str(argument)).name for argument in arguments)])
        self.write_result(name, f"process {seconds:.1f} s: {output[:160]!r}")

    def measure_loss(self, model: str, path: Path) -> float:
        loss = float(
            json.loads(self.run_charrnn("evaluate", path, "-m", model, "--json")[1])["loss"]
        )
        self.write_result(f"evaluate {path.name}", f"loss {loss:.4f}")
        return loss

    def train_for_seconds(self, seconds: float, train_path: Path, valid_path: Path) -> float:
        """Returns the loss on `valid_path`. No validation takes a share of the time."""
        budget = ["--time", f"{seconds:.2f}s"]
        record = self.time_training(f"train {' '.join(budget)}", train_path, *STEPS_ONLY, *budget)
        return self.measure_loss(record["model"], valid_path)

    def split_texts(self, texts: list[str], valid_fraction: float) -> tuple[Path, Path]:
        """Returns a training file, and a validation file with the end of each text."""
        train_parts, valid_parts = [], []
        for text in texts:
            boundary = int((1 - valid_fraction) * len(text))
            train_parts.append(text[:boundary])
            valid_parts.append(text[boundary:])
        return (
            self.write_file("train.txt", "\n".join(train_parts)),
            self.write_file("validation.txt", "\n".join(valid_parts)),
        )

    def split_text(self) -> tuple[Path, Path]:
        return self.split_texts([self.text], 0.1)

    def list_words(self) -> list[str]:
        return list(dict.fromkeys(re.findall(r"[^\W\d_]{3,20}", self.text.lower())))


def run_tests(benchmark: Benchmark) -> None:
    selection = ["-m", "cuda"] if benchmark.device != "cpu" else ["-k", "simulated and gru"]
    worker_count = min(8, os.cpu_count() or 1)
    seconds, output = benchmark.run_python(
        "-m", "pytest", "tests/training/test_cuda.py", *selection, "-n", worker_count, "--tb=short"
    )
    benchmark.write_result("pytest", f"{output.splitlines()[-1].strip('= ')} ({seconds:.0f} s)")


def time_default_run(benchmark: Benchmark) -> None:
    train_path, valid_path = benchmark.split_text()
    arguments = [train_path, "--valid", valid_path, "--init-from", "none"]
    record = benchmark.time_training("train", *arguments)
    loss = benchmark.measure_loss(record["model"], valid_path)
    is_met = loss <= DEFAULT_RUN_LOSS and record["seconds"] <= DEFAULT_RUN_SECONDS
    benchmark.write_target(f"{DEFAULT_RUN_LOSS} within {DEFAULT_RUN_SECONDS} s", is_met)


def time_list(benchmark: Benchmark) -> None:
    path = benchmark.write_file("words.txt", "\n".join(benchmark.list_words()))
    model = benchmark.time_training("train --lines", path, "--lines")["model"]
    benchmark.time_command(model, "sample", "-n", 1000)
    benchmark.time_command(model, "evaluate", "--json")


def time_labels(benchmark: Benchmark) -> None:
    """A line's label is the quarter of the corpus that holds it."""
    lines = [line for line in benchmark.text.splitlines() if len(line) >= 20]
    rows = [(line, f"part{index * LABEL_COUNT // len(lines)}") for index, line in enumerate(lines)]
    path = benchmark.write_table("labels.csv", ["text", "label"], rows)
    columns = ["--column", "text", "--label-column", "label"]
    model = benchmark.time_training("train --label-column", path, *columns)["model"]
    benchmark.time_command(model, "sample", "-n", 100, "--label", "part0")
    benchmark.time_command(model, "evaluate", "--json")


def time_pairs(benchmark: Benchmark) -> None:
    """A word's target is the word reversed."""
    words = benchmark.list_words()[:4000]
    rows = [(word, word[::-1]) for word in words]
    path = benchmark.write_table("pairs.csv", ["source", "target"], rows)
    columns = ["--source-column", "source", "--target-column", "target"]
    model = benchmark.time_training("train --source-column", path, *columns)["model"]
    benchmark.time_command(model, "translate", benchmark.write_file("sources", "\n".join(words)))
    benchmark.time_command(model, "evaluate", "--json")


def compare_nanogpt(benchmark: Benchmark) -> None:
    """Trains for fractions of the time that nanoGPT's recipe needs for its best loss."""
    corpus = benchmark.write_file("corpus.txt", benchmark.text)
    step_count = 250 if benchmark.is_small else NANOGPT_STEPS
    baseline = benchmark.run_baseline(BASELINES, "transformer", corpus, "--steps", step_count)
    for divisor in (10, 30):
        seconds = baseline["seconds_to_best"] / divisor
        loss = benchmark.train_for_seconds(seconds, *benchmark.split_text())
        target = f"{SHAKESPEARE_LOSS} in 1/{divisor} of its time"
        benchmark.write_target(target, loss <= SHAKESPEARE_LOSS)


def compare_transformer(benchmark: Benchmark) -> None:
    """Trains on the large corpus for a half and a quarter of a transformer's time."""
    if not benchmark.large_corpus:
        raise ValueError("this part needs --large-corpus, with tens of megabytes of text")
    texts, seconds, options = [], 60, []
    for path in benchmark.large_corpus:
        with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
            texts.append(file.read(SMALL_CORPUS_LENGTH if benchmark.is_small else -1))
    if benchmark.is_small:
        seconds, options = 4, ["--layers", 1, "--width", 64, "--window", 32]
    paths = benchmark.split_texts(texts, LARGE_VALID_FRACTION)
    options += ["--seconds", seconds]
    baseline = benchmark.run_baseline(GPU_BASELINES, "transformer", *paths, *options)
    for divisor in (2, 4):
        loss = benchmark.train_for_seconds(seconds / divisor, *paths)
        benchmark.write_target(f"its loss in {seconds / divisor:g} s", loss <= baseline["loss"])


def compare_throughput(benchmark: Benchmark) -> None:
    """Both sides train two LSTM layers. The bare loop has no n-gram table and no copy head."""
    width, window, batch_size, steps = (
        (32, 10, 16, 20) if benchmark.is_small else (512, 40, 256, 1500)
    )
    shape = ["--window", window, "--batch-size", batch_size, "--steps", steps]
    baseline = benchmark.run_baseline(GPU_BASELINES, "lstm", "--width", width, *shape)
    arguments = [benchmark.split_text()[0], *STEPS_ONLY, "--hidden", f"{width},{width}", *shape]
    for name, options in {"plain": ["--ngrams", "none", "--context", 0], "default": []}.items():
        record = benchmark.time_training(f"train, {name} model", *arguments, *options)
        speed = steps * window * batch_size / record["seconds"]
        ratio = speed / baseline["tokens_per_second"]
        benchmark.write_result("tokens a second", f"{speed:,.0f}: {ratio:.2f}x")
        benchmark.write_target("0.7x", ratio >= 0.7)


def compare_sampler(benchmark: Benchmark) -> None:
    """Both sides run two LSTM layers of 192, with no n-gram table and no copy head."""
    architecture = ["--hidden", "192,192", "--ngrams", "none", "--context", 0]
    architecture += ["--steps", SMALL_STEP_COUNT if benchmark.is_small else 150]
    record = benchmark.time_training("train", benchmark.split_text()[0], *STEPS_ONLY, *architecture)
    count, length = (10, 50) if benchmark.is_small else (1000, 1000)
    baseline = benchmark.run_baseline(BASELINES, "sampler", "--count", count, "--length", length)
    arguments = [record["model"], benchmark.device, count, length]
    speed = float(benchmark.run_python("-c", SAMPLING_SCRIPT, *arguments)[1])
    ratio = speed / baseline["characters_per_second"]
    benchmark.write_result(f"{count} x {length} characters", f"{speed:,.0f} a second: {ratio:.2f}x")
    benchmark.write_target("2x", ratio >= 2)


# Each part's function, and its timeout in seconds
Parts = dict[str, tuple[Callable[[Benchmark], None], int]]
DEFAULT_PARTS: Parts = {
    "default": (time_default_run, 60),
    "throughput": (compare_throughput, 60),
    "sampler": (compare_sampler, 50),
    "nanogpt": (compare_nanogpt, 150),
    "transformer": (compare_transformer, 210),
}
PARTS: Parts = DEFAULT_PARTS | {
    "tests": (run_tests, 100),
    "list": (time_list, 50),
    "labels": (time_labels, 60),
    "pairs": (time_pairs, 70),
}


def run_part(benchmark: Benchmark, name: str) -> bool:
    """Returns whether the part succeeded."""
    function, timeout = PARTS[name]
    timeout *= 5 if benchmark.device == "cpu" else 1
    benchmark.write_line(f"{name} (timeout {timeout} s)")
    benchmark.deadline = time.perf_counter() + timeout
    try:
        function(benchmark)
    except (CommandError, ValueError, KeyError) as error:
        benchmark.write_line(f"  FAILED: {error}")
        return False
    return True


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: the first five"
    )
    parser.add_argument("--corpus", type=Path, help="default: tiny Shakespeare, downloaded")
    parser.add_argument("--large-corpus", type=Path, nargs="+", default=[], help="UTF-8, or xz")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--small", action="store_true", help="a short text and a few steps")
    arguments = parser.parse_args()
    if unknown_parts := set(arguments.parts) - PARTS.keys():
        parser.error(f"unknown part {unknown_parts.pop()!r}; expected any of {', '.join(PARTS)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        report = stack.enter_context(arguments.report.open("w", encoding="utf-8"))
        benchmark = Benchmark(
            arguments.device, arguments.small, "", directory, report, arguments.large_corpus
        )
        corpus = arguments.corpus or Path(
            benchmark.run_python("-m", "charrnn", "download", "shakespeare", "-q")[1].strip()
        )
        text = corpus.read_text(encoding="utf-8-sig")
        benchmark.text = text[:SMALL_CORPUS_LENGTH] if arguments.small else text
        benchmark.write_line(benchmark.run_python("-c", ENVIRONMENT_SCRIPT)[1].strip())
        names = arguments.parts or DEFAULT_PARTS
        failed_parts = [name for name in names if not run_part(benchmark, name)]
        benchmark.write_line(f"failed: {', '.join(failed_parts)}" if failed_parts else "all passed")
    sys.exit(bool(failed_parts))


if __name__ == "__main__":
    main()
