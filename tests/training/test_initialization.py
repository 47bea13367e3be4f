"""The initial weights, from scratch and from a pretrained model."""

from pathlib import Path

import numpy as np
import pytest
from harness import compute_reference_logits
from samples import PROSE

import charrnn
from charrnn.config import Config
from charrnn.model.config import ModelConfig
from charrnn.training import initialization


def test_fine_tuning_keeps_old_tokens_and_learns_new_ones(trained):
    pretrained = trained()
    Path("new.txt").write_text("Ærø! " * 50 + PROSE.replace("cat", "çæt"), encoding="utf-8")
    unchanged = charrnn.load(
        charrnn.train("new.txt", init_from=pretrained, steps=1, lr=1e-12).model
    )
    assert unchanged.tokenizer.characters.startswith(pretrained.tokenizer.characters)
    ids = pretrained.tokenizer.encode(PROSE[:60])
    old = compute_reference_logits(pretrained, ids)
    np.testing.assert_allclose(
        compute_reference_logits(unchanged, ids)[:, : old.shape[1]], old, atol=1e-5
    )
    tuned = charrnn.train("new.txt", init_from=pretrained.path, steps=150).model
    assert (
        charrnn.sample(
            tuned, PROSE[:300].replace("cat", "çæt") + "\nThe ç", length=3, temperature=0
        )
        == "æt "
    )
    with pytest.raises(charrnn.SettingError, match="`cell`"):
        charrnn.train("new.txt", init_from=pretrained, cell="gru")


def test_forget_bias_initializes_forget_gate():
    model = ModelConfig(hidden=(2,), vocab_size=5)
    weights = initialization.init_weights(Config(forget_bias=3), model, np.arange(5))
    assert weights["ahead.0.bias"].tolist() == [0, 0, 3, 3, 0, 0, 0, 0]
