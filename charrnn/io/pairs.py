"""A pair is an item that holds a source, a tab and a target."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from charrnn.errors import CharrnnError, SettingError
from charrnn.io import decoding

DELIMITER = "\t"
MAX_LENGTH = 1000  # of a source or a target; attention takes time in the product of their lengths


def join(source: str, target: str) -> str:
    return normalize_side(source) + DELIMITER + normalize_side(target)


def join_sources(cells: Iterable[str]) -> str:
    """Joins with a space, which is also how a tab in a line for `translate` is read."""
    return " ".join(filter(None, map(normalize_side, cells)))


def normalize_side(value: str) -> str:
    return decoding.trim(value.replace(DELIMITER, " "))


def split(pair: str) -> tuple[str, str]:
    source, _, target = pair.partition(DELIMITER)
    return source, target


def is_complete(pair: str) -> bool:
    return all(split(pair))


def find_error(pair: str) -> str | None:
    """A blank line is not an error."""
    source, target = split(pair)
    if (DELIMITER not in pair and pair.strip()) or DELIMITER in target.strip():
        return f"{pair[:20]!r} is not a source and a target with one tab between them."
    return find_length_error(source) or find_length_error(target)


def find_length_error(side: str) -> str | None:
    """Measures the normalised text, since NFC expands some characters."""
    if len(side := decoding.normalize_line(side).strip()) <= MAX_LENGTH:
        return None
    return (
        f"the text that starts {side[:20]!r} has {len(side):,} characters, and a source or a target"
        f" may have {MAX_LENGTH:,}. Split it into sentences."
    )


def validate_pairs(pairs: Iterable[str]) -> Iterator[str]:
    for pair in pairs:
        if error := find_error(pair):
            raise CharrnnError(error)
        yield pair


def iterate_rows(values: Any) -> Any:
    """Iterating over a dictionary or a DataFrame directly would give only its keys."""
    if isinstance(values, dict):
        return values.items()
    if getattr(values, "ndim", 1) != 2:
        return values
    return [*(values.itertuples(False, None) if hasattr(values, "itertuples") else values)]


def from_python(pair: Any, name: str) -> str:
    if not isinstance(pair, Collection) and not decoding.from_python(pair, name):  # a missing value
        return DELIMITER
    if isinstance(pair, str | dict) or not isinstance(pair, Collection) or len(pair) != 2:
        raise SettingError(f"bad pairs: expected (source, target), got {str(pair)[:40]!r}")
    return join(*(decoding.normalize(decoding.from_python(side, name)) for side in pair))
