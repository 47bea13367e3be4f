"""The results of `evaluate`, and the metrics of labels."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from charrnn.inference.scoring import Totals


@dataclass(frozen=True)
class ModelBleu:
    bleu: float
    distinct: float | None
    copied: float | None
    """None if the training text is not available."""
    signature: str


@dataclass(frozen=True)
class LabelScore:
    precision: float
    recall: float
    f1: float
    support: int
    """The number of texts that have the label."""


@dataclass(frozen=True)
class Evaluation:
    loss: float
    """In nats per character."""
    bpc: float
    perplexity: float
    accuracy: float
    characters: int
    unknown: int
    label_accuracy: float | None = None
    """Set if each text had a known label, and was scored under it. So are the next three."""
    macro_f1: float | None = None
    labels: dict[str, LabelScore] | None = None
    confusion: dict[str, dict[str, int]] | None = None
    """For each true label, the count of each predicted label, with "" for none."""
    exact: float | None = None
    """For pairs, the fraction of sources whose translation is one of their targets."""
    cer: float | None = None
    """For pairs, the edit distance from each translation to its nearest target, per character."""
    words: int | None = None
    word_perplexity: float | None = None
    """For a model of words, in which an unknown word is one token."""
    writing: ModelBleu | None = None
    """Set by `bleu=True`."""
    wer: float | None = None
    """For pairs, the same as `cer` over space-separated tokens."""

    @classmethod
    def from_totals(cls, totals: Totals, has_words: bool) -> "Evaluation":
        loss = (totals.nll + totals.spelling) / totals.characters
        return cls(
            loss,
            loss / math.log(2),
            _compute_perplexity(loss),
            totals.correct_count / totals.tokens,
            int(totals.characters),
            int(totals.unknown),
            words=int(totals.tokens) if has_words else None,
            word_perplexity=_compute_perplexity(totals.nll / totals.tokens) if has_words else None,
        )

    def add_label_metrics(
        self, names: Sequence[str], counts: Counter[tuple[str, str]]
    ) -> "Evaluation":
        """`counts` is keyed by the true and the predicted label, which is "" for none.

        A ratio with no cases is 0. The macro F1 is over the labels that occur or are predicted.
        """
        confusion: dict[str, dict[str, int]] = {name: {} for name in names}
        predicted_counts = Counter[str]()
        for (true_label, predicted_label), count in counts.most_common():
            confusion[true_label][predicted_label] = count
            predicted_counts[predicted_label] += count
        labels = {}
        for name in names:
            correct, predicted = counts[name, name], predicted_counts[name]
            support = sum(confusion[name].values())
            precision, recall = correct / max(1, predicted), correct / max(1, support)
            f1 = 2 * correct / max(1, support + predicted)
            labels[name] = LabelScore(precision, recall, f1, support)
        f1_scores = [x.f1 for name, x in labels.items() if x.support or predicted_counts[name]]
        return replace(
            self,
            label_accuracy=sum(counts[name, name] for name in names) / max(1, counts.total()),
            macro_f1=sum(f1_scores) / max(1, len(f1_scores)),
            labels=labels,
            confusion=confusion,
        )


def _compute_perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # beyond that, a float overflows
