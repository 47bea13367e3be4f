"""Encodings, byte order marks, line ends and Unicode normalisation."""

import random
import unicodedata
from pathlib import Path

import pytest
from harness import get_error_message, has_same_weights
from reading import VARIANTS
from samples import NAMES, PROSE

import charrnn
from charrnn.io import decoding, sources

TINY_SETTINGS = {"steps": 3, "hidden": 8}


def read_text(*paths, encoding="utf-8"):
    return "".join(sources.Reader(encoding).read(paths))


@pytest.mark.parametrize("name", VARIANTS)
def test_encoding_variants_train_same_weights(name, trained):
    Path(name).write_bytes(VARIANTS[name])
    result = charrnn.train(name, batch_size=32, **TINY_SETTINGS)
    assert has_same_weights(trained(**TINY_SETTINGS).path, result.model)


@pytest.mark.parametrize("seed", range(20))
def test_decoding_is_independent_of_chunk_boundaries(seed):
    rng = random.Random(seed)
    user_text = "".join(rng.choices("ae\u0301\u0323\r\n \u1100\u1161\u11a8🙂", k=400))
    data = user_text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    cuts = sorted(rng.sample(range(len(data)), 150))
    chunks = [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    expected = unicodedata.normalize("NFC", user_text.replace("\r\n", "\n").replace("\r", "\n"))
    assert "".join(decoding.normalize_chunks(decoding.decode(chunks, "x"))) == expected


@pytest.mark.parametrize("before", [0, 3_000_000])
def test_decode_error_names_offset(before):
    Path("old.txt").write_bytes(b"x" * before + b"it\x92s")
    message = get_error_message(
        "evaluate", "-m", "demo", "old.txt" if not before else "-", stdin=b"\x92"
    )
    assert "--encoding" in message
    with pytest.raises(charrnn.CharrnnError, match=rf"old\.txt.* offset {before + 2}\."):
        charrnn.train("old.txt")
    assert read_text("old.txt", encoding="cp1252").endswith("it’s")
    assert list(Path("checkpoints").iterdir()) == []


@pytest.mark.parametrize("name", ["klingon", "base64", "undefined"])
def test_unknown_encoding_is_usage_error(name, book):
    assert name in get_error_message("evaluate", "-m", "demo", book, "--encoding", name, status=2)


def test_utf_16_without_bom_requires_byte_order():
    Path("bare.txt").write_bytes(PROSE.encode("utf-16-le"))
    for name in ("utf-8", "utf-16"):
        with pytest.raises(charrnn.CharrnnError, match="`encoding`"):
            read_text("bare.txt", encoding=name)
    assert read_text("bare.txt", encoding="utf-16-le") == PROSE


@pytest.mark.parametrize(
    ("content", "encoding"),
    [(PROSE, "utf-32"), (PROSE, "utf-16"), ("ÿþ opens it", "latin-1")],
    ids=range(3),
)
def test_explicit_encoding_overrides_bom(content, encoding):
    Path("named.txt").write_bytes(content.encode(encoding))
    assert read_text("named.txt", encoding=encoding) == content


def test_whitespace_around_items_is_ignored():
    Path("clean.txt").write_text(NAMES)
    Path("messy.txt").write_text("\n\n" + NAMES.replace("\n", " \xa0\n\t\n\xa0"), encoding="utf-8")
    models = [
        charrnn.train(name, lines=True, **TINY_SETTINGS).model
        for name in ("clean.txt", "messy.txt")
    ]
    assert has_same_weights(*models)
    assert charrnn.evaluate(models[0], "messy.txt") == charrnn.evaluate(models[0], "clean.txt")


@pytest.mark.parametrize(
    ("data", "encoding", "hint"),
    [
        (b"it\x92s", "utf-8", "--encoding cp1252"),
        (b"it\x81s", "cp1252", "--encoding utf-8"),
        (b"it\x81s", "windows-1252", "--encoding utf-8"),
        (b"\xef\xbb\xbfit\x92s", "cp1252", "byte order mark"),
    ],
)
def test_decode_error_suggests_another_encoding(data, encoding, hint):
    assert hint in get_error_message(
        "evaluate", "-m", "demo", "-", "--encoding", encoding, stdin=data
    )


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_encoding_suggested_for_missing_bom_works(encoding):
    Path("a.txt").write_bytes(PROSE.encode(f"{encoding}-le"))
    with pytest.raises(charrnn.CharrnnError, match="byte order") as caught:
        read_text("a.txt", encoding=encoding)
    assert read_text("a.txt", encoding=str(caught.value).split()[-1].rstrip(".")) == PROSE
