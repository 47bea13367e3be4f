"""`--mask`: regular expressions whose matches a model reads as one placeholder token.

The patterns may come from an untrusted model file, so their size and run time are bounded.
"""

import itertools
import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.io.decoding import MAX_LINE_LENGTH, normalize

if TYPE_CHECKING:  # loading a model must not import the readers
    from charrnn.io.records import Records

PLACEHOLDER = "\ufffc"  # Unicode's object replacement character
MAX_PATTERNS, MAX_LENGTH, MAX_EXPANDED = 32, 1000, 1_000_000
_LINE_TIMEOUT, _TIMEOUT_PER_CHARACTER = 1.0, 2e-6  # seconds
# A job stops once it is _MAX_OVERRUN seconds over a budget of 100 times an ordinary pattern's time.
_BUDGET_PER_CHARACTER, _MAX_OVERRUN = 2e-5, 5.0
_ADVICE = "Train with a mask that backtracks less."

Matches = Sequence[tuple[int, int]]


class MaskTimeoutError(CharrnnError):
    """Matching one line exceeded its timeout."""


@dataclass(unsafe_hash=True)
class Mask:
    patterns: tuple[str, ...] = ()
    _overrun: float = field(default=0.0, compare=False, repr=False)
    _prefetched: dict[str, Matches] = field(default_factory=dict, compare=False, repr=False)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def apply(self, text: str) -> str:
        return replace_matches(text, self.find(text))

    def apply_to_records(
        self, batches: Iterable["Records"], has_items: bool
    ) -> Iterator["Records"]:
        for batch in _align_to_lines(batches) if self and not has_items else batches:
            yield batch._replace(texts=[*map(self.apply, batch.texts)]) if self else batch

    def prefetch(self, texts: Sequence[str]) -> list[str | None]:
        """Caches the matches of one batch for `find`. Returns each text's timeout error or None."""
        self._prefetched.clear()
        errors: list[str | None] = [None] * len(texts)
        for index, text in enumerate(texts):
            try:
                self._prefetched[text] = self.find(text)
            except MaskTimeoutError as error:
                errors[index] = str(error)
        return errors

    def find(self, text: str) -> Matches:
        """Returns the merged spans of the matches, in order. Each line is searched separately."""
        if (cached := self._prefetched.get(text)) is not None:
            return cached
        is_masked, offset = bytearray(len(text)), 0
        for line in text.split("\n") if self.patterns else ():
            for start, end in self._match_line(line):
                is_masked[offset + start : offset + end] = b"\1" * (end - start)
            offset += len(line) + 1
        return [run.span() for run in re.finditer(b"\1+", is_masked)]

    @cached_property
    def _compiled(self) -> list[Any]:
        size = sum(map(_estimate_size, self.patterns))
        if len(self.patterns) > MAX_PATTERNS or size > MAX_EXPANDED:
            raise SettingError(
                f"{format_option_name('mask')} is too large. Give at most {MAX_PATTERNS} patterns"
                f" of {MAX_LENGTH:,} characters, with fewer counted repeats in each."
            )
        return [*map(_compile, self.patterns)]

    def _match_line(self, line: str) -> list[tuple[int, int]]:
        patterns, spans = self._compiled, []
        start_time = time.thread_time()
        deadline = start_time + _LINE_TIMEOUT + _TIMEOUT_PER_CHARACTER * len(line)
        try:
            for pattern in patterns:
                timeout = max(0.0, deadline - time.thread_time())
                spans += [match.span() for match in pattern.finditer(line, timeout=timeout)]
        except (TimeoutError, MemoryError):
            raise MaskTimeoutError(
                f"the mask {pattern.pattern[:60]!r} takes too long on the line that starts"
                f" {line[:30]!r}. {_ADVICE}"
            ) from None
        finally:
            budget = _BUDGET_PER_CHARACTER * (len(line) + 10)
            self._overrun = max(0.0, self._overrun + time.thread_time() - start_time - budget)
            if self._overrun > _MAX_OVERRUN:
                self._overrun = 0.0
                raise CharrnnError(f"the mask takes too long on many lines. {_ADVICE}") from None
        return spans


def replace_matches(text: str, matches: Matches) -> str:
    bounds = [0, *itertools.chain(*matches), len(text)]
    return PLACEHOLDER.join(text[start:stop] for start, stop in itertools.batched(bounds, 2))


def select_unmasked(positions: Sequence[int], matches: Matches) -> Sequence[int]:
    """Of one entry per character, keeps those of the characters that `replace_matches` leaves."""
    kept, offset = list[int](), 0
    for start, end in matches:
        kept += positions[offset : start + 1]
        offset = end
    return [*kept, *positions[offset:]] if matches else positions


def _align_to_lines(batches: Iterable["Records"]) -> Iterator["Records"]:
    """Regroups running text into chunks that split no line of up to `MAX_LINE_LENGTH`."""
    for _, group in itertools.groupby(batches, lambda batch: batch.labels):
        buffer = ""
        for batch in group:
            buffer += batch.texts[0]
            if "\n" in buffer or len(buffer) > MAX_LINE_LENGTH:
                end = buffer.rfind("\n") + 1 or len(buffer)
                yield batch._replace(texts=[buffer[:end]])
                buffer = buffer[end:]
        if buffer:
            yield batch._replace(texts=[buffer])


def _compile(pattern: str) -> Any:
    import regex  # unlike `re`, it supports a timeout

    try:
        if "\n" in pattern:
            raise ValueError("it contains a line end, and a mask applies within a line")
        return regex.compile(normalize(pattern))
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        option = format_option_name("mask")
        raise SettingError(f"{option} {pattern[:60]!r} is not valid: {error}") from None


def _estimate_size(pattern: str) -> float:
    """Bounds the compiled size: `regex` unrolls repeats, and compilation has no timeout."""
    if len(pattern) > MAX_LENGTH:
        return math.inf
    compact = "".join(normalize(pattern).split())
    counts = [int(count) for count in re.findall(r"\{(\d+)", compact)]
    group_counts = [1 + int(count or 1) for count in re.findall(r"\)(?:\{(\d+)|\+)", compact)]
    return len(pattern) * max([1, *counts]) * math.prod(group_counts)
