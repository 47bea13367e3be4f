"""A run's encoded copy of its text, and the metadata that a model file stores about it."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

import msgspec
import numpy as np
import xxhash

from charrnn.data import spans
from charrnn.data.fingerprint import Fingerprint
from charrnn.data.text_format import TextFormat
from charrnn.data.token_sequence import LABEL_DTYPE, TokenSequence, map_text
from charrnn.data.tokenizer import Ids, Tokenizer, to_code_points
from charrnn.errors import CharrnnError, format_option_name
from charrnn.io import pairs
from charrnn.io.ownership import INFO_FILE

# "train", "valid" and "repeats" (removed duplicates) hold character ids. "words" is the training
# split as word ids, and "skipped" has the spans of the training split that the loss ignores.
Part = Literal["train", "valid", "repeats", "words", "skipped"]
_SUFFIXES = (".bin", "-labels.bin")
FILE_NAMES = (INFO_FILE, *(part + suffix for part in get_args(Part) for suffix in _SUFFIXES))
SPAN_DTYPE = np.dtype("<i8")
_CHUNK_SIZE = 1 << 20
_EXCERPT_COUNT, _EXCERPT_LENGTH = 8, 1 << 15


class CorpusInfo(msgspec.Struct, frozen=True):
    """The field names are stored keys."""

    train_characters: int
    valid_characters: int
    sha256: str
    valid_sha256: str | None = None  # set if the validation split came from a separate file
    valid_blocks: tuple[tuple[int, int], ...] = ()  # spans; if none, validation text comes last
    split_seed: int = 0  # selects the validation items
    checksums: dict[str, str] = {}  # XXH3, by file name
    labels: tuple[str, ...] = ()
    label_counts: tuple[int, ...] = ()  # of items, or of characters in running text
    train_words: int | None = None
    longest_item: int | None = None
    items: int | None = None  # excludes removed duplicates and the items of a validation file
    repeated_characters: int = 0  # in removed duplicates
    fine_tuned: bool = False  # whether the user has also trained the model on other text
    base: str | None = None  # the name of the pretrained model
    unwritten: str = ""  # characters that only init_from="auto" brought; sampling suppresses them
    source_characters: str = ""  # for pairs, those that occur in a source
    target_words: tuple[str, ...] = ()  # for pairs, words that are single tokens, such as phones
    pair_steps: tuple[float, float] = (0.0, 0.0)  # mean encoder and decoder steps per pair
    base_items: bool = False  # whether an earlier training text was a list of items
    fingerprints: tuple[Fingerprint, ...] = ()  # of each training text, with this one last
    earlier_reader: bool = False  # see migrations.may_read_differently
    text_format: TextFormat | None = None  # absent from formats 1 to 3

    def __post_init__(self) -> None:
        size = self.train_characters + self.valid_characters
        bounds = [0, *itertools.chain.from_iterable(self.valid_blocks), size]
        if bounds != sorted(bounds):
            raise ValueError(f"valid_blocks must be ascending spans between 0 and {size}")

    @property
    def train_tokens(self) -> int:
        return self.train_words or self.train_characters

    @property
    def mean_item(self) -> float:
        """The mean number of tokens in an item, including EOS, or 0 for running text."""
        character_count = self.train_characters + self.valid_characters
        token_count = character_count * self.train_tokens / max(1, self.train_characters)
        return token_count / self.items if self.items else 0.0

    @property
    def validation_key(self) -> tuple[object, ...]:
        """Equal for models with the same validation split, whose losses are comparable."""
        return self.valid_sha256 or self.sha256, self.valid_characters, self.valid_blocks


class Passage(NamedTuple):
    """Text to score after reading `context`. Without a context, it continues the previous one."""

    text: str
    context: str = ""
    labels: Ids | None = None  # one label id per item, or a single one for running text


@dataclass(frozen=True)
class Corpus:
    directory: Path
    tokenizer: Tokenizer
    info: CorpusInfo

    @property
    def training_part(self) -> Part:
        return "words" if self.tokenizer.words else "train"

    def replace_info(self, **changes: Any) -> Self:
        return replace(self, info=msgspec.structs.replace(self.info, **changes))

    def get_path(self, part: Part) -> Path:
        return self.list_paths(part)[0]

    def list_paths(self, part: Part) -> list[Path]:
        """Returns the file of token ids, and that of label ids if the corpus has labels."""
        suffixes = _SUFFIXES if self.info.labels else _SUFFIXES[:1]
        return [self.directory / (part + suffix) for suffix in suffixes]

    def is_present(self) -> bool:
        """Whether `directory` holds the corpus that `info` describes."""
        try:
            stored = msgspec.json.decode((self.directory / INFO_FILE).read_bytes(), type=CorpusInfo)
        except (OSError, msgspec.DecodeError):
            return False
        keys = ("sha256", "valid_sha256", "train_characters", "valid_characters", "checksums")
        return all(getattr(stored, key) == getattr(self.info, key) for key in keys)

    def verify(self, *parts: Part) -> None:
        for path in itertools.chain.from_iterable(map(self.list_paths, parts)):
            if not self.is_intact(path):
                raise CharrnnError(
                    f"{path} is missing or damaged. Restore it, or start a new run with"
                    f" {format_option_name('init_from')}."
                )

    def is_intact(self, path: Path) -> bool:
        expected = self.info.checksums.get(path.name)
        return expected is None or (path.is_file() and compute_checksum(path) == expected)

    def map_part(self, part: Part) -> TokenSequence:
        """Returns a memory map, which is valid until `close_maps` is called."""
        tokenizer = self.tokenizer if part == "words" else self.tokenizer.alphabet
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("rb")) for path in self.list_paths(part)]
            text = map_text(self.directory, files, tokenizer)
        if self.info.source_characters:
            text.pair_delimiter = tokenizer.index(pairs.DELIMITER)
        return text

    def read_skipped_spans(self) -> spans.Spans:
        path = self.get_path("skipped")
        return np.frombuffer(path.read_bytes() if path.exists() else b"", SPAN_DTYPE).reshape(-1, 2)

    def read_chunks(self, part: Part, start: int = 0, stop: int | None = None) -> Iterator[str]:
        path, alphabet = self.get_path(part), self.tokenizer.alphabet
        size = path.stat().st_size // alphabet.dtype.itemsize
        stop = size if stop is None else min(size, stop)
        for position in range(start, stop, _CHUNK_SIZE):
            count, offset = min(_CHUNK_SIZE, stop - position), position * alphabet.dtype.itemsize
            yield alphabet.decode(np.fromfile(path, alphabet.dtype, count, offset=offset))

    def measure_format(self) -> TextFormat:
        """Measures evenly spaced excerpts of the training split, or all of a small one."""
        size, tokenizer = self.info.train_characters, self.tokenizer
        stride, text = max(_EXCERPT_LENGTH, -(-size // _EXCERPT_COUNT)), ""
        for start in range(0, size, stride):
            excerpt = "".join(self.read_chunks("train", start, start + _EXCERPT_LENGTH))
            if stride > _EXCERPT_LENGTH:  # drop the partial lines or items at both ends
                first, last = excerpt.find(tokenizer.bos_token), excerpt.rfind(tokenizer.bos_token)
                excerpt = excerpt[first + 1 : last + 1] or excerpt
            text += excerpt
        return TextFormat.measure(text, tokenizer.eos_token)

    def read_all(self) -> Iterator[str]:
        """Yields both splits in their original order, and then the removed duplicates."""
        valid_spans = [block[1:] for block in self._locate_blocks()]
        last_span = (0, 0) if valid_spans else (0, self.info.valid_characters)
        for chunks, span in zip(self.read_train_segments(), [*valid_spans, last_span], strict=True):
            yield from chunks
            yield from self.read_chunks("valid", *span)
        if self.info.repeated_characters:
            self.verify("repeats")
            yield from self.read_chunks("repeats")

    def read_train_segments(self) -> Iterator[Iterator[str]]:
        """Yields the chunks of each stretch of training text between validation blocks."""
        bounds = [0, *(block[0] for block in self._locate_blocks()), self.info.train_characters]
        for start, stop in itertools.pairwise(bounds):
            yield self.read_chunks("train", start, stop)

    def read_validation(self, context: int, limit: int | None = None) -> Iterator[Passage]:
        """Yields about `limit` characters. Each block has its `context` preceding characters."""
        blocks, size = self._locate_blocks(), self.info.valid_characters
        limit = min(size, limit or size)
        if not (blocks and size):
            yield from self._read_passages(0, limit, "")
            return
        block_count = max(1, int(len(blocks) * (limit / size)))
        for step in range(block_count):  # evenly spaced
            index = (2 * step + 1) * len(blocks) // (2 * block_count)
            train_position, start, stop = blocks[index]
            prefix_start = max(train_position - context, blocks[index - 1][0] if index else 0)
            prefix = "".join(self.read_chunks("train", prefix_start, train_position))
            stop = min(stop, start + limit)
            yield from self._read_passages(start, stop, prefix or self.tokenizer.bos_token)

    def _read_passages(self, start: int, stop: int, context: str) -> Iterator[Passage]:
        """Items stay whole, and running text is split where its label changes."""
        eos_token, chunks = self.tokenizer.eos_token, self.read_chunks("valid", start, stop)
        blocks = ["".join(chunks)] if context else self.tokenizer.split_blocks(chunks, _CHUNK_SIZE)
        for block in blocks:
            labels = None
            if self.info.labels:
                path, offset = self.list_paths("valid")[1], start * LABEL_DTYPE.itemsize
                labels = np.fromfile(path, LABEL_DTYPE, len(block), offset=offset).astype(np.int64)
            if eos_token:
                # Drop an item that `stop` cuts, but truncate it if it is the only one.
                if start and eos_token not in block:
                    return
                block = block[: block.rfind(eos_token) + 1] or block[:-1] + eos_token
                is_eos = to_code_points(block) == ord(eos_token)
                yield Passage(block, "", None if labels is None else labels[: len(block)][is_eos])
            elif labels is None:
                yield Passage(block, context)
            else:
                bounds = [0, *(np.flatnonzero(np.diff(labels)) + 1).tolist(), len(block)]
                for first, last in itertools.pairwise(bounds):
                    yield Passage(block[first:last], context, labels[first : first + 1])
                    context = self.tokenizer.bos_token if context else ""
            start += len(block)

    def _locate_blocks(self) -> list[tuple[int, int, int]]:
        """Returns each validation block's position in "train", and its span in "valid"."""
        blocks, valid_start = [], 0
        for start, stop in self.info.valid_blocks:
            blocks.append((start - valid_start, valid_start, valid_start + stop - start))
            valid_start += stop - start
        return blocks


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
