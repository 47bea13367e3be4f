"""Calibrates a model on its validation text: its anomaly quantiles and its label probabilities."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import get_args
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from charrnn.checkpoint.model_file import Model
from charrnn.checkpoint.run_directory import find_corpus
from charrnn.data.corpus import Passage
from charrnn.data.tokenizer import Ids
from charrnn.errors import CharrnnError
from charrnn.evaluation.classify import SHORTLIST_SIZE, Matrix, Shortlists, compute_label_probs
from charrnn.evaluation.passages import Example, split_examples, split_passage
from charrnn.inference.engine import Engine
from charrnn.model.anomaly import MIN_TEXT_COUNT, Calibration, Quantiles, compute_token_bits
from charrnn.model.linear_classifier import MAX_TEXT_LENGTH, Casing, Mix, MixWeights
from charrnn.model.ops import Ops

# Budgets of characters count a text once for each label that it is scored under.
_TARGET_QUANTILE_CHARACTERS, _MAX_QUANTILE_CHARACTERS = 300_000, 3_000_000
_TARGET_QUANTILE_TEXTS, _MAX_QUANTILE_TEXTS = 300, 10_000
_MAX_VALIDATION_CHARACTERS = 1 << 20
_MAX_LABEL_CHARACTERS = 600_000  # a second or two
_MAX_LOGITS_SIZE = 1 << 21  # elements of one (texts, labels) matrix
_CASING_TEXTS, _CASING_CHARACTERS = 1000, 200
_MAX_RECASING_ACCURACY_LOSS = 0.02

# The search grids. A parameter is its default times a multiplier, whose squared logarithm is added
# to the loss. That prior prevents overconfidence when a few examples are all correct.
_MULTIPLIERS = np.geomspace(1 / 32, 32, 41)
_TEMPERATURES = np.geomspace(0.5, 64, 71)
_NOISE_RATES = np.append(0, np.geomspace(0.005, 0.4, 8))
_NOISE_PRIOR_COUNT = 10  # correctly labelled pseudo-examples

_calibration_cache: WeakKeyDictionary[Model, Calibration] = WeakKeyDictionary()


def get_calibration(model: Model, device: str = "auto") -> Calibration:
    """Returns the stored calibration, or else computes it from the model's run directory."""
    if calibration := model.results.calibration or _calibration_cache.get(model):
        return calibration
    if not (corpus := find_corpus(model)):
        return Calibration()
    try:
        corpus.verify("valid")
        passages = [*corpus.read_validation(1, _MAX_VALIDATION_CHARACTERS)]
    except (CharrnnError, OSError):  # only its owner can read a run's corpus
        return Calibration()
    size = min(_TARGET_QUANTILE_CHARACTERS, sum(len(passage.text) for passage in passages))
    steps = size / _TARGET_QUANTILE_TEXTS
    engine = Engine.create_for_scoring(model, device, "float32", steps, _TARGET_QUANTILE_TEXTS)
    return _calibration_cache.setdefault(model, calibrate_percentiles(engine, passages))


def calibrate_percentiles(engine: Engine, passages: Iterable[Passage]) -> Calibration:
    """Scores each item or whole line independently, as the `score` job does."""
    model = engine.model
    if model.config.bidirectional:
        return Calibration()
    examples = []
    for passage in passages:
        if model.tokenizer.has_items:
            examples += split_passage(model, passage)
            continue
        [(text, label_id)] = split_passage(model, passage)
        first_whole_line = 0 if passage.context[-1:] in ("", "\n") else 1
        examples += [(x, label_id) for x in text.split("\n")[first_whole_line:-1] if x.strip()]
    unlabelled_examples = [(text, 0) for text, _ in examples]
    unlabelled = _fit_quantiles(engine, unlabelled_examples, max(1, len(model.labels)))
    return Calibration(unlabelled, _fit_quantiles(engine, examples, 1) if model.labels else None)


def _fit_quantiles(engine: Engine, examples: list[Example], label_count: int) -> Quantiles | None:
    if not examples:
        return None
    mean_cost = label_count * sum(len(text) + 1 for text, _ in examples) / len(examples)
    target_count = max(_TARGET_QUANTILE_CHARACTERS / mean_cost, _TARGET_QUANTILE_TEXTS)
    max_count = min(_MAX_QUANTILE_CHARACTERS / mean_cost, _MAX_QUANTILE_TEXTS)
    count = int(min(len(examples), target_count, max_count))
    if count < MIN_TEXT_COUNT:
        return None
    # A fixed stride could alias with the periodic lines of a log.
    indices = np.random.default_rng(0).choice(len(examples), count, replace=False)
    texts, label_ids = zip(*(examples[index] for index in indices), strict=True)
    scores = engine.score(texts, np.array(label_ids))
    return Quantiles.fit(compute_token_bits(scores.log_probs, scores.spelling), scores.lengths)


def calibrate_labels(engine: Engine, passages: Iterable[Passage]) -> tuple[float, Mix]:
    """Returns the label temperature, for a model without a linear head, and the mix."""
    model = engine.model
    if not (model.labels and (examples := [*split_examples(model, passages, by_line=True)])):
        return 1.0, model.mix
    texts = [text[:MAX_TEXT_LENGTH] for text, _ in examples]
    label_count = len(model.labels)
    cost = (SHORTLIST_SIZE if model.linear else label_count) * sum(len(x) + 1 for x in texts)
    stride = 1 + max(cost // _MAX_LABEL_CHARACTERS, len(texts) * label_count // _MAX_LOGITS_SIZE)
    texts, targets = texts[::stride], np.array([label_id - 1 for _, label_id in examples[::stride]])

    temperature, mix = 1.0, Mix(model.mix.casing)
    if model.linear:
        margins = model.linear.compute_logits(texts).astype(np.float64)
        scale = _fit_scale(margins, targets, mix.scale, _MULTIPLIERS)
        log_probs = Ops().log_softmax(scale * margins)
        original = recased = _fit_mix_weights(engine, texts, targets, log_probs)
        if mix.casing and (recased_texts := [getattr(x, mix.casing)() for x in texts]) != texts:
            recased = _fit_mix_weights(engine, recased_texts, targets, log_probs)
        mix = replace(mix, scale=scale, original=original, recased=recased)
    else:
        log_joint = engine.compute_label_log_joint(texts)
        temperature /= _fit_scale(log_joint, targets, 1, 1 / _TEMPERATURES)
    return temperature, replace(mix, keeps_case=_is_case_informative(engine, texts, targets, mix))


def _fit_scale(logits: Matrix, targets: Ids, default: float, multipliers: Matrix) -> float:
    rows = np.arange(len(targets))
    losses = [-Ops().log_softmax(default * x * logits)[rows, targets].sum() for x in multipliers]
    return float(default * multipliers[np.argmin(losses + np.log(multipliers) ** 2)])


def _fit_mix_weights(
    engine: Engine, texts: Sequence[str], targets: Ids, log_probs: Matrix
) -> MixWeights:
    """Searches the grids for the lowest loss. `log_probs` (texts, labels) are the linear head's."""
    shortlists = Shortlists.create(engine, texts, log_probs)
    is_target = shortlists.label_indices == targets[shortlists.rows, None]
    rescored_rows = shortlists.rows[is_target.any(1)]
    target_log_probs = log_probs[np.arange(len(targets)), targets]
    default, noise, candidates = MixWeights(), _NOISE_RATES[:, None], []
    for multipliers in itertools.product(_MULTIPLIERS[::2].tolist(), repeat=2):
        linear, recurrent = default.linear * multipliers[0], default.recurrent * multipliers[1]
        target_log_probs[rescored_rows] = shortlists.rescore(linear, recurrent)[is_target]
        probs = (1 - noise) * np.exp(target_log_probs) + noise / log_probs.shape[1]
        losses = _NOISE_PRIOR_COUNT * _NOISE_RATES - np.log(probs.clip(1e-300)).sum(1)
        loss = losses.min() + sum(math.log(multiplier) ** 2 for multiplier in multipliers)
        candidates.append((loss, linear, recurrent, float(_NOISE_RATES[losses.argmin()])))
    return MixWeights(*min(candidates)[1:])


def _is_case_informative(engine: Engine, texts: Sequence[str], targets: Ids, mix: Mix) -> bool:
    """Whether recasing the texts lowers the accuracy."""
    alphabet = engine.model.tokenizer.known
    rows = [row for row, text in enumerate(texts) if mix.recase(text, alphabet) not in (None, text)]

    def count_correct(mix: Mix) -> int:
        probs = compute_label_probs(engine, [texts[row] for row in rows], mix)
        return int((probs.argmax(1) == targets[rows]).sum())

    added_error_count = count_correct(replace(mix, keeps_case=True)) - count_correct(mix)
    return added_error_count > _MAX_RECASING_ACCURACY_LOSS * len(texts)


def detect_casing(texts: Sequence[str]) -> Casing:
    """Returns the casing that changes the fewest characters of `texts`."""
    sample = [text[:_CASING_CHARACTERS] for text in texts[:: 1 + len(texts) // _CASING_TEXTS]]

    def count_changes(casing: Casing) -> int:
        return sum(sum(map(operator.ne, text, getattr(text, casing)())) for text in sample)

    casing: Casing = min(get_args(Casing), key=count_changes)
    return casing
