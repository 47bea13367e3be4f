"""The initial weights of a run: random, or extended from a pretrained model."""

import numpy as np

from charrnn.checkpoint.model_file import Model
from charrnn.config import Config
from charrnn.data.tokenizer import UNKNOWN, Ids
from charrnn.model import ngrams
from charrnn.model.config import ModelConfig
from charrnn.model.ops import Tensors

# Standard deviations, from sweeps on prose. A gain is divided by sqrt(fan_in).
ONE_HOT_STD = 1.6  # a one-hot input contributes one weight to each gate, so it must be large
MATRIX_GAIN = 0.6
NGRAM_DAMPING = 0.45  # of those two, since the n-gram embedding starts at zero
EMBEDDING_STD, LABEL_STD, COPY_STD = 0.7, 0.7 * 0.7, 0.1
HEAD_GAIN, TIED_HEAD_FACTOR = 3.0, 0.3  # an LSTM's outputs are small
# A copy head that is added to a pretrained model must change its output little.
INITIAL_GATE_BIAS, ADDED_GATE_BIAS = -3.0, -8.0
FULL_SCALE_FREQUENCY = 0.03
_MAX_COUNTED_TOKENS = 1 << 22


def init_weights(config: Config, model: ModelConfig, token_ids: Ids) -> Tensors:
    rng = np.random.default_rng(config.rng_seed)
    counts = np.bincount(token_ids[:_MAX_COUNTED_TOKENS], minlength=model.vocab_size) + 0.5
    word_frequencies = np.ones(model.target_words) / max(1, model.target_words)
    frequencies = np.concatenate([counts / counts.sum(), word_frequencies])
    # A rare token's rows get too few updates to correct large initial values.
    row_scales = np.sqrt(np.minimum(1, frequencies / FULL_SCALE_FREQUENCY))[:, None]
    row_scales[UNKNOWN] = 0
    weights, cell = {}, model.cell_type
    damping = NGRAM_DAMPING if model.ngrams else 1
    for name, shape in model.shapes.items():
        if name.startswith("copy."):
            continue
        if len(shape) == 1:
            weights[name] = bias = np.zeros(shape, np.float32)
            is_recurrent = name.removesuffix("bias") + "recurrent" in weights
            if name == "head.bias":  # the unigram distribution
                bias += np.log(frequencies)
            elif is_recurrent and cell.forget_gate is not None:
                bias.reshape(len(cell.gates), -1)[cell.forget_gate] = config.forget_bias
            continue
        weights[name] = matrix = rng.standard_normal(shape, np.float32)
        if name.endswith(".table"):
            matrix *= ONE_HOT_STD * damping * row_scales
        elif name == "labels.embedding":
            matrix *= LABEL_STD
        elif name.endswith(".embedding"):
            matrix *= EMBEDDING_STD * row_scales[: len(matrix)]
        elif name.endswith(".0.input") and not model.bidirectional:
            matrix *= 1 / shape[1] ** 0.5
        elif name == "head.weight":
            matrix *= HEAD_GAIN * (TIED_HEAD_FACTOR if model.tied else row_scales) / shape[1] ** 0.5
        else:
            matrix *= MATRIX_GAIN * damping / shape[1] ** 0.5
    if model.ngrams:
        weights[ngrams.VALUES] = np.zeros((model.table_rows, model.feature_width), np.int8)
        weights[ngrams.SCALES] = np.zeros(model.table_rows, np.float32)
    return weights | _init_copy_head(model, rng, INITIAL_GATE_BIAS)


def _init_copy_head(model: ModelConfig, rng: np.random.Generator, gate_bias: float) -> Tensors:
    """Every match initially gets the weight exp(gate_bias)."""
    weights = {}
    for name, shape in model.shapes.items():
        if name.startswith("copy.gate"):
            weights[name] = np.full(shape, gate_bias * name.endswith("bias"), np.float32)
        elif name.startswith("copy."):
            weights[name] = rng.standard_normal(shape, np.float32) * np.float32(COPY_STD)
    return weights


def extend_weights(pretrained: Model, model: ModelConfig, bos_id: int, rng_seed: int) -> Tensors:
    """A new token copies the rows of the unknown token, and a new BOS token those of the
    pretrained one. A new label's embedding is zero."""
    old_vocab_size = len(pretrained.tokenizer)
    input_rows = np.arange(model.vocab_size)
    input_rows[old_vocab_size:] = UNKNOWN
    if bos_id >= old_vocab_size:
        input_rows[bos_id] = pretrained.tokenizer.start
    word_rows = old_vocab_size + np.arange(model.target_words)
    word_rows[pretrained.config.target_words :] = UNKNOWN
    output_rows = np.concatenate([input_rows, word_rows])
    weights = _init_copy_head(model, np.random.default_rng(rng_seed), ADDED_GATE_BIAS)
    for name, weight in pretrained.weights.items():
        if name.startswith(("head.", "tokens.")):
            weights[name] = weight[output_rows]
        elif name.endswith(".table") or name.startswith("source."):
            weights[name] = weight[input_rows]
        elif model.context or not name.startswith("copy."):
            weights[name] = weight.copy()  # a loaded model's arrays are read-only
    if model.tied:  # thousands of copies would multiply the unknown token's probability
        is_copy = input_rows == UNKNOWN
        weights["head.bias"][is_copy] -= np.log(is_copy.sum())
    if model.labels:
        old_rows = weights.get("labels.embedding", np.zeros((0, model.feature_width), np.float32))
        weights["labels.embedding"] = np.pad(old_rows, ((0, model.labels - len(old_rows)), (0, 0)))
    if model.feature_width and not pretrained.config.feature_width:
        name = "ahead.0.input"
        shape = (model.shapes[name][0], model.feature_width)
        columns = np.random.default_rng(rng_seed).standard_normal(shape, np.float32)
        columns /= shape[1] ** 0.5
        weights[name] = np.hstack([weights[name], columns]) if name in weights else columns
    return weights
