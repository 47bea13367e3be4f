"""`classify` against LinearSVC and fastText. Needs scikit-learn and fasttext-numpy2.

python benchmarks/classifying.py table FILE COLUMN LABEL_COLUMN [TEST_FILE]
python benchmarks/classifying.py paragraphs TEXT...   each text is a label
python benchmarks/classifying.py topics               Python's standard library, by area
python benchmarks/classifying.py lines TEXT...        trained as running text, tested by the line

Times are CPU seconds.
"""

import ast
import csv
import json
import os
import random
import re
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import commands
import fasttext
import numpy as np
from commands import SCRATCH, show
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import charrnn

Pairs = list[tuple[str, str]]
Predict = Callable[[Sequence[str]], Sequence[str]]
TIMED_TEXTS = 3000
FASTTEXT = {"epoch": 25, "lr": 0.5, "wordNgrams": 2, "dim": 50, "bucket": 500_000, "thread": 1}
# The label of a docstring is the area of the module that holds it.
AREAS = {
    "concurrency": "asyncio multiprocessing concurrent threading.py queue.py subprocess.py",
    "mail": "email mailbox.py smtplib.py imaplib.py poplib.py",
    "numbers": "_pydecimal.py statistics.py fractions.py random.py numbers.py",
    "graphics": "tkinter turtle.py",
    "web": "http urllib wsgiref xmlrpc xml html",
    "testing": "unittest doctest.py pdb.py bdb.py logging",
}


def read_table(file: str, column: str, label_column: str) -> Pairs:
    with Path(file).open(encoding="utf-8-sig", newline="") as rows:
        return [(row[column], row[label_column]) for row in csv.DictReader(rows)]


def read_paragraphs(*files: str) -> Pairs:
    pairs = []
    for path in map(Path, files):
        parts = (" ".join(x.split()) for x in re.split(r"\n\s*\n", path.read_text("utf-8-sig")))
        book_pairs = [(part[:400], path.stem) for part in parts if len(part) > 80]
        pairs += book_pairs[:: 1 + len(book_pairs) // 1000]
    return pairs


def collect_docstrings() -> Pairs:
    root, areas_by_text = Path(sysconfig.get_path("stdlib")), {}
    for area, names in AREAS.items():
        for location in (root / name for name in names.split()):
            for path in [location] if location.is_file() else sorted(location.rglob("*.py")):
                for node in ast.walk(ast.parse(path.read_bytes())):
                    if (
                        isinstance(node, ast.FunctionDef | ast.ClassDef)
                        and "test" not in path.parts
                    ):
                        text = " ".join((ast.get_docstring(node) or "").split())
                        areas_by_text[text[:300]] = area
    return [pair for pair in areas_by_text.items() if len(pair[0]) > 80]


def split(pairs: Pairs) -> tuple[Pairs, Pairs]:
    random.Random(0).shuffle(pairs)
    return pairs[len(pairs) // 10 :], pairs[: len(pairs) // 10]


def as_table(train: Pairs) -> list[object]:
    """The arguments with which `train` learns these pairs."""
    with (SCRATCH / "train.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *train])
    return [file.name, "--column", "text", "--label-column", "label"]


def read_lines(*files: str) -> tuple[Pairs, Pairs]:
    train, test = [], []
    (SCRATCH / "texts").mkdir()
    for path in map(Path, files):
        first, last = commands.split(path)
        for pairs, part in ((train, first), (test, last)):
            pairs += [(x, path.stem) for x in part.read_text("utf-8").split("\n") if x.strip()]
        first.rename(SCRATCH / "texts" / path.name)
    return train, test


READERS = {"table": read_table, "paragraphs": read_paragraphs, "topics": collect_docstrings}


def load_task(job: str, *arguments: str) -> tuple[list[object], Pairs, Pairs]:
    """The arguments for `train`, the pairs that they stand for, and the pairs to test on."""
    if job == "lines":
        return [SCRATCH / "texts", "--label-by", "file"], *read_lines(*arguments)
    if job == "table" and len(arguments) == 4:
        train, test = read_table(*arguments[:3]), read_table(arguments[3], *arguments[1:3])
    elif source := READERS.get(job):
        train, test = split(source(*arguments))
    else:
        sys.exit(__doc__)
    return as_table(train), train, test


def fit_svm(train: Pairs) -> Predict:
    vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(1, 5), sublinear_tf=True)
    return make_pipeline(vectorizer, LinearSVC()).fit(*zip(*train, strict=True)).predict


def fit_fasttext(train: Pairs, **subwords: int) -> Predict:
    def tokenize(text: str) -> str:
        return " ".join(re.findall(r"\w+|\S", text.lower()))

    names = sorted({label for _, label in train})
    rows = [f"__label__{names.index(label)} {tokenize(text)}\n" for text, label in train]
    random.Random(0).shuffle(rows)
    (path := SCRATCH / "fasttext.txt").write_text("".join(rows), encoding="utf-8")
    model = fasttext.train_supervised(str(path), verbose=0, **FASTTEXT, **subwords)
    return lambda texts: [
        names[int(x[0].removeprefix("__label__"))]
        for x in model.predict([*map(tokenize, texts)])[0]
    ]


def format_metrics(predictions: Sequence[str | None], labels: Sequence[str]) -> str:
    predictions = [prediction or "" for prediction in predictions]
    accuracy = np.mean(np.array(predictions) == labels)
    error = np.sqrt(accuracy * (1 - accuracy) / len(labels))
    f1 = f1_score(
        labels, predictions, labels=sorted({*labels, *predictions} - {""}), average="macro"
    )
    return f"{accuracy:.1%} ± {100 * error:.1f}, macro F1 {f1:.1%}"


def report_peers(train: Pairs, test: Pairs) -> None:
    texts, labels = zip(*test, strict=True)
    for name, fit in (
        ("LinearSVC", fit_svm),
        ("fastText, words", fit_fasttext),
        ("fastText, with subwords", lambda pairs: fit_fasttext(pairs, minn=2, maxn=5)),
    ):
        start_time = time.process_time()
        predict = fit(train)
        fit_end_time = time.process_time()
        predict(repeat_texts(texts))
        speed = TIMED_TEXTS / (time.process_time() - fit_end_time)
        show(name, format_metrics(predict(texts), labels))
        show(
            "  speed", f"{speed:,.0f} texts a second; trained in {fit_end_time - start_time:.1f} s"
        )


def report_training(arguments: list[object]) -> Path:
    start_time = sum(os.times()[2:4])
    run = commands.train(*arguments)
    seconds, size = sum(os.times()[2:4]) - start_time, run.model.stat().st_size / 1e6
    show("charrnn", f"{run.loss:.4f} in {seconds:.1f} s, {size:.1f} MB")
    return run.model


def report_model(model: Path, test: Pairs) -> None:
    def classify(texts: Sequence[str]) -> list[dict]:
        (path := SCRATCH / "test.txt").write_text("\n".join(texts) + "\n", encoding="utf-8")
        output = commands.run_charrnn("classify", "-m", model, path, "--json")[1]
        return [json.loads(line) for line in output.split("\n")[:-1]]

    texts, labels = zip(*test, strict=True)
    results = classify(texts)
    show(f"  {len(test):,} texts", format_metrics([x["label"] for x in results], labels))
    for case in (str.upper, str.lower):
        predictions = [x["label"] for x in classify([*map(case, texts)])]
        show(f"  in {case.__name__} case", format_metrics(predictions, labels))
    is_correct = np.array([x["label"] for x in results]) == labels
    confidences = np.array([max(x["probabilities"].values(), default=0) for x in results])
    gaps = np.bincount(np.minimum(9, 10 * confidences).astype(int), is_correct - confidences)
    show("  expected calibration error, in ten bins", f"{abs(gaps).sum() / len(test):.1%}")
    loaded_model = charrnn.load(model)
    list(charrnn.classify(loaded_model, texts[:1024]))
    start_time = time.process_time()
    list(charrnn.classify(loaded_model, repeat_texts(texts)))
    speed = TIMED_TEXTS / (time.process_time() - start_time)
    show("  speed", f"{speed:,.0f} texts a second")


def repeat_texts(texts: Sequence[str]) -> list[str]:
    return [texts[index % len(texts)] for index in range(TIMED_TEXTS)]


if __name__ == "__main__":
    arguments, train, test = load_task(*sys.argv[1:] or [""])
    report_model(report_training(arguments), test)
    report_peers(train, test)
