"""Against nanoGPT's CPU recipe and a plain PyTorch sampler. Run nothing else meanwhile.

python benchmarks/run.py [train] [sample] [--corpus FILE]

`gpu.py` makes the same comparisons on a GPU.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import commands
import numpy as np
from commands import measure_median_seconds, run_charrnn, run_process, show

import charrnn

BASELINES = [sys.executable, Path(__file__).with_name("baselines.py")]
PRECISIONS = ("auto", "float32")


def compare_training(corpus: Path) -> None:
    baseline = json.loads(run_process(*BASELINES, "transformer", corpus)[1])
    baseline_seconds = baseline["full_run_seconds"]
    show("transformer", f"{baseline['best_loss']} in {baseline_seconds} s of steps")
    train_path, validation_path = commands.split(corpus)
    data = [train_path, "--valid", validation_path, "--device", "cpu", *commands.FROM_SCRATCH]
    for fraction in (0.025, 0.15):
        budget = f"{baseline_seconds * fraction:.2f}s"
        run = commands.train(*data, "--time", budget)
        step_seconds = charrnn.load(run.model).results.seconds
        show(
            f"train --time {budget}",
            f"{run}: {run.seconds / baseline_seconds:.3f} of its time,"
            f" or {step_seconds / baseline_seconds:.3f} in steps",
        )


def compare_sampling(corpus: Path) -> None:
    """Both sides run two LSTM layers of 192. charrnn's model also has n-grams and a copy head."""
    model = commands.train(corpus, "--hidden", "192,192", "--steps", 400).model
    baseline_seconds = measure_median_seconds(partial(run_process, *BASELINES, "sampler"), 3)
    seconds = measure_median_seconds(
        partial(run_charrnn, "sample", "-m", model, "-l", 200, "-t", 0.8)
    )
    show(
        "sample -l 200, whole process",
        f"{seconds:.3f} s to {baseline_seconds:.3f}: {baseline_seconds / seconds:.1f}x",
    )
    for count, length in ((1, 15_000), (1000, 200)):
        baseline = partial(run_process, *BASELINES, "sampler", "--count", count, "--length", length)
        draw = partial(
            charrnn.samples, model, "", count, length=length, temperature=0.8, device="cpu"
        )
        rounds = []
        for _ in range(3):  # they take turns, so that a change in the machine's speed affects all
            times = [measure_median_seconds(partial(draw, precision=x), 1) for x in PRECISIONS]
            baseline_speed = json.loads(baseline()[1])["characters_per_second"]
            rounds.append([baseline_speed, *(count * length / seconds for seconds in times)])
        baseline_speed, *speeds = np.median(rounds, 0)
        for precision, speed in zip(PRECISIONS, speeds, strict=True):
            show(
                f"{count} x {length} characters, {precision}",
                f"{speed:,.0f} a second to {baseline_speed:,.0f}: {speed / baseline_speed:.1f}x",
            )


def main() -> None:
    jobs = {"train": compare_training, "sample": compare_sampling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(jobs)}; default: both")
    parser.add_argument("--corpus", type=Path, help="default: tiny Shakespeare, downloaded")
    arguments = parser.parse_args()
    if unknown_jobs := set(arguments.jobs) - jobs.keys():
        parser.error(f"unknown job {unknown_jobs.pop()!r}; expected any of {', '.join(jobs)}")
    for job in arguments.jobs or jobs:
        jobs[job](arguments.corpus or charrnn.download("shakespeare"))


if __name__ == "__main__":
    main()
