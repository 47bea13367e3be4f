"""Selects the characters and words that get token ids."""

import collections
import logging
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from charrnn.data import spans
from charrnn.data.corpus import Corpus, CorpusInfo
from charrnn.data.tokenizer import ITEM_END, MAX_CHARACTERS, Tokenizer, to_code_points
from charrnn.errors import CharrnnError, format_option_name
from charrnn.io import pairs

TOKENS_PER_MIN_COUNT = 1_000_000
MAX_UINT8_CHARACTERS = 255
MAX_TARGET_WORDS = 2000
# Phones and syllables are about as many as the source's characters. The parts of a date or a name
# are far fewer, and must be spelled so that a new one can be generated.
MIN_WORDS_PER_CHARACTER = 0.6
MAX_SINGLETON_FRACTION = 0.005  # words that occur once estimate how often a word is unknown

log = logging.getLogger(__name__)


def fit_alphabet(
    counts: NDArray[np.int64], eos_token: str | None, base: Tokenizer | None, min_count: int | None
) -> tuple[Tokenizer, int]:
    """Extends `base` by the code points in `counts`. Also returns the applied `min_count`."""
    counts = counts.copy()
    if eos_token:
        # A newline delimits items that contain none, however they were read.
        item_count, counts[ord(eos_token)] = counts[ord(eos_token)], 0
        needs_item_end = counts[ord("\n")] or (base and base.eos_token == ITEM_END)
        eos_token = ITEM_END if needs_item_end else "\n"
        counts[ord(eos_token)] = item_count
    if not min_count:
        # A large text has thousands of rare characters, whose softmax would dominate a step.
        sorted_counts = np.sort(counts[counts > 0])
        is_large = len(sorted_counts) > MAX_UINT8_CHARACTERS
        cutoff = sorted_counts[-MAX_UINT8_CHARACTERS] if is_large else 1
        min_count = int(max(1, min(counts.sum() // TOKENS_PER_MIN_COUNT, cutoff)))

    characters = base.characters if base else ""
    priorities = counts.copy()
    if eos_token:  # items cannot end without it
        priorities[ord(eos_token)] = max(min_count, int(counts.max())) + 1
    priorities[0xD800:0xE000] = 0  # surrogates, which a few codecs produce, are not characters
    priorities[to_code_points(characters)] = 0
    candidates = np.flatnonzero(priorities >= min_count)
    ranked = candidates[np.argsort(-priorities[candidates], kind="stable")]
    characters += "".join(map(chr, np.sort(ranked[: MAX_CHARACTERS - len(characters)])))
    option = format_option_name("min_count")
    if not characters:
        raise CharrnnError(f"no character occurs {min_count} times. Lower {option}.")
    counts[to_code_points(characters)] = 0
    if unknown_count := np.count_nonzero(counts):
        message = f"the {unknown_count:,} rarest characters map to the unknown token"
        if len(characters) == MAX_CHARACTERS:
            log.warning(f"{message} (the vocabulary limit is {MAX_CHARACTERS:,})")
        else:
            log.info(f"{message} ({option} {min_count})")
    return Tokenizer(characters, eos_token), min_count


def fit_pairs(corpus: Corpus, base: CorpusInfo | None) -> Corpus:
    """Sets the pair statistics. In space-separated targets, such as phones, a word is one token."""
    alphabet, word_counts = corpus.tokenizer, collections.Counter[str]()
    source_characters = set(base.source_characters if base else "")
    pair_count = source_size = target_size = 0
    for block in alphabet.split_blocks(corpus.read_chunks("train"), spans.CHUNK_SIZE):
        rows = [pairs.split(item) for item in block.split(alphabet.bos_token) if item]
        sources, targets = "".join(row[0] for row in rows), [row[1] for row in rows]
        source_characters.update(sources)
        pair_count += len(rows)
        source_size += len(sources)
        target_size += sum(map(len, targets))
        if len(word_counts) <= MAX_TARGET_WORDS:
            word_counts.update(filter(None, " ".join(targets).split(" ")))

    repeated = [word for word, count in word_counts.items() if count > 1]
    is_spaced = (
        len(word_counts) <= MAX_TARGET_WORDS
        and word_counts.total() >= max(MIN_WORDS_PER_CHARACTER * source_size, 1.5 * pair_count)
        and len(word_counts) - len(repeated) <= MAX_SINGLETON_FRACTION * word_counts.total()
    )
    words = base.target_words if base else ()
    if is_spaced and (words or not base):  # a pretrained model without target words gets none
        encodable = sorted(word for word in repeated if not alphabet.find_missing(word))
        words = tuple(dict.fromkeys([*words, *encodable]))[:MAX_TARGET_WORDS]
    if words:
        target_size += pair_count - sum(word_counts[word] * len(word) for word in words)
    steps = tuple(round(1 + size / max(1, pair_count), 2) for size in (source_size, target_size))
    return corpus.replace_info(
        source_characters="".join(sorted(source_characters)), target_words=words, pair_steps=steps
    )


def fit_words(
    alphabet: Tokenizer, base_words: tuple[str, ...], blocks: Iterable[str], min_count: int | None
) -> tuple[Tokenizer, int]:
    """Extends `base_words` by the most frequent words. Also returns the applied `min_count`."""
    from charrnn.data.words import MAX_WORDS, WordTokenizer, split

    counts = collections.Counter[str]()
    for block in blocks:
        counts.update(split(block))
    # Words that occur once train the probability of the unknown token.
    min_count = min_count or max(2, counts.total() // TOKENS_PER_MIN_COUNT)
    # Without a BOS token, a sample would start with a space. The corpus is encoded already, so a
    # character can be added only if the dtype stays the same.
    characters, bos_token = alphabet.characters, alphabet.bos_token
    if not alphabet.start and len(characters) not in (MAX_UINT8_CHARACTERS, MAX_CHARACTERS):
        characters += bos_token
    reserved = dict.fromkeys([*base_words, bos_token] if bos_token in characters else base_words)
    new_words = [
        word for word, n in counts.most_common() if n >= min_count and word not in reserved
    ]
    if not (new_words or base_words):
        option = format_option_name("min_count")
        raise CharrnnError(f"no word occurs {min_count} times. Lower {option}.")
    words = [*reserved, *new_words]
    if len(words) > MAX_WORDS:
        log.warning(
            f"the {len(words) - MAX_WORDS:,} rarest words map to the unknown token (the vocabulary"
            f" limit is {MAX_WORDS:,})"
        )
    return WordTokenizer(characters, alphabet.eos_token, words[:MAX_WORDS]), min_count
