"""Settings and helpers that the tests of training share."""

import random
from pathlib import Path

import numpy as np
import pytest
from harness import make_interrupt_callback

import charrnn
from charrnn.data.corpus import CorpusInfo
from charrnn.training.hyperparameters import HyperparameterPlanner

SMALL = {"hidden": 16, "batch_size": 16, "valid_every": 20}
REGULARIZED = {"hidden": "16,8", "batch_size": 9, "dropout": 0.2, "average": 0.9, "valid_every": 25}
REGULARIZED_OPTIONS = ["--hidden", "16,8", "--batch-size", 9, "--dropout", 0.2]


def read_model_bytes():
    return Path("run/model.safetensors").read_bytes()


def train_until_interrupt(step, *corpus, **settings):
    with pytest.raises(KeyboardInterrupt):
        charrnn.train(*corpus, on_event=make_interrupt_callback(step), **settings)


def create_plan(settings, size, valid_size=0, vocab_size=60, gpu=False, info=None, **inputs):
    """`info` has more fields of `CorpusInfo`, and `inputs` more of the planner."""
    corpus_info = CorpusInfo(size, valid_size, "", **info or {})
    inputs = {"workers": 2} | inputs
    return HyperparameterPlanner(settings, corpus_info, vocab_size, gpu, **inputs).complete()


def generate_surnames(count):
    """Distinct names, whose parts follow Zipf's law."""
    onsets = ["b", "m", "st", "l", "h", "w", "gr", "k", "d", "sch", "f", "p", "r", "n", "t"]
    vowels, codas = ["a", "e", "i", "o", "u", "ei", "au"], ["", "r", "n", "l", "ck", "s", "nd"]
    parts = [onsets, vowels, codas, onsets[::-1], ["er", "mann", "el", "ing", "itz", "ow", "e"]]
    columns = [
        random.Random(seed).choices(part, 1 / np.arange(1, len(part) + 1), k=2 * count)
        for seed, part in enumerate(parts)
    ]
    return list(dict.fromkeys(map("".join, zip(*columns, strict=True))))[:count]
