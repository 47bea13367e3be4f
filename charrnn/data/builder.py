"""Reads the sources of a run once, and writes the encoded corpus."""

import collections
import hashlib
import logging
import math
import os
import pickle
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import msgspec
import numpy as np

from charrnn.config import Config
from charrnn.data import dedup, labels, spans, split, vocabulary
from charrnn.data.corpus import SPAN_DTYPE, Corpus, CorpusInfo, Part, compute_checksum
from charrnn.data.fingerprint import Fingerprint
from charrnn.data.random_strings import find_random_strings
from charrnn.data.token_sequence import LABEL_DTYPE, Chunk, TokenSequence, map_text
from charrnn.data.tokenizer import CODE_POINTS, ITEM_END, Tokenizer, to_code_points
from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.io import pairs
from charrnn.io.atomic import write_atomically
from charrnn.io.ownership import INFO_FILE
from charrnn.io.records import Records

# In a list of names, the mean line has at most this many characters, spaces and punctuation marks.
_LIST_LINE_LENGTH, _LIST_SPACES, _LIST_PUNCTUATION = 25, 2.0, 0.3
_MIN_LIST_LINES = 50
_MIN_SPACE_FRACTION = 0.04  # scripts with spaces have one in every five to ten characters
_MIN_SENTENCE_LENGTH = 20  # shorter items are rare strings by nature, so only keys are skipped

log = logging.getLogger(__name__)


class BaseCorpus(NamedTuple):
    """The corpus of the pretrained model, and the settings that determined its split."""

    tokenizer: Tokenizer
    info: CorpusInfo
    valid_fraction: float
    keep_repeats: bool

    def can_reuse_split(self, corpus: Corpus, config: Config, settings: Container[str]) -> bool:
        keys = [key for key in ("valid_fraction", "keep_repeats") if key in settings]
        return (
            self.info.sha256 == corpus.info.sha256
            and self.tokenizer.has_items == corpus.tokenizer.has_items
            and not (config.valid and self.valid_fraction)
            and all(getattr(config, key) == getattr(self, key) for key in keys)
        )


class BuildResult(NamedTuple):
    corpus: Corpus
    config: Config  # with min_count, valid_fraction and keep_repeats as they were applied
    learned_fraction: float  # of the text, that the pretrained model was trained on


def build_corpus(
    directory: Path,
    batches: Iterable[Records],
    valid_batches: Iterable[Records],
    has_items: bool,
    config: Config,
    base: BaseCorpus | None,
    user_settings: Container[str],
    exact_labels: bool,
) -> BuildResult:
    """With `exact_labels`, different spellings of a label stay different labels."""
    # 1. Read the sources, fit the alphabet and the labels, and encode the text.
    user_min_count = config.min_count if "min_count" in user_settings else None
    with TemporaryFile(dir=directory) as file, TemporaryFile(dir=directory) as valid_file:
        # The validation file is first, so that the reader drops a duplicate of it from the corpus.
        valid = _Spool(valid_file, valid_batches, config, has_items)
        raw = _Spool(file, batches, config, has_items)
        _check_sources(raw, valid, config, user_settings)
        alphabet_min_count = None if config.words else user_min_count
        alphabet, min_count = vocabulary.fit_alphabet(
            raw.counts, raw.eos_token, base and base.tokenizer, alphabet_min_count
        )
        if config.has_pairs and not alphabet.index(pairs.DELIMITER):
            raise CharrnnError(
                f"there are fewer pairs than {format_option_name('min_count')} {min_count}."
            )
        base_labels = base.info.labels if base else ()
        label_names, label_ids, valid_label_ids = labels.assign_ids(
            raw.label_counts, valid.label_counts if valid.size else None, base_labels, exact_labels
        )
        longest_item = raw.longest_item if has_items else None
        info = CorpusInfo(0, valid.size, raw.sha256, labels=label_names, longest_item=longest_item)
        corpus = Corpus(directory, alphabet, info)
        if config.valid:
            _write_part(corpus, "valid", valid.encode(alphabet, valid_label_ids))
            corpus = corpus.replace_info(valid_sha256=valid.sha256)
        text = _map_temporary_copy(corpus, raw.encode(alphabet, label_ids))
    if config.has_pairs:
        text.pair_delimiter = alphabet.index(pairs.DELIMITER)

    # 2. Remove duplicates, and write the training and validation splits.
    corpus, config, learned_fraction = _write_splits(corpus, text, config, base, user_settings)
    del text
    _check_size(corpus.info.train_characters, "characters", config)

    # 3. Derive the rest from the training split.
    if config.has_pairs:
        corpus = vocabulary.fit_pairs(corpus, base and base.info)
    skipped = _find_skipped_spans(corpus, config)
    if config.words:
        # A model file lists its words verbatim, so they must not include keys.
        kept = corpus.map_part("train").gather(spans.complement(skipped, corpus.info.train_tokens))
        blocks = alphabet.split_blocks((alphabet.decode(ids) for ids, _ in kept), spans.CHUNK_SIZE)
        base_words = (base.tokenizer.words if base else None) or ()
        tokenizer, min_count = vocabulary.fit_words(alphabet, base_words, blocks, user_min_count)
        corpus = replace(corpus, tokenizer=tokenizer)
        word_count = _write_part(corpus, "words", _encode_words(corpus))
        corpus = corpus.replace_info(train_words=word_count)
        _check_size(word_count, "words", config)
    elif len(skipped):
        _write_part(corpus, "skipped", [(skipped.astype(SPAN_DTYPE), None)])
    if base:
        is_new_text = base.info.sha256 != raw.sha256
        corpus = corpus.replace_info(
            fine_tuned=base.info.fine_tuned or is_new_text,
            base_items=base.info.base_items or (base.tokenizer.has_items and is_new_text),
        )
    fingerprint = Fingerprint.from_text(corpus.map_part("train"), corpus.read_skipped_spans())
    corpus = corpus.replace_info(
        fingerprints=(*corpus.info.fingerprints, fingerprint),
        text_format=corpus.measure_format(),
        checksums={path.name: compute_checksum(path) for path in sorted(directory.glob("*.bin"))},
    )
    with write_atomically(directory / INFO_FILE) as info_file:
        info_file.write(msgspec.json.encode(corpus.info))
    config = msgspec.structs.replace(config, min_count=min_count)
    return BuildResult(corpus, config, learned_fraction)


def compute_sha256(batches: Iterable[Records], config: Config, has_items: bool) -> str:
    """Returns the `CorpusInfo.sha256` that `batches` would have."""
    with Path(os.devnull).open("wb") as file:
        return _Spool(file, batches, config, has_items).sha256


class _Spool:
    """Counts and hashes `batches`, and buffers them in `file` until the alphabet is known."""

    def __init__(
        self, file: IO[bytes], batches: Iterable[Records], config: Config, has_items: bool
    ) -> None:
        self.file = file
        self.eos_token = "\n" if config.lines else ITEM_END if has_items else None
        self.counts = np.zeros(CODE_POINTS, np.int64)
        self.label_counts = collections.Counter[str]()  # of items, or characters in running text
        self.longest_item = self.batch_count = 0
        digest, label_digest = hashlib.sha256(), hashlib.sha256()
        label_indices: dict[str, int] = {}
        for texts, names in batches:
            text = self.eos_token.join(texts) + self.eos_token if self.eos_token else texts[0]
            counts = np.bincount(to_code_points(text))
            self.counts[: len(counts)] += counts
            self.longest_item = max(self.longest_item, *map(len, texts))
            digest.update(text.encode(errors="surrogatepass"))
            token_labels = None
            if names is not None:
                indices = [label_indices.setdefault(name, len(label_indices)) for name in names]
                labels.check_spelling_count(label_indices)
                self.label_counts.update(names if self.eos_token else {names[0]: len(text)})
                lengths = [len(item) + 1 for item in texts] if self.eos_token else [len(text)]
                token_labels = np.array(indices, LABEL_DTYPE).repeat(lengths)
                label_digest.update(token_labels.data)
            pickle.dump((text, token_labels), file)
            self.batch_count += 1
        if label_indices:
            digest.update(label_digest.digest() + "\0".join(label_indices).encode())
        self.sha256 = digest.hexdigest()
        self.size = int(self.counts.sum())

    def encode(self, alphabet: Tokenizer, label_ids: list[int]) -> Iterator[Chunk]:
        """`label_ids` has an id for each key of `label_counts`."""
        self.file.seek(0)
        id_table = np.array(label_ids, LABEL_DTYPE)
        for _ in range(self.batch_count):
            text, token_labels = pickle.load(self.file)
            if self.eos_token and self.eos_token != alphabet.bos_token:
                text = text.replace(alphabet.bos_token, " ")
                text = text.replace(self.eos_token, alphabet.bos_token)
            yield alphabet.encode(text), id_table.take(token_labels) if label_ids else None


def _write_splits(
    corpus: Corpus,
    text: TokenSequence,
    config: Config,
    base: BaseCorpus | None,
    user_settings: Container[str],
) -> BuildResult:
    """Divides `text` among the parts "train", "valid" and "repeats"."""
    # On the pretrained model's text, any other split would validate on text that it has learned.
    reused = base if base and base.can_reuse_split(corpus, config, user_settings) else None
    keep_repeats = reused.keep_repeats if reused else config.keep_repeats
    repeated_size, train_only = 0, spans.from_bounds()
    if not (text.has_items or keep_repeats):
        copies, train_only = dedup.find_copies(text, corpus.tokenizer)
        if len(copies):
            repeated_size = _write_part(corpus, "repeats", text.gather(copies))
            _warn_of_copies(repeated_size, len(text), "characters")
            text = _map_temporary_copy(corpus, text.gather(spans.complement(copies, len(text))))
    if reused and not text.has_items and reused.info.repeated_characters != repeated_size:
        reused = None  # its valid_blocks are positions in a different text

    fraction, seed = config.valid_fraction, config.rng_seed
    fingerprints = base.info.fingerprints if base else ()
    if reused:
        fraction, seed = reused.valid_fraction, reused.info.split_seed
        fingerprints = fingerprints[:-1]
    elif config.valid:
        fraction = 0.0
    elif "valid_fraction" not in user_settings:
        fraction = split.fit_fraction(len(text), config.has_pairs)
    if text.has_items:
        result = split.split_items(text, fraction, fingerprints, seed, keep_repeats)
        item_count = len(result.train) + len(result.valid)
        corpus = corpus.replace_info(items=item_count)
        if len(result.repeats):
            repeated_size = _write_part(corpus, "repeats", text.gather(result.repeats))
            _warn_of_copies(len(result.repeats), len(result.repeats) + item_count, "items")
    elif reused:
        result = split.restore_blocks(reused.info, fraction, len(text))
    else:
        result = split.split_blocks(text, fraction, fingerprints, train_only)

    valid_size = corpus.info.valid_characters
    if not config.valid:
        valid_size = _write_part(corpus, "valid", text.gather(result.valid))
    has_blocks = not text.has_items and result.valid[:, 1].tolist() != [len(text)]
    corpus = corpus.replace_info(
        train_characters=_write_part(corpus, "train", text.gather(result.train)),
        valid_characters=valid_size,
        repeated_characters=repeated_size,
        valid_blocks=tuple(map(tuple, result.valid.tolist())) if has_blocks else (),
        split_seed=seed,
        label_counts=_count_labels(text, result.repeats, len(corpus.info.labels), base),
        fingerprints=fingerprints,
    )
    config = msgspec.structs.replace(config, valid_fraction=fraction, keep_repeats=keep_repeats)
    return BuildResult(corpus, config, 1.0 if reused else result.learned_size / len(text))


def _warn_of_copies(count: int, total: int, unit: str) -> None:
    log.warning(
        f"left out {count:,} of {total:,} {unit} that are copies of others. To keep them, add"
        f" {format_option_name('keep_repeats')}."
    )


def _count_labels(
    text: TokenSequence, excluded: spans.Spans, label_count: int, base: BaseCorpus | None
) -> tuple[int, ...]:
    """Returns `CorpusInfo.label_counts`, which include those of the pretrained model."""
    counts = np.zeros(label_count, int)
    if base:
        counts[: len(base.info.label_counts)] = base.info.label_counts
    for ids, label_ids in text.gather(spans.complement(excluded, len(text))) if label_count else ():
        if label_ids is not None:
            counted = label_ids[ids == text.line_end] if text.has_items else label_ids
            counts += np.bincount(counted - 1, minlength=label_count)
    return tuple(counts.tolist())


def _write_part(corpus: Corpus, part: Part, chunks: Iterable[Chunk]) -> int:
    """Returns the number of tokens. A part that is not text has no file of labels."""
    with ExitStack() as stack:
        files = []
        for path in corpus.list_paths(part)[: 1 if part == "skipped" else None]:
            path.touch(0o600)  # the sources may have been private
            files.append(stack.enter_context(write_atomically(path)))
        return _write_chunks(chunks, files)


def _map_temporary_copy(corpus: Corpus, chunks: Iterable[Chunk]) -> TokenSequence:
    """Concatenates `chunks` in a memory map, so that the text need not fit in memory."""
    directory = corpus.directory
    with TemporaryFile(dir=directory) as id_file, TemporaryFile(dir=directory) as label_file:
        _write_chunks(chunks, [id_file, label_file])
        return map_text(directory, [id_file, label_file], corpus.tokenizer)


def _write_chunks(chunks: Iterable[Chunk], files: Sequence[IO[bytes]]) -> int:
    size = 0
    for ids, label_ids in chunks:
        size += len(ids)
        files[0].write(ids.data)
        if label_ids is not None:
            files[1].write(label_ids.data)
    return size


def _find_skipped_spans(corpus: Corpus, config: Config) -> spans.Spans:
    # Items without spaces, such as molecules, look random by nature.
    has_no_words = corpus.tokenizer.has_items and " " not in corpus.tokenizer.characters
    if config.learn_random_strings or config.has_pairs or has_no_words:
        return spans.from_bounds()
    keys_only = config.words or 0 < corpus.info.mean_item < _MIN_SENTENCE_LENGTH
    return find_random_strings(corpus.map_part("train").ids, corpus.tokenizer, keys_only)


def _encode_words(corpus: Corpus) -> Iterator[Chunk]:
    from charrnn.data import words

    label_ids, offset = corpus.map_part("train").labels, 0
    for block in corpus.tokenizer.split_blocks(corpus.read_chunks("train"), spans.CHUNK_SIZE):
        ids = corpus.tokenizer.encode(block)
        yield ids, None if label_ids is None else label_ids[offset - 1 + words.find_ends(block)]
        offset += len(block)


def _check_sources(
    raw: _Spool, valid: _Spool, config: Config, user_settings: Container[str]
) -> None:
    valid_option = format_option_name("valid")
    if config.valid and not valid.size:
        raise CharrnnError(f"{config.valid} is empty. Give {valid_option} a file with text in it.")
    if config.valid and not raw.size:
        raise CharrnnError(
            f"the corpus has no text besides {config.valid}. Give {valid_option} another file."
        )
    line_count, space_count = raw.counts[[ord("\n"), ord(" ")]]
    if config.words and space_count < _MIN_SPACE_FRACTION * raw.size:
        raise SettingError(
            f"spaces are {space_count / raw.size:.1%} of the text; splitting it into words needs"
            f" {_MIN_SPACE_FRACTION:.0%}. Leave out {format_option_name('words')}."
        )
    if (
        not (raw.eos_token or "lines" in user_settings or config.bidirectional)
        and line_count > max(_MIN_LIST_LINES, raw.size / _LIST_LINE_LENGTH)
        and space_count < _LIST_SPACES * line_count
        and raw.counts[to_code_points(",.;:!?，。；：！？")].sum() < _LIST_PUNCTUATION * line_count
    ):
        option = format_option_name("lines")
        log.info(f"This looks like a list. To train on each line as a separate item, add {option}.")
    _check_size(raw.size, "characters", config)


def _check_size(size: int, unit: str, config: Config) -> None:
    if size > config.window:
        return
    if config.has_pairs:
        raise CharrnnError("there are too few pairs to train on. A useful model needs hundreds.")
    min_size = math.ceil((config.window + 1) / (1 - config.valid_fraction))
    raise CharrnnError(
        f"the corpus leaves {size} {unit} to train on. {format_option_name('window')}"
        f" {config.window} needs at least {min_size}, and a useful model thousands."
    )
