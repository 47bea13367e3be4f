"""Kills a default run at random moments, resumes it, and compares it with an uninterrupted one.

python benchmarks/kills.py TEXT KILLS [OPTIONS OF TRAIN...]
"""

import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import commands
from commands import SCRATCH, show

import charrnn
from charrnn.io.atomic import PARTIAL_SUFFIX


def is_saving(directory: Path, pid: int) -> bool:
    return any(directory.glob(f".*.{pid}{PARTIAL_SUFFIX}"))


def main(corpus: str, target_kills: str, *options: str) -> None:
    reference_run, rng, directory = (
        commands.train(corpus, *options),
        random.Random(0),
        SCRATCH / "killed",
    )
    expected = charrnn.load(reference_run.model).weights
    command = [sys.executable, "-m", "charrnn", "train", corpus, "-o", directory, "--resume", "-q"]
    command += options
    kill_count = kills_in_saves = run_count = 0
    while kill_count < int(target_kills):
        while True:
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            # Half of the kills wait for a save, and the others come at any time, start-up included.
            waits_for_save, kill_time = rng.random() < 0.5, time.monotonic() + rng.uniform(0.5, 6)
            while process.poll() is None and (
                kill_count >= int(target_kills)
                or time.monotonic() < kill_time
                or (waits_for_save and not is_saving(directory, process.pid))
            ):
                time.sleep(0.001)
            process.kill()
            if not process.wait():
                break
            assert process.returncode < 0, "the run failed"
            kill_count, kills_in_saves = (
                kill_count + 1,
                kills_in_saves + is_saving(directory, process.pid),
            )
        actual = charrnn.load(directory).weights
        assert all((actual[name] == weights).all() for name, weights in expected.items())
        shutil.rmtree(directory)
        run_count += 1
    show(
        f"{kill_count} kills, {kills_in_saves} of them in a save",
        f"all {run_count} runs ended with the same bits",
    )


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
