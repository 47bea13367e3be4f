"""The size of the model and of its file."""

import pytest
from samples import WITH_TABLE
from training_helpers import create_plan

import charrnn
from charrnn.training import sizing


@pytest.mark.parametrize("size", ["150KB", "0.4 MB"])
def test_model_file_respects_max_size(size, book):
    result = charrnn.train(book, max_size=size, steps=3, **WITH_TABLE)
    assert 0.3 < result.model.stat().st_size / (150_000 if "K" in size else 400_000) <= 1
    with pytest.raises(charrnn.SettingError, match="max_size"):
        charrnn.train(book, max_size=size, hidden=256)


@pytest.mark.parametrize(("size", "max_bytes"), [(10**6, 20e6), (10**7, 80e6), (10**10, 80e6)])
@pytest.mark.parametrize("settings", [{}, {"time": 3600}])
def test_default_file_size_is_bounded(size, max_bytes, settings):
    model = create_plan(settings, size, size // 10, vocab_size=100).model
    assert model.ngrams and sizing.estimate_file_size(model) <= max_bytes


def test_reset_and_bidirectional_models_have_no_ngrams(book):
    for mode in ({"state": "reset"}, {"bidirectional": True}):
        assert not create_plan(mode, 10**7).model.ngrams
        with pytest.raises(charrnn.SettingError, match="`ngrams` none"):
            charrnn.train(book, **mode, **WITH_TABLE)
