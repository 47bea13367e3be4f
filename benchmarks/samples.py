"""Measures default samples beside plain sampling, markovify and the real text.

python benchmarks/samples.py MODEL CORPUS [--count 200]

It needs `pip install markovify transformers`, and downloads distilgpt2 as the judge, which suits
English only. CORPUS is MODEL's training text. docs/benchmarks.md defines the columns.
"""

import argparse
import random
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import mean

import charrnn

JUDGE, JUDGED_COUNT, LENGTH, COPIED_SPAN = "distilbert/distilgpt2", 100, 500, 30
MAX_MARKOV_LENGTH = 2_000_000
STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")
NAME, NAME_SEED = "Quorvex", '"Come in," said Quorvex. Mary looked at Quorvex. Quorvex smiled. '


def normalize_text(text: str) -> str:
    return " ".join(text.translate(STRAIGHT_QUOTES).split())


def split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+(?:'[a-z]+)?", text.translate(STRAIGHT_QUOTES).lower())


@cache
def get_word_set(text: str) -> set[str]:
    return set(split_words(" ".join(set(text.split()))))


def list_spans(text: str) -> Iterator[str]:
    return (text[start : start + COPIED_SPAN] for start in range(len(text)))


@cache
def load_judge() -> tuple:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(JUDGE).requires_grad_(False)
    return AutoTokenizer.from_pretrained(JUDGE), model


def compute_judge_loss(texts: list[str]) -> float:
    """Returns the judge's NLL in nats per character."""
    tokenizer, model = load_judge()
    batches = [tokenizer("\n" + text, return_tensors="pt").input_ids for text in texts]
    total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in batches)
    return total / sum(map(len, texts))


def compute_copied_fraction(text: str, corpus_spans: set[str]) -> float:
    starts = [start for start, span in enumerate(list_spans(text)) if span in corpus_spans]
    return len({start + offset for start in starts for offset in range(COPIED_SPAN)}) / len(text)


def measure_quality(texts: list[str], corpus: str, dictionary: set[str]) -> dict[str, float]:
    texts, rng = [normalize_text(text)[:LENGTH] for text in texts], random.Random(0)
    corpus_words = get_word_set(corpus)
    corpus_spans = set(list_spans("\n".join(texts))).intersection(
        list_spans(normalize_text(corpus))
    )
    samples = [split_words(text)[1:-1] for text in texts]
    groups = [[word for words in rng.sample(samples, 20) for word in words[:70]] for _ in range(30)]
    names = [re.findall(r"(?<=[a-z,] )[A-Z][a-z]{2,}\b(?!$)", text) for text in texts]
    known_words = corpus_words | dictionary
    return {
        "judge": compute_judge_loss(texts[:JUDGED_COUNT]),
        "non_words": mean(word not in known_words for words in samples for word in words),
        "repeats": mean(
            any(earlier[:5] == word[:5] for earlier in words[max(0, index - 15) : index])
            for words in samples
            for index, word in enumerate(words)
            if len(word) > 4
        ),
        "distinct": mean(len(set(group)) / len(group) for group in groups),
        "foreign": mean(any(name.lower() not in corpus_words for name in x) for x in names),
        "copied": mean(compute_copied_fraction(text, corpus_spans) for text in texts),
    }


def is_unbalanced(text: str) -> bool:
    """Counts each kind of mark. A single quote is one that is not between two letters."""
    text = re.sub(r"(?<=\w)['’](?=\w)", "", text)
    has_odd_count = text.count('"') % 2 or text.count("'") % 2
    pairs = ("()", "[]", "“”", "‘’", "»«", "「」")
    return bool(has_odd_count) or any(text.count(x) != text.count(y) for x, y in pairs)


def measure_edges(model: charrnn.Model, count: int, **options: float) -> dict[str, float]:
    def draw_samples(seed: str = "", **extra_options: int) -> list[str]:
        return charrnn.samples(model, seed, count, rng_seed=1, **options, **extra_options)

    texts, sentences = draw_samples(), draw_samples(sentences=2)
    quoted = [text for text in sentences if re.search(r"[\"“”‘»«「」]|\W['’]", text)]
    return {
        "ends_in_sentence": mean(not re.search(r"[.!?…。！？]\W*\Z", text) for text in texts),
        "starts_in_sentence": mean(text.lstrip("\n \"'“‘»(")[:1].islower() for text in texts),
        "extends_seed": mean(x[:1].isalpha() for x in draw_samples("hello world", length=8)),
        "unbalanced": mean(map(is_unbalanced, texts)),
        "unbalanced_sentences": mean(map(is_unbalanced, quoted or [""])),
        "lines_over_90": mean(len(line) > 90 for x in texts for line in x.split("\n") if line),
        "reuses_name": mean(NAME in text[:LENGTH] for text in draw_samples(NAME_SEED)),
    }


def generate_markov_samples(corpus: str, count: int) -> list[str]:
    import markovify

    random.seed(0)
    chain, texts = markovify.Text(normalize_text(corpus[:MAX_MARKOV_LENGTH])), [""] * count
    for index in range(count):
        while len(texts[index]) < LENGTH:
            texts[index] += (chain.make_sentence(tries=100) or "") + " "
    return texts


def print_row(name: str, metrics: dict[str, float]) -> None:
    print(f"{name:<10}", *(f"{key} {value:.3f}" for key, value in metrics.items()), sep="  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--dictionary", type=Path, default="/usr/share/dict/american-english")
    arguments = parser.parse_args()
    model, count = charrnn.load(arguments.model), arguments.count
    corpus = arguments.corpus.read_text("utf-8-sig")
    dictionary = get_word_set(arguments.dictionary.read_text("utf-8"))
    starts = [index * (len(corpus) - LENGTH) // count for index in range(count)]
    for name, texts in {
        "default": charrnn.samples(model, "", count, rng_seed=0),
        "-t 0.8": charrnn.samples(model, "", count, rng_seed=0, temperature=0.8),
        "markovify": generate_markov_samples(corpus, count),
        "real": [corpus[start : start + LENGTH] for start in starts],
    }.items():
        print_row(name, measure_quality(texts, corpus, dictionary))
    print_row("default", measure_edges(model, count))
    print_row("-t 0.8", measure_edges(model, count, temperature=0.8))


if __name__ == "__main__":
    main()
