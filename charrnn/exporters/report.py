"""The report: one HTML page with the activations, losses and samples of one or more models."""

import base64
import itertools
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import regex

from charrnn.checkpoint.model_file import Model, Results
from charrnn.config import RecordOptions
from charrnn.data.tokenizer import ITEM_END, Ids
from charrnn.errors import CharrnnError, format_option_name
from charrnn.evaluation.compare import find_differing_settings, get_distinct_names
from charrnn.evaluation.evaluate import read_passages
from charrnn.exporters.javascript import render_page, to_script_json
from charrnn.generation import generate
from charrnn.generation.options import SampleOptions
from charrnn.inference.cpu_backend import Equations
from charrnn.inference.engine import Engine
from charrnn.io.atomic import write_atomically
from charrnn.io.sources import Document
from charrnn.model.ops import Floats, Ops

MAX_TEXT_LENGTH = 10_000
SAMPLE_TEMPERATURES = (0.3, 0.6, 0.9, 1.2)
MAX_PRECISE_ACTIVATIONS = 4_000_000
"""More activations than this are quantised to tenths, to keep the page small."""
MIN_CORRELATION = 0.3

# A feature is 1 inside each match of its pattern, or for a position the index in that match.
# Those with the longest dependencies come first.
_FEATURE_PATTERNS = {
    "Inside quotes": r'(?:[“„«「『]|(?<![^\s(\[-])")(?:(?!\n\n)[^”»」』"])*',
    "Position in the line": r"\n?.*",
    "Inside brackets": r"[(\[{][^)\]}]*",
    "Position in the sentence": r"[.!?。！？][^.!?。！？]*|^[^.!?。！？]+(?=[.!?。！？])",
    "Position in the word": r"\s?\S*",
    "Capitals": r"\p{Lu}",
    "Digits": r"\d",
    "Vowels": "[aeiouAEIOU]",
    "Spaces": r"\s",
}

Activations = list[dict[str, Floats]]
"""For each layer, maps the name of a gate or a state to its values (tokens, units)."""


def write(
    models: Sequence[Model], path: Path, text: str | None = None, device: str = "auto"
) -> None:
    for model in models:
        model.require_unidirectional("be shown reading from left to right")
    names, elements = get_distinct_names(models), []
    # Models of one name are shown by path, without the directory that they share.
    common_directory = os.path.dirname(os.path.commonprefix(names)) + os.sep  # noqa: PTH120, RUF071
    for model, name, settings in zip(models, names, find_differing_settings(models), strict=True):
        data = _describe_run(model, device) | _analyze_text(model, text, device)
        data |= {
            "name": name.removeprefix(common_directory),
            "settings": settings,
            "isComparable": model.corpus.validation_key == models[0].corpus.validation_key,
        }
        elements.append(
            f'<script class="run" type="application/json">{to_script_json(data)}</script>'
        )
    with write_atomically(path) as file:
        file.write(render_page("report", data="\n".join(elements)).encode())


def _describe_run(model: Model, device: str) -> dict[str, Any]:
    results, curves = model.results, _get_curves_in_bits(model.results)
    loss, accuracy, seconds = results.valid_loss, results.valid_accuracy, results.seconds
    widths, corpus = " + ".join(map(str, model.config.hidden)), model.settings.get("corpus", [])
    sample_options = [_build_options(model, x, 240, device) for x in SAMPLE_TEMPERATURES]
    return {
        "summary": f"{model.config.cell.upper()} of {widths} units, trained on {', '.join(corpus)}",
        "figures": {
            "Weights": f"{model.parameters:,}",
            "Steps": f"{results.steps:,}",
            "Training time": f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min",
            "Bits a character": "n/a" if loss is None else f"{loss / math.log(2):.3f}",
            "Held-out accuracy": "n/a" if accuracy is None else f"{accuracy:.1%}",
        },
        "curves": curves,
        "bestStep": results.best_step,
        "lastStep": max(1, results.steps, *(step for step, _ in curves["valid"])),
        "samples": {
            f"Temperature {options.temperature}": generate.format_preview(model, options)
            for options in sample_options
        },
    }


def _analyze_text(model: Model, text: str | None, device: str) -> dict[str, Any]:
    """Returns the page's per-token data, for `text` or by default for a sample."""
    origin = "word of " if model.tokenizer.words else "character of "
    origin += "the model's own writing" if text is None else "your text"
    sequences = _sample_sequences(model, device) if text is None else _parse_sequences(model, text)
    # The engine appends the end-of-item token itself.
    texts = [sequence.removesuffix(model.tokenizer.eos_token or "") for sequence in sequences]
    mean_length = sum(map(len, sequences)) / len(sequences)
    engine = Engine.create_for_scoring(model, device, steps=mean_length, rows=len(texts))
    label_ids = np.zeros(len(texts), np.int64)
    if model.labels:
        label_ids = 1 + engine.compute_label_log_joint(texts).argmax(1)
        if model.tokenizer.has_items:
            origin += ", with each item read under its likeliest label"
        else:
            origin += f", read as {model.labels[label_ids[0] - 1]}"

    token_texts = [_split_tokens(model, sequence) for sequence in sequences]
    tokens = [token.replace(ITEM_END, "\n") for token in itertools.chain(*token_texts)]
    scores = engine.score(texts, label_ids)
    nll_rows = np.split(scores.spelling - scores.log_probs, scores.lengths.cumsum()[:-1])
    # The slice drops the end-of-item token of an unfinished sample.
    nll = np.hstack([row[: len(shown)] for row, shown in zip(nll_rows, token_texts, strict=True)])

    activations = trace_activations(model, sequences, label_ids.tolist())
    activation_count = sum(values.size for layer in activations for values in layer.values())
    level_count, decimals = (127, 2) if activation_count <= MAX_PRECISE_ACTIVATIONS else (10, 1)
    return {
        "origin": origin,
        "hasItems": model.tokenizer.has_items,
        "tokens": tokens,
        "sequences": [
            {"length": len(shown), "label": model.labels[label_id - 1] if label_id else None}
            for shown, label_id in zip(token_texts, label_ids, strict=True)
        ],
        "bits": (nll.astype(float) / math.log(2)).round(2).tolist(),
        "layers": [
            {name: _quantize(values, level_count) for name, values in layer.items()}
            for layer in activations
        ],
        "activationDecimals": decimals,
        "suggestions": list(find_correlated_units(activations, "".join(x[-1] for x in tokens))),
    }


def _parse_sequences(model: Model, text: str) -> list[str]:
    """Parses `text` as `evaluate` does, into one running text or into items with their ends."""
    if len(text) > MAX_TEXT_LENGTH:
        raise CharrnnError(
            f"{format_option_name('text')} has {len(text):,} characters; the limit is"
            f" {MAX_TEXT_LENGTH:,}."
        )
    options = RecordOptions(separator=model.settings.get("separator"))
    passages = read_passages(model, [Document.from_text(text, format_option_name("text"))], options)
    text, eos_token = "".join(passage.text for passage in passages), model.tokenizer.eos_token
    return [item + eos_token for item in text.split(eos_token)[:-1]] if eos_token else [text]


def _sample_sequences(model: Model, device: str) -> list[str]:
    """Returns exactly the tokens that were sampled. Validation text would leak the corpus."""
    target_length, sequences = 600 if model.tokenizer.has_items else 2000, []
    options = _build_options(model, 0.8, target_length, device)
    for sample in generate.draw_samples(model, [""], options):
        eos_token = model.tokenizer.bos_token if sample.finish == "end" else ""
        sequences.append(sample.text + eos_token)
        if sum(map(len, sequences)) >= target_length:
            break
    return sequences


def _build_options(model: Model, temperature: float, length: int, device: str) -> SampleOptions:
    """Returns options that sample about `length` characters."""
    return SampleOptions(
        temperature=temperature,
        length=length // 5 if model.tokenizer.words else length,
        count=length // 30 if model.tokenizer.has_items else 1,
        rng_seed=round(10 * temperature),
        device=device,
    )


def _split_tokens(model: Model, text: str) -> list[str]:
    """Returns the text of each token, including the space that a word implies."""
    if not model.tokenizer.words:
        return list(text)
    from charrnn.data import words

    return [text[start:stop] for start, stop in itertools.pairwise([0, *words.find_ends(text)])]


def _get_curves_in_bits(results: Results) -> dict[str, list[tuple[int, float]]]:
    curves = {"train": dict(results.train_curve), "valid": dict(results.valid_curve)}
    if results.valid_loss is not None:  # the stored curve is subsampled, and may lack `best_step`
        curves["valid"][results.best_step] = results.valid_loss
    return {
        name: [(step, round(loss / math.log(2), 4)) for step, loss in sorted(curve.items())]
        for name, curve in curves.items()
    }


def _quantize(values: Floats, level_count: int) -> dict[str, object]:
    """Encodes `values` (tokens, units) as deflated int8 (units, tokens), with per-unit scales."""
    scales = np.maximum(1, np.abs(values).max(0)) / level_count
    levels = np.round(values / scales).astype(np.int8).T
    compressor = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)  # sequences rarely repeat
    compressed = compressor.compress(levels.tobytes()) + compressor.flush()
    return {
        "scales": np.round(scales.astype(float), 5).tolist(),
        "bytes": base64.b64encode(compressed).decode(),
    }


def trace_activations(model: Model, texts: Sequence[str], label_ids: Sequence[int]) -> Activations:
    """Returns each layer's gates and state just after each token of `texts`."""
    config, equations = model.config, Equations(model)

    def run_layers(token_ids: Ids, label_id: int) -> Iterator[dict[int, list[Floats]]]:
        """Starts from the initial state, and yields each step's values by layer index."""
        state = list(equations.create_initial_state(1, np.array([label_id])))
        for token_id in token_ids[:, None]:
            values: dict[int, list[Floats]] = {}
            _, *state = equations.read(Ops(), token_id, *state, observer=values.__setitem__)
            yield values

    steps = []
    for text, label_id in zip(texts, label_ids, strict=True):
        token_ids = model.tokenizer.encode_many([text]).ids[:-1]
        start_step, *text_steps = run_layers(token_ids, label_id)
        for index, step in enumerate(text_steps, 1):
            if token_ids[index] == model.tokenizer.end:  # it starts the next item
                step = start_step
            elif config.windowed and index >= config.window:
                *_, step = run_layers(token_ids[index + 1 - config.window : index + 1], label_id)
            steps.append(step)

    gates = config.cell_type.gates
    names = [name if name == "candidate" else f"{name} gate" for name in gates]
    names += config.cell_type.state_parts
    activations = []
    for layer in range(len(config.hidden)):
        stacked = np.stack([np.concatenate(step[layer], 1)[0] for step in steps])
        signals = dict(zip(names, np.split(stacked, len(names), 1), strict=True))
        # A plain RNN's only activation is its output.
        activations.append(signals if len(gates) > 1 else {"output": signals["output"]})
    return activations


def find_correlated_units(activations: Activations, text: str) -> Iterator[dict[str, Any]]:
    """For each feature of `text`, yields the state unit with the largest |Pearson r|, if new."""
    locations = []
    for feature, pattern in _FEATURE_PATTERNS.items():
        targets = np.zeros(len(text), np.float32)
        for start, end in (match.span() for match in regex.finditer(pattern, text)):
            targets[start:end] = np.arange(end - start) if feature.startswith("Position") else 1
        candidates = [
            (_compute_correlations(signals[name], targets), layer, name)
            for layer, signals in enumerate(activations)
            for name in ("output", "memory")
            if name in signals
        ]
        correlations, layer, name = max(candidates, key=lambda x: np.abs(x[0]).max())
        unit = int(np.abs(correlations).argmax())
        location = {"layer": layer, "signal": name, "unit": unit}
        if abs(correlations[unit]) >= MIN_CORRELATION and location not in locations:
            locations.append(location)
            yield {"feature": feature, "correlation": float(correlations[unit]), **location}


def _compute_correlations(values: Floats, targets: Floats) -> Floats:
    centered_values, centered_targets = values - values.mean(0), targets - targets.mean()
    norms = np.linalg.norm(centered_values, axis=0) * np.linalg.norm(centered_targets)
    correlations: Floats = centered_targets @ centered_values / (norms + 1e-9)
    return correlations
