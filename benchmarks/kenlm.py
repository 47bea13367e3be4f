"""A Kneser-Ney n-gram model, by KenLM's programs on the PATH.

Build them from the source package on PyPI, with Boost and `cmake -DKENLM_MAX_ORDER=12`.
"""

import math
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from commands import SCRATCH, run_process

_SENTENCE = 100_000  # KenLM reads sentences, so the text is cut into long ones


class KenlmResult(NamedTuple):
    seconds: float
    loss: float
    """Nats a token."""
    size: int

    def __str__(self) -> str:
        return f"{self.loss:.4f} in {self.seconds:.1f} s, {self.size / 1e6:.1f} MB"


def is_built() -> bool:
    if not (is_installed := all(map(shutil.which, ("lmplz", "build_binary", "query")))):
        print("KenLM's programs are not on the PATH, so that baseline is skipped.")
    return is_installed


def fit_and_score(train: Sequence[int], valid: Sequence[int], order: int) -> KenlmResult:
    """The seconds are those of estimating and building the model."""
    text, test, arpa, model = (SCRATCH / f"kenlm.{x}" for x in ("train", "test", "arpa", "bin"))
    for path, tokens in ((text, train), (test, valid)):
        with path.open("w") as file:
            for start in range(0, len(tokens), _SENTENCE):
                print(
                    " ".join(f"{token:x}" for token in tokens[start : start + _SENTENCE]), file=file
                )
    quiet = {"stderr": subprocess.DEVNULL}
    options = ["-o", order, "-S", "4G", "--discount_fallback", "-T", SCRATCH]
    seconds = run_process("lmplz", *options, "--text", text, "--arpa", arpa, **quiet)[0]
    seconds += run_process("build_binary", arpa, model, **quiet)[0]
    with test.open() as file:
        lines = run_process("query", "-v", "sentence", model, stdin=file, **quiet)[1].splitlines()
    log10 = sum(float(line.split()[1]) for line in lines if line.startswith("Total:"))
    size = model.stat().st_size
    for path in (text, arpa, model):
        path.unlink()
    return KenlmResult(seconds, -log10 * math.log(10) / len(valid), size)
