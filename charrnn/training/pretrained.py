"""Fine-tuning: selects the model for init_from="auto", and derives what a run inherits."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from charrnn.checkpoint import migrations, run_directory
from charrnn.checkpoint.model_file import Model
from charrnn.config import (
    MIN_LONG_ITEM_CHARACTERS,
    Config,
    Settings,
    find_mismatches,
    require_settings,
)
from charrnn.data import builder, spans
from charrnn.data.corpus import Corpus, CorpusInfo
from charrnn.data.text_format import TextFormat
from charrnn.data.token_sequence import TokenSequence
from charrnn.errors import SettingError, format_option_name
from charrnn.inference.engine import Engine
from charrnn.io.records import Records
from charrnn.training import sizing

MAX_CHARACTERS = 2_000_000  # one epoch of a packaged model in the default budget
MIN_WORDS_PER_LINE = 3  # verse has more, and a list that is read without `lines` has fewer
# In nats per character. A model's own languages cost 1.2 to 2.2, and code or logs over 3.
MAX_LOSS = 2.4
MAX_MULTILINGUAL_LOSS = 2.25  # Catalan and Bulgarian cost 2.3 to 2.7, and drift into a neighbour
MAX_LEARNED_FRACTION = 0.25  # less can be a false positive of the fingerprint
EXCERPT_COUNT, EXCERPT_LENGTH = 32, 120
MIN_PRETRAINING_RATIO = 10
PROMPT_WORD_COUNT, PROMPT_CANDIDATE_COUNT, PROMPT_SCAN_LENGTH = 8, 32, 100_000
MAX_PROMPT_WORD_NLL = 18.0  # between spaces. Function words cost 11 to 17 nats, and rare ones more.

log = logging.getLogger(__name__)


class PeekableRecords:
    def __init__(self, batches: Iterable[Records]) -> None:
        self.remaining, self.buffer = iter(batches), list[Records]()

    def peek_texts(self) -> list[str] | None:
        """Returns all the texts, or None if they exceed `MAX_CHARACTERS`."""
        character_count = 0
        for batch in self.remaining:
            self.buffer.append(batch)
            character_count += sum(map(len, batch.texts))
            if character_count > MAX_CHARACTERS:
                return None
        return [text for batch in self.buffer for text in batch.texts]

    def __iter__(self) -> Iterator[Records]:
        return itertools.chain(self.buffer, self.remaining)


def select_model(
    user_settings: Settings,
    config: Config,
    has_items: bool,
    corpus: PeekableRecords,
    valid: PeekableRecords,
) -> Model | None:
    """Returns the packaged model of the corpus's language, if `user_settings` match it."""
    if config.has_pairs or config.has_labels or valid.peek_texts() is None:
        return None
    texts = corpus.peek_texts()
    if not texts or corpus.buffer[0].labels is not None:
        return None
    text = ("\n" if has_items else "").join(texts)
    if not text or (has_items and len(text) < MIN_LONG_ITEM_CHARACTERS * len(texts)):
        return None
    if len(text.split()) < MIN_WORDS_PER_LINE * sum(map(bool, text.split("\n"))):
        return None
    # Their languages are disjoint, so the first that knows the text is the best.
    for model in map(run_directory.load_packaged, run_directory.PACKAGED_MODELS):
        expected = _get_architecture(model, "window", "state", "context") | {"mask": ()}
        mismatches = find_mismatches(user_settings, expected)
        vocab_size = len(model.tokenizer) + len(model.tokenizer.find_missing(text)) + has_items
        size = sizing.estimate_file_size(replace(model.config, vocab_size=vocab_size))
        if config.max_size and size > config.max_size:
            option = format_option_name("max_size")
            mismatches.append(f"a file of {size / 1e6:.1f} MB, over {option}")
        # After a mismatch, only the notice depends on scoring the text.
        if (not mismatches or log.isEnabledFor(logging.INFO)) and _is_familiar(model, text):
            break
    else:
        return None
    if _has_learned(model, text):
        return None
    description = f"{model.name}, the packaged model for this language"
    if mismatches:
        log.info("starting from scratch, since %s, has %s.", description, "; ".join(mismatches))
        return None
    option = format_option_name("init_from")
    log.info("starting from %s. To start from scratch, give %s none.", description, option)
    return model


def inherit_settings(user_settings: Settings, model: Model) -> Settings:
    """Adds the architecture of `model`, and its defaults for the settings that may change."""
    has_pairs = bool(model.config.encoder)
    if has_pairs and not user_settings.get("has_pairs"):
        source, target = map(format_option_name, ("source_column", "target_column"))
        raise SettingError(f"{model.name} is a model of pairs, so give {source} and {target}")
    if user_settings.get("has_pairs") and not has_pairs:
        raise SettingError(f"{model.name} is not a model of pairs, so pairs cannot fine-tune it")
    inherited = _get_architecture(model)
    reason = f"{format_option_name('init_from')} keeps the model's"
    require_settings(user_settings, inherited, reason)
    del inherited["layers"]  # `hidden` implies it
    inherited |= {"mask": model.mask.patterns, "state": model.config.state}
    if not has_pairs:
        inherited["window"] = model.config.window
    return inherited | user_settings


def _get_architecture(model: Model, *extra_keys: str) -> Settings:
    """Returns the settings that fine-tuning cannot change, and those in `extra_keys`."""
    keys = ("cell", "hidden", "bidirectional", "ngrams", *extra_keys)
    settings = {key: getattr(model.config, key) for key in keys}
    return settings | {"layers": len(model.config.hidden), "words": bool(model.tokenizer.words)}


def describe_corpus(model: Model) -> builder.BaseCorpus:
    """Returns what the corpus builder needs to keep learned text out of the validation split."""
    info = migrations.add_fingerprint(model.corpus, run_directory.find_corpus(model))
    valid_fraction = model.settings.get("valid_fraction", 0)
    keep_repeats = bool(model.settings.get("keep_repeats"))
    return builder.BaseCorpus(model.tokenizer, info, valid_fraction, keep_repeats)


def extend_corpus_info(corpus: Corpus, model: Model, is_auto: bool) -> CorpusInfo:
    """With init_from="auto", suppresses the characters that are absent from `corpus`."""
    suppressed = set(model.tokenizer.characters if is_auto else model.corpus.unwritten)
    for chunk in corpus.read_all() if suppressed else ():
        suppressed.difference_update(chunk)
    text_format = corpus.info.text_format
    if text_format and is_multilingual(model) and not corpus.tokenizer.has_items:
        text_format = add_language_prompt(text_format, corpus)
    return replace(
        corpus.info,
        text_format=text_format,
        base=model.name,
        unwritten="".join(sorted(suppressed)),
        fine_tuned=corpus.info.fine_tuned and not is_auto,
    )


def is_multilingual(model: Model) -> bool:
    """Whether `model` is the packaged `multilingual`, or has a prompt from fine-tuning it."""
    text_format = model.corpus.text_format
    is_packaged = model.path == run_directory.PACKAGED_MODELS["multilingual"]
    return is_packaged or bool(text_format and text_format.has_language_prompt)


def add_language_prompt(text_format: TextFormat, corpus: Corpus) -> TextFormat:
    """Starts the hidden prefix of a sample with the corpus's commonest lowercase words.

    The language is in the recurrent state, so from a zero state even a fine-tuned model may start
    in any that it knows. A passage would also select one, but the copy head would repeat it.
    The prefix is stored in the model file, so it has only words that the packaged model predicts.
    """
    text = "".join(corpus.read_chunks("train", 0, PROMPT_SCAN_LENGTH))
    counts = Counter(filter(str.islower, re.findall(r"\b[^\W\d_]{3,12}\b", text)))
    words = [word for word, count in counts.most_common(PROMPT_CANDIDATE_COUNT) if count > 1]
    if words:
        model = run_directory.load_packaged("multilingual")
        nlls, _ = _score_texts(model, [f" {word} " for word in words])
        words = [*itertools.compress(words, nlls <= MAX_PROMPT_WORD_NLL)][:PROMPT_WORD_COUNT]
    if not words:
        return text_format
    separator = "" if text_format.has_sentences else "\n"  # that prefix follows the BOS newline
    return replace(text_format, prefix=" ".join(words) + separator + text_format.prefix)


def is_in_domain(model: Model, corpus: Corpus) -> bool:
    """Whether `model` was trained on far more running text of the same kind as `corpus`."""
    tokenizer = model.tokenizer
    if tokenizer.has_items or tokenizer.words or corpus.info.labels or not model.config.ngrams:
        return False
    if model.corpus.train_characters < MIN_PRETRAINING_RATIO * corpus.info.train_characters:
        return False
    text = "".join(corpus.read_chunks("train", 0, MAX_CHARACTERS))
    return _is_familiar(model, text)


def _is_familiar(model: Model, text: str) -> bool:
    """Compares the median loss of short excerpts, which the copy head cannot lower, with a limit.

    Whitespace is collapsed, since indentation is predictable in any language.
    """
    span = 4 * EXCERPT_LENGTH
    starts = np.linspace(0, max(0, len(text) - span), EXCERPT_COUNT).astype(int).tolist()
    excerpts = [" ".join(text[start : start + span].split())[:EXCERPT_LENGTH] for start in starts]
    nlls, lengths = _score_texts(model, [excerpt or "\ufffd" for excerpt in excerpts])
    loss = float(np.median(nlls / lengths))
    return loss <= (MAX_MULTILINGUAL_LOSS if is_multilingual(model) else MAX_LOSS)


def _score_texts(model: Model, texts: list[str]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns each text's negative log-likelihood, and its number of characters."""
    engine = Engine.create_for_scoring(model, "cpu", "float32", EXCERPT_LENGTH, EXCERPT_COUNT)
    totals = engine.score(texts).compute_totals()
    return totals.nll + totals.spelling, totals.characters


def _has_learned(model: Model, text: str) -> bool:
    """If `text` is in the model's training data, no validation loss on it is meaningful."""
    tokens = TokenSequence(model.tokenizer.encode(text), None, model.tokenizer.start, False)
    learned_length = sum(
        spans.sum_lengths(fingerprint.find_learned_passages(tokens))
        for fingerprint in model.corpus.fingerprints
    )
    return learned_length > MAX_LEARNED_FRACTION * len(text)
