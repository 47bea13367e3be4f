"""Anomaly quantiles, on synthetic bits and in the model file."""

import dataclasses

import msgspec
import numpy as np
import pytest
from samples import LABELLED

from charrnn.evaluation.calibration import get_calibration
from charrnn.model.anomaly import Quantiles


def generate_bits(count, seed, min_length=10, max_length=200):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(min_length, max_length, count)
    return rng.exponential(2, lengths.sum()), lengths


@pytest.mark.parametrize("count", [100, 1000])
def test_one_percent_of_new_texts_reach_percentile_99(count):
    new_texts = generate_bits(500, 99)
    percentiles = [
        Quantiles.fit(*generate_bits(count, seed)).compute_percentiles(*new_texts, 0)
        for seed in range(40)
    ]
    assert np.mean(np.array(percentiles) >= 99) == pytest.approx(0.01, abs=0.005)
    assert np.mean(np.array(percentiles) >= 50) == pytest.approx(0.5, abs=0.04)


def test_length_alone_is_not_anomalous():
    quantiles = Quantiles.fit(*generate_bits(2000, 0))
    assert (
        np.mean(quantiles.compute_percentiles(*generate_bits(200, 1, 2000, 3000), 0) >= 99) < 0.03
    )


def test_narrow_length_range_does_not_extrapolate_trend():
    lengths = np.array([30, 31] * 100)
    quantiles = Quantiles.fit(np.repeat([0.1, 1.0] * 100, lengths), lengths)
    assert quantiles.compute_percentiles(np.full(300, 3.0), np.array([300]), 0) == [100]


def test_run_directory_reproduces_stored_quantiles(trained):
    model = trained(**LABELLED)
    uncalibrated_results = msgspec.structs.replace(model.results, calibration=None)
    stored = model.results.calibration
    measured = get_calibration(dataclasses.replace(model, results=uncalibrated_results))
    assert stored.labelled != stored.unlabelled
    assert measured.labelled.anomaly_scores == pytest.approx(
        stored.labelled.anomaly_scores, abs=0.01
    )
    assert measured.unlabelled.anomaly_scores == pytest.approx(
        stored.unlabelled.anomaly_scores, abs=0.01
    )
