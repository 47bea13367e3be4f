"""The options of `sample`."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta

from charrnn.config import InferencePrecision, Option
from charrnn.errors import SettingError, format_option_name
from charrnn.io import decoding

_MAX_BEST_COUNT = 10_000
_MIN_TEMPERATURE = 1e-6  # with float32 logits, a lower one is the same as 0
Length = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Count = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Temperature = Annotated[float, Meta(ge=0, le=1e6)]
MinP = Annotated[float, Meta(ge=0, le=1)]
TopP = Annotated[float, Meta(gt=0, le=1)]
ParticleCount = Annotated[int, Meta(ge=1, le=256)]
RngSeed = Annotated[int, Meta(ge=0)]
_limit = partial(Option, group="Constraints")
_draw = partial(Option, group="Drawing")


class SampleOptions(msgspec.Struct, frozen=True, kw_only=True):
    length: Annotated[
        Length | None, Option("New characters, or the most in an item.", "N", short="-l")
    ] = None
    count: Annotated[Count, Option("Samples for each seed.", "N", short="-n")] = 1
    stop: Annotated[str | Sequence[str], Option("End before this. Repeatable.", "TEXT")] = ()
    label: Annotated[str | None, Option("Write as this label.", "NAME")] = None
    match: Annotated[str | None, _limit("The result matches this pattern in full.", "REGEX")] = None
    min_length: Annotated[Length, _limit("The fewest new characters in an item.", "N")] = 0
    sentences: Annotated[Count | None, _limit("Write this many whole sentences.", "N")] = None
    known_words: Annotated[bool, _limit("Use only words of the corpus.")] = False
    dictionary: Annotated[str | None, _limit("Use only words of this list.", "FILE")] = None
    novel: Annotated[bool, _limit("Repeat no item or long passage of the corpus.")] = False
    best: Annotated[bool, _draw("Find the likeliest results instead of drawing.")] = False
    temperature: Annotated[
        Temperature | None, _draw("0 is greedy, and 1 follows the model.", "T", short="-t")
    ] = None
    particles: Annotated[
        ParticleCount | None, _draw("Continuations kept while drawing. 1 is plain sampling.", "N")
    ] = None
    top_k: Annotated[Count | None, _draw("Keep the K likeliest characters.", "K")] = None
    top_p: Annotated[TopP | None, _draw("Keep the likeliest that add up to P.", "P")] = None
    min_p: Annotated[MinP | None, _draw("Drop those under P times the likeliest.", "P")] = None
    allow_loops: Annotated[bool, _draw("Turn off the loop guard.")] = False
    rng_seed: Annotated[RngSeed | None, _draw("The same number gives the same text.", "N")] = None
    device: str = "auto"
    precision: InferencePrecision = "auto"

    def __post_init__(self) -> None:
        if self.length is not None and self.min_length > self.length:
            raise SettingError(
                f"{format_option_name('min_length')} must be at most"
                f" {format_option_name('length')} ({self.length:,}), not {self.min_length:,}"
            )
        if self.best and self.count > _MAX_BEST_COUNT:
            raise SettingError(
                f"{format_option_name('count')} must be at most {_MAX_BEST_COUNT:,} with"
                f" {format_option_name('best')}, not {self.count:,}"
            )
        if (self.best or self.greedy) and (self.particles or 1) > 1:
            raise SettingError(
                f"{format_option_name('particles')} is {self.particles}; expected 1 with"
                f" {format_option_name('best')} or a {format_option_name('temperature')} of 0"
            )
        if not all(self.stop_strings):
            raise SettingError(f"{format_option_name('stop')} must not be an empty string")

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [decoding.normalize(stop) for stop in stops]

    @property
    def greedy(self) -> bool:
        return self.temperature is not None and self.temperature < _MIN_TEMPERATURE

    @property
    def has_filters(self) -> bool:
        return bool(self.top_k or self.top_p or self.min_p)


def unescape_texts(texts: list[str], alphabet: str) -> list[str]:
    """Decodes `\\n` and `\\t`, unless the model's `alphabet` contains a backslash."""
    if "\\" in alphabet:
        return texts
    return [text.replace("\\n", "\n").replace("\\t", "\t") for text in texts]
