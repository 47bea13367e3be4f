"""Training against zpaq and KenLM, on the last 10% of each text. Run nothing else.

python benchmarks/training.py TEXT... [--budgets "" "--time 12s"] [--orders 7 10] [--words]
"""

import argparse
import json
import math
import shlex
from pathlib import Path

import commands
import compressor
import kenlm
from commands import show

import charrnn
from charrnn.data.tokenizer import to_code_points


def compare_characters(corpus: Path, arguments: argparse.Namespace) -> None:
    train, valid = commands.split(corpus)
    for budget in arguments.budgets:
        run = commands.train(train, "--valid", valid, *commands.FROM_SCRATCH, *shlex.split(budget))
        show(f"{corpus.name}: train {budget}", run)
        if arguments.dynamic:
            seconds, output = commands.run_charrnn(
                "evaluate", valid, "-m", run.model, "--dynamic", "--json"
            )
            show("  evaluate --dynamic", f"{json.loads(output)['loss']:.4f} in {seconds:.1f} s")
        if arguments.copied:
            record = json.loads(
                commands.run_charrnn("evaluate", "-m", run.model, "--bleu", "--json")[1]
            )
            show("  copied", f"{record['copied']:.2%}")
    if compressor.is_installed():
        parts = (path.read_text(encoding="utf-8") for path in (train, valid))
        show(f"{corpus.name}: zpaq", compressor.compress(*parts))
    if arguments.orders and kenlm.is_built():
        texts = [
            to_code_points(path.read_text(encoding="utf-8")).tolist() for path in (train, valid)
        ]
        for order in arguments.orders:
            show(f"{corpus.name}: KenLM of order {order}", kenlm.fit_and_score(*texts, order))


def compare_words(corpus: Path, arguments: argparse.Namespace) -> None:
    """Both models see the same tokens, with the same words unknown."""
    train, valid = commands.split(corpus)
    run = commands.train(train, "--valid", valid, "--words")
    result, tokenizer = charrnn.evaluate(run.model), charrnn.load(run.model).tokenizer
    show(f"{corpus.name}: train --words", f"{run}; {len(tokenizer):,} symbols")
    show(
        "  whole held-out text",
        f"perplexity {result.word_perplexity:.1f}, {result.loss:.4f} a character",
    )
    if kenlm.is_built():
        texts = [
            tokenizer.encode(path.read_text(encoding="utf-8")).tolist() for path in (train, valid)
        ]
        kenlm_perplexity = math.exp(kenlm.fit_and_score(*texts, 5).loss)
        show(
            "  KenLM of order 5",
            f"perplexity {kenlm_perplexity:.1f}: {result.word_perplexity / kenlm_perplexity:.2f}",
        )


def compare_molecules(corpus: Path, arguments: argparse.Namespace) -> None:
    from rdkit import Chem, RDLogger

    RDLogger.DisableLog("rdApp.*")
    for budget in arguments.budgets:
        run = commands.train(corpus, "--lines", *shlex.split(budget))
        drawn = charrnn.samples(run.model, count=10_000, temperature=1, rng_seed=0)
        valid_fraction = sum(Chem.MolFromSmiles(item) is not None for item in drawn) / len(drawn)
        show(f"{corpus.name}: train {budget}", f"{run}; {valid_fraction:.1%} valid")


def compare_items(corpus: Path, arguments: argparse.Namespace) -> None:
    show(f"{corpus.name}: train", commands.train(corpus, "--lines", "--valid-fraction", 0.1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--budgets", nargs="*", default=[""], help='"" is the default run')
    parser.add_argument("--orders", nargs="*", type=int, default=[7, 10], help="KenLM's")
    parser.add_argument("--dynamic", action="store_true", help="also evaluate dynamically")
    parser.add_argument("--copied", action="store_true", help="also measure quotation")
    for option, job, description in (
        ("--words", compare_words, "a model of words"),
        ("--items", compare_items, "a list"),
        ("--molecules", compare_molecules, "a list of SMILES strings; needs rdkit"),
    ):
        parser.add_argument(option, dest="job", action="store_const", const=job, help=description)
    arguments = parser.parse_args()
    for corpus in arguments.corpora:
        (arguments.job or compare_characters)(corpus, arguments)


if __name__ == "__main__":
    main()
