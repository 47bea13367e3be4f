"""BLEU through sacreBLEU, and two more metrics that detect looping and copying."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from sacrebleu.metrics.bleu import BLEU

from charrnn.checkpoint.model_file import Model
from charrnn.checkpoint.run_directory import find_corpus
from charrnn.data.corpus import Corpus, Passage
from charrnn.data.spans import Hashes, hash_spans
from charrnn.data.tokenizer import to_code_points
from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.evaluation.metrics import ModelBleu
from charrnn.evaluation.passages import split_passage
from charrnn.generation.constraints.lexicon import UNSPACED
from charrnn.generation.constraints.novelty import COPIED_SPAN
from charrnn.generation.generate import draw_samples
from charrnn.generation.options import SampleOptions
from charrnn.inference.engine import BLOCK_SIZE

# sacreBLEU's other tokenisers download a model.
TOKENIZERS = ("13a", "intl", "char", "zh", "none", "ja-mecab", "ko-mecab")
MAX_PROMPT_COUNT = 200
PROMPT_LENGTH, CONTINUATION_LENGTH = 100, 200


@dataclass(frozen=True)
class CorpusBleu:
    bleu: float
    precisions: list[float]
    brevity_penalty: float
    signature: str


def compute_corpus_bleu(
    candidates: Sequence[str], references: Sequence[Sequence[str]], tokenize: str | None = None
) -> CorpusBleu:
    """BLEU-4 over the orders that occur. Each of `references` has a line for each candidate."""
    for lines in references:
        if len(lines) != len(candidates):
            raise CharrnnError(
                f"there are {len(candidates)} candidate lines and {len(lines)} reference lines."
                " The files must match line for line."
            )
    if not candidates:
        raise CharrnnError("there are no lines to compare. Give files that are not empty.")
    metric = _create_metric(tokenize, references[0])
    result = metric.corpus_score(candidates, references)
    precisions = [precision / 100 for precision in result.precisions]
    signature = str(metric.get_signature())
    return CorpusBleu(min(1.0, result.score / 100), precisions, result.bp, signature)


def evaluate_continuations(
    model: Model, passages: Sequence[Passage], options: SampleOptions, tokenize: str | None
) -> ModelBleu:
    """Samples continuations of prompts from `passages`, and compares them with the true ones."""
    model.require_unidirectional(f"continue passages for {format_option_name('bleu')}")
    # The loop guard would make a looping model seem more diverse than it is.
    options = msgspec.structs.replace(options, length=CONTINUATION_LENGTH, allow_loops=True)

    def sample(prompts: Sequence[str]) -> list[str]:
        return [x.text[:CONTINUATION_LENGTH] for x in draw_samples(model, prompts, options)]

    has_items = model.tokenizer.has_items
    if has_items:
        items = [item for item, _ in split_passage(model, passages[0])]
        items = items[:: max(1, len(items) // MAX_PROMPT_COUNT)][:MAX_PROMPT_COUNT]
        excerpts = [(x[: len(x) // 2], x[len(x) // 2 :][:CONTINUATION_LENGTH]) for x in items]
    else:
        excerpts = select_excerpts([passage.text for passage in passages])
    # A model of words is prompted with whole words.
    prompts = [x.rpartition(" ")[0] if model.tokenizer.words else x for x, _ in excerpts]
    references = ["".join(x)[len(prompt) :] for x, prompt in zip(excerpts, prompts, strict=True)]
    continuations = sample(prompts)
    result = compute_corpus_bleu(continuations, [references], tokenize)

    # Completions of validation items are rarely copies, so items are also sampled unprompted.
    samples = sample([""] * MAX_PROMPT_COUNT) if has_items else continuations
    copied = None
    if corpus := find_corpus(model):
        corpus.verify("train")
        copied = (_measure_copied_items if has_items else measure_copied_spans)(samples, corpus)
    distinct = _measure_distinct_ngrams(samples, _create_metric(tokenize, references))
    signature = (
        f"passages:{len(prompts)}|prompt:{'half' if has_items else len(prompts[0])}"
        f"|length:{CONTINUATION_LENGTH}|temperature:{options.temperature}"
        f"|rng-seed:{options.rng_seed}|{result.signature}"
    )
    return ModelBleu(result.bleu, distinct, copied, signature)


def _create_metric(tokenize: str | None, references: Sequence[str]) -> BLEU:
    if tokenize is None:
        text = "".join(references)
        is_unspaced = " " not in text or len(UNSPACED.findall(text)) > 0.3 * len(text)
        tokenize = "char" if is_unspaced else "13a"
    option = format_option_name("tokenize")
    if tokenize not in TOKENIZERS:
        raise SettingError(f"{option} is {tokenize!r}; expected one of {', '.join(TOKENIZERS)}")
    try:
        return BLEU(tokenize=tokenize, force=True, effective_order=True)
    except RuntimeError as error:
        command = f"pip install 'sacrebleu[{tokenize[:2]}]'"
        raise CharrnnError(f"{option} {tokenize} needs an extra. Run: {command}") from error


def select_excerpts(texts: Sequence[str]) -> list[tuple[str, str]]:
    """Returns evenly spaced prompts with their continuations, each within one of `texts`."""
    length = min(PROMPT_LENGTH + CONTINUATION_LENGTH, max(map(len, texts)))
    prompt_length = length * PROMPT_LENGTH // (PROMPT_LENGTH + CONTINUATION_LENGTH)

    def select_indices(last: int, count: int) -> Iterable[int]:
        return np.linspace(0, last, min(MAX_PROMPT_COUNT, count), dtype=int)

    excerpts = [
        (text[start : start + prompt_length], text[start + prompt_length : start + length])
        for text in texts
        for start in select_indices(len(text) - length, len(text) // length)
    ]
    return [excerpts[index] for index in select_indices(len(excerpts) - 1, len(excerpts))]


def _measure_distinct_ngrams(samples: Iterable[str], metric: BLEU) -> float | None:
    """Returns the fraction of word 4-grams that are distinct."""
    tokenized = (metric.tokenizer(sample).split() for sample in samples)
    ngrams = [tuple(words[i : i + 4]) for words in tokenized for i in range(len(words) - 3)]
    return len(set(ngrams)) / len(ngrams) if ngrams else None


def _measure_copied_items(samples: Sequence[str], corpus: Corpus) -> float:
    novel_items = set(samples)
    for block in corpus.tokenizer.split_blocks(corpus.read_chunks("train"), BLOCK_SIZE):
        novel_items.difference_update(block.split(corpus.tokenizer.bos_token))
    return sum(item not in novel_items for item in samples) / len(samples)


def measure_copied_spans(samples: Sequence[str], corpus: Corpus) -> float:
    """Returns the fraction of characters within spans that also occur in the training text."""
    width = max(COPIED_SPAN, *map(len, samples))
    sample_hashes = np.stack([_hash_windows(sample.ljust(width, "\0")) for sample in samples])
    prefilter = np.zeros(1 << 24, bool)  # indexed by the top 24 bits of a hash
    prefilter[sample_hashes >> 40] = True
    is_copied = np.zeros(sample_hashes.shape, bool)
    for chunks in corpus.read_train_segments():
        overlap = ""
        for chunk in chunks:
            hashes = _hash_windows(overlap + chunk)
            if len(candidates := hashes[prefilter[hashes >> 40]]):
                is_copied |= np.isin(sample_hashes, candidates)
            overlap = chunk[1 - COPIED_SPAN :]
    return float(np.mean([np.convolve(row, np.ones(COPIED_SPAN)) > 0 for row in is_copied]))


def _hash_windows(text: str) -> Hashes:
    starts = np.arange(len(text) - COPIED_SPAN + 1)
    return hash_spans(to_code_points(text), starts, starts + COPIED_SPAN)
