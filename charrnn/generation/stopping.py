"""Stopping criteria (stop strings and sentence ends), and the chunks of text that they release."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple

from charrnn.data.text_format import CJK_TERMINATORS, TERMINATORS, TextFormat
from charrnn.data.tokenizer import Tokenizer
from charrnn.errors import SettingError, format_option_name

Finish = Literal["length", "stop", "end", "error"]

_CLOSERS = "\"'”’“‘»«›)\\]」』）】》_*"
_OPENERS = "\"'“‘„«»¿¡(\\[_*—–-"
SENTENCE_FINAL_CHARACTERS = frozenset(TERMINATORS + CJK_TERMINATORS + _CLOSERS)
# These patterns are compiled on first use, because every sample imports this module.
SENTENCE_END = (
    rf"[{TERMINATORS}]+(?: [»›])?[{_CLOSERS}]*(?=(?:\s+|--|—)[{_OPENERS}]*([^\s{_OPENERS}]|\s))"
    rf"|[{CJK_TERMINATORS}]+[”’」』）】》]*(?=([^{CJK_TERMINATORS}”’」』）】》]))"
)
_ABBREVIATIONS = (
    "mr|mrs|ms|messrs|dr|prof|st|sr|jr|mt|capt|col|gen|lt|sgt|rev|hon|gov|sen|vs|cf|viz|fig|vol"
    "|pp|ch|mme|mlle|hr|fr|nr|bzw|sra"
)
# A title, an initial other than the word I, letters with periods between them, or a list's number
BEFORE_INNER_PERIOD = (
    rf"(?<![\w'’])(?:(?i:{_ABBREVIATIONS})|[A-HJ-ZА-ЮÀ-Þ]|(?:[^\W\d]\.)+[^\W\d])\Z"
    r"|(?:\A|\n|[.!?] )\s*\d{1,2}\Z"
)
WEAK_END = rf"\.\.|…|[!?].*[{_CLOSERS}]"  # an ellipsis, or the end of a quoted question
LINE_END, WORD_END = re.compile(r"\S(?=[ \t]*\n)"), re.compile(r"\S(?=\s)")
LINE_END_FRACTION, WORD_END_FRACTION = 0.9, 0.95  # of the maximum length, from which each will do
CONTEXT_LENGTH = 40
SENTENCE_LOOKAHEAD = 8
"""The characters after a sentence's end that may be needed to confirm it."""


class SampleChunk(NamedTuple):
    """New text of one sample. A sample's chunks are consecutive and in order."""

    seed: str
    text: str
    finish: Finish | None
    """Why the sample ended, in its last chunk. After "error" it has no text, and `bits` is NaN."""
    bits: float = 0.0
    """The negative log-probability of the sample so far, at temperature 1."""
    label: str | None = None


def join_chunks(chunks: Iterable[SampleChunk]) -> Iterator[SampleChunk]:
    """Joins each sample's chunks into one."""
    parts = []
    for chunk in chunks:
        parts.append(chunk.text)
        if chunk.finish:
            yield chunk._replace(text="".join(parts)) if len(parts) > 1 else chunk
            parts = []


class SentenceSplitter(NamedTuple):
    allows_lowercase: bool = False
    """Whether a sentence can start with a lowercase letter."""

    def find_ends(self, text: str, start: int = 0, is_final: bool = True) -> list[int]:
        """Returns the index after each sentence that ends beyond `start`. Unless `is_final`, an
        end counts only once the characters after it confirm it."""
        text += " A" if is_final else ""
        matches = re.finditer(SENTENCE_END, text)
        return [match.end() for match in matches if match.end() > start and self._is_end(match)]

    def _is_end(self, match: re.Match[str]) -> bool:
        next_character = match[1] or ""
        before = match.string[max(0, match.start() - 12) : match.start()]
        if before.endswith("No") and next_character.isdigit():
            return False
        if next_character.islower() and (not self.allows_lowercase or re.match(WEAK_END, match[0])):
            return False
        return match[0].rstrip("\"'”’") != "." or not re.search(BEFORE_INNER_PERIOD, before)

    def has_sentence_count(self, text: str, count: int, seed: str) -> bool:
        """Returns whether `text` completes exactly `count` sentences after `seed`."""
        full_text = seed + text.rstrip()
        ends = self.find_ends(full_text, len(seed))
        return len(ends) == count and ends[-1] == len(full_text) and self.is_valid_start(text, seed)

    def is_valid_start(self, text: str, seed: str) -> bool:
        """With no seed, `text` must start with a digit, or a letter in the corpus's casing."""
        first = text.lstrip(_OPENERS + " \n")[:1]
        if not first or seed.strip():
            return True
        return first.isalnum() and (self.allows_lowercase or not first.islower())


def get_sentence_prompt(tokenizer: Tokenizer) -> str:
    """Returns the hidden prompt after which a model starts a new sentence."""
    marks = [x for x in "。." + TERMINATORS + CJK_TERMINATORS if not tokenizer.find_missing(x)]
    if not marks:
        option = format_option_name("sentences")
        raise SettingError(f"{option} cannot apply: the vocabulary has no sentence terminator")
    mark = next((mark for mark in marks if mark in "։।።۔။។"), marks[0])
    if tokenizer.words or mark in CJK_TERMINATORS or " " not in tokenizer.characters:
        return mark
    return mark + " "


class Ending(NamedTuple):
    """Ends a sample of no given length at the first end of a sentence, or else of a line, after
    `min_length` at which no pair is open. Near `max_length`, any line end or space will do."""

    text_format: TextFormat
    tokenizer: Tokenizer
    min_length: int

    @property
    def max_length(self) -> int:
        return 2 * self.min_length

    def find_end(self, seed: str, text: str, start: int) -> int | None:
        """Returns an index in the new `text`, of which the first `start` characters are final."""
        if (length := self.tokenizer.count(text)) < self.min_length:
            return None
        offset = max(0, start - CONTEXT_LENGTH)
        ends = [match.end() for match in LINE_END.finditer(text, offset)]
        fallbacks = ends if length >= LINE_END_FRACTION * self.max_length else []
        if length >= WORD_END_FRACTION * self.max_length:
            fallbacks = [match.end() for match in WORD_END.finditer(text, offset)]
        if self.text_format.has_sentences:
            splitter = SentenceSplitter(allows_lowercase=True)
            ends = [offset + end for end in splitter.find_ends(text[offset:], is_final=False)]
        for end in ends + fallbacks:
            is_long_enough = end >= start and self.tokenizer.count(text[:end]) >= self.min_length
            if is_long_enough and (
                end in fallbacks or not self.text_format.scan(seed + text[:end])[0]
            ):
                return end
        return None


@dataclass(slots=True)
class Hypothesis:
    """A sample in progress. It buffers text that a stop or a sentence's end may yet cut off."""

    seed: str
    label: str | None
    stop_strings: list[str]
    remaining_sentences: int | None
    splitter: SentenceSplitter
    ending: Ending | None
    popped_text: str = ""  # kept only for `ending`
    final_text: str = ""
    nll: float = 0.0
    buffer: str = ""
    buffer_nlls: tuple[float, ...] = ()
    finish: Finish | None = None

    def copy(self) -> "Hypothesis":
        return Hypothesis(*_get_fields(self))

    def extend(self, new_text: str, nlls: list[float], finish: Finish | None) -> None:
        """`nlls` has an entry for each character, and one more for the end of an item or match."""
        if self.finish:
            return
        if not (self.stop_strings or self.remaining_sentences or self.ending):
            self.final_text += new_text
            self.nll, self.finish = self.nll + sum(nlls), finish
            return
        text, text_nlls = self.buffer + new_text, (*self.buffer_nlls, *nlls)
        starts = [(text.find(stop), stop) for stop in self.stop_strings]
        cuts: list[tuple[int, int, Finish]]  # where it is complete, where it cuts, and its reason
        cuts = [(start + len(stop), start, "stop") for start, stop in starts if start >= 0]
        final_length = len(text) + 1 - max(map(len, self.stop_strings), default=1)
        if count := self.remaining_sentences:
            ends = self._find_sentence_ends(text, is_final=finish == "end")
            cuts += [(end, end, "stop") for end in ends[count - 1 : count]]
        prefix = self.popped_text + self.final_text
        if self.ending and (end := self.ending.find_end(self.seed, prefix + text, len(prefix))):
            cuts.append((end - len(prefix), end - len(prefix), "length"))
        if count or (self.ending and len(prefix + text) >= self.ending.min_length):
            final_length = min(final_length, len(text) - SENTENCE_LOOKAHEAD)
        if cuts:  # the one that was completed first
            _, cut, self.finish = min(cuts)
        elif finish:
            cut, self.finish = len(text_nlls), finish
        else:
            cut = max(0, final_length)
            if count:
                self.remaining_sentences = count - sum(end <= cut for end in ends)
        self.final_text, self.buffer = self.final_text + text[:cut], text[cut:]
        self.nll, self.buffer_nlls = self.nll + sum(text_nlls[:cut]), text_nlls[cut:]

    def has_valid_start(self) -> bool:
        return self.splitter.is_valid_start(self.final_text + self.buffer, self.seed)

    def count_missing_sentences(self) -> int:
        """Returns how many more sentences it would need if the text ended here."""
        return (self.remaining_sentences or 0) - len(self._find_sentence_ends(self.buffer, True))

    def _find_sentence_ends(self, text: str, is_final: bool) -> list[int]:
        context = (self.seed + self.final_text[-CONTEXT_LENGTH:])[-CONTEXT_LENGTH:]
        ends = self.splitter.find_ends(context + text, len(context), is_final)
        return [end - len(context) for end in ends]

    def pop_chunk(self) -> SampleChunk:
        """Removes and returns the final text. Sentences are returned only when the last ends."""
        text = ""
        if self.finish or not self.remaining_sentences:
            text, self.final_text = self.final_text, ""
            self.popped_text += text if self.ending else ""
        if self.remaining_sentences and not self.seed:
            text = text.lstrip()
        return SampleChunk(self.seed, text, self.finish, self.nll / math.log(2), self.label)


_get_fields = attrgetter(*Hypothesis.__dataclass_fields__)  # several times as fast as `copy.copy`
