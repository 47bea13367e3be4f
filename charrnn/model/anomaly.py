"""A text's anomaly score, from the bits of its tokens, and the quantiles that rank it.

The functions take the concatenated `bits` of several texts, and the `lengths` of those texts.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from charrnn.data import spans
from charrnn.data.tokenizer import Ids
from charrnn.model.ops import Floats

MIN_TEXT_COUNT = 80  # with n texts, 1 new text in n + 1 scores higher than all of them
MAX_WORST_SPAN_LENGTH = 12
# Stored quantiles depend on these two, so a change to either needs a new file format.
SPAN_LENGTH = 6
PERCENTILES = np.r_[0:99, np.arange(990, 1001) / 10]
# Equal lines must tie with their validation copies, whose bits another back end has rounded.
_TOLERANCE, _INT8_TOLERANCE = 0.002, 0.03
_RIDGE = 0.05  # shrinks the slope if the lengths differ by less than about a fifth
_MIN_SPREAD = 0.01  # bits
_SPAN_WEIGHT = 0.8  # relative to the mean; tuned with SPAN_LENGTH by benchmarks/oddities.py

Vector = NDArray[np.float64]


class Trend(msgspec.Struct, frozen=True):
    """A statistic's median as a linear function of a covariate, and its spread above that."""

    intercept: float
    slope: float
    spread: Annotated[float, msgspec.Meta(ge=1e-3)]

    @classmethod
    def fit(cls, values: Vector, covariates: Vector, ridge: float, weight: float = 1) -> "Trend":
        slope = np.cov(values, covariates)[0, 1] / (covariates.var() + ridge)
        median, upper = np.quantile(values - slope * covariates, [0.5, 0.95]).tolist()
        return cls(median, float(slope), (upper - median + _MIN_SPREAD) / weight)

    def standardize(self, values: Vector, covariates: Vector) -> Vector:
        return (values - self.intercept - self.slope * covariates) / self.spread


class Quantiles(msgspec.Struct, frozen=True):
    """The anomaly score is the larger of two standardised statistics of a text of n tokens."""

    mean: Trend
    """The mean bits against 1 / n, which is the weight of the text's first and last tokens."""
    span: Trend
    """The maximum bits in `SPAN_LENGTH` consecutive tokens, against log n."""
    anomaly_scores: Annotated[
        tuple[float, ...], msgspec.Meta(min_length=len(PERCENTILES), max_length=len(PERCENTILES))
    ] = msgspec.field(name="oddness")

    @classmethod
    def fit(cls, bits: Vector, lengths: Ids) -> "Quantiles":
        means, maxima = _compute_statistics(bits, lengths)
        inverses, logs = 1 / lengths.clip(1), np.log(lengths.clip(1))
        mean = Trend.fit(means, inverses, _RIDGE * inverses.mean() ** 2)
        span = Trend.fit(maxima, logs, _RIDGE, _SPAN_WEIGHT)
        scores = np.maximum(mean.standardize(means, inverses), span.standardize(maxima, logs))
        # Weibull's plotting position is the expected fraction of new texts below each score.
        quantiles = np.percentile(scores, PERCENTILES, method="weibull")
        return cls(mean, span, tuple(quantiles.round(5).tolist()))

    def compute_percentiles(self, bits: Vector, lengths: Ids, tolerance: float) -> Vector:
        means, maxima = (x - tolerance * (1 + x) for x in _compute_statistics(bits, lengths))
        mean_scores = self.mean.standardize(means, 1 / lengths.clip(1))
        scores = np.maximum(mean_scores, self.span.standardize(maxima, np.log(lengths.clip(1))))
        # Rounded down, so that a score just below a quantile does not reach its percentile
        return np.asarray(np.floor(10 * np.interp(scores, self.anomaly_scores, PERCENTILES)) / 10)


class Calibration(msgspec.Struct, frozen=True):
    """For texts scored without and with a label. Each is None if there were too few texts."""

    unlabelled: Quantiles | None = None
    labelled: Quantiles | None = None

    def compute_percentiles(
        self, bits: Vector, lengths: Ids, has_label: NDArray[np.bool_], is_int8: bool
    ) -> list[float | None]:
        percentiles = np.full(len(lengths), None)
        tolerance = _INT8_TOLERANCE if is_int8 else _TOLERANCE
        for quantiles, rows in ((self.unlabelled, ~has_label), (self.labelled, has_label)):
            if quantiles and rows.any():
                percentiles[rows] = quantiles.compute_percentiles(bits, lengths, tolerance)[rows]
        return list(percentiles)


def compute_token_bits(log_probs: Floats, spelling_nll: Floats) -> Vector:
    return (spelling_nll.astype(np.float64) - log_probs) / math.log(2)


def find_worst_spans(bits: Vector, lengths: Ids) -> list[tuple[int, int, float]]:
    """Returns the start, end and bits of the short span that most exceeds each text's mean."""
    positions = spans.list_positions(spans.from_bounds(np.zeros_like(lengths), lengths))
    means = (_reduce_texts(np.add, bits, lengths) / lengths.clip(1)).repeat(lengths)
    # The worst span that ends at each token
    excesses, widths, sums = np.full(len(bits), -np.inf), np.zeros(len(bits), int), bits.copy()
    for width, window_sums in enumerate(_sum_windows(bits, lengths, MAX_WORST_SPAN_LENGTH), 1):
        excess = window_sums - width * means
        if width == 1:  # the last token may be EOS, which has no characters to show
            excess[(positions == lengths.repeat(lengths) - 1) & (positions > 0)] = -np.inf
        is_worse = excess > excesses
        for target, source in ((excesses, excess), (widths, width), (sums, window_sums)):
            np.copyto(target, source, where=is_worse)
    is_worst = excesses == _reduce_texts(np.maximum, excesses, lengths).repeat(lengths)
    indices = _reduce_texts(
        np.minimum, np.where(is_worst, np.arange(len(bits)), len(bits)), lengths
    )
    ends, widths, sums = (np.append(x, 0)[indices] for x in (positions + 1, widths, sums))
    return list(zip((ends - widths).tolist(), ends.tolist(), sums.tolist(), strict=True))


def _compute_statistics(bits: Vector, lengths: Ids) -> tuple[Vector, Vector]:
    """Returns each text's mean bits, and its maximum bits in `SPAN_LENGTH` consecutive tokens."""
    window_maxima = np.maximum.reduce([*_sum_windows(bits, lengths, SPAN_LENGTH)])
    means = _reduce_texts(np.add, bits, lengths) / lengths.clip(1)
    return means, _reduce_texts(np.maximum, window_maxima, lengths)


def _sum_windows(bits: Vector, lengths: Ids, max_width: int) -> Iterator[Vector]:
    """For each width from 1, yields the sum that ends at each token, or -inf if it spans two texts.

    Unlike differences of a cumulative sum, these do not depend on the other texts.
    """
    sums, starts = bits, (lengths.cumsum() - lengths)[lengths > 0]
    for _ in range(max_width):
        yield sums
        sums = np.roll(sums, 1) + bits
        sums[starts] = -np.inf


def _reduce_texts(operation: np.ufunc, values: NDArray[Any], lengths: Ids) -> NDArray[Any]:
    """Reduces the values of each text. An empty text gives 0."""
    results = np.zeros(len(lengths), values.dtype)
    results[lengths > 0] = operation.reduceat(values, (lengths.cumsum() - lengths)[lengths > 0])
    return results
