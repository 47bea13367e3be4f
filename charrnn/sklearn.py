"""A scikit-learn estimator that classifies texts. It needs the `sklearn` extra."""

import tempfile
from dataclasses import make_dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from charrnn import api
from charrnn.config import Config, RecordOptions
from charrnn.errors import SettingError
from charrnn.io.decoding import normalize

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d
except ImportError as error:
    raise ImportError(
        "charrnn.sklearn needs the sklearn extra. Install it with: pip install scikit-learn"
    ) from error

# Settings that name files, control their parsing, or select a model without labels
_EXCLUDED_SETTINGS = {*RecordOptions.__struct_fields__, "corpus", "valid", "tensorboard"}
_EXCLUDED_SETTINGS |= {"bidirectional", "source_column", "target_column", "has_pairs"}
_BATCH_SIZE = 4096
_SETTINGS = [name for name in Config.__struct_fields__ if name not in _EXCLUDED_SETTINGS]
_FIELDS = [(name, Any, None) for name in (*_SETTINGS, "config", "random_state")]
# scikit-learn reads an estimator's parameters from the signature of this class's `__init__`.
_Parameters = make_dataclass(
    "_Parameters", [*_FIELDS, ("device", str, "auto")], kw_only=True, repr=False, eq=False
)


class Classifier(_Parameters, ClassifierMixin, BaseEstimator):  # type: ignore[misc,valid-type]
    """Its parameters are the settings of `charrnn.train`. None selects the fitted default.

    `random_state`, an int or a `RandomState`, overrides `rng_seed`. `X` is a list or a column of
    texts. After `fit`, `model_` is the `charrnn.Model`. The probabilities of a text that the model
    cannot read are `class_prior_`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        texts, y = _to_list(X), column_or_1d(y, warn=True)
        check_consistent_length(texts, y)
        if not any(isinstance(text, str) and text.strip() for text in texts):
            raise SettingError(
                f"`X` has {len(texts)} samples and no text; expected at least 1 text"
            )
        check_classification_targets(y)
        classes, label_ids, counts = np.unique(y, return_inverse=True, return_counts=True)
        label_names = [normalize(str(label)).strip() for label in classes]
        if len(set(filter(None, label_names))) < len(classes):  # empty or equal once normalised
            label_names = [str(label_id) for label_id in range(len(classes))]
        settings = self.get_params(deep=False)
        if isinstance(random_state := settings.pop("random_state"), Integral):
            settings["rng_seed"] = int(random_state)
        elif random_state is not None:
            settings["rng_seed"] = int(check_random_state(random_state).randint(2**31 - 1))
        with tempfile.TemporaryDirectory() as run_directory:
            labels = np.take(label_names, label_ids)
            result = api.train(items=texts, labels=labels, out=run_directory, **settings)
            self.model_ = replace(api.load(result.model), path=None, display_path=None)
        self.classes_, self.class_prior_ = classes, counts / counts.sum()
        self._label_names = label_names
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Returns shape (texts, classes), with columns in the order of `classes_`."""
        check_is_fitted(self)
        texts = _to_list(X)
        probs: NDArray[np.float64] = np.tile(self.class_prior_, (len(texts), 1))
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = texts[start : start + _BATCH_SIZE]
            results = api.classify(self.model_, batch, device=self.device)
            for index, result in enumerate(results, start):
                # A fine-tuned model may have labels that are not in `classes_`.
                class_probs = [result.probabilities.get(name, 0.0) for name in self._label_names]
                if total := sum(class_probs):
                    probs[index] = np.divide(class_probs, total)
        return probs

    def predict_log_proba(self, X: Any) -> NDArray[np.float64]:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> NDArray[Any]:
        class_indices = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[class_indices])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        input_tags = tags.input_tags
        input_tags.string, input_tags.one_d_array, input_tags.two_d_array = True, True, False
        return tags


def _to_list(texts: Any) -> list[Any]:
    column = np.asarray(texts, object)
    if column.ndim == 0 or column.shape[1:] not in ((), (1,)):
        raise SettingError(f"`X` has shape {column.shape}; expected one list or column of texts")
    return [*column.ravel()]
