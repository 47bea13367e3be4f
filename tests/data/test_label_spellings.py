import os
import zipfile
from pathlib import Path

import pytest
from harness import read_stored_split
from reading import format_csv, read_batches
from samples import NAMES

import charrnn
from charrnn.data import labels

QUICK = {"steps": 2, "hidden": 8}
BY_COLUMN = {"column": "name", "label_column": "kind"}
WORDS = NAMES.split()


def write_table(name, kinds, start=0):
    Path(name).write_text(format_csv(("name", "kind"), zip(WORDS[start:], kinds, strict=False)))


def write_tree(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def get_label_counts(result):
    corpus = charrnn.load(result.model).corpus
    return dict(zip(corpus.labels, corpus.label_counts, strict=True))


@pytest.mark.parametrize(
    ("first", "second", "is_merged"),
    [
        ("Italian", "ITALIAN", True),
        ("No", "no", True),
        ("1", "1.0", True),
        ("-1", "-1.00", True),
        ("A", "a", False),
        ("A1", "a1", False),
        ("1.1", "1.10", False),
        ("007", "7", False),
        ("1", "10", False),
    ],
)
def test_equivalent_spellings_are_merged(first, second, is_merged):
    assert labels.find_label(second, [first]) == (
        first if is_merged or first.lower() == second else None
    )
    assert labels.find_label(second, [first, second]) == second
    names, ids, _ = labels.assign_ids({second: 1, first: 2}, None, (), exact=False)
    assert names[ids[0] - 1] == (first if is_merged else second)


def test_spellings_in_file_are_merged(caplog):
    caplog.set_level("INFO", "charrnn")
    write_table("a.csv", ["italian", "Italian", "Italian", "1", "1", "1.0", "A", "a"] * 10)
    write_table("valid.csv", ["ITALIAN", "1.00"] * 5, start=100)
    options = BY_COLUMN | {"valid": "valid.csv", "out": "run", "hidden": 8}
    result = charrnn.train("a.csv", steps=2, **options)
    assert get_label_counts(result) == {"1": 30, "A": 10, "Italian": 30, "a": 10}
    assert "'italian' as 'Italian'" in caplog.text
    evaluation = charrnn.evaluate("run", "valid.csv")
    assert evaluation.loss == pytest.approx(result.valid_loss, abs=1e-4)
    assert charrnn.train("a.csv", steps=4, resume=True, **options).steps == 4


def test_fine_tuning_keeps_pretrained_spelling():
    write_table("a.csv", ["Italian", "Greek"] * 20)
    write_table("b.csv", ["ITALIAN"] * 20, start=100)
    base = charrnn.train("a.csv", **BY_COLUMN, **QUICK)
    tuned = charrnn.train("b.csv", init_from=base.model, **BY_COLUMN, steps=2)
    assert get_label_counts(tuned) == {"Greek": 20, "Italian": 40}


def test_labels_from_python_are_not_merged():
    result = charrnn.train(
        items=WORDS[:80], labels=["Italian", "italian", "1", "1.0"] * 20, **QUICK
    )
    assert get_label_counts(result) == dict.fromkeys(["1", "1.0", "Italian", "italian"], 20)


def test_equal_files_are_counted_but_links_are_read_once():
    write_tree({f"tree/yes/{n}.txt": "good" for n in range(30)})
    write_tree({f"tree/no/{n}.txt": WORDS[n % 5] for n in range(20)})
    write_tree({"tree/README.md": "notes", "tree/no/copy.txt": "zzz\n", "no/valid.txt": "zzz"})
    os.link("tree/yes/0.txt", "tree/yes/link.txt")
    options = {"files": True, "label_by": "folder", "valid": "no/valid.txt"}
    result = charrnn.train(["tree", "tree/no/1.txt"], **options, **QUICK)
    assert get_label_counts(result) == {"no": 20, "yes": 30}
    assert "zzz" not in read_stored_split(result, "train")


@pytest.mark.parametrize("source", ["tree", "tree.zip"])
def test_top_level_files_of_labelled_tree_are_skipped(source, caplog):
    caplog.set_level("INFO", "charrnn")
    files = {"tree/README": "x", "tree/LICENSE": "y", "tree/a/1": "one", "tree/b/1": "two"}
    write_tree(files)
    with zipfile.ZipFile("tree.zip", "w") as archive:
        for name in files:
            archive.write(name)
    assert read_batches(None, source, label_by="folder") == [(["one"], ["a"]), (["two"], ["b"])]
    assert "README" in caplog.text
    assert len(read_batches(None, source, label_by="file")) == 4


def test_directory_that_is_itself_a_label_keeps_its_files():
    write_tree({"yes/1": "one", "yes/2": "two", "yes/old/3": "three"})
    batches = read_batches(None, "yes", label_by="folder")
    assert [batch.labels for batch in batches] == [["yes"], ["yes"], ["old"]]


@pytest.mark.parametrize("label_count", [labels.MAX_LABELS + 1, 70_000])
def test_too_many_labels_are_rejected(label_count):
    """70,000 indices would overflow the dtype of a label."""
    names = [f"id{index}" for index in range(label_count)] * 3
    with pytest.raises(charrnn.CharrnnError, match="expected at most 2,000"):
        charrnn.train(items=["a"] * len(names), labels=names)
