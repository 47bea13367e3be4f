"""The `evaluate` command and its tables."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import charrnn
from charrnn.cli import console, options, params
from charrnn.cli.options import DEVICE, ENCODING, LABEL, MODELS, PRECISION, define_command
from charrnn.config import RecordOptions

Record = dict[str, Any]
_MAX_CONFUSION_ROWS = 10
_RATIOS = ("accuracy", "label_accuracy", "macro_f1", "exact", "cer", "wer", "distinct", "copied")
_UNITS = {"loss": "nats a character", "bpc": "bits a character"}
_MODE_NOTES = {
    "dynamic": "Dynamic: the model learned from this text as it went.",
    "two-sided": "Two-sided: each character was predicted from the text before and after it.",
}


@define_command(MODELS, LABEL, DEVICE, ENCODING, PRECISION)
@click.argument("file", required=False, type=params.FILE)
@click.option("--dynamic", is_flag=True, help="Let a copy of the model learn as it scores.")
@click.option("--bleu", is_flag=True, help="Also give the BLEU of text that the model writes.")
@click.option("--candidates", type=params.FILE, help="Give the BLEU of its lines, with no model.")
@click.option("--references", type=params.FILE, multiple=True, help="Correct lines. Repeatable.")
@click.option("--tokenize", metavar="NAME", help="sacreBLEU's tokeniser, such as 13a or char.")
@click.option("--rng-seed", default=0, metavar="N", help="The random seed of --bleu. Default: 0.")
@params.add_struct_options(RecordOptions)
def evaluate(file: str | None, sources: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Measure how well a model predicts a text.

    The text is FILE, or else the text that the model's training held out.

    Examples:
      charrnn evaluate
      charrnn evaluate book.txt -m demo --bleu
      charrnn evaluate --candidates mine.txt --references theirs.txt
    """
    candidates, references = settings.pop("candidates"), settings.pop("references")
    if candidates or references:
        if not (candidates and references) or file or settings["dynamic"]:
            raise click.UsageError("--candidates and --references go together, without a FILE.")
        keywords = {key: settings[key] for key in ("tokenize", "encoding")}
        reference_paths = [*map(options.to_path, references)]
        record = vars(charrnn.bleu(Path(candidates), reference_paths, **keywords))
        console.write(console.format_json(record) if as_json else _format_record(record))
        return

    models = options.load_models(sources)
    records = [*_evaluate_models(models, file, settings)]
    if as_json:
        console.write("".join(map(console.format_json, records)))
        return
    console.write(_format_comparison(models, records) if models[1:] else _format_record(records[0]))
    if any("label_accuracy" in record for record in records):
        console.write("Each text was scored under its known label.\n")
    for mode, note in _MODE_NOTES.items():
        if any(record["mode"] == mode for record in records):
            console.write(f"{note} Do not compare with static figures.\n")


def _evaluate_models(
    models: list["charrnn.Model"], file: str | None, settings: Record
) -> Iterator[Record]:
    """Yields the --json record of each model."""
    from charrnn import inputs
    from charrnn.evaluation.compare import get_distinct_names

    if file is None and len({model.corpus.validation_key for model in models}) > 1:
        console.log.warning("these models held out different texts. Give a FILE to compare them.")
    shared_settings = settings.copy()
    if file and len(models) > 1:
        if file == "-" or Path(file).is_fifo():
            file = _copy_to_temporary_file(file)
        # A model that was trained without a column must read the same text as the others.
        if not any(model.config.encoder for model in models):
            documents = inputs.create_reader(file, settings["encoding"]).iter_documents([file])
            reading = {key: settings[key] for key in RecordOptions.__struct_fields__}
            shared_settings["column"] = inputs.resolve_columns(models, documents, reading)[1].column
    for model, name in zip(models, get_distinct_names(models), strict=True):
        keywords = settings if model.settings.get("column") else shared_settings
        result = charrnn.evaluate(model, file, on_bytes=console.show_byte_count, **keywords)
        metrics = {key: value for key, value in vars(result).items() if value is not None}
        if writing := metrics.pop("writing", None):
            keys = ("bleu", "signature") if model.config.encoder else vars(writing)
            metrics |= {key: getattr(writing, key) for key in keys}
        static_mode = "two-sided" if model.config.bidirectional else "static"
        yield {
            "model": name,
            **metrics,
            "mode": "dynamic" if settings["dynamic"] else static_mode,
            "cell": model.config.cell,
            "parameters": model.parameters,
            "seconds": model.results.seconds,
        }


def _copy_to_temporary_file(pipe_name: str) -> str:
    """The copy is deleted when the command ends."""
    directory = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
    with click.open_file(pipe_name, "rb") as pipe, Path(directory, "stdin").open("wb") as copy:
        shutil.copyfileobj(pipe, copy)
    return copy.name


def _format_value(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return " ".join(_format_value(key, element) for element in value)
    if isinstance(value, float):
        return f"{value:.1%}" if key in _RATIOS else f"{value:.4f}"
    return "n/a" if value is None else value


def _format_record(record: Record) -> str:
    rows = [
        (key, f"{value:.4f} {_UNITS[key]}" if key in _UNITS else _format_value(key, value))
        for key, value in record.items()
        if key not in ("model", "mode", "cell", "parameters", "seconds", "labels", "confusion")
    ]
    label_tables = _format_label_tables(record) if "labels" in record else ""
    return label_tables + console.format_table(rows, "<<")


def _format_label_tables(record: Record) -> str:
    """Formats the metrics of each label, and the most frequent confusions."""
    rows = [["label", "precision", "recall", "f1", "support"]]
    for label, score in sorted(record["labels"].items(), key=lambda item: -item[1].support):
        ratios = score.precision, score.recall, score.f1
        cells = (f"{ratio:.1%}" if score.support else "n/a" for ratio in ratios)
        rows.append([label, *cells, score.support])
    text = console.format_table(rows, "<>>>>") + "\n"
    errors: list[list[Any]] = [
        [label, predicted or "(no label)", count]
        for label, counts in record["confusion"].items()
        for predicted, count in counts.items()
        if predicted != label
    ]
    errors.sort(key=lambda error: -error[2])
    rows = [["label", "taken for", "texts"], *errors[:_MAX_CONFUSION_ROWS]]
    return text + console.format_table(rows, "<<>") + "\n" if errors else text


def _format_comparison(models: list["charrnn.Model"], records: list[Record]) -> str:
    """The settings come last, so that the metrics stay in view when there are many."""
    from charrnn.evaluation.compare import find_differing_settings

    settings = find_differing_settings(models)
    setting_keys = [key for key in settings[0] if key != "cell"]
    keys = [key for key in ("loss", "bpc", "bleu", *_RATIOS) if all(key in x for x in records)]
    if any(record["mode"] != "static" for record in records):
        keys.append("mode")
    rows = [["model", "cell", "weights", "trained", *keys, *setting_keys]]
    for record, values in zip(records, settings, strict=True):
        description = record["model"], record["cell"], record["parameters"]
        cells = [_format_value(key, record[key]) for key in keys]
        cells += [values[key] for key in setting_keys]
        rows.append([*description, console.format_duration(record["seconds"]), *cells])
    return console.format_table(rows, "<<>>" + ">" * len(keys + setting_keys))
