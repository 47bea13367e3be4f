"""The progress output of `train`. Losses are in bits per character, or with --verbose in nats."""

import collections
import itertools
import logging
import math
import shutil
import textwrap

from charrnn import api
from charrnn.checkpoint.model_file import Model, Results
from charrnn.cli import console
from charrnn.cli.console import log
from charrnn.config import Config
from charrnn.errors import quote_argument
from charrnn.evaluation.evaluate import group_targets, read_validation_passages
from charrnn.generation.generate import format_preview
from charrnn.generation.options import SampleOptions
from charrnn.training import events

_INDENT = " " * 9
_BAR_OPTIONS = {"total": 1, "bar_format": "{percentage:3.0f}%|{bar}| {desc}", "miniters": 0}
_MAX_LABELS, _MAX_TRANSLATIONS = 60, 6


class TrainingView:
    def __init__(self, verbose: bool) -> None:
        self.verbose, self.nats_per_unit = verbose, 1 if verbose else math.log(2)
        self.has_started, self.spent_fraction = False, 0.0

    def show_event(self, event: events.Event) -> None:
        match event:
            case events.Started():
                console.progress_bar.close()
                log.info("%s", _format_plan(event, self.verbose))
                self.has_started = True
            case events.Stepped():
                self.spent_fraction = event.done
                text = f"{console.format_duration(event.seconds_left)} left"
                if self.verbose:
                    text = f"step {event.step:,}  {event.characters_a_second:,.0f} chars/s  {text}"
                console.progress_bar.update(text, event.done, **_BAR_OPTIONS)
            case events.Forecast():
                time = console.format_duration(max(0.1, event.seconds_left))
                log.info("Time     about %s more; set it with --time, as in --time 5m", time)
            case events.Validated():
                log.info("%s", self._format_validation(event))
            case events.Sampled() if console.is_interactive():
                width = shutil.get_terminal_size().columns - len(_INDENT) - 1
                preview = " ".join(event.text.split())[:width]
                log.info(_INDENT, extra={"highlight": (preview, "green")})

    def _format_validation(self, event: events.Validated) -> str:
        if self.verbose:
            line = f"step {event.step:>5}  epoch {event.epoch:5.2f}  {event.seconds:4.0f} s"
            line += f"  train {event.train_loss:.4f} ({event.train_accuracy:.1%})"
            if event.valid_loss is not None:
                line += f"  held-out {event.valid_loss:.4f} ({event.valid_accuracy:.1%})"
            return line
        loss = event.train_loss if event.valid_loss is None else event.valid_loss
        return (
            f"{self.spent_fraction:4.0%}     {loss / self.nats_per_unit:.2f} bits a character"
            f" after {console.format_duration(event.seconds)},"
            f" in pass {max(1, math.ceil(event.epoch - 0.01))}"
        )

    def show_result(self, result: events.TrainResult) -> None:
        console.progress_bar.close()
        if not log.isEnabledFor(logging.INFO):
            return
        model, directory = api.load(result.model), quote_argument(str(result.model.parent))
        if not self.has_started:
            log.info("%s has finished its budget. Give a larger one to train on.", directory)
            return
        results = model.results
        if self.verbose:
            log.info("\n%s", _plot_losses(results))
        if model.config.encoder:
            log.info("%s", _format_translations(model))
            command = f"translate -m {directory} FILE"
        elif model.config.bidirectional:
            command = f"fill -m {directory} {quote_argument('th_ te_t')}"
        else:
            log.info("\n%s", _generate_sample(model))
            command = f"sample -m {directory}"
        if results.valid_loss is not None:
            loss = f"{results.valid_loss / self.nats_per_unit:.2f} bits"
            if self.verbose:
                loss = f"{results.valid_loss:.4f} nats"
            uniform_loss = math.log(len(model.tokenizer.alphabet)) / self.nats_per_unit
            message = "%s a character on held-out text. Lower is better; guessing costs %.1f."
            log.info(f"\nResult   {message}", loss, uniform_loss)
            log.info("%s", textwrap.indent(_describe_best_step(model), _INDENT))
        log.info("Next     ", extra={"highlight": (f"charrnn {command}", "cyan")})


def _plot_losses(results: Results) -> str:
    import plotille

    train, valid, last_step = results.train_curve, results.valid_curve, results.train_curve[-1][0]
    # The high losses of the first steps would flatten the plot, so they do not set its range.
    losses = [loss for step, loss in (*train, *valid) if step >= last_step / 25]
    min_loss, max_loss = min(losses), max(losses) + 1e-3
    width, height = max(20, min(64, shutil.get_terminal_size().columns - 12)), 8
    y_max = max_loss + (max_loss - min_loss) / 20
    canvas = plotille.Canvas(width, height, 0, min_loss - 1e-3, last_step * 1.02, y_max)
    for (step, loss), (next_step, next_loss) in itertools.pairwise(train):
        if loss < max_loss:
            canvas.line(step, loss, next_step, min(next_loss, max_loss))
    for step, loss in valid:
        canvas.point(step, loss, marker="o")
    y_axis = [f"{max_loss:7.2f} ┤", *[f"{'│':>9}"] * (height - 2), f"{min_loss:7.2f} ┤"]
    x_axis = [f"{'└':>9}{'─' * width}", f"{0:>10}{f'step {last_step:,}':>{width - 1}}"]
    rows = [label + row for label, row in zip(y_axis, canvas.plot().splitlines(), strict=True)]
    legend = "Loss: training ⠒⠒" + ("  held-out o" if valid else "")
    return "\n".join([legend, *rows, *x_axis])


def _describe_best_step(model: Model) -> str:
    step, last_step = model.results.best_step, model.results.steps
    if step == last_step:
        return f"Kept step {step:,}, the last."
    if not step:
        reason = f"That is {model.corpus.base} unchanged: no step had a lower held-out loss."
    elif step == model.settings.get("useful_steps"):
        reason = "Further steps memorised the text, and did not clearly lower the held-out loss."
    else:
        reason = "It had the lowest held-out loss."
    advice = "replace --valid with" if model.settings.get("valid") else "train with"
    return (
        f"Kept step {step:,} of {last_step:,}. {reason}\n"
        f"To keep the last step, {advice} --valid-fraction 0."
    )


def _generate_sample(model: Model) -> str:
    count, length = 1, None
    if model.tokenizer.has_items:
        count = 8 if model.tokenizer.eos_token == "\n" else 2
        length = 60 if model.tokenizer.words else 300
    options = SampleOptions(count=count, length=length, rng_seed=0, device="cpu")
    return format_preview(model, options)


def _format_translations(model: Model) -> str:
    """Translates a few sources from the validation split."""
    if not model.corpus.valid_characters:
        return ""
    sources = list(group_targets(model, [next(read_validation_passages(model))]))
    stride = 1 + len(sources) // _MAX_TRANSLATIONS
    results = api.translate(model, sources[::stride], device="cpu")
    return "".join(
        "\n" + console.escape_newlines(f"{row.text} -> {row.translation}") for row in results
    )


def _format_plan(event: events.Started, verbose: bool) -> str:
    model, config = event.model, Config.from_stored(event.model.settings)
    resumption = f", resuming at step {event.step:,}" if event.step else ""
    device = "the CPU" if event.device == "cpu" else f"the GPU ({event.device})"
    device += f" in {event.processes} processes" if event.processes > 1 else ""
    lines = [
        f"Text     {', '.join(config.corpus)}: {_format_corpus_size(model)}",
        f"Model    {_format_model(model, config)}, on {device}",
        f"Folder   {event.folder}{resumption}",
    ]
    if model.labels:
        lines.insert(1, f"Labels   {_format_label_counts(model)}")
    if verbose:
        amount, unit = (config.steps, "step") if config.steps else (config.epochs, "epoch")
        budget = console.format_duration(config.time) if config.time else f"{amount:,.12g} {unit}s"
        lines += [
            f"Layers   {','.join(map(str, config.hidden))} over {len(model.tokenizer):,} symbols,"
            f" {config.state} windows of {config.window}, dropout {config.dropout:g},"
            f" suffixes {','.join(map(str, config.ngrams)) or 'none'}",
            f"Recipe   {config.optimizer} at {config.lr:g}, batch {config.batch_size},"
            f" weight decay {config.weight_decay:g}, {budget}",
        ]
    return "\n".join(lines)


def _format_corpus_size(model: Model) -> str:
    info, parts = model.corpus, []
    if info.items:
        parts.append(f"{info.items:,} {'pairs' if model.config.encoder else 'items'}")
    if model.labels:
        parts.append(f"{len(model.labels):,} labels")
    parts.append(f"{info.train_characters:,} characters")
    if info.valid_characters:
        parts.append(f"and {info.valid_characters:,} held out")
    return ", ".join(parts)


def _format_model(model: Model, config: Config) -> str:
    kind = f"bidirectional {config.cell.upper()}" if config.bidirectional else config.cell.upper()
    if config.words or config.has_pairs:
        kind += " of words" if config.words else " encoder and decoder"
    ngram_millions = model.config.table_parameters / 1e6
    table = f" and a table of {ngram_millions:.1f} million" if ngram_millions else ""
    return f"{kind} with {model.parameters:,} weights{table}"


def _format_label_counts(model: Model) -> str:
    """Lists the most frequent labels. A count is in items, or for running text in characters."""
    counts = collections.Counter(dict(zip(model.labels, model.corpus.label_counts, strict=True)))
    parts = [f"{label} ({count:,})" for label, count in counts.most_common(_MAX_LABELS)]
    if (omitted_count := len(counts) - len(parts)) > 0:
        parts.append(f"and {omitted_count:,} more, which `charrnn info` lists")
    return textwrap.fill(", ".join(parts), 91, subsequent_indent=_INDENT)
