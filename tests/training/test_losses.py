"""The training loss against the reference equations."""

import pytest
from harness import compute_reference_losses, make_train_step
from samples import PROSE


@pytest.mark.parametrize("context", [0, 100])
def test_last_only_scores_last_target_of_window(context, trained):
    settings = {"dropout": 0, "weight_dropout": 0, "batch_size": 1, "window": 30}
    model = trained(steps=5, last_only=True, context=context, **settings)
    text = "The cat sees the moon. The cat sees" + PROSE
    train_step = make_train_step(model, model.tokenizer.encode("\n" + text))
    train_step.step(0, 0.0)
    expected_nll = compute_reference_losses(model, text[:30])[-1]
    assert train_step.totals[0].item() == pytest.approx(expected_nll, rel=1e-4)
