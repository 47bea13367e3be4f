"""Whether the time of each job grows no faster than the job. Run nothing else meanwhile.

python benchmarks/scaling.py NAMES PROSE_RUN
"""

import random
import sys
from functools import partial
from pathlib import Path

from commands import SCRATCH, measure_median_seconds, show

import charrnn


def time_labels(names: Path) -> None:
    items, rng = names.read_text("utf-8").split(), random.Random(0)
    for count in (20, 200, 2000):
        item_labels = [f"label {rng.randrange(count)}" for _ in items]
        model = charrnn.train(
            items=items, labels=item_labels, steps=10, hidden=64, out=SCRATCH / f"{count}"
        ).model
        seconds = measure_median_seconds(partial(charrnn.evaluate, model), 3)
        show(f"evaluate, {count:,} labels", f"{seconds:.2f} s")


def time_constraints(run: str) -> None:
    write = partial(
        charrnn.sample, charrnn.load(run), known_words=True, temperature=0.8, rng_seed=0
    )
    for pattern in ("[^e]*", r"(?s)The .*\."):
        for length in (1000, 10_000):
            seconds = measure_median_seconds(partial(write, match=pattern, length=length), 3)
            show(f"--known-words --match {pattern} -l {length}", f"{seconds:.2f} s")


def time_short_items(names: Path) -> None:
    """The same layers and the same symbols a step. The names read as running text are the base."""
    settings = {"hidden": 160, "batch_size": 96, "window": 10, "steps": 400, "context": 0}
    settings |= {"ngrams": "2,3,4", "valid_fraction": 0, "out": SCRATCH / "run", "force": True}
    plain, items = (charrnn.train(names, lines=x, **settings).seconds for x in (False, True))
    show("steps on short items", f"{items / plain:.2f} times those on running text")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    time_labels(Path(sys.argv[1]))
    time_constraints(sys.argv[2])
    time_short_items(Path(sys.argv[1]))
