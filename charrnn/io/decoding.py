"""Decodes bytes and normalises text, in bounded memory."""

import codecs
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from charrnn.errors import CharrnnError, SettingError, format_option_name

MAX_LINE_LENGTH = 1_000_000
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # lenient decoding escapes a bad byte as a surrogate
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_MAX_COMBINING_MARKS = 32  # Unicode's bound on consecutive combining marks in stream-safe text
_SAMPLE_SIZE = 1 << 16
_BINARY_FORMATS = {
    rb"\x1f\x8b": "gzip data. Decompress it, or give it the suffix .gz",
    rb"PK\x03\x04": "a zip file, workbook or document. Give it the suffix .zip, or save it as text",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "a Zstandard, 7z or RAR archive. Extract it",
    rb"(?s).{257}ustar( *)\0": "a tar archive. Extract it",
    rb"PAR1\x15": "a Parquet table. Give it the suffix .parquet, and name a column",
    rb"%PDF-\d": "a PDF document. Save it as text",
}


class NotTextError(CharrnnError):
    """The file is binary, so it is left out of a directory."""


def _build_binary_error(name: str, line_number: int) -> NotTextError:
    return NotTextError(
        f"{name} is not text: line {line_number} holds NUL or other binary bytes. For UTF-16, give"
        f" {format_option_name('encoding')} utf-16-le."
    )


def decode(
    chunks: Iterable[bytes], name: str, encoding: str = "utf-8", lenient: bool = False
) -> Iterator[str]:
    """With `lenient`, NULs and bad bytes stay in the text, for `find_error` to report by row.

    A text that starts with many of them is in another encoding, and is always refused.
    """
    chunks = iter(chunks)
    head = next(chunks, b"")
    for signature, description in _BINARY_FORMATS.items():
        if re.match(signature, head):
            raise NotTextError(f"{name} is not text, but {description}.")
    byte_count, line_number = 0, 1
    try:
        if lenient:
            sample = _create_decoder(encoding, head, "charrnn").decode(head[:_SAMPLE_SIZE])
            lenient = not _has_many_bad_bytes(sample)
        decoder = _create_decoder(encoding, head, "charrnn" if lenient else "strict")
        for chunk in itertools.chain([head], chunks):
            byte_count += len(chunk)
            # Unless the input is final, the decoder waits for three bytes to rule out a BOM.
            text = decoder.decode(chunk, byte_count < 3 and chunk.endswith(b"\n"))
            if not lenient and "\0" in text:
                raise _build_binary_error(name, line_number + text.count("\n", 0, text.index("\0")))
            line_number += text.count("\n")
            if text:
                yield text
        if text := decoder.decode(b"", True):
            yield text
    except UnicodeDecodeError as error:
        codec, data = encoding if error.encoding == "charmap" else error.encoding, error.object
        option = format_option_name("encoding")
        if codec in ("utf-16", "utf-32"):  # after a BOM, `codec` would include the byte order
            message = f"{name} has no byte order mark. Name the order, as in {option} {codec}-le."
            raise CharrnnError(message) from error
        line_number += data[: error.start].decode(codec, "ignore").count("\n")
        has_controls = len(_CONTROL_BYTES.findall(data[:4096])) > len(data[:4096]) // 50
        if codec == "utf-8" and (has_controls or b"\0" in data):
            raise _build_binary_error(name, line_number) from error
        hint = f"Name its encoding, as in {option} {'cp1252' if codec == 'utf-8' else 'utf-8'}."
        if head.startswith(BYTE_ORDER_MARKS):
            hint = "Its byte order mark names that encoding, so correct the line."
        raise CharrnnError(
            f"{name} is not valid {codec}: byte 0x{data[error.start]:02x} in line {line_number},"
            f" at offset {byte_count - len(data) + error.start}. {hint}"
        ) from error
    except UnicodeError as error:
        raise CharrnnError(f"cannot read {name} as {encoding}: {error}.") from error


def _create_decoder(encoding: str, prefix: bytes, errors: str) -> Any:
    """An explicit `encoding` overrides any byte order mark except that of UTF-8."""
    import webencodings

    try:
        "".encode(encoding)  # unlike `codecs.lookup`, this also refuses codecs such as base64
    except (LookupError, ValueError):
        raise SettingError(f"unknown encoding {encoding!r}. Try utf-8 or cp1252.") from None
    if codecs.lookup(encoding).name == "utf-8" or prefix.startswith(codecs.BOM_UTF8):
        return webencodings.IncrementalDecoder("utf-8", errors)
    return codecs.getincrementaldecoder(encoding)(errors)


def _escape_bad_byte(error: Any) -> tuple[str, int]:
    """Like `surrogateescape`, which fails on the bytes below 0x80 of invalid UTF-16."""
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("charrnn", _escape_bad_byte)


def _has_many_bad_bytes(sample: str) -> bool:
    """Returns True if a tenth of the lines and at least ten have one, or if every line has."""
    counts = [len(_NOT_TEXT.findall(line)) for line in sample.split("\n") if line]
    bad_line_count = len(counts) - counts.count(0)
    return bad_line_count >= max(10, len(counts) / 10) or (all(counts) and sum(counts) >= 32)


def find_error(row: str, max_length: int | None = None) -> str | None:
    """Returns why a leniently decoded row is invalid, as the predicate of a sentence."""
    if max_length and len(row) > max_length:
        hint = "Split it, or read the file as running text."
        return f"is longer than the limit of {max_length:,} characters. {hint}"
    if "\0" in row:
        return "holds a NUL character, which is not text."
    try:
        row.encode()  # several times as fast as a search for surrogates
    except UnicodeEncodeError as error:
        return (
            f"holds the byte 0x{ord(row[error.start]) & 0xFF:02x}, which is not valid in its"
            f" encoding. To name another, give for example {format_option_name('encoding')} cp1252."
        )
    return None


def validate_text(text: str, name: str) -> str:
    """Refuses NUL in a string that no decoder has checked, and replaces its lone surrogates."""
    if "\0" in text:
        raise CharrnnError(f"{name} holds a NUL character, which is not text. Remove it.")
    return text if text.isascii() else _NOT_TEXT.sub("\ufffd", text)


def sanitize(row: str) -> str:
    """Returns the text of a bad row in a form that is safe to display."""
    return _NOT_TEXT.sub("\ufffd", row if len(row) <= MAX_LINE_LENGTH else row[:80] + "...")


def replace_unencodable(text: str) -> str:
    """Replaces the surrogates that `surrogateescape` cannot encode."""
    return text if text.isascii() else re.sub("[\ud800-\udc7f\udd00-\udfff]", "\ufffd", text)


def from_python(value: Any, name: str) -> str:
    """Converts a value of the argument `name`. None, NaN and pandas' missing values are empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes | dict | list | tuple | set) or getattr(value, "ndim", None):
        raise SettingError(f"bad {name}: expected strings, got {type(value).__name__}")
    if value is None or type(value).__name__ == "NAType" or value != value:
        return ""
    # pandas converts an integer column with a missing value to floats.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def normalize(text: str) -> str:
    """Converts line ends to LF, applies NFC, and removes BOMs, which `cat` leaves mid-file."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text.replace("\ufeff", ""))


def normalize_line(line: str) -> str:
    """Normalises one line and removes its line end. A lone CR becomes a space."""
    line = line.removesuffix("\n").removesuffix("\r").replace("\r", " ")
    return line if line.isascii() else normalize(line)


def normalize_chunks(chunks: Iterable[str]) -> Iterator[str]:
    """Applies `normalize` to a stream. The result does not depend on the chunk boundaries."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    buffer = ""
    for chunk in chunks:
        text = normalize(buffer + newlines.decode(chunk))
        # A combining mark in the next chunk may still change the end of an unterminated line.
        stable_length = max(text.rfind("\n") + 1, len(text) - _MAX_COMBINING_MARKS)
        buffer = text[stable_length:]
        if stable_length:
            yield text[:stable_length]
    if remainder := buffer + newlines.decode("", final=True):
        yield remainder


def trim(item: str) -> str:
    """Strips the item and the ends of its lines. A multiline item keeps its indentation."""
    if "\n" not in item.strip():
        return item.strip()
    return "\n".join(map(str.rstrip, item.split("\n"))).strip("\n")


def split_blocks(chunks: Iterable[str], size: int, after: str | None = None) -> Iterator[str]:
    """Yields blocks of `size` characters, each extended to the next character `after` if set."""
    buffer = ""
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= size and (end := buffer.find(after, size - 1) + 1 if after else size):
            yield buffer[:end]
            buffer = buffer[end:]
    if buffer:
        yield buffer
