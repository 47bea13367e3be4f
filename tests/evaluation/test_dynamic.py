import numpy as np
import pytest
from harness import run_cli
from samples import NAMES

import charrnn
from charrnn.evaluation import dynamic


def evaluate_both_modes(model, **options):
    """Returns the static and the dynamic loss."""
    return [charrnn.evaluate(model, dynamic=flag, **options).loss for flag in (False, True)]


@pytest.mark.parametrize("settings", [{}, {"state": "reset"}, {"lines": True}], ids=str)
def test_each_window_is_scored_before_the_update(settings, trained):
    model = trained(**settings)
    file_content = model.path.read_bytes()
    weights = {name: weight.copy() for name, weight in model.weights.items()}
    one_window = "".join(name + "\n" for name in NAMES.split()[:5])
    static_loss, dynamic_loss = evaluate_both_modes(model, text=one_window)
    assert dynamic_loss == pytest.approx(static_loss, abs=1e-4)
    static_loss, dynamic_loss = evaluate_both_modes(model, text="amodsod\n" * 600)
    assert dynamic_loss < 0.9 * static_loss
    assert model.path.read_bytes() == file_content
    np.testing.assert_equal(model.weights, weights)


@pytest.mark.parametrize("settings", [{}, {"lines": True}, {"words": True}], ids=str)
@pytest.mark.parametrize("lr", [dynamic.LR, 1.0])
def test_dynamic_loss_never_exceeds_static_loss(settings, lr, trained, monkeypatch):
    monkeypatch.setattr(dynamic, "LR", lr)
    static_loss, dynamic_loss = evaluate_both_modes(trained(**settings))
    assert dynamic_loss <= static_loss + 1e-9


def test_output_notes_dynamic_mode(trained):
    assert "Do not compare" in run_cli("evaluate", "-m", trained().path, "--dynamic").stdout
