import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from harness import has_same_weights
from samples import SURNAMES
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import charrnn
from charrnn.sklearn import Classifier

NAMES, LANGUAGES = map(np.array, zip(*SURNAMES[::4], strict=True))
FAST_SETTINGS = {"steps": 2, "useful_steps": 9, "hidden": 8}


@pytest.mark.parametrize(
    "classes", [(10, 2, -1), (False, True, True), (1.0, 2.0, 3.0), ("a", "a ", ""), ("x", "X", "é")]
)
def test_predict_preserves_label_dtype(classes):
    labels = np.take(classes, np.unique(LANGUAGES, return_inverse=True)[1])
    predictions = Classifier(**FAST_SETTINGS).fit(NAMES, labels).predict(NAMES)
    assert predictions.dtype == labels.dtype and np.mean(predictions == labels) > 0.95


def test_estimator_pickles_and_leaves_no_files(monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("temporary").absolute()))
    estimator = Classifier(mask=r"\d+", **FAST_SETTINGS).fit(NAMES[:, None], LANGUAGES)
    assert [*Path().rglob("*")] == [Path("temporary")]
    texts = ["bakoov", "bako 12", "Παπάς", None]
    probs = estimator.predict_proba(texts)
    np.testing.assert_equal(pickle.loads(pickle.dumps(estimator)).predict_proba(texts), probs)
    for row, result in zip(probs, charrnn.classify(estimator.model_, texts[:2]), strict=False):
        assert row == pytest.approx([result.probabilities[label] for label in estimator.classes_])
    np.testing.assert_allclose(probs[2:], [[0.1, 0.6, 0.3]] * 2)


def test_estimator_works_in_pipeline_and_grid_search():
    reverse = FunctionTransformer(lambda texts: [text[::-1] for text in texts])
    pipeline = make_pipeline(reverse, Classifier(**FAST_SETTINGS))
    assert cross_val_score(pipeline, NAMES, LANGUAGES, cv=2).min() > 0.9
    search = GridSearchCV(pipeline, {"classifier__cell": ["gru"]}, cv=2, scoring="neg_log_loss")
    assert search.fit(NAMES, LANGUAGES).best_estimator_[-1].model_.config.cell == "gru"


def test_invalid_arguments_raise_clear_errors():
    with pytest.raises(TypeError, match="hiden"):
        Classifier(hiden=8)
    with pytest.raises(NotFittedError):
        Classifier().predict(["a"])
    for texts in ("one text", np.stack([NAMES, NAMES], 1)):
        with pytest.raises(charrnn.SettingError, match="column of texts"):
            Classifier().fit(texts, LANGUAGES)


def test_scikit_learn_is_optional():
    code = "import sys, charrnn; sys.modules['sklearn'] = None; charrnn.load; charrnn.sklearn"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "needs the sklearn extra" in error.splitlines()[-1]


@pytest.mark.parametrize(
    ("texts", "labels"), [([], []), (["", " ", None], [0, 1, 1]), (["a"], None)]
)
def test_fit_without_data_raises_value_error(texts, labels):
    with pytest.raises(ValueError, match=r"`X`|y should be"):
        Classifier().fit(texts, labels)


def test_random_state_seeds_training():
    def fit_model(**settings):
        return clone(Classifier(**FAST_SETTINGS, **settings)).fit(NAMES, LANGUAGES).model_

    model = fit_model(random_state=np.int64(3), rng_seed=4)
    assert has_same_weights(model, fit_model(rng_seed=3))
    assert not has_same_weights(model, fit_model(random_state=4))
    assert has_same_weights(*(fit_model(random_state=np.random.RandomState(1)) for _ in range(2)))


def test_predict_log_proba_is_log_of_predict_proba():
    estimator = Classifier(**FAST_SETTINGS).fit(NAMES, LANGUAGES)
    log_probs = estimator.predict_log_proba(NAMES[:9])
    np.testing.assert_allclose(np.exp(log_probs), estimator.predict_proba(NAMES[:9]))


# The other checks fit on numeric matrices, so scikit-learn skips them for an estimator of texts.
@pytest.mark.parametrize(
    "check_name",
    [
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_estimator_tags_renamed",
        "check_estimators_unfitted",
        "check_get_params_invariance",
        "check_mixin_order",
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_set_params",
        "check_valid_tag_types",
    ],
)
def test_scikit_learn_estimator_check(check_name):
    getattr(estimator_checks, check_name)("Classifier", Classifier())
