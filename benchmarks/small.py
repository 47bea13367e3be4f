"""Default runs on short lists and a few pages, against a Kneser-Ney trigram model.

python benchmarks/small.py lists surnames.csv [--languages Japanese English] [--sizes 50 150]
python benchmarks/small.py pages TEXT... [--sizes 2000 8000]
"""

import argparse
import collections
import csv
import math
import random
import statistics
import tempfile
from pathlib import Path

from commands import SCRATCH, show

import charrnn

DISCOUNTS = (0.6, 0.75, 0.9)
TEST_ITEMS, TEST_CHARACTERS = 400, 5000


def compute_trigram_bits(train: list[str], test: list[str], discount: float) -> float:
    """Interpolated Kneser-Ney. Each text ends with a line end, which is scored too."""
    counts = [collections.defaultdict(collections.Counter) for _ in range(3)]
    for text in (f"\n\n{item}\n" for item in train):
        for index in range(2, len(text)):
            counts[2][text[index - 2 : index]][text[index]] += 1
    for order in (2, 1):
        for context, next_counts in counts[order].items():
            counts[order - 1][context[1:]].update(next_counts.keys())
    alphabet, bits = counts[0][""], []
    for text in (f"\n\n{item}\n" for item in test):
        for index in range(2, len(text)):
            prob = 1 / (len(alphabet) + 1)
            for order in range(3):
                if context_counts := counts[order].get(text[index - order : index]):
                    discounted_count = max(0, context_counts[text[index]] - discount)
                    prob = (
                        discounted_count + discount * len(context_counts) * prob
                    ) / context_counts.total()
            # As in charrnn, it takes 21 more bits to say which unknown character it is.
            bits.append(21 * (text[index] not in alphabet) - math.log2(prob))
    return statistics.mean(bits)


def compare(name: str, train: list[str], test: list[str], longer: str, **corpus: object) -> None:
    trigram_bits = min(compute_trigram_bits(train, test, discount) for discount in DISCOUNTS)
    summary = f"trigram {trigram_bits:.3f}"
    for budget in [{}, {"time": longer}] if longer else [{}]:
        result = charrnn.train(
            out=tempfile.mkdtemp(dir=SCRATCH), init_from="none", **corpus, **budget
        )
        model_bits = charrnn.evaluate(result.model, text="\n".join(test) + "\n").bpc
        summary += (
            f"; {budget.get('time', 'default')} {model_bits:.3f} ({model_bits - trigram_bits:+.3f})"
        )
        summary += f" at step {charrnn.load(result.model).results.best_step}"
        if "items" in corpus:
            samples = charrnn.samples(result.model, count=1000, rng_seed=0)
            summary += f", {sum(map(set(train).__contains__, samples)) / 1000:.1%} copies"
    show(name, summary)


def benchmark_lists(arguments: argparse.Namespace) -> None:
    with arguments.files[0].open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for size in arguments.sizes or (50, 150, 400, 2000):
        for language in arguments.languages:
            names = sorted({row["surname"].strip() for row in rows if row["language"] == language})
            random.Random(arguments.seed).shuffle(names)
            train, test = names[:size], names[size : size + TEST_ITEMS]
            if len(test) >= TEST_ITEMS / 4:
                compare(f"{size} {language} surnames", train, test, arguments.longer, items=train)


def benchmark_pages(arguments: argparse.Namespace) -> None:
    for size in arguments.sizes or (2000, 8000, 15_000):
        for path in arguments.files:
            text = path.read_text(encoding="utf-8-sig")
            text = text[len(text) // 3 :]  # past any front matter
            train, test = text[:size], text[size : size + TEST_CHARACTERS]
            compare(f"{size} of {path.name}", [train], [test], arguments.longer, text=train)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["lists", "pages"])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--sizes", nargs="*", type=int)
    languages = ["Japanese", "English", "Russian", "Italian", "German", "Czech"]
    parser.add_argument("--languages", nargs="*", default=languages)
    parser.add_argument("--longer", default="", help="also train for this time, such as 15s")
    parser.add_argument("--seed", type=int, default=0, help="chooses the names")
    arguments = parser.parse_args()
    {"lists": benchmark_lists, "pages": benchmark_pages}[arguments.job](arguments)


if __name__ == "__main__":
    main()
