"""Checks the documentation and the help against the program."""

import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import click
import numpy as np
import pytest
import xxhash
from harness import ROOT
from hatchling.builders.wheel import WheelBuilder
from safetensors import safe_open
from samples import NAMES, PROSE

import charrnn
from charrnn import config
from charrnn.cli import COMMANDS, command_group
from charrnn.data import spans
from charrnn.data.fingerprint import Fingerprint
from charrnn.data.token_sequence import TokenSequence

PAGES = {
    path.name: path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}


def get_command(name):
    return command_group.get_command(None, name)


def test_every_documented_command_parses():
    help_texts = [command.help for command in (command_group, *map(get_command, COMMANDS))]
    text = "\n".join([*PAGES.values(), *help_texts]).replace("$ ", "")
    examples = re.findall(rf"^ *charrnn ((?:{'|'.join(COMMANDS)})\b[^|>#\n]*)", text, re.M)
    assert len(examples) > 30
    for name, *arguments in map(shlex.split, examples):
        assert get_command(name).make_context(name, arguments).params


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_documented(name):
    manual = PAGES["commands.md"] + PAGES["configuration.md"] + PAGES["data.md"]
    options = [
        param.opts[-1] for param in get_command(name).params if isinstance(param, click.Option)
    ]
    assert [option for option in options if not re.search(f"{option}[` ]", manual)] == []


def test_every_setting_and_preset_is_documented_and_the_example_is_valid():
    page = PAGES["configuration.md"]
    assert all(
        f"`{key}`" in page for key in (*config.Config.__struct_fields__, *config.list_presets())
    )
    Path("example.toml").write_text(re.search("```toml\n(.*?)```", page, re.S)[1])
    assert config.gather_settings("example.toml", {})["time"] == 600


def test_ci_runs_the_readmes_test_command():
    command = re.search("^.*pytest.*$", PAGES["README.md"], re.M)[0]
    assert command in (ROOT / ".ci/run").read_text()


def test_wheel_contains_presets_demo_and_assets(tmp_path):
    wheel = next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"]))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
        assert archive.getinfo("charrnn/checkpoint/demo.safetensors").file_size < 12_000_000
    code = (
        "from charrnn import config, cli;"
        "print(config._PRESET_DIRECTORY, *config.list_presets(), flush=True);"
        "cli.main()"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code, "report", "-m", "demo", "-o", "page.html"],
        env=os.environ | {"PYTHONPATH": "site"},
        text=True,
    )
    assert output.split() == [
        str(tmp_path / "site/charrnn/configs"),
        *config.list_presets(),
        "page.html",
    ]


def test_links_between_pages_resolve():
    for source, page in PAGES.items():
        for name, anchor in re.findall(r"\]\((?:docs/)?([\w-]+\.md)?(?:#([\w-]*))?\)", page):
            headings = re.findall("^#+ (.*)", PAGES[name or source].lower(), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (source, name, anchor)


def test_every_public_name_is_documented():
    page = PAGES["python.md"]
    assert [name for name in charrnn.__all__ if not re.search(f"`{name}[`(]", page)] == []


@pytest.fixture(scope="module")
def pseudocode():
    functions = {"json": json, "xxhash": xxhash}
    exec(re.search("```python\n(.*?)```", PAGES["formats.md"], re.S)[1], functions)
    return functions


def test_digest_matches_pseudocode(pseudocode):
    with safe_open(charrnn.load("demo").path, "numpy") as file:
        header, tensors = json.loads(file.metadata()["charrnn"]), file.get_tensors()
    expected = header.pop("digest")
    assert pseudocode["compute_digest"](header, tensors) == expected


@pytest.mark.parametrize("has_items", [False, True])
def test_fingerprint_matches_pseudocode(pseudocode, has_items):
    tokenizer = charrnn.load("demo").tokenizer
    text = NAMES if has_items else PROSE
    sequence = TokenSequence(tokenizer.encode(text), None, tokenizer.start, has_items)
    fingerprint = Fingerprint.from_text(sequence, spans.from_bounds())
    if has_items:
        candidates = [tokenizer.encode(line).tolist() for line in text.splitlines(keepends=True)]
    else:
        candidates = np.lib.stride_tricks.sliding_window_view(sequence.ids, 24).tolist()
    compute_key = pseudocode["hash_item" if has_items else "hash_24_gram"]
    hashes = [compute_key(ids, fingerprint.stride) for ids in candidates]
    keys = [key for key, is_entry in hashes if is_entry]
    assert all(pseudocode["contains"](fingerprint.bits, key) for key in keys)
    bit_indices = {(key >> 36) % (8 * len(fingerprint.bits)) for key in keys}
    assert len(bit_indices) == int.from_bytes(fingerprint.bits).bit_count() > 10
