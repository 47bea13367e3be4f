"""zpaq at its strongest level, as a model of text that remembers. Needs `pip install zpaq`."""

import math
import time
from importlib.util import find_spec
from typing import NamedTuple

# Level 5 spelt out. By its number it would size its tables by the input, which differs below.
LEVEL_5 = (
    "x6,0w2c0,1010,255i1c256ci1,1,1,1,1,1,2ac0,2,0,255i1c0,3,0,0,255i1c0,4,0,0,0,255i1mm16ts19t0"
)


class Compressed(NamedTuple):
    loss: float
    seconds: float

    def __str__(self) -> str:
        return f"{self.loss:.4f} in {self.seconds:.1f} s"


def is_installed() -> bool:
    return find_spec("zpaq") is not None


def compress(train: str, valid: str) -> Compressed:
    """The nats a character by which `valid` lengthens the archive of `train`."""
    import zpaq

    def measure_size(text: str) -> int:
        return len(zpaq.compress(text.encode(), method=LEVEL_5, threads=1))

    start_time = time.perf_counter()
    total_size = measure_size(train + valid)
    seconds = time.perf_counter() - start_time
    return Compressed((total_size - measure_size(train)) * 8 * math.log(2) / len(valid), seconds)
