"""One step of the model, with its copy head, as an ONNX graph."""

import json
from pathlib import Path

import numpy as np

from charrnn.checkpoint.model_file import Model
from charrnn.inference.cpu_backend import Equations
from charrnn.inference.onnx_runtime import Tracer
from charrnn.io.atomic import write_atomically
from charrnn.io.ownership import EXPORT_SIGNATURE
from charrnn.model.suffix_match import SuffixScan

_SUPPRESSED_LOGIT = np.float32(-1e4)  # finite, so that a caller's arithmetic gives no NaN


def write(model: Model, path: Path) -> None:
    """The graph's float32 `state` is the parts of the `State`, then the `SuffixScan`'s arrays."""
    equations, config, ops = Equations(model), model.config, Tracer()
    initial_parts = [*equations.create_initial_state(1)]
    scan_widths = [config.context + 1] * 2 if config.context else []
    widths = [part.shape[1] for part in initial_parts] + scan_widths
    state_shape = ["batch", sum(widths)]

    symbol = ops.add_input("symbol", np.int64, ["batch"])
    state = ops.split(ops.add_input("state", np.float32, state_shape), widths)
    parts = [ops.cast(x, initial.dtype) for x, initial in zip(state, initial_parts, strict=False)]
    features, *next_state = equations.read(ops, symbol, *parts)
    matches = None
    if config.context:
        scan = SuffixScan(config, ops)
        text, runs = scan.append_tokens(symbol, *state[-2:])
        matches = scan.get_matches(text, runs)
        next_state += [text, runs]
    logits = equations.compute_logits(ops, features, matches)
    if model.corpus.unwritten:
        is_suppressed = np.isin(np.arange(config.vocab_size), model.suppressed_token_ids)
        logits += _SUPPRESSED_LOGIT * is_suppressed
    flat_state = ops.concatenate([ops.cast(part, np.float32) for part in next_state])
    ops.add_output(logits, "logits", ["batch", config.vocab_size])
    ops.add_output(flat_state, "next_state", state_shape)

    label_ids = np.arange(1, len(model.labels) + 1)
    starts = np.hstack([*equations.create_initial_state(len(label_ids), label_ids)])
    starts = np.pad(starts.astype(np.int32), ((0, 0), (0, sum(scan_widths))))
    metadata = {
        "vocabulary": model.tokenizer.symbols,
        "start": model.tokenizer.start,
        "end": model.tokenizer.end,
        "labels": dict(zip(model.labels, starts.tolist(), strict=True)),
        "window": config.window if config.windowed else None,
        "lines": model.tokenizer.has_items,
    }
    entries = [
        {"key": key, "value": json.dumps(value, separators=(",", ":"))}
        for key, value in metadata.items()
    ]
    with write_atomically(path) as file:
        # The signature must be near the start, and `doc_string` is serialised before the graph.
        file.write(ops.serialize(doc_string=EXPORT_SIGNATURE, metadata_props=entries))
