"""Merges the spellings of a label, and assigns label ids."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence

from charrnn.errors import CharrnnError, SettingError, format_option_name

MAX_LABELS = 2000
_MAX_SPELLINGS = 8 * MAX_LABELS
_MIN_ITEMS_TO_DETECT_IDS = 10
_MAX_LOGGED = 5
_INTEGER = re.compile(r"\+?(-?\d+)(?:\.0+)?")

log = logging.getLogger(__name__)


def normalize_label(label: str) -> str:
    """Equal for `Italian` and `italian`, and for `1` and `1.0`. A single letter keeps its case."""
    if integer := _INTEGER.fullmatch(label):
        return integer[1]
    return label.lower() if sum(map(str.isalpha, label)) > 1 else label


def find_label(label: str, known: Sequence[str]) -> str | None:
    """Returns `label` if it is in `known`, or else its only case-insensitive match there."""
    if label in known:
        return label
    expected = normalize_label(label).casefold()
    matches = [name for name in known if normalize_label(name).casefold() == expected]
    return matches[0] if len(matches) == 1 else None


def check_spelling_count(spellings: Collection[str]) -> None:
    """Runs while the corpus is read, so that a column of IDs fails early."""
    if len(spellings) > _MAX_SPELLINGS:
        raise _make_id_error(spellings)


def assign_ids(
    counts: Mapping[str, int],
    valid_counts: Mapping[str, int] | None,
    base_labels: Sequence[str],
    exact: bool,
) -> tuple[tuple[str, ...], list[int], list[int]]:
    """Returns the labels, and the ids of the keys of `counts` and of `valid_counts`.

    Ids start at 1. `base_labels` keep theirs, and new labels follow in alphabetical order.
    `valid_counts` is None without a validation file. With `exact`, no spellings are merged.
    """
    if base_labels and not counts:
        raise SettingError(
            "the model to fine-tune has labels, so this text needs them too. Add"
            f" {format_option_name('label_column')} or {format_option_name('label_by')}."
        )
    names = [*counts] if exact else _merge_spellings(counts, base_labels)
    labels = tuple(dict.fromkeys([*base_labels, *sorted(names)]))
    item_count = sum(counts.values())
    if len(labels) > MAX_LABELS or _MIN_ITEMS_TO_DETECT_IDS <= item_count < 2 * len({*names}):
        raise _make_id_error(labels)
    if counts and valid_counts is not None and not valid_counts:
        raise SettingError(
            f"the items have labels, so those of {format_option_name('valid')} need them too."
        )
    valid_names = _merge_spellings(valid_counts or {}, [*base_labels, *names])
    if unknown := {*valid_names}.difference(labels):
        raise CharrnnError(f"the validation label {min(unknown)!r} does not occur in the corpus.")
    ids = {label: index for index, label in enumerate(labels, 1)}
    return labels, [ids[name] for name in names], [ids[name] for name in valid_names]


def _make_id_error(labels: Collection[str]) -> CharrnnError:
    return CharrnnError(
        f"there are {len(labels):,} different labels, such as {max(labels)[:40]!r}; expected at"
        f" most {MAX_LABELS:,}, with several items each. A label is a category, not an ID."
    )


def _merge_spellings(counts: Mapping[str, int], known: Sequence[str]) -> list[str]:
    """Maps each key of `counts` to its spelling in `known`, or else to its most frequent one."""
    canonical = {normalize_label(label): label for label in reversed(known)}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        canonical.setdefault(normalize_label(label), label)
    exact = set(known)
    names = [label if label in exact else canonical[normalize_label(label)] for label in counts]
    changes = [f"{old!r} as {new!r}" for old, new in zip(counts, names, strict=True) if old != new]
    if len(changes) > _MAX_LOGGED:
        changes[_MAX_LOGGED:] = [f"and {len(changes) - _MAX_LOGGED:,} more"]
    if changes:
        log.info("merged spellings of labels: reading %s", ", ".join(changes))
    return names
