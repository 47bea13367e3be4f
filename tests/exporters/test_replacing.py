"""An export replaces an earlier export, and no other file."""

import json
from pathlib import Path

import onnx
import pytest
from harness import get_error_message

import charrnn


@pytest.mark.parametrize("name", ["x.onnx", "x.mjs", "x.js", "x.html"])
def test_export_overwrites_only_file_that_starts_with_signature(name, trained):
    user_content = (
        "/* A bundle of my own, which holds one module that says: */\n// Exported by charrnn."
    )
    Path(name).write_text(user_content)
    with pytest.raises(charrnn.CharrnnError, match="did not write it"):
        charrnn.export(trained(), name)
    assert Path(name).read_text() == user_content
    charrnn.export(trained(), name, force=True)
    assert b"Exported by charrnn." in Path(name).read_bytes()[:48]
    charrnn.export(trained(lines=True), name)


def test_signature_is_onnx_doc_string(trained):
    assert onnx.load(charrnn.export(trained(), "x.onnx")).doc_string == "Exported by charrnn."
    assert ".onnx" in get_error_message("export", "-m", "demo", "-o", "x.txt", status=2)


def test_report_is_overwritten_regardless_of_suffix(trained):
    for text in ("one", "another"):
        html = charrnn.report(trained(), "report", text=text).read_text("utf-8")
        assert f'"tokens": {json.dumps([*text])}' in html
