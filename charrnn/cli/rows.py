"""The commands that print one result per input row: score, classify, translate, predict, fill."""

import itertools
import json
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click

import charrnn
from charrnn.cli import console, options, params
from charrnn.cli.options import DEVICE, ENCODING, LABEL, MODEL, MODELS, PRECISION, define_command
from charrnn.config import RecordOptions


def _reject_json(context: click.Context, _option: click.Parameter, append: bool) -> bool:
    if append and context.params["as_json"]:
        raise click.UsageError("--append keeps the input table's format, so omit --json.")
    return append


_file_argument = click.argument("file", default="-", type=params.FILE)
_append_option = click.option(
    "--append", is_flag=True, callback=_reject_json, help="Add the results to the input table."
)


def _print_results[T](
    results: Iterable[T],
    as_json: bool,
    format_row: Callable[[T], str],
    omitted_key: str | None = None,
    sanitize: bool = True,
) -> None:
    """Prints each batch as soon as it is ready, then raises an error if any row failed."""

    def format_result(result: Any) -> str:
        if isinstance(result, str):  # --append yields chunks of the formatted table
            return result
        if not as_json:
            return format_row(result)
        if not hasattr(result, "_asdict"):
            return console.format_json(result)
        record = result._asdict()  # msgspec would encode a named tuple as an array
        record.pop(omitted_key, None)
        if record.get("candidates"):
            record["candidates"] = [candidate._asdict() for candidate in record["candidates"]]
        return console.format_json(record)

    for batch in getattr(results, "batches", [results]):
        console.write("".join(map(format_result, batch)), sanitize)
    options.raise_for_failures(getattr(results, "failures", 0))


@define_command(MODELS, LABEL, DEVICE, ENCODING, PRECISION)
@_file_argument
@click.option("--outliers", is_flag=True, help="Print only the anomalous rows.")
@click.option("--inliers", is_flag=True, help="Print only the other rows.")
@click.option("--percentile", type=float, metavar="P", help="The outlier threshold. Default: 99.")
@click.option("--tokens", is_flag=True, help="Add each token's bits to --json.")
@_append_option
@params.add_struct_options(RecordOptions)
def score(sources: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Score each line or item, in bits a character.

    Lower is likelier. With several models, each row starts with the name of the likeliest. A row
    is an outlier if it is more anomalous than 99% of the model's held-out lines or items.

    Examples:
      charrnn score mine.txt
      charrnn score mine.txt -m demo --json
      tail -f app.log | charrnn score -m app --outliers
      charrnn score data.csv --column text --append --inliers
    """

    def format_row(result: "charrnn.LineScore") -> str:
        model_name = f"{result.model or ''}\t" if len(sources) > 1 else ""
        prefix, text = f"{model_name}{result.bpc:.4f}\t", result.text
        if not highlight:
            return console.escape_newlines(prefix + text) + "\n"
        start, end = (result.worst.start, result.worst.end) if result.worst else (0, 0)
        parts = prefix + text[:start], text[start:end], text[end:]
        before, worst, after = (
            console.sanitize_text(console.escape_newlines(part)) for part in parts
        )
        # The underline makes spaces visible.
        return before + click.style(worst, fg="red", underline=True) + after + "\n"

    if settings["tokens"] and not as_json:
        raise click.UsageError("--tokens requires --json.")
    is_filtered = settings["outliers"] or settings["inliers"]
    is_plain = not (as_json or settings["append"])
    highlight = is_filtered and is_plain and console.supports_color(sys.stdout)
    results = charrnn.score(options.load_models(sources), oddness=as_json, **settings)
    omitted_key = None if settings["tokens"] else "tokens"
    _print_results(results, as_json, format_row, omitted_key, sanitize=not highlight)


@define_command(MODEL, DEVICE, ENCODING)
@_file_argument
@click.option("--top", type=int, metavar="K", help="Print the K likeliest labels.")
@click.option("--threshold", default=0.0, metavar="P", help="Give no label below this probability.")
@_append_option
@params.add_struct_options(RecordOptions)
def classify(source: str | None, as_json: bool, **settings: Any) -> None:
    """Give each line or item its likeliest label.

    Each row has the label, its probability and the text. The label is empty if the model cannot
    read the text. The model must have been trained with --label-column or --label-by.

    Examples:
      charrnn train surnames.csv --column name --label-column language
      charrnn classify more.txt
      charrnn classify more.txt --top 3 --threshold 0.1
      charrnn classify more.csv --append
    """

    def format_row(result: "charrnn.Classification") -> str:
        placeholders = [("", math.nan)] * min(settings["top"], len(model.labels))
        fields = []
        for label, probability in result.probabilities.items() or placeholders:
            fields += [label if probability >= settings["threshold"] else "", f"{probability:.4f}"]
        return console.escape_newlines("\t".join([*fields, result.text])) + "\n"

    if settings["top"] is None and not (as_json or settings["append"]):
        settings["top"] = 1
    model = options.load_model(source)
    _print_results(charrnn.classify(model, **settings), as_json, format_row)


@define_command(MODEL, DEVICE, ENCODING)
@_file_argument
@click.option("--top", type=int, metavar="K", help="Print the K likeliest translations.")
@_append_option
@params.add_struct_options(RecordOptions)
def translate(source: str | None, as_json: bool, **settings: Any) -> None:
    """Turn each line or item into its likeliest target.

    The model must have been trained with --source-column and --target-column. With --top, each
    row has each translation and then its probability, separated by tabs.

    Examples:
      charrnn train words.tsv --source-column spelling --target-column sound
      echo bonjour | charrnn translate
      charrnn translate people.csv --column name --append
    """

    def format_row(result: "charrnn.Translation") -> str:
        fields = [f"{text}\t{probability:.4f}" for text, probability in result.candidates or ()]
        return console.escape_newlines("\t".join(fields) or result.translation) + "\n"

    results = charrnn.translate(options.load_model(source), **settings)
    _print_results(results, as_json, format_row, None if settings["top"] else "candidates")


@define_command(MODEL, LABEL, DEVICE, ENCODING)
@click.argument("text", default="-", type=params.Text())
@click.option("--top", default=10, metavar="K", help="How many to show; 0 for all. Default: 10.")
def predict(text: str, source: str | None, encoding: str, as_json: bool, **settings: Any) -> None:
    """Show the probabilities of the next symbol.

    With no TEXT, it does so for each line of stdin. An item's end is null.

    Examples:
      charrnn predict -m demo "the will to pow"
      charrnn predict ma --top 3 --json
    """
    from charrnn.generation.predict import Prediction

    separators = itertools.chain([""], itertools.repeat("\n"))

    def format_row(prediction: Prediction) -> str:
        lines = [
            f"{candidate.probability:.6f}\t{json.dumps(candidate.character, ensure_ascii=False)}\n"
            for candidate in prediction.candidates
        ]
        return next(separators) + ("".join(lines) or 'nan\t""\n')

    model = options.load_model(source)
    results: Iterable[Prediction]
    if text == "-":
        results = charrnn.predict_lines(model, text, encoding=encoding, **settings)
    else:
        [text] = options.unescape_arguments(model, [text])
        results = [Prediction(text, charrnn.predict(model, text, **settings))]
    _print_results(results, as_json, format_row)


@define_command(MODEL, DEVICE, ENCODING)
@click.argument("text", default="-", type=params.Text())
@click.option("--gap", default="_", type=params.Text(), help="The gap's mark. Default: _")
def fill(text: str, source: str | None, encoding: str, as_json: bool, **settings: Any) -> None:
    """Restore the missing characters of a text.

    With no TEXT, it reads each line of stdin. It needs a model trained with --bidirectional.

    Examples:
      charrnn train book.txt --bidirectional
      charrnn fill "the qu_ck br_wn fox"
    """
    model = options.load_model(source)
    results: Iterable[charrnn.Filled]
    if text == "-":
        results = charrnn.fill_lines(model, text, encoding=encoding, **settings)
    else:
        results = [charrnn.fill(model, text, **settings)]
    _print_results(results, as_json, lambda result: result.text + "\n")
