"""The catalogue of public texts, and HTTP downloads into the cache."""

import filecmp
import gzip
import hashlib
import logging
import math
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.io.atomic import write_atomically, write_path_atomically

if TYPE_CHECKING:
    from requests import Response
    from urllib3 import Retry

MAX_ATTEMPTS = 4
TIMEOUT = 20.0
BACKOFF_FACTOR = 0.5
MAX_RETRY_AFTER = 120
_CHUNK_SIZE = 1 << 16
_NAME_FILE = ".file-name"  # in a URL's cache directory: the name of the downloaded file
_EXTENSIONS = (
    "txt|text|md|rst|tex|log|srt|abc|html?|xml|csv|tsv|jsonl?|ndjson|parquet|py|js|c|h"
    "|gz|bz2|xz|zip"
)

OnBytes = Callable[[str, int, int | None], None]  # (description, byte count, total if known)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CatalogueEntry:
    url: str
    size: int | None = None
    sha256: str | None = None
    description: str = ""
    lines: bool = False

    def find_mismatch(self, path: Path) -> str | None:
        if self.size not in (None, path.stat().st_size):
            return f"its size is not the expected {self.size:,} bytes"
        with path.open("rb") as file:
            sha256 = self.sha256 and hashlib.file_digest(file, "sha256").hexdigest()
        return None if sha256 == self.sha256 else f"its SHA-256 is {sha256}; expected {self.sha256}"


CATALOGUE = {
    "nietzsche": CatalogueEntry(
        "https://s3.amazonaws.com/text-datasets/nietzsche.txt",
        600_901,
        description="Nietzsche in English, the classic tutorial's corpus",
    ),
    "shakespeare": CatalogueEntry(
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
        1_115_394,
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
        "Tiny Shakespeare, from Andrej Karpathy's char-rnn",
    ),
    "names": CatalogueEntry(
        "https://raw.githubusercontent.com/karpathy/makemore"
        "/988aa59e4d8fefa526d06f3b453ad116258398d4/names.txt",
        228_145,
        "0a30b5557f192f32ab962680889aac5f6fda0f4cecf40a6d0b5694f58ea8cc4d",
        "32,033 first names, from Andrej Karpathy's makemore (a list)",
        lines=True,
    ),
    "war-and-peace": CatalogueEntry(
        "https://cs.stanford.edu/people/karpathy/char-rnn/warpeace_input.txt",
        3_258_246,
        description="Tolstoy in English",
    ),
    "text8": CatalogueEntry(
        "http://mattmahoney.net/dc/text8.zip",
        31_344_016,
        "a6640522afe85d1963ad56c05b0ede0a0c000dddc9671758a6cc09b7a38e5232",
        "100 MB of cleaned Wikipedia, from Matt Mahoney",
    ),
    "enwik8": CatalogueEntry(
        "http://mattmahoney.net/dc/enwik8.zip",
        36_445_475,
        "547994d9980ebed1288380d652999f38a14fe291a6247c157c3d33d4932534bc",
        "100 MB of Wikipedia's XML, from Matt Mahoney",
    ),
}


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def get_file_name(url: str) -> str:
    """Extracts a plain file name from `url`. Any other part of a URL may be a secret."""
    path = re.sub("^[^/]*//[^/]*", "", re.split("[?#]", url)[0])
    segment = unquote(path.rpartition("/")[2]).partition(";")[0]
    if re.fullmatch(rf"\w[\w ,()'+.-]{{0,80}}\.({_EXTENSIONS})", segment, re.I):
        return re.sub(r"[^\w.-]+", "_", segment)
    # The extension selects the reader, so a known one is kept.
    return "download" + "".join(re.findall(rf"\.(?:{_EXTENSIONS})$", segment, re.I))


def get_cache_path(source: str) -> Path:
    from platformdirs import user_cache_path

    cache = Path(os.environ.get("CHARRNN_CACHE") or user_cache_path("charrnn")).absolute()
    if source in CATALOGUE:
        return cache / (source + Path(CATALOGUE[source].url).suffix)
    directory = cache / hashlib.sha256(source.encode()).hexdigest()[:16]
    if (directory / _NAME_FILE).is_file():
        return directory / (directory / _NAME_FILE).read_text("utf-8")
    return directory / get_file_name(source)


def fetch(
    source: str, sha256: str | None = None, on_bytes: OnBytes | None = None, refresh: bool = False
) -> Path:
    """Returns the cached file of a catalogue name or URL. Downloads it if absent or invalid."""
    entry, path = _resolve_entry(source, sha256), get_cache_path(source)
    if not refresh and path.is_file() and not entry.find_mismatch(path):
        return path

    from requests import RequestException
    from urllib3.exceptions import HTTPError

    name = source if source in CATALOGUE else path.name
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryFile(dir=path.parent) as body:
            return _Download(source, entry, name, body, on_bytes).run()
    except (RequestException, HTTPError, _ResponseError) as error:
        raise CharrnnError(
            f"cannot download {name} from {_get_host(entry.url)}: {_describe_error(error)}."
            " Check the URL and your network, or train on a local file."
        ) from error


def copy_to_target(cached_path: Path, target: Path) -> Path:
    """Copies a download to `target`, a file or a directory, but never over different content."""
    if target.is_dir():
        target /= cached_path.name
    if target.is_file() and not filecmp.cmp(target, cached_path, shallow=False):
        raise CharrnnError(f"{target} has different content. Change {format_option_name('out')}.")
    with cached_path.open("rb") as original, write_atomically(target) as copy:
        shutil.copyfileobj(original, copy)
    return target


def _resolve_entry(source: str, sha256: str | None) -> CatalogueEntry:
    if sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", sha256):
        option = format_option_name("sha256")
        raise SettingError(f"bad {option}: expected 64 hexadecimal digits, got {sha256!r}")
    if source not in CATALOGUE and not is_url(source):
        raise SettingError(f"{source} is neither a URL nor one of {', '.join(CATALOGUE)}")
    entry = CATALOGUE.get(source, CatalogueEntry(source))
    if source in CATALOGUE and (mirror := os.environ.get("CHARRNN_MIRROR")):
        entry = replace(entry, url=f"{mirror.rstrip('/')}/{get_file_name(entry.url)}")
    return replace(entry, sha256=sha256.lower()) if sha256 else entry


class _ResponseError(Exception):
    """The response is not the requested file."""


@dataclass
class _Download:
    source: str
    entry: CatalogueEntry
    name: str
    body: IO[bytes]  # the undecoded bytes received so far, over all attempts
    on_bytes: OnBytes | None
    content_length: int | None = None
    validator: str | None = None  # the ETag or Last-Modified value of the version in `body`
    is_gzip_encoded: bool = False

    def run(self) -> Path:
        import requests
        from requests.adapters import HTTPAdapter
        from urllib3.exceptions import ProtocolError, ReadTimeoutError

        adapter = HTTPAdapter(max_retries=_create_retry_policy())
        with requests.Session() as session:
            session.mount("http://", adapter)
            session.mount("https://", adapter)
            while True:
                url, headers = self.entry.url, self._build_headers()
                response = session.get(url, headers=headers, stream=True, timeout=TIMEOUT)
                try:
                    with response:
                        self._check_response(response, is_resumed="Range" in headers)
                        self._receive_body(response)
                    return self._save_body(response.url)
                except (ProtocolError, ReadTimeoutError, EOFError) as error:
                    # urllib3 retries until the headers arrive. A truncated body shares the budget.
                    cause = ProtocolError() if isinstance(error, EOFError) else error
                    retries = response.raw.retries or adapter.max_retries
                    adapter.max_retries = retries.increment("GET", error=cause)
                    adapter.max_retries.sleep()
                except (gzip.BadGzipFile, zlib.error) as error:
                    raise _ResponseError("the gzip data is corrupt") from error

    def _build_headers(self) -> dict[str, str]:
        headers = {"Accept-Encoding": "identity"}  # compression would hide the size
        # A body that the server compresses on the fly may differ between requests.
        if 0 < self.body.tell() < (self.content_length or 0) and not self.is_gzip_encoded:
            headers["Range"] = f"bytes={self.body.tell()}-"
            if self.validator:
                headers["If-Range"] = self.validator
        return headers

    def _check_response(self, response: "Response", is_resumed: bool) -> None:
        """Accepts the requested range, or the whole file, which discards the partial `body`."""
        status, headers = response.status_code, response.headers
        encoding = headers.get("Content-Encoding", "").strip().lower() or "identity"
        if status == 206 and is_resumed and encoding == "identity":
            expected_range = rf"bytes {self.body.tell()}-\d+/{self.content_length}"
            if re.fullmatch(expected_range, headers.get("Content-Range", "")):
                return
        if status != 200:
            raise _ResponseError(f"HTTP {status} {response.reason}")
        if encoding not in ("identity", "gzip", "x-gzip"):
            raise _ResponseError(f"Content-Encoding is {encoding!r}; expected identity or gzip")
        self.body.seek(0)
        self.body.truncate()
        self.content_length = response.raw.length_remaining
        self.is_gzip_encoded = encoding != "identity"
        etag = headers.get("ETag", "W/")  # If-Range does not allow a weak ETag
        self.validator = headers.get("Last-Modified") if etag.startswith("W/") else etag

    def _receive_body(self, response: "Response") -> None:
        total = self.content_length or self.entry.size
        while chunk := response.raw.read1(_CHUNK_SIZE, decode_content=False):
            self.body.write(chunk)
            if self.on_bytes:
                self.on_bytes(f"Downloading {self.name}", self.body.tell(), total)
            if self.entry.size and self.body.tell() > 2 * self.entry.size:
                return  # `_save_body` reports the size
        # Without a length, an empty body cannot be told from one that was cut off.
        if self.body.tell() < (1 if self.content_length is None else self.content_length):
            raise EOFError

    def _save_body(self, final_url: str) -> Path:
        """Decodes and verifies `body`, and writes it to the cache. EOFError means truncation."""
        path = get_cache_path(self.source)
        if self.source not in CATALOGUE:
            final_name = get_file_name(final_url)
            path = path.with_name(final_name if "." in final_name else get_file_name(self.source))
        self.body.seek(0)
        decompressed = gzip.GzipFile(fileobj=self.body, mode="rb")
        # Many servers describe a .gz file as gzip-encoded text. It must stay compressed.
        is_gzip_file = path.suffix.lower() == ".gz"
        if is_gzip_file and self.content_length is None:
            decompressed.seek(0, os.SEEK_END)  # only its trailer shows that it is whole
            self.body.seek(0)
        stream = decompressed if self.is_gzip_encoded and not is_gzip_file else self.body
        max_size = self.entry.size or math.inf
        with write_path_atomically(path) as partial:
            with partial.open("wb") as file:
                while file.tell() <= max_size and (chunk := stream.read(_CHUNK_SIZE)):
                    file.write(chunk)
            if mismatch := self.entry.find_mismatch(partial):
                raise _ResponseError(mismatch)
        if path != get_cache_path(self.source):
            with write_atomically(path.with_name(_NAME_FILE)) as name_file:
                name_file.write(path.name.encode())
        return path


def _create_retry_policy() -> "Retry":
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    class BoundedRetry(Retry):
        def parse_retry_after(self, retry_after: str) -> float:
            try:
                seconds = super().parse_retry_after(retry_after)
            except InvalidHeader:
                return 0
            if seconds > MAX_RETRY_AFTER:
                raise _ResponseError(f"the server asks for a retry after {seconds:,.0f} s")
            log.info("The server asks for a retry after %.0f s.", seconds)
            return seconds

    return BoundedRetry(
        total=MAX_ATTEMPTS - 1,
        other=0,
        backoff_factor=BACKOFF_FACTOR,
        status_forcelist=(202, 408, 429, *range(500, 600)),
        raise_on_status=False,
    )


def _describe_error(error: Exception) -> str:
    """Describes the cause without the URL, which the library's own messages contain."""
    from requests import exceptions
    from urllib3.exceptions import MaxRetryError

    if isinstance(error, _ResponseError):
        return str(error)
    if isinstance(error, exceptions.SSLError):
        return "the TLS connection could not be verified"
    if isinstance(error, exceptions.Timeout) or "timed out" in str(error):
        return "the server timed out"
    if isinstance(error, MaxRetryError):
        return "the response was truncated"
    if isinstance(error, exceptions.ConnectionError):
        return "the connection failed"
    return type(error).__name__


def _get_host(url: str) -> str:
    """The rest of a URL may contain a password or a token, and messages end up in logs."""
    try:
        return urlsplit(url).netloc.rpartition("@")[2]
    except ValueError:
        return "a malformed URL"
