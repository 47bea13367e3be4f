"""Constrained sampling against filtering plain samples. Run nothing else meanwhile.

python benchmarks/constraints.py NAMES_RUN PROSE_RUN
"""

import re
import sys
import time
from functools import partial

import commands
import numpy as np
from commands import measure_median_seconds, show

import charrnn
from charrnn.checkpoint import run_directory
from charrnn.generation.stopping import join_chunks

PLAIN_DRAWS = 400_000
RARE = [".*zzy.+", "q[^u].*a", ".*xq"]


def compare_names(run: str) -> None:
    draw = partial(charrnn.generate, run, temperature=1, rng_seed=0)
    start_time = time.perf_counter()
    plain = list(join_chunks(draw(count=PLAIN_DRAWS)))
    speed = PLAIN_DRAWS / (time.perf_counter() - start_time)
    for pattern in (".*son", ".*zz.*a"):
        filtered = [chunk for chunk in plain if re.fullmatch(pattern, chunk.text)]
        for name, chunks in (
            ("filtered", filtered),
            ("--match", [*join_chunks(draw(count=2000, match=pattern))]),
        ):
            length, bits = np.mean([(len(chunk.text), chunk.bits) for chunk in chunks], 0)
            show(f"{pattern}, {len(chunks):,} {name}", f"length {length:.2f}, {bits:.2f} bits")
    for pattern in RARE:
        match_count = sum(bool(re.fullmatch(pattern, chunk.text)) for chunk in plain)
        seconds = commands.run_charrnn(
            "sample", "-m", run, "-t", 1, "-n", 100, "--novel", "--match", pattern
        )[0]
        filtering = 100 * PLAIN_DRAWS / max(1, match_count) / speed
        show(
            f"100 new names for {pattern}, {match_count} in {PLAIN_DRAWS:,}",
            f"{seconds:.2f} s; filtering would take {filtering:.0f} s or more",
        )


def compare_prose(run: str) -> None:
    model = charrnn.load(run)
    known = set(re.findall(r"\w+", "".join(run_directory.find_corpus(model).read_all())))
    write = partial(charrnn.sample, model, length=30_000, temperature=0.8, rng_seed=0)
    plain = measure_median_seconds(write, 3)
    for options in ({}, {"match": "[^e]*"}, {"known_words": True}, {"novel": True}):
        non_word_fraction = np.mean(
            [word not in known for word in re.findall(r"\w+", write(**options))]
        )
        speed = plain / measure_median_seconds(partial(write, **options), 3)
        show(
            f"30,000 characters, {options}",
            f"{speed:.0%} of the plain speed, {non_word_fraction:.1%} non-words",
        )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    compare_names(sys.argv[1])
    compare_prose(sys.argv[2])
