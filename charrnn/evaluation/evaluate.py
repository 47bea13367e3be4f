"""The `evaluate` job, which measures a model on a whole text."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from charrnn.checkpoint.model_file import Model
from charrnn.checkpoint.run_directory import find_corpus
from charrnn.config import InferencePrecision, RecordOptions
from charrnn.data.corpus import Passage
from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.evaluation.classify import predict_labels
from charrnn.evaluation.metrics import Evaluation, ModelBleu
from charrnn.evaluation.passages import batch_passages, iter_passages, score_passages, split_passage
from charrnn.generation.options import SampleOptions
from charrnn.inference.engine import BLOCK_SIZE, Engine
from charrnn.inference.scoring import Totals
from charrnn.io import pairs
from charrnn.io.sources import Document

_TYPICAL_BATCH_SIZE = 256
_CLASSIFIED_BATCH_CHARACTERS = 1 << 18


def read_validation_passages(model: Model) -> Iterator[Passage]:
    if not model.corpus.valid_characters:
        raise CharrnnError(f"{model.name} was trained with no held-out text. Give a file to score.")
    if not (corpus := find_corpus(model)):
        raise CharrnnError(
            f"the held-out text of {model.name} is not beside its file. Give a file to score."
        )
    corpus.verify("valid")
    return corpus.read_validation(model.config.context_length)


def read_passages(
    model: Model, documents: Iterable[Document], options: RecordOptions
) -> Iterator[Passage]:
    """Like `iter_passages`, but raises an error if there are none."""
    passages = iter_passages(model, documents, options)
    if not (first := next(passages, None)):
        raise CharrnnError("there is no text to score. Give a file that is not empty.")
    return itertools.chain([first], passages)


def evaluate(
    model: Model,
    passages: Iterator[Passage],
    label: str | None = None,
    device: str = "auto",
    dynamic: bool = False,
    precision: InferencePrecision = "auto",
    bleu: bool = False,
    tokenize: str | None = None,
    rng_seed: int = 0,
) -> Evaluation:
    """Reads `passages` once, since they may come from a pipe. `label` overrides their labels."""
    label_id = model.get_label_id(label)
    if dynamic:
        model.require_unidirectional("learn as it reads")
    if model.config.encoder:
        return _evaluate_pairs(model, [*passages], device, bleu, tokenize)
    if label_id:
        passages = (passage._replace(labels=None) for passage in passages)
    first_batch = next(batch_passages(passages, BLOCK_SIZE))
    passages = itertools.chain(first_batch, passages)
    has_labels = first_batch[0].labels is not None
    if dynamic and model.labels and not (has_labels or label_id):
        raise SettingError(
            f"{format_option_name('dynamic')} needs the text's label, since {model.name} has"
            f" labels. Give {format_option_name('label')}."
        )
    writing = None
    if bleu:
        from charrnn.evaluation.bleu import evaluate_continuations

        options = SampleOptions(label=label, temperature=0.8, rng_seed=rng_seed, device=device)
        writing = evaluate_continuations(model, first_batch, options, tokenize)

    size = sum(len(passage.text) for passage in first_batch)
    if size >= BLOCK_SIZE:  # more text probably follows
        size *= 4
    steps = size / _TYPICAL_BATCH_SIZE
    engine = Engine.create_for_scoring(model, device, precision, steps, _TYPICAL_BATCH_SIZE)
    if dynamic:
        from charrnn.evaluation.dynamic import score_dynamically

        totals = score_dynamically(engine, passages, label_id, device, size)
        result = Evaluation.from_totals(totals, bool(model.tokenizer.words))
    elif has_labels:
        result = _measure_and_classify(engine, passages)
    else:
        result = measure_loss(engine, passages, label_id)
    return replace(result, writing=writing)


def measure_loss(engine: Engine, passages: Iterable[Passage], label_id: int = 0) -> Evaluation:
    """Computes the loss and accuracy. `label_id` applies to the passages that have no labels."""
    model, passages = engine.model, iter(passages)

    def compute_totals(passages: Iterable[Passage], label_id: int) -> Totals:
        return Totals.sum(x.compute_totals() for x in score_passages(engine, passages, label_id))

    first = next(passages)
    if label_id or first.labels is not None or model.tokenizer.has_items or not model.labels:
        totals = compute_totals(itertools.chain([first], passages), label_id)
    else:  # One unknown label covers the whole running text, and is marginalised out.
        passages = [first, *passages]
        label_totals = [compute_totals(passages, index + 1) for index in range(len(model.labels))]
        log_joint = np.log(model.label_priors) - [totals.nll for totals in label_totals]
        nll = -float(np.logaddexp.reduce(log_joint))
        totals = label_totals[int(log_joint.argmax())]._replace(nll=nll)
    return Evaluation.from_totals(totals, bool(model.tokenizer.words))


def _measure_and_classify(engine: Engine, passages: Iterable[Passage]) -> Evaluation:
    counts = Counter[tuple[str, str]]()

    def classify_passages() -> Iterator[Passage]:
        for batch in batch_passages(passages, _CLASSIFIED_BATCH_CHARACTERS):
            counts.update(predict_labels(engine, batch))
            yield from batch

    return measure_loss(engine, classify_passages()).add_label_metrics(engine.model.labels, counts)


def _evaluate_pairs(
    model: Model, passages: Sequence[Passage], device: str, bleu: bool, tokenize: str | None
) -> Evaluation:
    """The loss covers every pair. The other metrics count each source once."""
    from charrnn.generation.translate import search

    targets_by_source = group_targets(model, passages)
    sources, targets = [*targets_by_source], [*targets_by_source.values()]
    mean_length = sum(map(len, sources)) / len(sources)
    engine = Engine.create_for_scoring(model, device, "float32", mean_length, len(sources))
    translations = [candidates[0].translation for candidates in search(engine, sources, 1)]
    writing = None
    if bleu:
        from charrnn.evaluation.bleu import compute_corpus_bleu

        # A repeated reference changes nothing, so each source's targets are cycled to one length.
        references = [[x[n % len(x)] for x in targets] for n in range(max(map(len, targets)))]
        corpus_bleu = compute_corpus_bleu(translations, references, tokenize)
        writing = ModelBleu(corpus_bleu.bleu, None, None, corpus_bleu.signature)
    return replace(
        measure_loss(engine, passages),
        exact=sum(map(list.__contains__, targets, translations)) / len(sources),
        cer=compute_error_rate(translations, targets, list),
        wer=compute_error_rate(translations, targets, str.split),
        writing=writing,
    )


def group_targets(model: Model, passages: Iterable[Passage]) -> dict[str, list[str]]:
    """Returns the distinct targets of each source."""
    distinct_pairs = dict.fromkeys(pair for x in passages for pair, _ in split_passage(model, x))
    targets: dict[str, list[str]] = {}
    for source, target in map(pairs.split, distinct_pairs):
        targets.setdefault(source, []).append(target)
    return targets


def compute_error_rate(
    translations: Sequence[str], targets: Sequence[list[str]], split: Callable[[str], list[str]]
) -> float:
    """The edit distance from each translation to its nearest target, per token of that target."""
    from rapidfuzz.distance.Levenshtein import distance

    nearest = [
        min((distance(split(translation), tokens), len(tokens)) for tokens in map(split, choices))
        for translation, choices in zip(translations, targets, strict=True)
    ]
    edit_count, token_count = map(sum, zip(*nearest, strict=True))
    return float(edit_count / token_count)
