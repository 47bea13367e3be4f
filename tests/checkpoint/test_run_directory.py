"""Which files belong to a run directory, and how they are replaced."""

import gc
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
from harness import ROOT, make_interrupt_callback, read_metrics
from hatchling.builders.wheel import WheelBuilder
from samples import LABELLED, NAMES, PAIRS, PROSE, SURNAMES

import charrnn
from charrnn.checkpoint.run_directory import RunDirectory
from charrnn.io import atomic, ownership

SMALL = {"hidden": 8, "batch_size": 8, "valid_every": 5}


def read_manifest(directory="run"):
    return Path(directory, "charrnn-files.txt").read_text().split()


def list_files(directory="run"):
    paths = (x.relative_to(directory).as_posix() for x in Path(directory).rglob("*") if x.is_file())
    return sorted(set(paths) - {".lock", "charrnn-files.txt"})


def test_manifest_lists_written_files_and_force_removes_only_those(book):
    names, labels = zip(*SURNAMES, strict=True)
    charrnn.train(items=names, labels=labels, out="run", steps=2, **SMALL)
    assert read_manifest() == list_files() and "encoded-corpus/train-labels.bin" in read_manifest()
    Path("run/encoded-corpus/notes.bin").write_text("user")
    Path("outside").write_text("user")
    with Path("run/charrnn-files.txt").open("a") as file:
        file.write("../outside\n")
    charrnn.train(book, out="run", force=True, steps=2, **SMALL)
    assert set(list_files()) - set(read_manifest()) == {"encoded-corpus/notes.bin"}
    assert "encoded-corpus/train-labels.bin" not in list_files() and Path("outside").exists()


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("layout", [{"indent": 2}, {"sort_keys": True}])
def test_resume_accepts_reformatted_metrics(layout, has_manifest, book):
    charrnn.train(book, out="run", steps=10, **SMALL)
    if not has_manifest:
        Path("run/charrnn-files.txt").unlink()
    lines = "".join(json.dumps(line, **layout) + "\n" for line in read_metrics("run"))
    Path("run/metrics.jsonl").write_text(lines)
    assert charrnn.train(out="run", resume=True, steps=15).steps == 15


@pytest.mark.parametrize("name", ["metrics.jsonl", "encoded-corpus/train.bin"])
def test_copied_model_does_not_claim_sibling_files(name, trained, book):
    Path("foreign/encoded-corpus").mkdir(parents=True)
    shutil.copy(trained().path, "foreign")
    Path("foreign", name).write_text('{"step": 1, "loss": 2}\n')
    with pytest.raises(charrnn.CharrnnError, match=f"{name} is another tool's"):
        charrnn.train(book, out="foreign", force=True, steps=1)
    assert Path("foreign", name).read_text() == '{"step": 1, "loss": 2}\n'


@pytest.mark.parametrize("fixture", ["format-1", "format-2/run"])
@pytest.mark.parametrize("has_state", [True, False])
def test_directory_without_manifest_is_recognized_and_replaceable(fixture, has_state, book):
    shutil.copytree(ROOT / "tests/fixtures" / fixture, "run")
    if not has_state:
        Path("run/state.safetensors").unlink()
    with RunDirectory(Path("run")).claim():
        assert all(ownership.is_charrnn_file(Path("run", name)) for name in list_files())
    with pytest.raises(charrnn.CharrnnError, match="belongs to a trained model"):
        charrnn.report("demo", "run/metrics.jsonl", force=True)
    charrnn.train(book, out="run", force=True, steps=2, **SMALL)
    assert read_manifest() == list_files() and charrnn.evaluate("run").characters


@pytest.fixture
def windows_file_locking(monkeypatch):
    """Refuses to move, replace or delete a mapped file, or a directory that holds one."""
    if not Path("/proc/self/maps").exists():
        pytest.skip("needs /proc")

    def reject_mapped_paths(function):
        def call_checked(*paths, **options):
            lines = Path("/proc/self/maps").read_text().splitlines()
            mapped = {line.split(maxsplit=5)[-1] + "/" for line in lines}
            parent = f"/proc/self/fd/{options['dir_fd']}" if options.get("dir_fd") else ""
            for path in paths:
                prefix = f"{Path(parent, path).resolve()}/"
                if any(mapped_path.startswith(prefix) for mapped_path in mapped):
                    raise PermissionError(13, "Access is denied", str(path))
            return function(*paths, **options)

        return call_checked

    monkeypatch.setattr(atomic, "REPLACE_TIMEOUT", 0)
    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, reject_mapped_paths(getattr(os, name)))


def test_no_file_is_replaced_while_mapped(windows_file_locking, book):
    """As in a notebook, which keeps loaded models and the last traceback."""
    with pytest.raises(charrnn.CharrnnError, match="diverged") as failed:
        charrnn.train(book, out="run", steps=30, lr=1e9, **SMALL)
    assert not Path("run").exists()
    with pytest.raises(KeyboardInterrupt) as stopped:
        charrnn.train(book, out="run", steps=10, on_event=make_interrupt_callback(7), **SMALL)
    model = charrnn.load("run")
    assert charrnn.train(out="run", resume=True).steps == 10
    assert charrnn.train(book, out="run", force=True, steps=60, **SMALL).steps == 60
    Path("names.txt").write_text(NAMES)
    charrnn.train("names.txt", out="run", force=True, init_from="run", steps=2)
    assert read_manifest() == list_files() and failed.tb and stopped.tb
    assert model.results.steps == 7 and charrnn.sample(model, length=5)


@pytest.mark.parametrize(
    "corpus",
    [
        {"text": PROSE},
        {"text": PROSE, "words": True},
        {"items": [name for name, _ in SURNAMES], "labels": [label for _, label in SURNAMES]},
        {"pairs": PAIRS[:200]},
    ],
    ids=["text", "words", "labels", "pairs"],
)
def test_train_closes_maps_without_garbage_collection(corpus, windows_file_locking, monkeypatch):
    def list_maps():
        lines = Path("/proc/self/maps").read_text().splitlines()
        run_path = str(Path("run").resolve())
        return [line for line in lines if run_path in line]

    map_counts = []
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    gc.disable()
    try:
        options = {"out": "run", "steps": 3, **SMALL, **corpus}
        charrnn.train(on_event=lambda _: map_counts.append(len(list_maps())), **options)
        assert max(map_counts) > 0 and list_maps() == []
        charrnn.train(force=True, **options)
        assert charrnn.evaluate("run").characters and list_maps() == []
        shutil.rmtree("run")
    finally:
        gc.enable()


def lock_model_file(monkeypatch, is_locked):
    """Imitates Windows while another process has run/model.safetensors open."""
    replace, model = os.replace, Path("run/model.safetensors").resolve()

    def replace_unless_locked(source, target):
        if Path(target).resolve() == model and model.exists() and is_locked():
            raise PermissionError(13, "Access is denied", str(target))
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_locked)


@pytest.mark.parametrize("force", [False, True])
def test_save_retries_while_model_file_is_open(force, book, monkeypatch):
    if force:
        charrnn.train(book, out="run", steps=1, **SMALL)
    denials = [True] * 3
    lock_model_file(monkeypatch, lambda: denials and denials.pop())
    charrnn.train(book, out="run", force=force, steps=15, **SMALL)
    assert not denials and charrnn.load("run").results.steps == 15


def test_save_reports_model_file_that_stays_open(trained, monkeypatch):
    path = Path("run/model.safetensors")
    trained().save(path)
    expected = path.read_bytes()
    monkeypatch.setattr(atomic, "REPLACE_TIMEOUT", 0)
    lock_model_file(monkeypatch, lambda: True)
    with pytest.raises(atomic.FileInUseError, match="Close any program that has it open"):
        trained(lines=True).save(path)
    assert path.read_bytes() == expected and [*path.parent.iterdir()] == [path]


def test_loaded_model_finds_corpus_after_chdir(trained, monkeypatch):
    shutil.copytree(trained().path.parent, "user")
    model, expected = charrnn.load("user"), charrnn.evaluate("user")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert model.name == "user" and charrnn.evaluate(model) == expected


def test_load_is_cached_until_file_changes(trained):
    path = Path("model.safetensors")
    trained().save(path)
    assert charrnn.load(path) is charrnn.load(path)
    trained(lines=True).save(path)
    assert charrnn.load(path).tokenizer.has_items


def test_cached_model_is_read_only(trained):
    model = charrnn.load(trained(**LABELLED).path)
    for array in (*model.weights.values(), model.linear.values):
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0


def test_wheel_contains_each_packaged_model(tmp_path):
    wheel = next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"]))
    with zipfile.ZipFile(wheel) as archive:
        for name in ("demo", "multilingual"):
            data = archive.read(f"charrnn/checkpoint/{name}.safetensors")
            assert data == charrnn.load(name).path.read_bytes()
            assert len(data) <= 12_000_000
