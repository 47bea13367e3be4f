"""Trains a packaged model. docs/packaged-models.md lists the books of each.

python benchmarks/build_model.py demo|multilingual BOOKS OUT

BOOKS is a directory of text files, plain or as .xz, with a paragraph on each line. For
`multilingual`, each file name starts with its language code. OUT becomes the run directory, and
the file to package is written into it as demo.safetensors or multilingual.safetensors.
"""

import dataclasses
import lzma
import random
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import msgspec

import charrnn
from charrnn.data.text_format import TextFormat

RECIPE = (
    "--init-from none --hidden 448 --ngrams 2,3,4,6 --max-size 11.9MB --min-count 10 --epochs 1"
)
PASSAGE_LENGTH = 40_000  # characters that keep one style, as a person's text does
INVISIBLE = {0x2060: None, 0xAD: None, 0x200A: None, 0xA0: " ", 0x2011: "-"}
STRAIGHT = str.maketrans("“”‘’", "\"\"''")
# The opening and closing quotes that each language's writers use. A repeated pair is more common.
QUOTE_STYLES = {
    "de": ["»«", "»«", "„“", "„“", '""', '""', "«»"],
    "fr": [("« ", " »"), ("« ", " »"), ("«\xa0", "\xa0»"), "«»", '""', "“”"],
    "es": ["«»", "«»", "“”", '""'],
    "pt": ["«»", "“”", '""'],
    "it": ["«»", "«»", "“”", '""'],
    "pl": ["„”", "„”", '""', "«»"],
    "ru": ["«»", "«»", "«»", '""', "„“"],
}
QUOTATIONS = {"de": r"»([^«»\n]*)«", "": r"[«„“\"] ?([^«»„“”\"\n]*?) ?[»”“\"]"}
# The German stems that the reform of 1996 spells with "ss".
REFORMED_STEMS = r"(?i)(\bda|m[uü]|l[aä]|w[uü]|wi|bi|l[ou]|fa|(?<!s)pa|ku|ri|ge|pre)ß(?![ei])"
# The format that is measured on a mixture of layouts suits none of them, so these replace it. That
# of `demo` is in generation/policy.py. The pair "»«" would be ambiguous with French "« »", so
# "«" may also close "«", which keeps it from opening a pair after a German »word« in a seed.
TEXT_FORMATS = {
    "demo": None,
    "multilingual": TextFormat(
        is_prose=True,
        has_sentences=True,
        prefix="\n",  # after a terminator, half of the samples would be Portuguese
        pairs=("()", "[]", '""', "“”", "„“”", "«»«"),
        line_biases=((-8, 0, 0, 0),),  # no line ends after a word or a comma
    ),
}


def vary_english(text: str, rng: random.Random) -> str:
    if rng.random() < 0.55:
        text = text.translate(STRAIGHT)
    return text.replace("—", rng.choices(["—", "--", " - ", " — ", " – "], [10, 6, 2, 1, 1])[0])


def vary_language(text: str, language: str, rng: random.Random) -> str:
    """Varies the quotes, apostrophes and dialogue dashes, and separates the paragraphs."""
    opening, closing = rng.choice(QUOTE_STYLES[language])
    text = re.sub(QUOTATIONS.get(language, QUOTATIONS[""]), rf"{opening}\1{closing}", text)
    text = re.sub("['’]", rng.choice("''’"), text)
    dash = rng.choices(["—", "–", "-", "--"], [8, 4, 3, 2])[0]
    text = re.sub(r"--|[—–]|(?<!\S)-|-(?=[ ,.])", dash, text)
    if language == "fr":
        text = re.sub(" (?=[!?;:])", rng.choice([" ", " ", "\xa0", ""]), text)
    if language == "de" and rng.random() < 0.5:
        text = re.sub(REFORMED_STEMS, r"\1ss", text)
    if rng.random() < 0.15:
        text = text.replace("...", "…")
    return text.replace("\n", "\n\n")


def vary_layout(text: str, rng: random.Random) -> str:
    """Varies dots, case, and how lines are broken."""
    if rng.random() < 0.7:
        text = text.replace("…", "...")
    if rng.random() < 0.02:
        text = text.lower()
    layout = rng.random()
    if layout < 0.4:
        wrapper = textwrap.TextWrapper(rng.randint(60, 80), break_on_hyphens=False)
        return "\n".join(map(wrapper.fill, text.split("\n")))
    return re.sub(r"\n+", "\n", text) if layout < 0.55 else text


def read_passages(book: Path) -> list[str]:
    with (lzma.open if book.suffix == ".xz" else open)(book, "rt", encoding="utf-8") as file:
        text = file.read().translate(INVISIBLE)
    return re.findall(rf"(?s).{{1,{PASSAGE_LENGTH}}}[^\n]*\n*", text)


def build_corpus(name: str, books: Path) -> str:
    rng = random.Random(0)
    passages = [
        (book.name[:2], passage)
        for book in sorted(books.glob("*.txt*"))
        for passage in read_passages(book)
    ]
    if name == "demo":
        return "".join(vary_layout(vary_english(text, rng), rng) for _, text in passages)
    rng.shuffle(passages)
    return "".join(vary_layout(vary_language(text, code, rng), rng) for code, text in passages)


def package_model(name: str, run_directory: Path, path: Path) -> None:
    model = charrnn.load(run_directory)
    corpus = msgspec.structs.replace(model.corpus, text_format=TEXT_FORMATS[name])
    dataclasses.replace(model, corpus=corpus).save(path)


def main(name: str, books: str, out: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        corpus = Path(directory, f"{'english' if name == 'demo' else name}.txt")
        corpus.write_text(build_corpus(name, Path(books)), encoding="utf-8")
        command = [sys.executable, "-m", "charrnn", "train", corpus, "-o", out, *RECIPE.split()]
        subprocess.run(command, check=True)
    package_model(name, Path(out), Path(out, f"{name}.safetensors"))


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in TEXT_FORMATS:
        sys.exit(__doc__)
    main(*sys.argv[1:])
