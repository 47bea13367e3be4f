"""The `classify` job, which computes the probability of each label of a text.

The linear head scores every label, and the network rescores a shortlist of the likeliest. In a
model without a linear head, the network scores every label.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from charrnn.checkpoint.model_file import Model
from charrnn.data.corpus import Passage
from charrnn.data.tokenizer import Ids
from charrnn.errors import CharrnnError, format_option_name
from charrnn.evaluation.passages import prepare_lines, split_examples
from charrnn.inference.engine import Engine
from charrnn.model.linear_classifier import Mix
from charrnn.model.ops import Ops

SHORTLIST_SIZE = 3
MIN_SHORTLIST_RATIO = 0.02  # of a shortlisted label's probability to the highest
_MAX_PROBS_SIZE = 1 << 18  # elements of one (texts, labels) matrix

Matrix = NDArray[np.float64]


class Classification(NamedTuple):
    text: str
    label: str | None
    probabilities: dict[str, float]
    """Of every label, or of the `top` likeliest in order. Empty if the text cannot be read."""

    @property
    def probability(self) -> float:
        """The probability of `label`, or NaN if there is none."""
        return math.nan if self.label is None else self.probabilities[self.label]


def classify(
    model: Model,
    batches: Iterable[Sequence[str]],
    device: str = "auto",
    stream: bool = False,
    top: int | None = None,
    threshold: float = 0,
) -> Iterator[list[Classification]]:
    """Classifies each batch as it arrives, and yields lists of bounded size."""
    model.require_unidirectional("choose a label")
    if not model.labels:
        raise CharrnnError(
            f"{model.name} has no labels to choose from. Train one with"
            f" {format_option_name('label_column')} or {format_option_name('label_by')}."
        )
    engine, names = None, np.array(model.labels, object)
    reads_per_text = 1 if model.linear else None  # on average, since few texts are rescored
    for texts in batches:
        mean_length = sum(map(len, texts)) / max(1, len(texts))
        engine = engine or Engine.create_for_scoring(
            model, device, "auto", mean_length, len(texts), stream, reads_per_text
        )
        for chunk in itertools.batched(texts, _MAX_PROBS_SIZE // len(names)):
            probs = compute_label_probs(engine, prepare_lines(model, chunk), model.mix)
            labels = names[probs.argmax(1)]
            labels[probs.max(1) < threshold] = None
            columns = np.argsort(-probs, 1, stable=True)[:, :top] if top else np.arange(len(names))
            top_probs = probs[np.arange(len(chunk))[:, None], columns]
            top_names = np.broadcast_to(names[columns], top_probs.shape)
            rows = zip(chunk, labels, top_names.tolist(), top_probs.tolist(), strict=True)
            yield [
                Classification(text, label, dict(zip(row_names, row_probs, strict=True)))
                if any(row_probs)
                else Classification(text, None, {})
                for text, label, row_names, row_probs in rows
            ]


def predict_labels(engine: Engine, passages: Iterable[Passage]) -> Iterator[tuple[str, str]]:
    """Yields the true and the predicted label of each example. An unreadable one gets ""."""
    model, names = engine.model, np.array(("", *engine.model.labels), object)
    for chunk in itertools.batched(split_examples(model, passages), _MAX_PROBS_SIZE // len(names)):
        texts, true_ids = zip(*chunk, strict=True)
        probs = compute_label_probs(engine, texts, model.mix)
        predicted_ids = np.where(probs.any(1), probs.argmax(1) + 1, 0)
        yield from zip(names.take(true_ids), names[predicted_ids], strict=True)


def compute_label_probs(engine: Engine, texts: Sequence[str], mix: Mix) -> Matrix:
    """Returns (texts, labels) for prepared texts, with a row of zeros for an unreadable one."""
    model, alphabet = engine.model, engine.model.tokenizer.known
    probs = np.zeros((len(texts), len(model.labels)))
    recased_texts = [mix.recase(text, alphabet) for text in texts]
    texts = [recased or text for recased, text in zip(recased_texts, texts, strict=True)]
    rows = [row for row, text in enumerate(texts) if _is_readable(text, alphabet)]
    texts = [texts[row] for row in rows]
    if texts and model.linear:
        is_recased = [bool(recased_texts[row]) for row in rows]
        weights = np.take([astuple(mix.original), astuple(mix.recased)], is_recased, 0)
        linear, recurrent, noise = np.hsplit(weights, 3)  # each (texts, 1)
        margins = model.linear.compute_logits(texts).astype(np.float64)
        log_probs = Ops().log_softmax(mix.scale * margins)
        shortlists = Shortlists.create(engine, texts, log_probs)
        rescored = shortlists.rescore(linear[shortlists.rows], recurrent[shortlists.rows])
        log_probs[shortlists.rows[:, None], shortlists.label_indices] = rescored
        probs[rows] = (1 - noise) * np.exp(log_probs) + noise / len(model.labels)
    elif texts:
        log_joint = engine.compute_label_log_joint(texts)
        probs[rows] = Ops().softmax(log_joint / model.results.label_temperature)
    return probs


def _is_readable(text: str, alphabet: frozenset[str]) -> bool:
    """Whether `alphabet` has half of the letters, or if there are none, of the other characters."""
    if alphabet.issuperset(text):
        return bool(text.strip())
    letters = [*filter(str.isalpha, text)] or [*"".join(text.split())]
    return 0 < len(letters) <= 2 * sum(letter in alphabet for letter in letters)


class Shortlists(NamedTuple):
    """The likeliest labels of the ambiguous texts. All but `rows` are (rows, SHORTLIST_SIZE)."""

    rows: Ids
    label_indices: Ids
    is_listed: NDArray[np.bool_]
    head_log_probs: Matrix
    network_scores: Matrix
    """log p(label, text) / sqrt(length). The divisor prevents overconfidence on long texts."""

    @classmethod
    def create(cls, engine: Engine, texts: Sequence[str], log_probs: Matrix) -> "Shortlists":
        """`log_probs` (texts, labels) are the linear head's."""
        size = min(SHORTLIST_SIZE, log_probs.shape[1])
        indices = np.argpartition(-log_probs, size - 1, 1)[:, :size]
        top_log_probs = np.take_along_axis(log_probs, indices, 1)
        is_listed = top_log_probs >= log_probs.max(1, keepdims=True) + np.log(MIN_SHORTLIST_RATIO)
        rows = np.flatnonzero(is_listed.sum(1) > 1)
        indices, is_listed = indices[rows], is_listed[rows]
        scores = np.zeros(indices.shape)
        if len(rows):
            listed_texts = [texts[row] for row in rows.repeat(is_listed.sum(1)).tolist()]
            totals = engine.score(listed_texts, indices[is_listed] + 1).compute_totals()
            log_joint = np.log(engine.model.label_priors)[indices[is_listed]] - totals.nll
            scores[is_listed] = log_joint / np.sqrt(np.maximum(1, totals.characters))
        return cls(rows, indices, is_listed, top_log_probs[rows], scores)

    def rescore(self, linear_weight: Matrix | float, recurrent_weight: Matrix | float) -> Matrix:
        """Returns log-probabilities that redistribute the listed labels' total probability."""
        logits = linear_weight * self.head_log_probs + recurrent_weight * self.network_scores
        log_probs = Ops().log_softmax(np.where(self.is_listed, logits, -np.inf))
        listed_log_probs = np.where(self.is_listed, self.head_log_probs, -np.inf)
        log_total = np.logaddexp.reduce(listed_log_probs, 1, keepdims=True)
        return np.where(self.is_listed, log_probs + log_total, self.head_log_probs)
