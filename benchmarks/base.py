"""Compares default runs on a few pages, which start from a packaged model, with runs from scratch.

python benchmarks/base.py TEXT... [--sizes 20000 80000] [--dictionary FILE] [--books BOOKS]

Each run learns `size` characters from `--start`, and is scored on the 20,000 that follow. BOOKS has
a text in each language, from which samples that change language are detected.
docs/packaged-models.md defines the columns.
"""

import argparse
import math
import re
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import mean

from build_model import read_passages
from samples import get_word_set, normalize_text, split_words

import charrnn

TEST_LENGTH, SAMPLE_LENGTH, WINDOW_WORDS = 20_000, 500, 12
# A capitalised word that does not start a sentence, a line or a quotation
NAME = re.compile(r"(?<=[^\W\d_][ ])\w+\b(?!$)")


class LanguageIdentifier:
    """Naive Bayes over words."""

    def __init__(self, books: Path) -> None:
        self.word_counts = {
            book.name: Counter(split_words("".join(read_passages(book))))
            for book in books.glob("*.txt*")
        }
        self.totals = {name: counts.total() for name, counts in self.word_counts.items()}

    def identify_language(self, words: list[str]) -> str:
        def compute_log_likelihood(name: str) -> float:
            counts, total = self.word_counts[name], self.totals[name]
            return sum(math.log(counts[word] / total + 1e-6) for word in words)

        return max(self.word_counts, key=compute_log_likelihood)

    def has_other_language(self, words: list[str], language: str) -> bool:
        starts = range(0, len(words) - WINDOW_WORDS + 1, WINDOW_WORDS // 2)
        return any(self.identify_language(words[x : x + WINDOW_WORDS]) != language for x in starts)


def measure_samples(
    texts: list[str], corpus: str, dictionary: set[str], identifier: LanguageIdentifier | None
) -> dict[str, float]:
    texts, corpus_words = list(map(normalize_text, texts)), get_word_set(corpus)
    samples = [split_words(text)[1:-1] for text in texts]
    names = [word.lower() for text in texts for word in NAME.findall(text) if word.istitle()]
    metrics = {"new_names": mean([name not in corpus_words for name in names] or [0])}
    words = [word for sample in samples for word in sample]
    metrics["new_words"] = mean(word not in corpus_words for word in words)
    if dictionary:
        metrics["non_words"] = mean(x not in corpus_words and x not in dictionary for x in words)
    if identifier:
        language = identifier.identify_language(split_words(corpus))
        metrics["other_language"] = mean(
            identifier.has_other_language(x, language) for x in samples
        )
    return metrics


def print_row(name: str, metrics: dict[str, float]) -> None:
    print(f"{name:<32}", *(f"{key} {value:.3f}" for key, value in metrics.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--sizes", nargs="+", type=int, default=[20_000])
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--count", type=int, default=100, help="of samples")
    parser.add_argument("--dictionary", type=Path)
    parser.add_argument("--books", type=Path)
    arguments = parser.parse_args()
    dictionary = (
        get_word_set(arguments.dictionary.read_text("utf-8")) if arguments.dictionary else set()
    )
    identifier = arguments.books and LanguageIdentifier(arguments.books)
    with tempfile.TemporaryDirectory() as directory:  # so that no run's time includes the imports
        charrnn.train(text="ab" * 100, out=directory, steps=1, device="cpu")
    for path in arguments.texts:
        text = path.read_text("utf-8-sig")[arguments.start :]
        for size in arguments.sizes:
            corpus, test_text = text[:size], text[size : size + TEST_LENGTH]
            excerpts = re.findall(f"(?s).{{{SAMPLE_LENGTH}}}", test_text)
            name = f"{path.stem} {size}"
            print_row(f"{name} real", measure_samples(excerpts, corpus, dictionary, identifier))
            for init_from in ("none", "auto"):
                with tempfile.TemporaryDirectory() as directory:
                    start_time = time.process_time()
                    charrnn.train(text=corpus, out=directory, init_from=init_from, device="cpu")
                    metrics = {"cpu_seconds": time.process_time() - start_time}
                    model = charrnn.load(directory)
                    metrics["loss"] = charrnn.evaluate(model, text=test_text).loss
                    samples = charrnn.samples(model, count=arguments.count, rng_seed=0)
                    metrics |= measure_samples(samples, corpus, dictionary, identifier)
                    print_row(f"{name} {model.corpus.base or 'scratch'}", metrics)


if __name__ == "__main__":
    main()
