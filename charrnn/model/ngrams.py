"""The hash that maps the last few tokens to rows of the n-gram embedding.

row = (token_weights . tokens + label_weight * label + offset) mod table_rows, which is prime.
Tokens and labels count from 1, and 0 stands for none. The sum stays below 2^53, so NumPy, torch,
ONNX and JavaScript all compute it exactly.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from charrnn.model.config import ModelConfig

VALUES, SCALES = "ngrams.values", "ngrams.scales"
LARGEST_VALUE = 127
_MODULUS, _MULTIPLIER = 2**31 - 1, 48_271  # the Park-Miller generator


class Hash(NamedTuple):
    token_weights: NDArray[np.int64]  # (max_order, orders), with the newest token first
    label_weights: NDArray[np.int64]  # (orders,)
    offsets: NDArray[np.int64]  # (orders,)

    @classmethod
    def from_config(cls, config: ModelConfig) -> "Hash":
        orders = [(n, 0) for n in config.ngrams] + [(n, 1) for n in config.label_ngrams]
        table = np.zeros((2 + config.history, len(orders)), np.int64)
        for column, (order, uses_label) in enumerate(orders):
            exponent = 100 + 50 * (2 * order + uses_label)
            for row in range(2 + order):
                table[row, column] = pow(_MULTIPLIER, exponent + 3 * row, _MODULUS)
            table[1, column] *= uses_label
        return cls(table[2:], table[1], table[0])


def get_row_bytes(width: int) -> int:
    return width + 4  # int8 values and a float32 scale


def find_prime_below(number: int) -> int:
    return next(
        n for n in range(max(2, number), 1, -1) if all(n % k for k in range(2, math.isqrt(n) + 1))
    )
