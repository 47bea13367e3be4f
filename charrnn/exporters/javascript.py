"""Exports a model with its JavaScript runtime, as an ES module or as a self-contained page."""

import base64
import itertools
import json
import math
import re
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any, get_args

import numpy as np

from charrnn.checkpoint.model_file import Model
from charrnn.data import text_format as formats
from charrnn.data.tokenizer import ITEM_END
from charrnn.errors import CharrnnError, format_option_name
from charrnn.generation import decoder, format_bias, stopping
from charrnn.generation.constraints import Constraints
from charrnn.generation.loop_guard import GuardSettings, get_matcher_config
from charrnn.generation.options import ParticleCount, SampleOptions
from charrnn.generation.particles import ParticleSettings
from charrnn.generation.policy import fit_policy
from charrnn.io.atomic import write_atomically
from charrnn.model import ngrams
from charrnn.model.config import (
    AGE_BUCKETS,
    MATCH_KINDS,
    MAX_GATE,
    MIN_PROB,
    OCCURRENCES,
    PREFILL_ALIGNMENT,
    PREFILL_TOKENS,
    PREFILL_TOLERANCE,
    TIED_SCALE,
)

MAX_WEIGHT_BYTES = 400_000_000
"""In base64, this is just under V8's maximum string length of 2^29 - 24."""
# The Unicode classes of Python's `re`, as the contents of a JavaScript character class
_CHARACTER_CLASSES = {r"\s": r"\p{White_Space}\x1c-\x1f", r"\w": r"\p{L}\p{N}_", r"\d": r"\p{Nd}"}
_EQUIVALENTS = {r"\A": "^", r"\Z": "$", r"\S": r"[^\s]", r"[^\W\d]": r"[\p{L}\p{Nl}\p{No}_]"}
# `get_category`: the first pattern that matches a character gives its category.
_CATEGORY_PATTERNS = {
    formats.SPACE: r"\s",
    formats.TERMINATOR: f"[{formats.TERMINATORS}{formats.CJK_TERMINATORS}]",
    formats.OTHER: r"[^\p{L}\p{N}]",
    formats.LOWER: r"\p{Lowercase}",
    formats.UPPER: r"\p{Uppercase}",
    formats.CASELESS: r"[^\p{Lowercase}\p{Uppercase}]",
}


def write(model: Model, path: Path) -> None:
    script = _build_script(model)
    if path.suffix.lower() == ".html":
        content = render_page("playground", script)
    else:
        content = f"{script}export default model;\n"
    with write_atomically(path) as file:
        file.write(content.encode())


def render_page(name: str, prelude: str = "", **fields: str) -> str:
    """Inlines the assets `name`.* into page.*, which all pages share. `prelude` runs first."""
    style = _read_asset("page.css") + _read_asset(f"{name}.css")
    script = prelude + _read_asset("page.js") + _read_asset(f"{name}.js")
    body = Template(_read_asset(f"{name}.html")).substitute(fields)
    return Template(_read_asset("page.html")).substitute(style=style, body=body, script=script)


def to_script_json(value: object) -> str:
    """JSON with "<" escaped, so that it cannot close the enclosing <script> element."""
    return json.dumps(value).replace("<", "\\u003c")


def _read_asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text("utf-8")


def _build_script(model: Model) -> str:
    """Returns JavaScript that defines `engine` and `model`."""
    weight_bytes = sum(weight.nbytes for weight in model.weights.values())
    if weight_bytes > MAX_WEIGHT_BYTES:
        raise CharrnnError(
            f"{model.name} has {math.ceil(weight_bytes / 1e6):,} MB of weights, and a JavaScript"
            f" file can hold at most {MAX_WEIGHT_BYTES // 10**6} MB. Export it as .onnx, or train"
            f" with {format_option_name('max_size')}."
        )
    weights = "".join(
        f'  "{name}": "{base64.b64encode(weight.tobytes()).decode()}",\n'
        for name, weight in model.weights.items()
    )
    config = to_script_json(_build_runtime_config(model))
    engine = f"const engine = new Engine({config}, {{\n{weights}}});"
    return f"{_read_asset('model.js')}\n{engine}\nconst model = createModel(engine);\n"


def _build_runtime_config(model: Model) -> dict[str, Any]:
    """Returns the `config` of model.js."""
    config, tokenizer = model.config, model.tokenizer
    hashes = np.vstack(ngrams.Hash.from_config(config)[::-1]).T.tolist() if config.ngrams else []
    matcher_config = get_matcher_config(model)
    match_span = matcher_config.context + max(matcher_config.match_lengths)
    copy_head = {"kinds": MATCH_KINDS, "maxGate": MAX_GATE, "minProb": MIN_PROB}
    runtime_config: dict[str, Any] = {
        "name": model.name,
        "cell": config.cell,
        "hidden": config.hidden,
        "window": config.window if config.windowed else None,
        "embeddingWidth": config.embedding,
        "embeddingScale": TIED_SCALE if config.tied else 1,
        "featureWidth": config.feature_width,
        "historyLength": max(config.window, config.history, match_span),
        "ngramHashes": hashes,  # rows of [offset, label weight, *token weights]
        "labels": model.labels,
        "labelPriors": model.label_priors.tolist(),
        "vocabulary": tokenizer.symbols,
        "suppressedIds": model.suppressed_token_ids,
        "bosId": tokenizer.start,
        "eosId": tokenizer.end,
        "prefill": {
            "tokens": PREFILL_TOKENS,
            "alignment": PREFILL_ALIGNMENT,
            "tolerance": PREFILL_TOLERANCE,
        },
        "words": None,
        "copy": copy_head if config.context else None,
        "matcher": {
            "context": matcher_config.context,
            "lengths": matcher_config.match_lengths,
            "occurrences": OCCURRENCES,
            "ageBuckets": AGE_BUCKETS,
        },
        **_build_sampler_config(model),
    }
    if tokenizer.words:
        from charrnn.data import words

        patterns = {
            "tokenPattern": words.PATTERN,
            "letterPattern": words.LETTER,
            "wordStartPattern": words.STARTS_WORD,
            "impliesSpacePattern": words.NEEDS_SPACE,
        }
        runtime_config["words"] = {"patterns": patterns, "smoothing": words.SMOOTHING}
    return runtime_config


def _build_sampler_config(model: Model) -> dict[str, Any]:
    """Returns the defaults that `sample` fits to the model."""
    constraints, has_words = Constraints(model, SampleOptions()), bool(model.tokenizer.words)
    policies = {
        name: fit_policy(model, SampleOptions(particles=count))
        for name, count in {"plain": 1, "particles": 2}.items()
    }
    patterns = {
        "sentenceEnd": stopping.SENTENCE_END,
        "beforeInnerPeriod": stopping.BEFORE_INNER_PERIOD,
        "weakEnd": stopping.WEAK_END,
        "lineEnd": stopping.LINE_END.pattern,
        "wordEnd": stopping.WORD_END.pattern,
    }
    ending = constraints.ending and {
        "minLength": constraints.ending.min_length,
        "maxLength": constraints.ending.max_length,
        "hasSentences": constraints.ending.text_format.has_sentences,
        "maxUrgency": format_bias.MAX_URGENCY,
        "lengthPerToken": format_bias.WORDS_PER_TOKEN if has_words else 1,
        "lineEndFraction": stopping.LINE_END_FRACTION,
        "wordEndFraction": stopping.WORD_END_FRACTION,
        "contextLength": stopping.CONTEXT_LENGTH,
        "lookahead": stopping.SENTENCE_LOOKAHEAD,
        "patterns": {name: _translate_pattern(source) for name, source in patterns.items()},
    }
    return {
        "defaultLength": Constraints(model, SampleOptions(temperature=1)).length,
        "maxStepsPerLength": decoder.MAX_TOKENS_PER_WORD if has_words else 1,
        "defaultParticleCount": constraints.policy.particle_count,
        "maxParticleCount": get_args(ParticleCount)[1].le,
        "policies": {
            k: {"temperature": x.temperature, "minP": x.min_p} for k, x in policies.items()
        },
        "particles": ParticleSettings.from_model(model)._asdict(),
        "guard": GuardSettings.from_model(model)._asdict(),
        "defaultPrompt": constraints.policy.default_prompt,
        "languagePrefix": constraints.policy.language_prefix,
        "format": _build_format_config(constraints),
        "ending": ending,
    }


def _build_format_config(constraints: Constraints) -> dict[str, Any]:
    """The tables of tokens follow a sample, and the transitions of characters scan any text."""
    text_format = constraints.policy.text_format
    assert text_format
    tables = format_bias.build_tables(text_format, constraints.tokenizer)
    states = list(itertools.product(range(1 + len(text_format.pairs)), tables.contexts))
    transitions = {}
    for character in formats.CATEGORIES + "".join(text_format.pairs) + ITEM_END:
        steps = [text_format.get_transition(*state, character) for state in states]
        transitions[character] = [(x.push, tables.contexts.index(x.context)) for x in steps]
    return {
        "tables": {name: np.asarray(table).tolist() for name, table in tables._asdict().items()},
        "transitions": transitions,
        "categories": [(name, _translate_pattern(x)) for name, x in _CATEGORY_PATTERNS.items()],
        "isProse": text_format.is_prose,
        "fitsEdges": constraints.policy.fits_edges,
        "penalty": formats.PENALTY,
        "minWordEndProb": format_bias.MIN_WORD_END_PROB,
        "maxDepth": format_bias.MAX_DEPTH,
        "maxScanLength": formats.MAX_PROMPT_SCAN,
    }


def _translate_pattern(source: str) -> str:
    """Rewrites a pattern of `re` for JavaScript's `u` flag. Only recent browsers have `(?i:)`."""

    def translate_atom(match: re.Match[str]) -> str:
        atom = _EQUIVALENTS.get(match[0], match[0])
        if match[1]:
            return "(?:" + re.sub("[a-z]", lambda x: f"[{x[0]}{x[0].upper()}]", match[1]) + ")"
        atom = f"[{atom}]" if atom in _CHARACTER_CLASSES else atom
        return re.sub(r"\\.", lambda x: _CHARACTER_CLASSES.get(x[0], x[0]), atom)

    return re.sub(r"\(\?i:([a-z|]+)\)|\[(?:\\.|[^\]])+\]|\\.", translate_atom, source)
