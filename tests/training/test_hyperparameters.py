"""The fitted plans."""

import pytest
from training_helpers import create_plan

from charrnn.model.config import ModelConfig
from charrnn.training import hardware


@pytest.mark.parametrize("settings", [{}, {"hidden": (2048,)}, {"state": "reset"}, {"steps": 9000}])
def test_fitted_validation_is_small_fraction_of_work(settings):
    config = create_plan(settings, 10**8, 10**7, vocab_size=100).config
    scored = -(-config.steps // config.valid_every) * config.valid_size
    trained = config.steps * config.batch_size * config.window
    assert scored * (config.window if config.windowed else 1) / 3 < 0.06 * trained


def test_bfloat16_changes_plan_only_under_time_budget():
    def fit(bfloat16, **settings):
        return create_plan(settings, 10**7, 10**5, bfloat16=bfloat16).config

    assert fit(True) == fit(False) and fit(True, epochs=2) == fit(False, epochs=2)
    assert (
        ModelConfig.from_settings(fit(True, time=30), 60).parameters
        > ModelConfig.from_settings(fit(False, time=30), 60).parameters
    )


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("vocab_size", [30, 4600])
def test_model_grows_with_budget_and_small_corpus_gets_dropout(gpu, vocab_size):
    def fit(size, **settings):
        return create_plan(settings, size, size // 9, vocab_size, gpu).config

    sizes = [
        ModelConfig.from_settings(fit(10**8, time=time), vocab_size).parameters
        for time in (1, 10, 100, 1000)
    ]
    assert sizes == sorted(sizes) and sizes[0] < sizes[-1]
    assert fit(50_000, time=60).dropout > fit(10**9, time=60).dropout == 0
    assert all(fit(size).steps and fit(size).batch_size for size in (11, 10**4, 10**10))


def test_default_steps_are_bounded_by_corpus_size():
    def count_steps(size, valid_size=1, **settings):
        info = {"items": size // 7 + 1, "pair_steps": (3, 3)}
        return create_plan(settings, size, valid_size, vocab_size=30, info=info).steps

    assert count_steps(20) <= 200
    assert count_steps(20, 5000, valid="valid.txt") <= 200
    assert count_steps(20, has_pairs=True) <= 200
    assert count_steps(350) < count_steps(1400) < 700
    assert max(map(count_steps, range(20, 18_000, 97))) <= 2000


def test_long_items_get_longer_window():
    def fit_window(items):
        return create_plan({}, 10**6, vocab_size=30, info={"items": items}).config.window

    assert fit_window(None) == fit_window(200_000) == 10 < fit_window(30_000) <= fit_window(10)


LARGE_GPU = {"gpu": True, "workers": 1, "profile": hardware.LARGE_GPU}


@pytest.mark.parametrize("size", [10**7, 36 * 10**6, 10**8, 10**9])
def test_two_hours_get_wider_layers_and_longer_window_than_ten_minutes(size):
    default, short, long = (
        create_plan(budget, size, 10**6, **LARGE_GPU)
        for budget in ({}, {"time": 600}, {"time": 7200})
    )
    assert long.model.parameters > 1.1 * short.model.parameters
    assert long.config.window > short.config.window > default.config.window == 10
    assert long.model.window == long.config.window


@pytest.mark.parametrize(
    "settings", [{"window": 10}, {"batch_size": 64}, {"hidden": (1024, 1024)}, {"state": "reset"}]
)
def test_long_budget_keeps_window_of_explicit_shape(settings):
    assert create_plan(settings | {"time": 7200}, 10**8, 10**6, **LARGE_GPU).config.window == 10


@pytest.mark.parametrize("size", [500, 10**5, 10**6, 36 * 10**6, 10**9])
@pytest.mark.parametrize(
    "settings",
    [{}, {"time": 7}, {"time": 7200}, {"steps": 900}, {"max_size": 3e6}, {"has_pairs": True}],
)
def test_fitted_widths_are_multiples_of_64_on_gpu(size, settings):
    info = {"items": size // 20, "pair_steps": (9, 8)} if "has_pairs" in settings else {}
    model = create_plan(settings, size, size // 10, info=info, **LARGE_GPU).model
    assert {width % 64 for width in model.hidden + model.encoder} == {0}


# The settings, the corpus's size, and other arguments of `create_plan`
PLAN_INPUTS = {
    "small text": ({}, 3_000, {}),
    "book": ({}, 600_000, {}),
    "large text": ({"time": 600.0}, 30_000_000, {}),
    "names": ({}, 200_000, {"info": {"items": 30000}}),
    "labels": ({}, 300_000, {"info": {"items": 5000, "labels": ("a", "b")}}),
    "words": ({"words": True}, 1_000_000, {"vocab_size": 5000, "info": {"train_words": 200000}}),
    "pairs": ({"has_pairs": True}, 1_000_000, {"info": {"items": 50000, "pair_steps": (9, 8)}}),
    "GPU": ({}, 30_000_000, LARGE_GPU),
}
# hidden, table_rows, window, batch_size, steps, lr, dropout, weight_decay, valid_every
RECORDED_PLANS = {
    "small text": ((96,), 0, 10, 16, 207, 0.027, 0.51, 1.101, 13),
    "book": ((192,), 153001, 10, 136, 2205, 0.019, 0.06, 0.115, 368),
    "large text": ((224,), 1140637, 10, 256, 10167, 0.013, 0.0, 0.022, None),
    "names": ((176,), 14087, 10, 112, 1780, 0.02, 0.13, 0.156, 128),
    "labels": ((176,), 156007, 48, 24, 1820, 0.02, 0.09, 0.136, 228),
    "words": ((128,), 84827, 10, 104, 1536, 0.021, 0.11, 0.144, 512),
    "pairs": ((48, 48), 0, 22, 84, 2856, 0.015, 0.04, 0.09, 286),
    "GPU": ((512, 512), 957263, 10, 760, 11841, 0.013, 0.0, 0.074, 593),
}


@pytest.mark.parametrize("name", RECORDED_PLANS)
def test_plan_matches_recorded_plan(name):
    """The benchmarks were measured with these plans, so a change must be deliberate."""
    settings, size, arguments = PLAN_INPUTS[name]
    config, model, steps = create_plan(settings, size, size // 10, **arguments)
    actual = (model.hidden, model.table_rows, config.window, config.batch_size, steps)
    actual += (config.lr, config.dropout, config.weight_decay, config.valid_every)
    assert actual == RECORDED_PLANS[name]
