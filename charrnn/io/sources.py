"""Opens files, archives, directories, stdin and the built-in corpus as streamed documents."""

import importlib
import itertools
import logging
import math
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, cast

import xxhash

from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.io import decoding, download, ownership
from charrnn.io.columns import Rows

BUILT_IN = "python-docs"
DECOMPRESSORS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zip": "zipfile"}
MAX_COMPRESSION_RATIO = 100
MIN_SIZE_LIMIT = 64 << 20  # an archive may decompress to this many bytes at any ratio
_CHUNK_SIZE = 1 << 20
_HASHED_PREFIX_LENGTH = 4096
_MAX_TOP_LEVEL_FILES = 10
_MAX_SEPARATOR_LENGTH = 1000
_SENTENCE = re.compile(r"(?!Changed in|New in|Added in)[A-Z][A-Za-z0-9 ,;:.()’“”-]+\.")
_HIDDEN = re.compile(r"(^|/)(\.[^/]|__MACOSX)|/$")  # members of a zip file, and its directories
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")

Splitter = Callable[[str], list[str]]
"""Returns the complete parts of a buffer, followed by the remainder."""

log = logging.getLogger(__name__)


def get_default_corpus() -> str:
    return "nietzsche" if download.get_cache_path("nietzsche").is_file() else BUILT_IN


def is_catalogued(source: str) -> bool:
    """A local file shadows a catalogue entry. A directory, such as a run directory, does not."""
    return source in download.CATALOGUE and not Path(source).is_file()


def get_display_name(source: str) -> str:
    """Returns a name that is safe to store in a model: it has no directory, host or token."""
    if source == "-":
        return "stdin"
    if download.is_url(source):
        return download.get_file_name(source)
    return Path(source).resolve().name.encode(errors="replace").decode()


def locate(source: str, on_bytes: download.OnBytes | None = None) -> str:
    """Resolves a corpus argument to a source for `Reader`, and downloads it if necessary."""
    if is_catalogued(source) or download.is_url(source):
        return str(download.fetch(source, on_bytes=on_bytes))
    if source not in ("-", BUILT_IN) and not Path(source).exists():
        raise CharrnnError(
            f"no file or directory {source}. `charrnn download --list` shows the named corpora."
        )
    return source


@dataclass
class Document:
    """One file's content. Consume either `text` or `data` before the next document is opened."""

    name: str
    path: PurePath  # without the suffix of a compressed file
    text: Iterator[str]  # decoded, but not normalised
    data: Iterator[bytes]
    is_named: bool = True  # False if the user named only its directory or archive
    lenient: bool = False  # whether the job continues after a bad row
    keep_raw: bool = False  # whether rows keep their input text, however long, for `--append`
    is_top_level: bool = False  # such as a README beside the subdirectories of a tree
    has_bom: bool = False  # set when `text` is first read
    label: str | None = None  # set by `label_by`

    @classmethod
    def from_text(cls, text: str, name: str) -> "Document":
        return cls(name, PurePath(name), iter([decoding.validate_text(text, name)]), iter([]))

    def peek(
        self, is_enough: Callable[[str], object], max_length: int = decoding.MAX_LINE_LENGTH
    ) -> str:
        """Returns a prefix of `text` without consuming it, as soon as `is_enough` accepts it."""
        prefix = ""
        for chunk in self.text:
            prefix += chunk
            if is_enough(prefix) or len(prefix) > max_length:
                break
        self.text = itertools.chain([prefix], self.text)
        return prefix

    def peek_line(self) -> str:
        return self.peek(lambda prefix: "\n" in prefix)

    def fork(self) -> "Document":
        """Returns an independent reader. What it consumes is buffered for this document."""
        text, self.text = itertools.tee(self.text)
        data, self.data = itertools.tee(self.data)
        return replace(self, text=text, data=data)

    def split(self, chunks: Iterable[str], split: Splitter, max_length: int) -> Iterator[list[str]]:
        """Yields the parts that each chunk completes.

        Unless `keep_raw` is set, a part over `max_length` loses its middle, but stays too long.
        """
        buffer, overflow = "", list[str]()
        for chunk in chunks:
            parts = split(buffer + chunk)
            buffer = parts.pop()
            if parts:
                parts[0] = "".join([*overflow, parts[0]])
                overflow = []
                yield parts
            if len(buffer) > (0 if overflow else max_length) + _MAX_SEPARATOR_LENGTH:
                if self.keep_raw or not overflow:
                    overflow.append(buffer[:-_MAX_SEPARATOR_LENGTH])
                buffer = buffer[-_MAX_SEPARATOR_LENGTH:]  # a separator may have begun there
        if buffer:
            yield ["".join([*overflow, buffer])]

    def read_parts(
        self, chunks: Iterable[str], split: Splitter, max_length: int, unit: str = "line"
    ) -> Iterator[Rows]:
        """Like `split`, with an error for each part that is too long or is not text."""
        part_count = 0
        for parts in self.split(chunks, split, max_length):
            errors = {}
            has_bad_bytes = self.lenient and decoding.find_error("".join(parts))
            if has_bad_bytes or max(map(len, parts)) > max_length:
                for index, part in enumerate(parts):
                    if error := decoding.find_error(part, max_length):
                        errors[index] = f"{unit} {part_count + index + 1} of {self.name} {error}"
            part_count += len(parts)
            yield Rows([parts], errors)

    def read_lines(self, max_length: int = decoding.MAX_LINE_LENGTH) -> Iterator[Rows]:
        """Yields unnormalised lines. A lone CR ends a line only in a text that has no LF."""
        prefix = self.peek_line()
        line_end = "\r" if "\r" in prefix and "\n" not in prefix else "\n"

        def split(buffer: str) -> list[str]:
            return buffer.replace(line_end, "\n").replace("\r\n", "\n").split("\n")

        for rows in self.read_parts(self.text, split, max_length):
            rows.columns[0] = [line.rstrip("\r").removeprefix("\ufeff") for line in rows.columns[0]]
            yield rows


def concatenate(documents: Iterable[Document]) -> Iterator[tuple[Document, str]]:
    """Yields each normalised chunk with its document, and a newline between files that lack one."""
    unterminated = None
    for document in documents:
        chunk = ""
        for chunk in decoding.normalize_chunks(document.text):
            if unterminated:
                yield unterminated, "\n"
                unterminated = None
            yield document, chunk
        if chunk and not chunk.endswith("\n"):
            unterminated = document


@dataclass
class Reader:
    """Opens local sources. `Document` describes `lenient` and `keep_raw`."""

    encoding: str = "utf-8"
    on_bytes: download.OnBytes | None = None
    seen: "SeenDocuments | None" = None  # if set, duplicate files are skipped
    lenient: bool = False
    keep_raw: bool = False
    _byte_count: int = 0

    def read(self, sources: Sequence[str | Path]) -> Iterator[str]:
        """Yields the chunks of all `sources` as one normalised text."""
        return (chunk for _, chunk in concatenate(self.iter_documents(sources)))

    def iter_documents(self, sources: Sequence[str | Path]) -> Iterator[Document]:
        for source in map(str, sources):
            path = Path(source)
            if not source:  # `path` would be the working directory
                raise SettingError("a file name is empty. Is a shell variable unset?")
            if source == "-":
                _require_not_stdout("stdin", 0)
                data = self._read_chunks(cast(Any, sys.stdin.buffer).read1, "stdin")
                yield self._open(data, "stdin", PurePath("stdin"), source, is_named=True)
            elif source == BUILT_IN and not path.is_file():
                yield Document.from_text(_build_python_docs(), BUILT_IN)
            elif path.is_dir():
                files = _list_visible_files(path)
                top_level_files = _find_top_level_files(files)
                for file in files:
                    for document in self._open_file(file, is_named=False):
                        document.is_top_level |= file in top_level_files
                        yield document
            elif not path.exists():
                raise CharrnnError(f"no file {path}. Check the path, or use - for stdin.")
            elif path.suffix.lower() in _WORKBOOK_SUFFIXES:
                option = format_option_name("column")
                raise CharrnnError(f"{path} is a workbook. Save it as CSV, and give {option}.")
            else:
                _require_not_stdout(source, path)
                yield from self._open_file(path, is_named=True)

    def _open_file(self, path: Path, is_named: bool) -> Iterator[Document]:
        name, suffix, status = str(path), path.suffix.lower(), path.stat()
        absolute_path = PurePath(os.path.abspath(path))  # noqa: PTH100
        file_id = (status.st_dev, status.st_ino or path.resolve())  # some file systems lack inodes
        if suffix not in DECOMPRESSORS:
            with path.open("rb") as file:  # `read` waits for a whole chunk, which stalls a pipe
                data = self._read_chunks(file.read1, name)
                yield self._open(data, name, absolute_path, file_id, is_named)
            return
        module, stem = importlib.import_module(DECOMPRESSORS[suffix]), absolute_path.with_suffix("")
        max_size = max(MIN_SIZE_LIMIT, MAX_COMPRESSION_RATIO * status.st_size)
        if suffix != ".zip":
            with module.open(path) as file:
                data = self._read_chunks(file.read, name, max_size)
                if not self.seen:  # refuse a small archive before a slow job starts on it
                    head = list(itertools.islice(data, MIN_SIZE_LIMIT // _CHUNK_SIZE + 1))
                    data = itertools.chain(head, data)
                yield self._open(data, name, stem, file_id, is_named)
            return
        with _convert_read_errors(name), module.ZipFile(path) as archive:
            members = [info for info in archive.infolist() if not _HIDDEN.search(info.filename)]
            members.sort(key=lambda member: PurePosixPath(member.filename))
            _check_size(name, sum(member.file_size for member in members), max_size)
            top_level_files = _find_top_level_files([stem / info.filename for info in members])
            is_named = is_named and len(members) == 1
            for member in members:
                name, key = f"{member.filename} in {path}", (file_id, member.header_offset)
                with archive.open(member) as file:
                    data = self._read_chunks(file.read, name)
                    document = self._open(data, name, stem / member.filename, key, is_named)
                    document.is_top_level = document.path in top_level_files
                    yield document

    def _open(
        self, data: Iterator[bytes], name: str, path: PurePath, file_id: Hashable, is_named: bool
    ) -> Document:
        def decode(data: Iterator[bytes]) -> Iterator[str]:
            head = next(data, b"")
            document.has_bom = head.startswith(decoding.BYTE_ORDER_MARKS)
            text = decoding.decode(itertools.chain([head], data), name, self.encoding, self.lenient)
            try:
                yield from itertools.islice(text, 1)
            except decoding.NotTextError:
                if is_named:
                    raise
                log.warning("left out %s, which is not text", name)
            yield from text

        text = decode(data)
        if self.seen:
            text = self.seen.skip_duplicate(text, file_id, decoding.normalize_chunks)
            latin1 = (chunk.decode("latin-1") for chunk in data)
            data = (chunk.encode("latin-1") for chunk in self.seen.skip_duplicate(latin1, file_id))
        document = Document(name, path, text, data, is_named, self.lenient, self.keep_raw)
        return document

    def _read_chunks(self, read: Any, name: str, max_size: float = math.inf) -> Iterator[bytes]:
        size, read = 0, _convert_read_errors(name)(read)
        while chunk := read(_CHUNK_SIZE):
            size += len(chunk)
            _check_size(name, size, max_size)
            self._byte_count += len(chunk)
            if self.on_bytes:
                self.on_bytes("Reading", self._byte_count, None)
            yield chunk


class SeenDocuments:
    """Detects duplicate files by their normalised text, so a re-encoded copy is a duplicate too.

    With `keeps_copies`, only a link, or a copy of a file read before `hold_out`, is a duplicate.
    """

    def __init__(self, keeps_copies: bool = False) -> None:
        self.duplicate_count = 0
        self._file_ids: set[Hashable] = set()
        self._prefix_hashes: set[int] = set()
        self._digests: set[int] = set()
        self._excluded_digests = set() if keeps_copies else self._digests

    def exclude_seen_files(self) -> None:
        self._excluded_digests.update(self._digests)

    def skip_duplicate(
        self, chunks: Iterator[str], file_id: Hashable, normalize: Callable[..., Any] = iter
    ) -> Iterator[str]:
        """Yields `chunks` unless the file is a duplicate. Links to one file share a `file_id`."""
        prefix, raw_length = "", 4 * _HASHED_PREFIX_LENGTH  # normalisation shortens a text
        while len(prefix) < raw_length and (chunk := next(chunks, "")):
            prefix += chunk
        if not prefix or file_id in self._file_ids:
            self.duplicate_count += bool(prefix)
            return
        self._file_ids.add(file_id)
        key = hash(decoding.normalize(prefix[:raw_length])[:_HASHED_PREFIX_LENGTH].rstrip("\n"))
        digest = xxhash.xxh3_128()
        chunks = _hash_chunks(itertools.chain([prefix], chunks), digest, normalize)
        if key not in self._prefix_hashes:
            self._prefix_hashes.add(key)
            yield from chunks
        else:  # a possible duplicate is spooled until its digest is known
            with tempfile.SpooledTemporaryFile(
                1 << 20, "w+", encoding="utf-8", newline="", errors="surrogatepass"
            ) as spool:
                for chunk in chunks:
                    spool.write(chunk)
                if digest.intdigest() in self._excluded_digests:
                    self.duplicate_count += 1
                    return
                spool.seek(0)
                yield from iter(partial(spool.read, _CHUNK_SIZE), "")
        self._digests.add(digest.intdigest())


def _hash_chunks(chunks: Iterable[str], digest: Any, normalize: Any) -> Iterator[str]:
    """Yields `chunks` unchanged, and adds their normalised text to `digest`."""
    pending: list[str] = []

    def record_chunks() -> Iterator[str]:
        for chunk in chunks:
            pending.append(chunk)
            yield chunk

    normalized = ""
    for normalized in normalize(record_chunks()):
        digest.update(normalized.encode(errors="surrogatepass"))
        yield from pending
        pending.clear()
    yield from pending
    digest.update(b"" if normalized.endswith("\n") else b"\n")


def _list_visible_files(directory: Path) -> list[Path]:
    """Omits charrnn's outputs, and the file that is stderr, as in `train . 2> log.txt`."""

    def raise_error(error: OSError) -> None:
        raise error

    paths = []
    for parent, subdirectories, names in directory.walk(on_error=raise_error):
        excluded = ownership.RUN_ENTRIES if ownership.STATE_FILE in names else ()
        for entries in (subdirectories, names):
            entries[:] = [name for name in entries if name[0] != "." and name not in excluded]
        for path in map(parent.joinpath, names):
            if path.is_file() and not (ownership.is_charrnn_file(path) or _is_open_as(path, 2)):
                _require_not_stdout(str(path), path)
                paths.append(path)
    return sorted(paths)


def _find_top_level_files(files: Sequence[PurePath]) -> set[PurePath]:
    """Returns the files at the root of a tree whose content is in subdirectories or zip files."""
    parents = [file if file.suffix.lower() == ".zip" else file.parent for file in files]
    depth = min((len(parent.parts) for parent in parents), default=0)
    top = {file for file, parent in zip(files, parents, strict=True) if len(parent.parts) == depth}
    roots = {parent.parts[:depth] for parent in parents}
    max_count = max(_MAX_TOP_LEVEL_FILES if len(set(parents)) > 2 else 0, len(files) - len(top))
    return top if len(roots) == 1 and len(top) < max_count else set()


def _is_open_as(file: Path | int, descriptor: int) -> bool:
    """Returns whether `file` is the regular file that `descriptor` refers to."""
    with suppress(OSError):
        status = os.stat(file)  # noqa: PTH116
        is_regular = stat.S_ISREG(status.st_mode) and status.st_ino != 0
        return is_regular and os.path.samestat(status, os.fstat(descriptor))
    return False


def _require_not_stdout(name: str, file: Path | int) -> None:
    if _is_open_as(file, 1):
        raise CharrnnError(f"input file {name} is also stdout. Redirect to another file.")


@contextmanager
def _convert_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except CharrnnError:
        raise
    except Exception as error:  # each decompressor has its own error types
        message = f"cannot read {name}: {error}. Check that it is complete, and check its suffix."
        raise CharrnnError(message) from error


def _check_size(name: str, size: int, max_size: float) -> None:
    if size > max_size:
        raise CharrnnError(
            f"{name} decompresses to more than the limit of {MAX_COMPRESSION_RATIO} times its size."
            " If you trust it, decompress it first."
        )


def _build_python_docs() -> str:
    """Returns the prose of Python's bundled language reference, with one paragraph on each line."""
    from pydoc_data.topics import topics

    paragraphs = []
    for block in "\n\n".join(topics.values()).split("\n\n"):
        text = re.sub(r'"([\w.]+)(?:\(\))?"|\*(\w[\w ]*)\*', r"\1\2", " ".join(block.split()))
        sentences = re.split(r"(?<=[a-z)]\.) (?=[A-Z])", text)
        paragraphs.append(" ".join(filter(_SENTENCE.fullmatch, sentences)))  # no code or markup
    # Topics quote one another, which would leak validation text into training.
    return "".join(f"{text}\n" for text in dict.fromkeys(paragraphs) if len(text) > 50)
