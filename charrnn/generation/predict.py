"""The `predict` job: the probabilities of the next token."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from charrnn.checkpoint.model_file import Model
from charrnn.errors import SettingError, format_option_name
from charrnn.inference.engine import Engine
from charrnn.io import decoding
from charrnn.model.ops import Ops

_MAX_PADDED_TOKENS = 1 << 18


@dataclass(frozen=True)
class Candidate:
    character: str | None
    """A word, for a model of words. None stands for an item's end."""
    probability: float


@dataclass(frozen=True)
class Prediction:
    text: str
    candidates: list[Candidate]


def predict(
    model: Model,
    batches: Iterable[Sequence[str]],
    top: int,
    label: str | None,
    device: str,
    stream: bool = False,
) -> Iterator[list[Prediction]]:
    """The unknown token is omitted, and the other probabilities are not renormalised."""
    model.require_unidirectional("predict from left to right")
    if top < 0:
        raise SettingError(f"{format_option_name('top')} must be 0 or more, not {top}")
    label_id, tokenizer, engine = model.get_label_id(label), model.tokenizer, None
    symbols = [None if token == tokenizer.end else x for token, x in enumerate(tokenizer.symbols)]
    for batch in batches:
        max_length = max(map(len, batch)) + 1
        if engine is None:
            engine = Engine.create_for_scoring(
                model, device, "auto", max_length, len(batch), stream
            )
            engine = engine if label_id else engine.marginalize_labels()
        batch_size = max(1, min(engine.max_batch, _MAX_PADDED_TOKENS // max_length))
        for start in range(0, len(batch), batch_size):
            texts = batch[start : start + batch_size]
            prompts = [model.mask.apply(decoding.normalize(text)) for text in texts]
            if tokenizer.eos_token and tokenizer.eos_token in "".join(prompts):
                raise SettingError("the text starts one item of a list; it cannot span lines")
            logits = engine.arrays.to_host(engine.prefill(prompts, label_id)[0])
            probs = np.exp(Ops().log_softmax(logits.astype(np.float64)))
            top_ids = 1 + np.argsort(-probs[:, 1:], kind="stable")[:, : top or None]
            top_probs = np.take_along_axis(probs, top_ids, 1).tolist()
            yield [
                Prediction(text, list(map(Candidate, [symbols[x] for x in ids], row_probs)))
                for text, ids, row_probs in zip(texts, top_ids.tolist(), top_probs, strict=True)
            ]
