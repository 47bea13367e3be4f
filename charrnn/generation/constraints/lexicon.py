"""`--known-words` and `--dictionary`: an automaton that accepts only the words of a list."""

import bisect
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from charrnn.checkpoint.model_file import Model
from charrnn.data.tokenizer import UNKNOWN, Ids
from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.generation.constraints.automaton import DEAD_STATE, UNREACHABLE, Automaton
from charrnn.generation.constraints.novelty import load_corpus
from charrnn.generation.options import SampleOptions

_APOSTROPHES = "'’"
_ROOT_STATE = 1  # between words
_WORD_END_STATE = 2  # only a separator may follow, as after a seed's unknown word
_INITIAL_CAPACITY = 256
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han
UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


class Lexicon(Automaton):
    """A trie, built lazily. A word is letters and digits, with inner apostrophes."""

    def __init__(self, model: Model, options: SampleOptions, encoding: str) -> None:
        self.tokenizer, characters = model.tokenizer, model.tokenizer.characters
        option = format_option_name("dictionary" if options.dictionary else "known_words")
        # The items of a list may be single words, which a dictionary can still choose among.
        has_words = " " in characters or (self.tokenizer.has_items and options.dictionary)
        if not has_words or 2 * len(UNSPACED.findall(characters)) > len(characters):
            raise SettingError(f"{option} cannot apply: the model's text has no spaces")
        marks = "".join(c for c in characters if unicodedata.category(c).startswith("M"))
        self.word_regex = re.compile(rf"[\w{marks}]+(?:[{_APOSTROPHES}][\w{marks}]+)*")
        self.is_separator = np.array([False, *(not self.word_regex.match(c) for c in characters)])

        self.word_set = self._load_words(model, options, encoding)
        self.words = sorted(filter(set(characters).issuperset, self.word_set))
        if not self.words:
            raise CharrnnError(f"{option} has no word that this model can spell.")
        self.word_lengths = np.fromiter(map(len, self.words), np.int32)

        self.prefixes, self.state_ids = ["\0", "", "\0"], {"": _ROOT_STATE}
        self.transitions = np.zeros((_INITIAL_CAPACITY, len(self.tokenizer)), np.int32)
        self.costs = np.full_like(self.transitions, UNREACHABLE)
        self.is_accepting, self.is_expanded = np.zeros((2, _INITIAL_CAPACITY), bool)
        self.is_accepting[[_ROOT_STATE, _WORD_END_STATE]] = True
        self.is_expanded[DEAD_STATE] = True

    def get_start_state(self, seed: str) -> int:
        last_word = re.search(rf"(?:{self.word_regex.pattern})[{_APOSTROPHES}]?\Z", seed[-200:])
        if not last_word:
            return _ROOT_STATE
        index = bisect.bisect_left(self.words, last_word[0])
        is_prefix = index < len(self.words) and self.words[index].startswith(last_word[0])
        return self._get_state(last_word[0]) if is_prefix else _WORD_END_STATE

    def get_min_length(self, seed: str) -> int:
        """Returns the minimum number of characters that complete the last word of `seed`."""
        state = self.get_start_state(seed)
        self.expand_state(state)
        return 0 if self.is_accepting[state] else int(self.costs[state].min())

    def expand_states(self, states: Ids) -> None:
        for state in states[~self.is_expanded[states]].tolist():
            self.expand_state(state)

    def expand_state(self, state: int) -> None:
        if self.is_expanded[state]:
            return
        prefix, words, get_token = self.prefixes[state], self.words, self.tokenizer.index
        edges: dict[int, tuple[int, int]] = {}  # each token's next state and cost
        if self.is_accepting[state]:
            edges = dict.fromkeys(np.flatnonzero(self.is_separator).tolist(), (_ROOT_STATE, 1))
            # A letter after an apostrophe would continue the word.
            if state != _WORD_END_STATE and prefix[-1:].strip(_APOSTROPHES):
                edges |= {get_token(mark): (_WORD_END_STATE, 1) for mark in _APOSTROPHES}
        start = bisect.bisect_right(words, prefix)
        while start < len(words) and words[start].startswith(prefix):
            child = words[start][: len(prefix) + 1]
            stop = bisect.bisect_left(words, child + "\U0010ffff", start)
            child_state, cost = self._get_state(child), 1
            if not self.is_accepting[child_state]:
                cost = int(self.word_lengths[start:stop].min()) - len(prefix)
            edges[get_token(child[-1])] = child_state, cost
            start = stop
        edges.pop(UNKNOWN, None)
        for token, edge in edges.items():
            self.transitions[state, token], self.costs[state, token] = edge
        self.is_expanded[state] = True

    def _get_state(self, prefix: str) -> int:
        if prefix not in self.state_ids:
            state = self.state_ids[prefix] = len(self.prefixes)
            self.prefixes.append(prefix)
            if state == len(self.transitions):  # doubles the capacity
                self.transitions = np.pad(self.transitions, ((0, state), (0, 0)))
                self.costs = np.pad(self.costs, ((0, state), (0, 0)), constant_values=UNREACHABLE)
                self.is_accepting = np.pad(self.is_accepting, (0, state))
                self.is_expanded = np.pad(self.is_expanded, (0, state))
            self.is_accepting[state] = prefix.rstrip(_APOSTROPHES) in self.word_set
        return self.state_ids[prefix]

    def _load_words(self, model: Model, options: SampleOptions, encoding: str) -> set[str]:
        from charrnn.io import sources

        words: set[str] = set()
        if options.dictionary:
            for word in self._extract_words(sources.Reader(encoding).read([options.dictionary])):
                words |= {word, word[0].upper() + word[1:], word.upper()}
            words |= {word.replace(a, b) for word in words for a, b in ("'’", "’'") if a in word}
        if options.known_words:
            words |= self._extract_words(load_corpus(model, "known_words").read_all())
        return set(filter(set(model.corpus.unwritten).isdisjoint, words))

    def _extract_words(self, blocks: Iterable[str]) -> set[str]:
        """A block may end inside a word. The sentinel keeps the last field, even if it is empty."""
        fields, remainder = set(), ""
        for block in blocks:
            *complete_fields, last_field = (remainder + block + "\1").split()
            remainder = last_field[:-1][-1000:]
            fields.update(complete_fields)
        return set(self.word_regex.findall(" ".join([*fields, remainder])))
