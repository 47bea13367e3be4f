import gzip
import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from harness import get_error_message, run_cli, run_json
from samples import NAMES, PROSE

import charrnn
from charrnn.io import download

BODY = PROSE.encode()
SHA256 = hashlib.sha256(BODY).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Each request consumes one action of `server.script`: a status or a named behaviour."""

    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        server.ranges.append(self.headers["Range"])
        action = server.script.pop(0) if server.script else 200
        status = action if isinstance(action, int) else 200
        body = server.body
        headers = {"Content-Length": len(body)} | server.headers
        is_current = self.headers["If-Range"] in (None, headers.get("ETag"))
        if self.headers["Range"] and server.supports_ranges and is_current and status == 200:
            offset = 50 if action == "wrong range" else int(self.headers["Range"][6:-1])
            headers["Content-Range"] = f"bytes {offset}-{len(body) - 1}/{len(body)}"
            status, body = 206, body[offset:]
            headers["Content-Length"] = len(body)
        if action == "truncate and modify":
            server.body, server.headers = body[::-1], {"ETag": '"new"'}
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:100] if str(action).startswith(("truncate", "stall")) else body)
        if action == "stall":
            server.is_closed.wait(5)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(download, "BACKOFF_FACTOR", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.ranges = [], [], []
        server.body, server.headers, server.supports_ranges = BODY, {}, False
        server.is_closed = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("CHARRNN_MIRROR", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.is_closed.set()
        server.shutdown()


def list_cached_files():
    return [path for path in Path(".cache").rglob("*") if path.is_file()]


def test_second_download_uses_cache(server):
    for _ in range(2):
        result = run_cli("download", server.url + "/book.txt", "--sha256", SHA256.upper())
        assert Path(result.stdout.strip()).read_bytes() == BODY
    assert server.requests == ["/book.txt"]


@pytest.mark.parametrize("action", ["truncate", "stall", 202, 503])
def test_transient_error_is_retried_and_persistent_error_caches_nothing(
    server, action, monkeypatch
):
    monkeypatch.setattr(download, "TIMEOUT", 0.3)
    server.script = [action] * (download.MAX_ATTEMPTS + 1)
    cause = {"truncate": "was truncated", "stall": "timed out"}.get(action, f"HTTP {action}")
    with pytest.raises(charrnn.CharrnnError, match=cause):
        download.fetch(server.url + "/book.txt")
    assert list_cached_files() == []
    assert download.fetch(server.url + "/book.txt").read_bytes() == BODY


def test_404_is_not_retried_and_error_omits_credentials(server):
    server.script = [404]
    message = get_error_message(
        "download", server.url.replace("//", "//me:secret@") + "/x.txt?key=secret"
    )
    assert "404" in message and "secret" not in message
    assert len(server.requests) == 1


def test_checksum_or_size_mismatch_caches_nothing(server):
    assert SHA256 in get_error_message("download", server.url + "/book.txt", "--sha256", "0" * 64)
    assert "600,901" in get_error_message("download")
    assert list_cached_files() == []


def test_nietzsche_comes_from_the_mirror_and_becomes_the_default_corpus(server):
    server.body = (BODY * 40)[:600_000].decode(errors="ignore").encode().ljust(600_901)
    path = Path(run_cli("download").stdout.strip())
    assert [row["name"] for row in run_json("download", "--list") if row["cached"]] == ["nietzsche"]
    assert charrnn.load(charrnn.train(steps=1, hidden=4).model).settings["corpus"] == ["nietzsche"]
    assert server.requests == ["/nietzsche.txt"]
    path.write_bytes(b"corrupt")
    assert download.fetch("nietzsche").read_bytes() == server.body


def test_names_implies_lines(server, monkeypatch, trained):
    server.body = NAMES.encode()
    entry = download.CatalogueEntry(
        "http://127.0.0.1/names.txt", lines=download.CATALOGUE["names"].lines
    )
    monkeypatch.setitem(download.CATALOGUE, "names", entry)
    assert charrnn.load(charrnn.train("names", steps=1, hidden=4).model).tokenizer.has_items
    assert charrnn.load(
        charrnn.train("names", init_from=trained(), steps=1).model
    ).tokenizer.has_items


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/SECRET/book.txt?key=SECRET#SECRET", "book.txt"),
        ("/book.txt;jsessionid=SECRET", "book.txt"),
        ("/book.txt%3Bjsessionid=SECRET.txt", "book.txt"),
        ("/s/SECRET", "download"),
        ("/s/a.SECRET.b", "download"),
        ("/get/key=SECRET&name=book.txt", "download.txt"),
        ("?file=/SECRET.txt", "download"),
    ],
)
def test_model_stores_only_plain_file_name_of_url(path, name, server):
    result = charrnn.train(server.url + path, steps=1, hidden=4)
    assert charrnn.load(result.model).settings["corpus"] == [name]
    assert b"SECRET" not in result.model.read_bytes() and not list(Path().rglob("*SECRET*"))


@pytest.mark.parametrize("name", ["book.txt", "book.txt.gz"])
def test_gzip_encoded_response_is_readable_with_either_extension(name, server):
    server.body, server.headers = gzip.compress(BODY), {"Content-Encoding": "gzip"}
    assert (
        charrnn.load(charrnn.train(f"{server.url}/{name}", steps=1, hidden=4).model).corpus.sha256
        == SHA256
    )


def test_refresh_replaces_cached_file_only_on_success(server):
    path = download.fetch(server.url + "/book.txt")
    server.script, server.body = [404], b"new"
    assert "404" in get_error_message("download", server.url + "/book.txt", "--refresh")
    assert path.read_bytes() == BODY
    run_cli("download", server.url + "/book.txt", "--refresh")
    assert path.read_bytes() == b"new"


def test_out_copies_but_never_overwrites(server):
    assert run_cli("download", server.url + "/a.txt", "-o", "texts/").stdout == "texts/a.txt\n"
    assert Path("texts/a.txt").read_bytes() == BODY
    Path("mine.txt").write_text("mine")
    assert "mine.txt" in get_error_message("download", server.url + "/a.txt", "-o", "mine.txt")
    assert Path("mine.txt").read_text() == "mine"


def test_url_cannot_escape_cache_directory(server):
    path = download.fetch(server.url + "/..%2F..%2F..%5C..")
    assert path.resolve().is_relative_to(Path(".cache").resolve())


@pytest.mark.parametrize("status", [203, 204, 206, 300, 304])
def test_status_other_than_200_is_refused(status, server):
    server.script = [status]
    assert f"HTTP {status}" in get_error_message("download", server.url + "/book.txt")
    assert list_cached_files() == []


@pytest.mark.parametrize("encoding", ["br", "zstd", "deflate", "gzip, gzip", "gzip"])
def test_unsupported_or_false_content_encoding_is_refused(encoding, server):
    server.headers = {"Content-Encoding": encoding}
    assert encoding in get_error_message("download", server.url + "/book.txt")
    assert list_cached_files() == []


@pytest.mark.parametrize(
    ("name", "encoding"), [("book.txt", "gzip"), ("book.txt.gz", "gzip"), ("book.txt.gz", None)]
)
def test_truncated_gzip_body_without_content_length_is_retried(name, encoding, server):
    server.body = gzip.compress(BODY)
    server.headers = {"Content-Encoding": encoding, "Content-Length": None}
    server.script = ["truncate"] * (download.MAX_ATTEMPTS + 1)
    assert "truncated" in get_error_message("download", f"{server.url}/{name}")
    assert list_cached_files() == []
    expected = server.body if name.endswith(".gz") else BODY
    assert download.fetch(f"{server.url}/{name}").read_bytes() == expected


@pytest.mark.parametrize("etag", [None, '"old"', 'W/"old"'])
def test_retry_resumes_with_range(etag, server):
    server.supports_ranges, server.headers = True, {"ETag": etag}
    server.script = ["truncate", 503, "truncate"]
    assert download.fetch(server.url + "/book.txt").read_bytes() == BODY
    assert server.ranges == [None, "bytes=100-", "bytes=100-", "bytes=200-"]


def test_retry_restarts_if_file_has_changed(server):
    server.supports_ranges, server.headers = True, {"ETag": '"old"'}
    server.script = ["truncate and modify"]
    assert download.fetch(server.url + "/book.txt").read_bytes() == BODY[::-1]


def test_wrong_content_range_is_refused(server):
    server.supports_ranges, server.script = True, ["truncate", "wrong range"]
    assert "HTTP 206" in get_error_message("download", server.url + "/book.txt")
    assert list_cached_files() == []


@pytest.mark.parametrize(("retry_after", "expected_delays"), [("7", [7]), ("soon", [])])
def test_retry_after_sets_delay(retry_after, expected_delays, server, monkeypatch):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    server.script, server.headers = [429], {"Retry-After": retry_after}
    assert download.fetch(server.url + "/book.txt").read_bytes() == BODY
    assert delays == expected_delays


def test_long_retry_after_fails_immediately(server):
    server.script, server.headers = [503], {"Retry-After": 3600}
    assert "3,600 s" in get_error_message("download", server.url + "/book.txt")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("path", "location", "expected_name"),
    [
        ("/latest", "/v2/names.csv?key=SECRET", "names.csv"),
        ("/book.txt", "/book-2.txt", "book-2.txt"),
        ("/book.txt", "/blob/SECRET", "book.txt"),
    ],
)
def test_redirect_determines_file_name(path, location, expected_name, server):
    server.script, server.headers = [302], {"Location": location}
    for _ in range(2):
        cached_path = download.fetch(server.url + path)
        assert cached_path.name == expected_name and cached_path.read_bytes() == BODY
    assert server.requests == [path, location]


def test_training_decompresses_redirect_target(server):
    server.script, server.headers = [302], {"Location": "/book.txt.gz"}
    server.body = gzip.compress(BODY)
    result = charrnn.train(server.url + "/latest", steps=1, hidden=4)
    assert charrnn.load(result.model).corpus.sha256 == SHA256
