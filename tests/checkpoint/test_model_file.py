import functools
import json
import operator
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from harness import get_error_message
from samples import LABELLED, PAIRS_TSV, PROSE

import charrnn
from charrnn.checkpoint import storage

WORDS = {"words": True}
PAIRS = {
    "text": "".join(PAIRS_TSV.splitlines(keepends=True)[:60]),
    "source_column": "given",
    "target_column": "tidy",
    "steps": 30,
    "hidden": "16",
}


def test_model_file_is_self_contained_and_has_no_path_or_verbatim_text(trained):
    model = trained()
    shutil.copy(model.path, "moved.safetensors")
    assert charrnn.sample("moved.safetensors", rng_seed=1) == charrnn.sample(model, rng_seed=1)
    assert charrnn.evaluate("moved.safetensors", text=PROSE) == charrnn.evaluate(model, text=PROSE)
    assert "Give a file" in get_error_message("evaluate", "-m", "moved.safetensors")
    content = model.path.read_bytes()
    assert str(model.path.parent.parent).encode() not in content and b"old king" not in content


def test_save_does_not_copy_tensors():
    """Measures the peak RSS, since tracemalloc cannot see the library's allocations."""
    code = """if True:
        import pathlib, numpy
        from charrnn.checkpoint import storage
        tensors = {"a": numpy.arange(5, dtype="int8"), "b": numpy.ones(2**24, "float32")}
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        before = peak()
        storage.save_tensors(pathlib.Path("saved"), "model", {}, tensors)
        print(peak() - before)
    """
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 8_000  # kB, of 65,536
    assert safetensors.numpy.load_file("saved")["b"].sum() == 2**24


def test_mapped_model_has_same_weights_and_is_copy_on_write(trained):
    path = Path(shutil.copy(trained(**LABELLED).path, "."))
    mapped = charrnn.Model.load(path, mapped=True)
    np.testing.assert_equal(mapped.weights, trained(**LABELLED).weights)
    assert all(weight.flags.aligned for weight in mapped.weights.values())
    mapped.weights["head.bias"][:] = 0
    assert path.read_bytes() == trained(**LABELLED).path.read_bytes()


def test_save_uses_default_mode_or_mode_of_replaced_file(trained):
    path, plain = Path("saved/model.safetensors"), Path("plain")
    plain.touch()
    trained().save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o440)
    trained().save(path)
    assert path.stat().st_mode & 0o777 == 0o440 and [*path.parent.iterdir()] == [path]


def test_corrupt_and_foreign_files_are_rejected_by_name(trained):
    model, rng = trained(), random.Random(0)
    original = model.path.read_bytes()
    flipped = [bytearray(original) for _ in range(60)]
    header_end = original.index(b"}}") + 1
    for index, data in enumerate(flipped):
        data[rng.randrange(header_end if index % 2 else len(original))] ^= 1 << rng.randrange(8)
    huge_header = json.dumps(
        {"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}
    ).encode()
    for data in [
        *flipped,
        b"",
        original[:-1],
        b"\x80\x04cos\nsystem\n(S'touch pwned'\ntR.",
        (2**60).to_bytes(8, "little") + b"{}",
        len(huge_header).to_bytes(8, "little") + huge_header,
        safetensors.numpy.save({"x": np.zeros(3)}),
        safetensors.numpy.save({}, {"charrnn": "[]"}),
        model.path.with_name("state.safetensors").read_bytes(),
    ]:
        Path("bad.safetensors").write_bytes(data)
        with pytest.raises(charrnn.CharrnnError, match=r"bad\.safetensors"):
            charrnn.load("bad.safetensors")
    assert not Path("pwned").exists()


def test_newer_format_and_oversized_config_are_rejected(trained, monkeypatch):
    model = trained()
    config = msgspec.structs.replace(model.config, hidden=(16_000,) * 30)
    header = msgspec.structs.replace(model.build_header(), config=config)
    storage.save_tensors(Path("oversized"), "model", header, model.weights)
    assert "tensor ahead.0." in get_error_message("sample", "-m", "oversized")
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", storage.FORMAT + 1)
        model.save(Path("newer"))
    assert "Upgrade" in get_error_message("sample", "-m", "newer")


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {"config.vocab_size": 3}, r"the vocabulary has length \d+; expected 3"),
        ({}, {"corpus.target_words": ["a"]}, "corpus.target_words has length 1; expected 0"),
        (LABELLED, {"corpus.labels": ["a"]}, "corpus.labels has length 1; expected 3"),
        (LABELLED, {"corpus.label_counts": [1]}, "corpus.label_counts has length 1; expected 3"),
        (LABELLED, {"corpus.label_counts": [1, 0, 1]}, "corpus.label_counts contains 0"),
        ({}, {"tokenizer.end_mark": "§"}, "tokenizer.end_mark is '§'"),
        (PAIRS, {"tokenizer.end_mark": None}, "tokenizer.end_mark is None"),
        (WORDS, {"tokenizer.words.1": ""}, "the vocabulary has an empty word"),
        (WORDS, {"tokenizer.words.1": "a§"}, "a word contains '§'"),
        (WORDS, {"corpus.unwritten": "a"}, "corpus.unwritten is 'a'"),
        ({}, {"corpus.source_characters": "a"}, "config.encoder is .* corpus.source_characters"),
        (PAIRS, {"corpus.source_characters": ""}, "config.encoder is .* corpus.source_characters"),
    ],
)
def test_inconsistent_header_field_is_named(settings, changes, message, trained):
    model = trained(**settings)
    header = json.loads(msgspec.json.encode(model.build_header()))
    for dotted_path, value in changes.items():
        *parents, key = (int(x) if x.isdigit() else x for x in dotted_path.split("."))
        functools.reduce(operator.getitem, parents, header)[key] = value
    storage.save_tensors(Path("bad"), "model", header, model.tensors)
    with pytest.raises(charrnn.CharrnnError, match=f"^bad is damaged: {message}"):
        charrnn.load("bad")


def test_word_model_with_encoder_is_rejected(trained):
    model = trained(**PAIRS)
    header = json.loads(msgspec.json.encode(model.build_header()))
    header["tokenizer"]["words"] = [*model.tokenizer.characters]
    storage.save_tensors(Path("bad"), "model", header, model.tensors)
    with pytest.raises(charrnn.CharrnnError, match="expected none in a model of words"):
        charrnn.load("bad")


def test_inconsistent_tensor_is_named(trained):
    model = trained()
    others = dict(model.tensors)
    bias = others.pop("head.bias")
    for tensors, message in [
        ({}, "head.bias is missing"),
        ({"head.bias": bias, "extra": bias}, "extra is unexpected"),
        ({"head.bias": bias[:2]}, f"head.bias has shape (2,); expected ({len(bias)},)"),
        ({"head.bias": bias.astype("int8")}, "head.bias has dtype int8; expected float32"),
        ({"head.bias": bias + np.inf}, "head.bias contains NaN or infinity"),
    ]:
        storage.save_tensors(Path("bad"), "model", model.build_header(), others | tensors)
        assert f"bad is damaged: tensor {message}" in get_error_message("info", "-m", "bad")


def list_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(2, len(value))):
            yield from list_paths(value[key], (*path, key))


@pytest.mark.parametrize("settings", [LABELLED, WORDS, {"bidirectional": True}, PAIRS])
def test_fuzzed_header_succeeds_or_raises_charrnn_error(settings, trained):
    """The digest is valid, as in a file that another program wrote."""
    model, rng, outcomes = trained(**settings), random.Random(0), set()
    original = msgspec.json.encode(model.build_header())
    garbage = [None, True, -1, 0, 1, 7, 2**62, 0.5, 1e300, "", "x", "\n\n", [], [0], ["", ""], {}]
    jobs = [
        charrnn.info,
        lambda bad: charrnn.sample(bad, "a", length=9, rng_seed=0),
        lambda bad: charrnn.evaluate(bad, text="bako kilo"),
        lambda bad: list(charrnn.classify(bad, ["bako"])),
        lambda bad: charrnn.translate(bad, ["ba, ko"]),
        lambda bad: charrnn.score(bad, ["ba\tko"]),
        lambda bad: charrnn.export(bad, "bad.html"),
        lambda bad: charrnn.report(bad, "report.html", text="a"),
    ]
    shutil.copytree(model.path.parent, "bad")
    jobs += [charrnn.evaluate, lambda bad: charrnn.sample(bad, novel=True, length=9)]
    paths = [path for path in list_paths(json.loads(original)) if path]
    for _ in range(80):
        header, (*parents, key), value = (
            json.loads(original),
            rng.choice(paths),
            rng.choice(garbage),
        )
        functools.reduce(operator.getitem, parents, header)[key] = value
        storage.save_tensors(Path("bad/model.safetensors"), "model", header, model.weights)
        for job in jobs:
            try:
                job("bad")
                outcomes.add(True)
            except charrnn.CharrnnError:
                outcomes.add(False)
    assert outcomes == {True, False}


def test_unknown_training_setting_is_ignored(trained):
    model = trained()
    replace(model, settings=model.settings | {"novelty": 1}).save(Path("later.safetensors"))
    assert charrnn.sample("later.safetensors", rng_seed=1) == charrnn.sample(model, rng_seed=1)
