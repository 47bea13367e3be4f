"""The shape of a new model: its layers and its n-gram embedding, within a limit on file size."""

import math

import numpy as np
from msgspec.structs import replace

from charrnn.config import BUDGETS, Config, format_value
from charrnn.data.corpus import CorpusInfo
from charrnn.errors import SettingError, format_option_name
from charrnn.model import linear_classifier, ngrams
from charrnn.model.config import ModelConfig
from charrnn.training.losses import MIN_SAMPLED_VOCAB_SIZE

# From sweeps on prose, source code, Chinese and lists
MIN_TOKENS_FOR_NGRAMS = 18_000
ORDERS, WORD_ORDERS = (2, 3, 4, 5, 6, 8), (1, 2, 3)
SHORT_ITEM_ORDERS, SHORT_ITEM_LENGTH = (2, 3, 4), 12  # a longer n-gram would be most of one name
LABEL_ORDERS, WORD_LABEL_ORDERS = (1, 2, 3, 4, 5), (1,)
WORD_LIKE_VOCAB_SIZE = 2000  # in so large an alphabet, as in Chinese, a character is nearly a word
FEATURE_WIDTH = 64
CONTEXT, MATCH_LENGTHS, WORD_MATCH_LENGTHS = 65_536, (2, 3, 5, 8, 16), (1, 2, 3, 4, 6)
MIN_ITEM_LENGTH_FOR_COPY_HEAD = 100  # a shorter item seldom repeats itself
ROWS_PER_TOKEN, MIN_ROWS = 0.3, 2000
EMBEDDING_WIDTH, MAX_ONE_HOT_WIDTH = 32, 90  # with n-grams, a wider one-hot input gains nothing
MAX_COUNTED_VOCAB_SIZE = 1000  # counting all of a larger softmax would leave the layers too narrow
MAX_SINGLE_LAYER_WIDTH = 384
CPU_WIDTHS, GPU_WIDTHS = range(48, 4097, 16), range(64, 4097, 64)  # tensor cores use tiles of 64
PAIR_EMBEDDING_WIDTH, PAIR_LAYERS, MAX_PAIR_WIDTH, SUFFICIENT_PAIR_EPOCHS = 48, 2, 512, 16
# The default limit on the file size is proportional to the corpus, within a range.
BYTES_PER_CHARACTER, MIN_SIZE_LIMIT, MAX_SIZE_LIMIT = 17.5, 1_900_000, 79_000_000
HEADER_BYTES = 50_000
# The linear classifier takes a fraction of `max_size`, or adds a fraction to the default limit.
LINEAR_FRACTION, DEFAULT_LINEAR_FRACTION, MAX_LINEAR_BYTES = 0.25, 0.6, 16_000_000
LINEAR_ROW_RANGE, MIN_LINEAR_ROWS = (1 << 14, 1 << 20), 1000


def fit_ngrams(config: Config, info: CorpusInfo, vocab_size: int) -> tuple[int, ...]:
    if config.state != "carry" or not (info.labels or info.train_tokens >= MIN_TOKENS_FOR_NGRAMS):
        return ()
    if _is_word_like(config, vocab_size):
        return WORD_ORDERS
    has_short_items = _has_items_shorter_than(info, SHORT_ITEM_LENGTH)
    return SHORT_ITEM_ORDERS if has_short_items and not info.labels else ORDERS


def fit_context(config: Config, info: CorpusInfo, pretrained_model: ModelConfig | None) -> int:
    if config.state != "carry":
        return 0
    if pretrained_model:
        return pretrained_model.context
    return 0 if _has_items_shorter_than(info, MIN_ITEM_LENGTH_FOR_COPY_HEAD) else CONTEXT


def fit_model(
    config: Config,
    info: CorpusInfo,
    vocab_size: int,
    tokens: float = 0,
    flops: float | None = None,
    widths: range = CPU_WIDTHS,
) -> ModelConfig:
    """Sizes a model for a run of `tokens`, with the one of `widths` that fits `flops`, or else
    with `config.hidden`."""
    size = info.train_tokens
    label_orders = WORD_LABEL_ORDERS if _is_word_like(config, vocab_size) else LABEL_ORDERS
    model = replace(
        ModelConfig.from_settings(config, vocab_size),
        ngrams=config.ngrams,
        label_ngrams=label_orders if config.ngrams and info.labels else (),
        table_rows=2 if config.ngrams else 0,  # a placeholder, until the layers are fitted
        labels=len(info.labels),
        feature_width=FEATURE_WIDTH if config.ngrams or info.labels else 0,
        context=config.context,
        match_lengths=_get_match_lengths(config, vocab_size),
    )
    if is_tied(config, vocab_size):
        model = replace(model, embedding=model.hidden[-1], tied=True)
    elif model.feature_width and vocab_size > MAX_ONE_HOT_WIDTH:
        model = replace(model, embedding=EMBEDDING_WIDTH)
    linear_rows = fit_linear_rows(config, info, model)
    linear_bytes = linear_classifier.estimate_file_size(linear_rows, model.labels)
    default_limit = min(MAX_SIZE_LIMIT, _get_default_size_limit(info, model) + linear_bytes)
    limit = (config.max_size or default_limit) - linear_bytes
    if flops:  # the widths and the number of layers
        # A second layer helps once the first is wide, or when the run has many epochs.
        is_data_bound = tokens > 8 * size >= 8 * MIN_TOKENS_FOR_NGRAMS and not config.ngrams
        max_width = 64 if is_data_bound else MAX_SINGLE_LAYER_WIDTH
        layer_count = 2 if _fit_widths(model, flops, 1, widths).hidden[0] > max_width else 1
        model = _fit_widths(model, flops, config.layers or layer_count, widths)
        # With n-grams the layers get half of the limit. An explicit budget lifts the default one.
        if config.max_size or (config.ngrams and not any(getattr(config, key) for key in BUDGETS)):
            max_bytes = limit / 2 if config.ngrams else limit
            while model.hidden[0] > 8 and estimate_file_size(model) > max_bytes:
                step = widths.step if widths == GPU_WIDTHS and model.hidden[0] > widths.step else 8
                model = _replace_widths(model, tuple(width - step for width in model.hidden))
    if config.ngrams:  # the embedding's rows
        rows = ROWS_PER_TOKEN * min(size, tokens) * max(1, math.sqrt(tokens / size / 4))
        rows *= 2 if info.labels else 1
        # The embedding gets half of the default limit however wide the layers are.
        free_bytes = max(limit - estimate_file_size(model), 0 if config.max_size else limit / 2)
        rows = min(max(rows, MIN_ROWS), free_bytes / ngrams.get_row_bytes(model.feature_width))
        model = replace(model, table_rows=ngrams.find_prime_below(int(rows)))
    return require_max_size(model, config)


def fit_pair_model(
    config: Config,
    info: CorpusInfo,
    vocab_size: int,
    flops: float | None,
    tokens_per_flop: float,
    widths: range,
) -> ModelConfig:
    """Returns the widest model that a run of `flops` can train, or else uses `config.hidden`."""

    def build_model(hidden: tuple[int, ...]) -> ModelConfig:
        return replace(
            ModelConfig.from_settings(config, vocab_size),
            hidden=hidden,
            embedding=PAIR_EMBEDDING_WIDTH,
            target_words=len(info.target_words),
            encoder=hidden[-1:] * PAIR_LAYERS,
        )

    if flops is None:
        return require_max_size(build_model(config.hidden), config)
    max_width = min(MAX_PAIR_WIDTH, 6.5 * info.train_tokens**0.25)  # a wider one overfits
    for width in reversed(range(widths.start, int(max(widths.start, max_width)) + 1, widths.step)):
        model = build_model((width,) * (config.layers or PAIR_LAYERS))
        tokens = min(tokens_per_flop * model.flops, SUFFICIENT_PAIR_EPOCHS * info.train_tokens)
        is_affordable = flops / estimate_pair_flops(model, info) >= tokens
        if is_affordable and estimate_file_size(model) <= (config.max_size or math.inf):
            break
    return require_max_size(model, config)


def estimate_pair_flops(model: ModelConfig, info: CorpusInfo) -> float:
    """Returns the mean FLOPs per character of the corpus, over the encoder and the decoder."""
    shapes = [shape for name, shape in model.shapes.items() if name.startswith("encoder.")]
    encoder_flops = 2 * sum(map(math.prod, shapes))
    source_length, target_length = info.pair_steps
    attention_flops = 2 * source_length * model.hidden[-1] * (2 * len(model.hidden) + 1)
    decoder_flops = model.flops - encoder_flops + attention_flops
    return (encoder_flops * source_length + decoder_flops * target_length) / info.mean_item


def extend_model(
    model: ModelConfig, config: Config, vocab_size: int, label_count: int
) -> ModelConfig:
    """A pretrained model's architecture, with the vocabulary and the labels of a fine-tuning."""
    match_lengths = _get_match_lengths(config, vocab_size)
    model = replace(
        model,
        vocab_size=vocab_size,
        window=config.window,
        state=config.state,
        labels=label_count,
        feature_width=model.feature_width or (FEATURE_WIDTH if label_count else 0),
        context=config.context,
        match_lengths=match_lengths and (model.match_lengths or match_lengths),
    )
    return require_max_size(model, config)


def fit_linear_rows(
    config: Config, info: CorpusInfo, model: ModelConfig, used_bytes: int = 0
) -> int:
    """Returns 0 if no linear classifier fits within the size limit."""
    max_bytes = DEFAULT_LINEAR_FRACTION * _get_default_size_limit(info, model)
    if config.max_size:
        max_bytes = min(LINEAR_FRACTION * config.max_size, config.max_size - used_bytes)
    width = min(model.labels, linear_classifier.MAX_WIDTH)
    max_rows = (min(max_bytes, MAX_LINEAR_BYTES) - 4 * model.labels * (width + 1)) // (width + 8)
    rows = min(max_rows, np.clip(info.train_characters, *LINEAR_ROW_RANGE))
    return int(rows) if model.labels > 1 and rows >= MIN_LINEAR_ROWS else 0


def _get_default_size_limit(info: CorpusInfo, model: ModelConfig) -> float:
    """Labels add embedding rows, and a large vocabulary adds weights to the softmax."""
    characters = info.train_characters + info.valid_characters
    if _has_items_shorter_than(info, SHORT_ITEM_LENGTH):  # they have few distinct n-grams
        characters //= 3
    limit = max(MIN_SIZE_LIMIT, BYTES_PER_CHARACTER * characters)
    multiplier = 1 + (1 if info.labels else 0) + (1 if model.tied else 0)
    return min(MAX_SIZE_LIMIT, limit * multiplier)


def _has_items_shorter_than(info: CorpusInfo, character_count: int) -> bool:
    return 0 < info.mean_item * info.train_characters / info.train_tokens < character_count


def _get_match_lengths(config: Config, vocab_size: int) -> tuple[int, ...]:
    if not config.context:
        return ()
    return WORD_MATCH_LENGTHS if _is_word_like(config, vocab_size) else MATCH_LENGTHS


def is_tied(config: Config, vocab_size: int) -> bool:
    return config.words or (bool(config.ngrams) and _is_word_like(config, vocab_size))


def _is_word_like(config: Config, vocab_size: int) -> bool:
    return config.words or vocab_size >= WORD_LIKE_VOCAB_SIZE


def _replace_widths(model: ModelConfig, hidden: tuple[int, ...]) -> ModelConfig:
    return replace(model, hidden=hidden, embedding=hidden[-1] if model.tied else model.embedding)


def _fit_widths(model: ModelConfig, flops: float, layer_count: int, widths: range) -> ModelConfig:
    """Returns the candidate whose FLOPs per token are nearest to `flops`, on a log scale."""
    max_vocab_size = MIN_SAMPLED_VOCAB_SIZE if model.tied else MAX_COUNTED_VOCAB_SIZE
    counted_model = replace(model, vocab_size=min(model.vocab_size, max_vocab_size))

    def compute_distance(width: int) -> float:
        return abs(math.log(_replace_widths(counted_model, (width,) * layer_count).flops / flops))

    return _replace_widths(model, (min(widths, key=compute_distance),) * layer_count)


def estimate_file_size(model: ModelConfig) -> int:
    embedding_bytes = model.table_rows * ngrams.get_row_bytes(model.feature_width)
    return HEADER_BYTES + 12 * model.vocab_size + 4 * model.parameters + embedding_bytes


def require_max_size(model: ModelConfig, config: Config, linear_bytes: int = 0) -> ModelConfig:
    if config.max_size and (size := estimate_file_size(model) + linear_bytes) > config.max_size:
        raise SettingError(
            f"a model with layers of {format_value(model.hidden)} needs about {size / 1e6:.2f} MB."
            f" Raise {format_option_name('max_size')} from {config.max_size / 1e6:.2f} MB."
        )
    return model
