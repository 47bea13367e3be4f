"""Applies a corpus's `TextFormat` to the logits, as lookup tables that stay on the device."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from charrnn.data import text_format as formats
from charrnn.data.text_format import TextFormat, get_category
from charrnn.data.tokenizer import ITEM_END, Ids, Tokenizer
from charrnn.generation.logits_processors import StatefulProcessor, Step
from charrnn.generation.stopping import Ending
from charrnn.inference.backend import Arrays
from charrnn.model.ops import Floats
from charrnn.model.state import Array

MIN_WORD_END_PROB = 0.03
"""A seed's last word is whole if the model would end it with this probability."""
MAX_URGENCY = 6.0
"""Multiplies `FormatTables.end_biases` at a sample's maximum length."""
WORDS_PER_TOKEN = 0.8  # in a model of words, whose other tokens are punctuation
_STACK_BASE, MAX_DEPTH = 16, 14  # a row's stack is one integer, whose last digit is the top


class FormatTables(NamedTuple):
    """`TextFormat.get_transition`, tabulated. A state is `top * len(contexts) + context`, and the
    tokens of one class behave alike."""

    contexts: list[str]
    token_classes: Ids  # (vocab,)
    pushes: Ids  # (states, classes)
    next_contexts: Ids  # (states, classes)
    biases: Floats  # (states, classes)
    end_biases: Floats  # (states, classes): positive if the token brings the sample's end nearer
    line_biases: Floats  # (columns, contexts, 2): of a newline and of a space
    separators: Floats  # (2, vocab): whether each token starts with a newline, and with a space
    widths: Ids  # (vocab,): the columns that each token adds
    is_word: Floats  # (vocab,): whether a token would continue a word
    is_lowercase: Floats  # (vocab,): whether it starts with a lowercase letter


@lru_cache(maxsize=4)
def build_tables(text_format: TextFormat, tokenizer: Tokenizer) -> FormatTables:
    contexts, marks = [*formats.CATEGORIES, *text_format.pairs], "".join(text_format.pairs)
    symbols = [ITEM_END if x == tokenizer.eos_token else x or "-" for x in tokenizer.symbols]
    has_space = [bool(tokenizer.words) and (x[0] == " " or x[0].isalnum()) for x in symbols]
    # A word is reduced to a space and its first and last characters, and those to their categories.
    keys = [
        " " * (symbol[0] == " ")
        + "".join(x if x in marks + ITEM_END else get_category(x) for x in _get_ends(symbol))
        for symbol in symbols
    ]
    class_ids = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    end_category = formats.TERMINATOR if text_format.has_sentences else formats.NEWLINE
    entries = []
    for top, context, key in product(range(1 + len(text_format.pairs)), contexts, class_ids):
        if tokenizer.words and context in text_format.pairs:  # a word includes its apostrophes
            context = formats.TERMINATOR
        total_bias = 0.0
        for character in key:
            push, context, bias = text_format.get_transition(top, context, character)
            total_bias += bias
        end_bias = (key == end_category) / (2 if top else 1) - 2 * min(push, 1)
        entries.append((push, contexts.index(context), total_bias, end_bias))
    table = np.array(entries, np.float32).T.reshape(4, -1, len(class_ids))
    line_biases = np.array(text_format.line_biases or [[0] * 4], np.float32).reshape(-1, 2, 2)
    line_biases = line_biases[:, [int(x not in formats.WORD_CATEGORIES + ",") for x in contexts]]
    line_biases[:, :2] = 0  # after white space
    is_space = [x == " " or space for x, space in zip(symbols, has_space, strict=True)]
    return FormatTables(
        contexts,
        np.array([class_ids[key] for key in keys]),
        table[0].astype(np.int64),
        table[1].astype(np.int64),
        table[2],
        table[3],
        line_biases,
        np.array([[x == "\n" for x in symbols], is_space], np.float32),
        np.array([len(x.strip()) + space for x, space in zip(symbols, is_space, strict=True)]),
        np.array([not tokenizer.words and is_in_word(x) for x in symbols], np.float32),
        np.array([x[0].islower() for x in symbols], np.float32),
    )


def is_in_word(character: str) -> bool:
    """In scripts without spaces, from U+0E00 on, a word can start anywhere."""
    return character.isalnum() and character < "\u0e00"


def _get_ends(symbol: str) -> str:
    symbol = symbol.lstrip(" ") or " "
    return symbol if len(symbol) == 1 else symbol[0] + symbol[-1]


class FormatBias(StatefulProcessor):
    """Follows each row's open pairs, last character and column."""

    def __init__(
        self,
        arrays: Arrays,
        text_format: TextFormat,
        tokenizer: Tokenizer,
        prompts: list[str],
        seeds: list[str] | None,
        ending: Ending | None,
    ) -> None:
        """A row's prompt is its seed or a hidden prefix. `seeds` enables the first token's bias."""
        tables = build_tables(text_format, tokenizer)
        self.arrays, self.ending, self.context_count = arrays, ending, len(tables.contexts)
        self.tables = FormatTables(tables.contexts, *map(arrays.to_device, tables[1:]))
        self.seeds, self.has_line_biases = seeds, bool(text_format.line_biases)
        self.has_effect = bool(seeds or self.has_line_biases or tables.biases.any())
        starts = {}
        for prompt in set(prompts):
            stack, context, _ = text_format.scan(prompt)
            digits = enumerate(reversed(stack[-MAX_DEPTH:]))
            starts[prompt] = (
                sum(number * _STACK_BASE**power for power, number in digits),
                tables.contexts.index(context),
                len(prompt) - prompt.rfind("\n") - 1,
            )
        rows = arrays.to_device(np.array([starts[prompt] for prompt in prompts]))
        self.stacks, self.contexts, self.columns = rows.T
        self.states = self.stacks % _STACK_BASE * self.context_count + self.contexts
        self.length = 0.0
        self.length_per_token = WORDS_PER_TOKEN if tokenizer.words else 1.0

    def __call__(self, logits: Array) -> Array:
        tables, ending = self.tables, self.ending
        if self.seeds and not self.length:
            self._apply_first_token_bias(logits, self.seeds)
        biases = tables.biases[self.states]
        if ending and (excess := self.length - ending.min_length) > 0:
            urgency = MAX_URGENCY * min(1, excess / (ending.max_length - ending.min_length))
            biases += urgency * tables.end_biases[self.states]
        logits += biases[:, tables.token_classes]
        if self.has_line_biases:
            columns = self.arrays.minimum(self.columns, len(tables.line_biases) - 1)
            logits += tables.line_biases[columns, self.contexts] @ tables.separators
        return logits

    def update(self, step: Step) -> None:
        tables, where = self.tables, self.arrays.xp.where
        index = self.states, tables.token_classes[step.tokens]
        pushes, self.contexts = tables.pushes[index], tables.next_contexts[index]
        if not self.arrays.is_known_zero(pushes):
            pushed = (self.stacks * _STACK_BASE + pushes) % _STACK_BASE**MAX_DEPTH
            popped = where(pushes < 0, self.stacks // _STACK_BASE, self.stacks)
            self.stacks = where(pushes > 0, pushed, popped)
        self.states = self.stacks % _STACK_BASE * self.context_count + self.contexts
        if self.has_line_biases:  # context 0 is a newline
            self.columns = (self.columns + tables.widths[step.tokens]) * (self.contexts > 0)
        self.length += self.length_per_token

    def select(self, rows: Array) -> None:
        self.stacks, self.contexts = self.stacks[rows], self.contexts[rows]
        self.states, self.columns = self.states[rows], self.columns[rows]

    def _apply_first_token_bias(self, logits: Array, seeds: list[str]) -> None:
        """Keeps a seed's last word whole if it plausibly is. With no seed, it forbids a newline,
        and a lowercase letter unless the model expects one."""
        arrays, tables = self.arrays, self.tables
        flags = np.array([[x[-1:].isalpha() and is_in_word(x[-1]), not x] for x in seeds])
        ends_in_word, is_empty = arrays.to_device(flags).T
        probs = arrays.xp.exp(logits - arrays.xp.amax(logits, 1)[:, None])
        probs /= probs.sum(1)[:, None]
        is_whole = ends_in_word & (probs @ tables.is_word <= 1 - MIN_WORD_END_PROB)
        is_capitalized = is_empty & (probs @ tables.is_lowercase < 0.5)
        for rows, tokens in (
            (is_whole, tables.is_word),
            (is_empty, tables.separators[0]),
            (is_capitalized, tables.is_lowercase),
        ):
            logits -= formats.PENALTY * rows[:, None] * tokens
