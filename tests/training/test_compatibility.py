"""Settings that are invalid or in conflict."""

import math
from pathlib import Path

import pytest
from samples import PAIRS

import charrnn
from charrnn import config
from charrnn.config import Config

# A value other than the default for each setting that does not select the corpus or the budget
HONOURED_FOR_PAIRS = {
    **{"valid_fraction": 0.2, "keep_repeats": True, "learn_random_strings": True},
    **{"min_count": 2, "init_from": "none", "cell": "gru", "hidden": (8, 8), "layers": 2},
    **{"max_size": 10**6, "forget_bias": 1.5, "batch_size": 3, "dropout": 0.1, "lr": 0.01},
    **{"weight_dropout": 0.2, "optimizer": "adamw", "schedule": "constant", "clip": 2.0},
    **{"weight_decay": 0.3, "embedding_decay": 0.1, "label_smoothing": 0.1, "average": 0.5},
    **{"useful_steps": 1, "precision": "float32", "valid_every": 1, "valid_size": 99},
    **{"rng_seed": 3, "tensorboard": False, "window": 20},
}
REFUSED_FOR_PAIRS = {
    **{"words": True, "mask": "x", "bidirectional": True, "state": "reset"},
    **{"ngrams": "2", "context": 9, "stride": 2, "last_only": True, "table_lr": 0.1},
    **{"plain_share": 0.5, "valid_mid_pass": False, "lines": True, "separator": "x"},
    **{"files": True, "column": "x", "label_by": "file"},
}


def test_options_override_config_file_and_its_budget():
    Path("settings.toml").write_text(
        '\ufeffcell = "gru"\nlr = 0.5\ntime = "2h"\n', encoding="utf-8"
    )
    assert config.gather_settings("settings.toml", {}) == {"cell": "gru", "lr": 0.5, "time": 7200}
    assert config.gather_settings("settings.toml", {"lr": 1, "steps": 5}) == {
        "cell": "gru",
        "lr": 1,
        "steps": 5,
    }


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dropuot": 0.1}, "Did you mean 'dropout'"),
        ({"dropout": 1}, "dropout"),
        ({"lr": math.nan}, "lr"),
        ({"time": "soon"}, "90s"),
        ({"hidden": "12,x"}, "120,70,50"),
        ({"hidden": "12,0"}, "hidden"),
        ({"steps": 1, "epochs": 1}, "only one"),
        ({"stride": 2}, "`state` reset"),
        ({"lines": True, "bidirectional": True}, "`lines`"),
        ({"state": "carry", "bidirectional": True}, "`state` reset, not carry"),
        ({"separator": "x", "bidirectional": True}, "running text"),
        ({"hidden": "8,8", "layers": 3}, "`hidden` has 2 widths; `layers` is 3"),
        ({"config": "nothing"}, "tutorial"),
        ({"device": "tpu"}, "cuda:N"),
    ],
)
def test_invalid_setting_is_named_in_error(settings, cause, book):
    with pytest.raises(charrnn.SettingError, match=cause):
        charrnn.train(book, **settings)
    assert not list(Path().glob("checkpoints/*"))


def test_pairs_honour_each_accepted_setting_and_resume_with_it():
    settings = HONOURED_FOR_PAIRS
    result = charrnn.train(pairs=PAIRS[:60], out="run", resume=True, steps=2, **settings)
    stored_config = Config.from_stored(charrnn.load("run").settings)
    assert {key: getattr(stored_config, key) for key in settings} == settings
    assert charrnn.train(pairs=PAIRS[:60], out="run", resume=True, steps=2, **settings) == result
    assert charrnn.train(pairs=PAIRS[60:200], init_from="run", steps=1).steps == 1


@pytest.mark.parametrize(("key", "value"), REFUSED_FOR_PAIRS.items())
def test_pairs_refuse_each_setting_that_has_no_effect(key, value):
    with pytest.raises(charrnn.SettingError, match=f"`{key}`"):
        charrnn.train(pairs=PAIRS[:60], steps=1, **{key: value})
