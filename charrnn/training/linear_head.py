"""Trains a labelled model's linear head, before the first step of its recurrent layers.

The head is a one-vs-rest SVM over hashed n-grams. It is fitted by Adagrad on the CPU, and then
blended with naive Bayes.
"""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, from_numpy
from torch.nn import functional as F

from charrnn.checkpoint.model_file import Model
from charrnn.config import Config
from charrnn.data import spans
from charrnn.data.corpus import Corpus
from charrnn.data.labels import MAX_LABELS
from charrnn.data.spans import Flags
from charrnn.data.tokenizer import UNKNOWN, Ids
from charrnn.evaluation.calibration import detect_casing
from charrnn.evaluation.passages import MAX_EXAMPLE_LENGTH
from charrnn.io import decoding
from charrnn.model import linear_classifier
from charrnn.model.linear_classifier import MAX_WIDTH, Bags, LinearHead, Mix
from charrnn.model.ops import Floats
from charrnn.nn.ngram_embedding import apply_sparse_adagrad, quantize_rows
from charrnn.training import sizing

# Tuned on questions, reviews, names and docstrings
LR, OUTPUT_LR, BATCH_SIZE, EPOCHS, MIN_STEPS = 0.7, 0.1, 64, 6, 60
MAX_HINGE_ERROR = 2.0  # beyond it the squared hinge loss is linear
BAYES_WEIGHT = 0.3  # the ratio of the two models' standard deviations
BLEND_TEXT_COUNT = 256
MIN_DOCUMENT_FREQUENCY = 2  # a row that occurs in fewer texts is not used
WORD_WEIGHT = 1.5  # of a word n-gram, relative to a character n-gram
PRIOR_COUNT = 2.0  # smooths a row's label distribution toward the prior
DIVERGENCE_FLOOR, DIVERGENCE_POWER = 0.3, 0.4
# These bound the memory and the time. A larger corpus is sampled in windows.
MAX_TOKENS, WINDOW, MAX_TRAINED_CHARACTERS = 12_000_000, 4096, 30_000_000
MIN_TOKENS_PER_LABEL = 1000
_MIN_CHARACTERS_FOR_NOTICE = 3_000_000  # about ten seconds

log = logging.getLogger(__name__)


def add_linear_head(
    model: Model, corpus: Corpus, config: Config, pretrained: Model | None
) -> Model:
    """Returns a labelled model with its initial mix, and a linear head if `max_size` allows."""
    if not (model.labels and (examples := list(_iterate_examples(corpus)))):
        return model
    texts, label_ids = zip(*examples, strict=True)
    if row_count := _choose_row_count(model, config, pretrained):
        if corpus.info.train_characters > _MIN_CHARACTERS_FOR_NOTICE:
            log.info("fitting the linear head for the labels, which can take a minute.")
        targets, initial_head = np.array(label_ids) - 1, pretrained.linear if pretrained else None
        rng = np.random.default_rng(config.rng_seed)
        head = _fit_head(texts, targets, len(model.labels), row_count, initial_head, rng)
        model = replace(model, linear=head)
    if pretrained and pretrained.mix.casing:
        return replace(model, mix=pretrained.mix)
    return replace(model, mix=Mix(detect_casing(texts)))


def _choose_row_count(model: Model, config: Config, pretrained: Model | None) -> int:
    """Fine-tuning keeps the pretrained head's rows. It returns 0, for no head, if the pretrained
    model has labels and no head, or if the corpus adds a label and lacks a pretrained one."""
    if not (pretrained and pretrained.labels):
        network_bytes = sizing.estimate_file_size(model.config)
        return sizing.fit_linear_rows(config, model.corpus, model.config, network_bytes)
    cumulative_counts = model.corpus.label_counts[: len(pretrained.labels)]
    has_every_label = np.greater(cumulative_counts, pretrained.corpus.label_counts).all()
    if not pretrained.linear or (model.labels != pretrained.labels and not has_every_label):
        return 0
    row_count = len(pretrained.linear.idf)
    head_bytes = linear_classifier.estimate_file_size(row_count, len(model.labels))
    sizing.require_max_size(model.config, config, head_bytes)
    return row_count


def _iterate_examples(corpus: Corpus) -> Iterator[tuple[str, int]]:
    """Yields each item or line with its label id. Random strings and out-of-vocabulary words are
    replaced by the unknown token, as they are hidden from the recurrent layers too."""
    text, skipped = corpus.map_part(corpus.training_part), corpus.read_skipped_spans()
    assert text.labels is not None
    max_tokens = MAX_TOKENS * len(text) // corpus.info.train_characters
    for start, stop in _sample_spans(text.labels, max_tokens).tolist():
        ids, label_ids = text.ids[start:stop].copy(), text.labels[start:stop]
        overlapping = skipped[skipped[:, 1].searchsorted(start) : skipped[:, 0].searchsorted(stop)]
        ids[spans.list_positions((overlapping - start).clip(0, len(ids)))] = UNKNOWN
        label_changes = np.flatnonzero(label_ids[1:] != label_ids[:-1]) + 1
        for first, last in itertools.pairwise([0, *label_changes.tolist(), len(ids)]):
            for line in corpus.tokenizer.decode(ids[first:last]).split(corpus.tokenizer.bos_token):
                blocks = decoding.split_blocks([line], MAX_EXAMPLE_LENGTH)
                for example in filter(str.strip, [line] if text.has_items else blocks):
                    yield example, int(label_ids[first])


def _sample_spans(label_ids: Ids, max_tokens: int) -> spans.Spans:
    """Returns evenly spaced windows, plus the first texts of every label, however rare."""
    if len(label_ids) <= max_tokens:
        return spans.from_bounds([0], [len(label_ids)])
    starts = np.linspace(0, len(label_ids) - WINDOW, max_tokens // WINDOW, dtype=int)
    selected, counts = [spans.from_bounds(starts, starts + WINDOW)], np.zeros(MAX_LABELS + 1, int)
    for start in range(0, len(label_ids), WINDOW):
        window_labels = label_ids[start : start + WINDOW]
        if (needs_tokens := counts.take(window_labels) < MIN_TOKENS_PER_LABEL).any():
            selected.append(spans.find_runs(needs_tokens) + start)
            counts += np.bincount(window_labels, minlength=len(counts))
    return spans.merge(np.concatenate(selected))


def _fit_head(
    texts: Sequence[str],
    targets: Ids,
    label_count: int,
    row_count: int,
    initial_head: LinearHead | None,
    rng: Generator,
) -> LinearHead:
    rows, sizes = zip(*linear_classifier.extract_bags(texts, row_count), strict=True)
    bags = Bags(np.concatenate(rows), np.concatenate(sizes))
    del rows
    bag_spans = bags.bounds

    def select_bags(indices: Ids) -> Bags:
        return Bags(bags.rows.take(spans.list_positions(bag_spans[indices])), bags.sizes[indices])

    is_trained = np.ones(label_count, bool)
    if initial_head:  # a pretrained label with no examples would get only negative gradients
        is_trained = np.bincount(targets, minlength=label_count) > 0
    idf, log_ratios = _compute_row_statistics(bags, targets, label_count, row_count)
    svm = _Svm(idf, is_trained, initial_head, rng)
    epochs = min(EPOCHS, MAX_TRAINED_CHARACTERS / sum(map(len, texts)))
    step_count = max(MIN_STEPS, math.ceil(epochs * len(texts) / BATCH_SIZE))
    steps_per_epoch = math.ceil(len(texts) / BATCH_SIZE)
    for step in range(step_count):
        if not (index := step % steps_per_epoch):
            batches = np.array_split(rng.permutation(len(texts)), steps_per_epoch)
        svm.step(select_bags(batches[index]), targets[batches[index]], 1 - step / step_count)
    if log_ratios is not None and not initial_head:
        svm.blend(log_ratios, select_bags(rng.permutation(len(texts))[:BLEND_TEXT_COUNT]))
    tensors = (*quantize_rows(svm.embedding), svm.output, svm.bias)
    return LinearHead(svm.idf, *(tensor.numpy() for tensor in tensors))


class _Svm:
    """logits = embedding_bag(rows, tf_idf) @ output.T + bias. `output` is the identity, unless
    there are more than `MAX_WIDTH` labels."""

    def __init__(
        self, idf: Floats, is_trained: Flags, initial_head: LinearHead | None, rng: Generator
    ) -> None:
        label_count, width = len(is_trained), min(len(is_trained), MAX_WIDTH)
        embedding = np.zeros((len(idf), width), np.float32)
        bias = np.full(label_count, -1, np.float32)
        output = np.eye(label_count, width, dtype=np.float32)
        output[width:] = rng.standard_normal((label_count - width, width)) / width**0.5
        if initial_head:
            old_count, old_width = initial_head.output.shape
            idf = np.where(initial_head.idf > 0, initial_head.idf, idf)
            embedding[:, :old_width] = initial_head.values * initial_head.scales[:, None]
            output[:old_count, :old_width] = initial_head.output
            bias[:old_count] = initial_head.bias
        self.idf, self.is_trained = idf, from_numpy(is_trained)
        self.embedding, self.output, self.bias = map(from_numpy, (embedding, output, bias))
        self.accumulators = [self.bias.new_ones(len(array)) for array in (embedding, output, bias)]

    def step(self, bags: Bags, targets: Ids, lr_multiplier: float) -> None:
        weights, rows = bags.compute_weights(self.idf), bags.rows.astype(np.int64)
        vectors = _sum_bags(self.embedding, rows, bags.starts, weights)  # (texts, width)
        logits = torch.addmm(self.bias, vectors, self.output.T)  # (texts, labels)
        signs = torch.full_like(logits, -1).scatter_(1, from_numpy(targets)[:, None], 1)
        errors = -signs * (1 - signs * logits).clamp_(0, MAX_HINGE_ERROR) * self.is_trained

        # Grouped by row rather than by text, the same weighted sum gives each row's gradient.
        nonzero = np.flatnonzero(weights)
        keys = np.sort(rows[nonzero] << 32 | nonzero)
        order, row_starts = keys & 0xFFFFFFFF, np.flatnonzero(np.diff(keys >> 32, prepend=-1))
        text_indices = np.arange(len(targets)).repeat(bags.sizes)
        gradient = _sum_bags(errors @ self.output, text_indices[order], row_starts, weights[order])
        embedding_sums, output_sums, bias_sums = self.accumulators
        indices = from_numpy(rows[order[row_starts]])[:, None]
        apply_sparse_adagrad(self.embedding, embedding_sums, indices, gradient, LR * lr_multiplier)
        indices, lr = torch.arange(len(self.bias), device="cpu")[:, None], OUTPUT_LR * lr_multiplier
        if len(self.bias) > MAX_WIDTH:
            apply_sparse_adagrad(self.output, output_sums, indices, errors.T @ vectors, lr)
        apply_sparse_adagrad(self.bias[:, None], bias_sums, indices, errors.sum(0)[:, None], lr)

    def blend(self, log_ratios: Floats, bags: Bags) -> None:
        """Adds naive Bayes, which is linear in the same features. `bags` sets its scale."""
        bayes = from_numpy(log_ratios).div_(from_numpy(self.idf).clamp(min=1)[:, None])
        features = bags.rows.astype(np.int64), bags.starts, bags.compute_weights(self.idf)
        svm_std = float(_sum_bags(self.embedding, *features).std())
        if bayes_std := float(_sum_bags(bayes, *features).std()):
            self.embedding.add_(bayes, alpha=BAYES_WEIGHT * svm_std / bayes_std)


def _sum_bags(embedding: Tensor, rows: Ids, starts: Ids, weights: Floats) -> Tensor:
    indices, offsets, scales = map(from_numpy, (rows, starts, weights))
    return F.embedding_bag(indices, embedding, offsets, mode="sum", per_sample_weights=scales)


def _compute_row_statistics(
    bags: Bags, targets: Ids, label_count: int, row_count: int
) -> tuple[Floats, Floats | None]:
    """Returns each row's IDF, which is raised if the row predicts the label, and the centred naive
    Bayes log-count ratios as (rows, labels). Those are None beyond `MAX_WIDTH` labels."""
    label_weights = 1 + np.bincount(targets, bags.sizes, label_count)
    priors = PRIOR_COUNT * label_weights / label_weights.sum()
    totals, sums, bag_spans = np.zeros(row_count), np.zeros(row_count), bags.bounds
    ratios = np.zeros((row_count, label_count), np.float32) if label_count <= MAX_WIDTH else None
    for label, prior in enumerate(priors):
        counts = np.zeros(row_count, np.int64)  # of this label's texts that have each row
        for batch in spans.group_by_size(bag_spans[targets == label]):
            np.add.at(counts, bags.rows.take(spans.list_positions(batch)), 1)
        rows = np.flatnonzero(counts > 0)
        log_counts = np.log1p(counts[rows] / prior)
        totals[rows] += counts[rows]
        sums[rows] += (counts[rows] + prior) * log_counts
        if ratios is not None:
            ratios[rows, label] = log_counts
    is_used = totals >= MIN_DOCUMENT_FREQUENCY
    # The KL divergence of each row's smoothed label distribution from the prior
    divergence = sums / (totals + PRIOR_COUNT) - np.log1p(totals / PRIOR_COUNT)
    mean_divergence = (divergence * totals)[is_used].sum() / max(1, totals[is_used].sum())
    idf = (1 + np.log((1 + len(targets)) / (1 + totals))) * is_used
    idf *= (divergence.clip(0) / max(mean_divergence, 1e-6) + DIVERGENCE_FLOOR) ** DIVERGENCE_POWER
    idf[linear_classifier.get_first_word_row(row_count) :] *= WORD_WEIGHT
    if ratios is not None:
        ratios -= ratios.mean(1, keepdims=True)
        ratios[~is_used] = 0
    return idf.astype(np.float32), ratios
