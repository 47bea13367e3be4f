"""Statistics of a corpus's surface format: its sentences, brackets, casing and line widths.

A model that is trained on windows of 10 tokens learns these poorly, so the sampler enforces them.
"""

import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from charrnn.data.tokenizer import ITEM_END, Ids, to_code_points

# Sentence terminators, including those of Armenian, Arabic, Devanagari, Ethiopic, Myanmar and Khmer
TERMINATORS, CJK_TERMINATORS = ".!?…։؟۔।॥።፧။។", "。！？｡"
PENALTY = 16.0
"""Subtracted from the logit of a token that violates the format. It is finite, so that a
constraint can still force the token."""
# The categories of characters. Each is named by one of its members.
NEWLINE, SPACE, LOWER, UPPER, CASELESS, TERMINATOR, COMMA, OTHER = CATEGORIES = "\n aA0.,-"
WORD_CATEGORIES = LOWER + UPPER + CASELESS
# Each pair is an opening character, followed by the characters that can close it.
_BRACKETS = ("()", "[]", "{}", "（）", "《》")
_QUOTES = ('""', "''", "“”", "‘’", "„“”", "‚‘", "«»", "»«", "‹›", "›‹", "「」", "『』")
_APOSTROPHES = "'’"
_CLOSING_BONUS, _LINE_END_PENALTY = 2.0, 4.0
_MIN_BALANCED_FRACTION, _MAX_SCANNED_LENGTH = 1 / 3, 30_000
MAX_PROMPT_SCAN = 3000
_MAX_SYMBOL_FRACTION, _MAX_MEAN_SENTENCE_LENGTH = 0.04, 500
_PROSE_PUNCTUATION = ",;:-–—，、；：" + TERMINATORS + CJK_TERMINATORS + "".join(_QUOTES)
_MAX_WIDTH, _MIN_LINE_COUNT = 130, 50
_MIN_LINE_BIAS, _MAX_NEWLINE_BIAS = 1.0, 3.5

LineBiases = tuple[tuple[float, float, float, float], ...]


class Transition(NamedTuple):
    push: int
    """The number of the pair that opens, counted from 1. It is -1 if one closes, or else 0."""
    context: str
    """The character's category, or the pair that it closed if it may be an apostrophe."""
    bias: float = 0.0


class TextFormat(msgspec.Struct, frozen=True, cache_hash=True):
    """The field names are stored keys."""

    is_prose: bool  # whether it is words and their punctuation, unlike code or a log
    has_sentences: bool = False
    prefix: str = ""  # the commonest text before a paragraph; see also training/pretrained.py
    pairs: tuple[str, ...] = ()  # those that it balances
    absent_cases: tuple[str, ...] = ()  # the category bigrams, ending in a letter, that no item has
    # For each column, the logit biases of a newline and of a space after a word, and then of both
    # after punctuation. The last row applies to all later columns.
    line_biases: LineBiases = ()

    @property
    def has_language_prompt(self) -> bool:
        """Whether `prefix` has words, which select a multilingual model's language."""
        return any(map(str.isalpha, self.prefix))

    @classmethod
    def measure(cls, text: str, eos_token: str | None) -> "TextFormat":
        counts, terminators = Counter(text), TERMINATORS + CJK_TERMINATORS
        symbols = [x for x in counts if get_category(x) == OTHER or x.isdigit()]
        symbol_count = sum(counts[x] for x in symbols if x not in _PROSE_PUNCTUATION)
        is_prose = symbol_count <= _MAX_SYMBOL_FRACTION * len(text)
        sentence_count = sum(counts[x] for x in terminators)
        has_sentences = is_prose and sentence_count * _MAX_MEAN_SENTENCE_LENGTH > len(text)
        separator = "\n\n" if text.count("\n\n") * MAX_PROMPT_SCAN > len(text) else "\n"
        prefixes = [separator[1:]]  # after the BOS token, which is a newline
        if has_sentences:
            prefixes = re.findall(f"[{terminators}]{separator}", text)
            prefixes = prefixes or re.findall(f"[{TERMINATORS}] |[{CJK_TERMINATORS}]", text) or [""]
        paragraphs = text.split(eos_token or separator)
        pairs = [pair for pair in _BRACKETS + _QUOTES if pair[0] in counts]
        categories = NEWLINE + text.translate({ord(x): get_category(x) for x in counts})
        cases = [first + second for first in CATEGORIES[:4] for second in (LOWER, UPPER)]
        return cls(
            is_prose,
            has_sentences,
            "" if eos_token else Counter(prefixes).most_common(1)[0][0],
            tuple(x for x in pairs if cls(is_prose, pairs=(x,))._is_balanced_in(paragraphs)),
            tuple(x for x in cases if eos_token and x not in categories),
            () if eos_token == "\n" else _measure_line_biases(to_code_points(categories), is_prose),
        )

    @lru_cache(1 << 16)  # noqa: B019
    def get_transition(self, top: int, context: str, character: str) -> Transition:
        """One step of a pushdown automaton. `top` is the number of the innermost open pair."""
        category, pair = get_category(character), self.pairs[top - 1] if top else ""
        if context in self.pairs:
            if category in WORD_CATEGORIES:  # it was an apostrophe, so the pair is still open
                return Transition(self.pairs.index(context) + 1, category)
            context = TERMINATOR
        follows_space, follows_word = context in NEWLINE + SPACE, context in WORD_CATEGORIES
        is_apostrophe = character in _APOSTROPHES
        is_closer = any(character in x[1:] for x in self.pairs)
        opened = next((index for index, x in enumerate(self.pairs, 1) if x[0] == character), 0)
        # In prose, a mark that can both open and close is told apart by the character before it.
        is_ambiguous = self.is_prose and (is_apostrophe or (opened and is_closer))
        if character in pair[1:] and not (is_ambiguous and follows_space):
            if is_apostrophe and follows_word:
                return Transition(-1, pair)
            # The model forgets that a pair is open, so it underrates the closer.
            is_favored = self.is_prose and not follows_space and context != OTHER
            return Transition(-1, TERMINATOR, _CLOSING_BONUS * is_favored)
        if is_apostrophe and (follows_word or (follows_space and not opened)):
            return Transition(0, OTHER)
        if opened and not (is_ambiguous and context in WORD_CATEGORIES + TERMINATOR + COMMA):
            return Transition(opened, OTHER, -PENALTY * (opened == top and pair in _QUOTES))
        if is_closer:
            return Transition(0, TERMINATOR, -PENALTY)
        is_violation = context + category in self.absent_cases or (top and character == ITEM_END)
        # A paragraph closes its pairs, and a line of code closes its quotes.
        if top and character == "\n":
            is_violation = self.is_prose and context == NEWLINE
            if context == TERMINATOR if self.is_prose else pair in _QUOTES:
                return Transition(0, category, -_LINE_END_PENALTY)
        return Transition(0, category, -PENALTY * bool(is_violation))

    def scan(self, text: str) -> tuple[list[int], str, int]:
        """Returns the stack of open pairs, the context and the number of unmatched closers, after
        `text`. In prose, a blank line discards the open pairs."""
        stack, context, unmatched_count = [0], NEWLINE, 0
        for character in text[-MAX_PROMPT_SCAN:]:
            if self.is_prose and context == character == NEWLINE:
                del stack[1:]
            push, context, bias = self.get_transition(stack[-1], context, character)
            if push > 0:
                stack.append(push)
            elif push:
                stack.pop()
            elif bias and context == TERMINATOR:
                unmatched_count += 1
        return stack[1:], context, unmatched_count

    def is_balanced(self, text: str, prompt: str = "") -> bool:
        """Whether `text` closes every open pair, and no other."""
        stack, _, unmatched_count = self.scan(prompt + text)
        return not stack and (not unmatched_count or unmatched_count <= self.scan(prompt)[2])

    def _is_balanced_in(self, paragraphs: list[str]) -> bool:
        [pair], results, scanned_length = self.pairs, [], 0
        # An apostrophe alone is no evidence of a quote.
        mark = re.compile(rf"(?<!\w){pair[0]}" if pair[-1] in _APOSTROPHES else re.escape(pair[0]))
        for paragraph in filter(mark.search, paragraphs):
            results.append(self.is_balanced(paragraph))
            if (scanned_length := scanned_length + len(paragraph)) > _MAX_SCANNED_LENGTH:
                break
        return sum(results) > _MIN_BALANCED_FRACTION * len(results)


def get_category(character: str) -> str:
    if character.isspace() or character == ITEM_END:
        return NEWLINE if character in "\n" + ITEM_END else SPACE
    if character.isalnum():
        return LOWER if character.islower() else UPPER if character.isupper() else CASELESS
    if character in TERMINATORS + CJK_TERMINATORS:
        return TERMINATOR
    return COMMA if character == "," else OTHER


def _measure_line_biases(categories: Ids, is_prose: bool) -> LineBiases:
    """Each bias is log(p(character | column, context) / p(character | context)), which by naive
    Bayes corrects a model that does not know the column. The model knows the columns of an indent,
    so there is none after white space, and none in favour of a space."""
    is_newline, is_space = categories == ord(NEWLINE), categories == ord(SPACE)
    positions = np.arange(len(categories))
    # The column of the character after each position, counted from 0
    columns = (positions - np.maximum.accumulate(np.where(is_newline, positions, -1)))[:-1]
    lengths = columns[is_newline[1:] & (columns > 0)]
    if len(lengths) < _MIN_LINE_COUNT:
        return ()
    # Prose can break at any space, so its few long lines are ignored.
    width = int(np.percentile(lengths, 99 if is_prose else 99.9, method="higher"))
    if width > _MAX_WIDTH:
        return ()
    follows_word = np.isin(categories[:-1], to_code_points(WORD_CATEGORIES + COMMA))
    is_counted = ~(is_newline | is_space)[:-1] & (columns <= width)
    biases = []
    for in_context in (is_counted & follows_word, is_counted & ~follows_word):
        totals = np.bincount(columns[in_context], minlength=width + 1)
        for is_next, max_bias in ((is_newline[1:], _MAX_NEWLINE_BIAS), (is_space[1:], 0)):
            counts = np.bincount(columns[in_context & is_next], minlength=width + 1)
            rate = int(counts.sum()) / max(1, int(totals.sum()))
            observed = np.convolve(counts, np.ones(5))[2:-2]  # pools the neighbouring columns
            expected = np.convolve(totals, np.ones(5))[2:-2] * rate
            prior = np.where(observed > expected, 2, 0.1)  # a few outliers are no evidence
            bias = np.log((observed + prior) / (expected + prior)).clip(max=max_bias)
            biases.append(np.where(abs(bias) < _MIN_LINE_BIAS, 0, bias))
    table = np.stack(biases, 1)
    table[-1] = _MAX_NEWLINE_BIAS, -PENALTY / 2, _MAX_NEWLINE_BIAS, -PENALTY / 2
    return msgspec.convert(table.round(1).tolist(), LineBiases)
