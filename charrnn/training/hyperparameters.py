"""Derives the settings that the user left unset from the corpus, the budget and the device.

`HyperparameterPlanner.complete` lists the steps. The constants come from sweeps on two cores over
prose, code, lists and pronunciations, at budgets of seconds to minutes.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from charrnn.config import BUDGETS, Config, Settings, build_config
from charrnn.data.corpus import CorpusInfo
from charrnn.model.cells import CELLS
from charrnn.model.config import ModelConfig
from charrnn.nn.rnn import uses_lookup
from charrnn.training import hardware, losses, sizing
from charrnn.training.dataloader import get_steps_per_epoch, get_targets_per_step
from charrnn.training.hardware import TWO_CORES, DeviceProfile
from charrnn.training.run import get_min_validation_size


class Recipe(NamedTuple):
    tokens_per_flop: float  # compute-optimal training tokens for each FLOP of one token
    time_factor: float  # the default budget for a megabyte, relative to the device's
    max_time_growth: float  # for a larger corpus
    max_epochs: int  # of a default run
    lr_factor: float
    forget_bias: float
    weight_decay_slope: float  # per doubling of the epochs
    dropout_slope: float  # likewise, beyond `dropout_epochs`
    dropout_epochs: int
    max_dropout: float
    partial_epoch_gain: float  # smaller layers read this much more if the budget is under an epoch
    ngram_flops: int  # the time of a token's embedding lookup and update, in FLOPs


# fmt: off
#                    tokens  time max   max    lr    forget decay  dropout            partial ngram
#                    /FLOP        time  epochs       bias   slope  slope  epochs max  gain    FLOPs
PLAIN       = Recipe(4.0,    1.0,  4.0, 25,    1.0,  0.0,   0.015, 0.075, 4,    0.4,  1.0,    0)
NGRAM_TEXT  = Recipe(4.5,    1.2,  1.8, 14,    0.7,  1.0,   0.04,  0.075, 3,    0.25, 2.8,    60000)
NGRAM_ITEMS = Recipe(4.5,    0.9,  5.0, 14,    0.7,  1.0,   0.04,  0.075, 3,    0.25, 1.5,    30000)
TIED        = Recipe(1.2,    1.25, 1.8, 14,    0.7,  1.0,   0.04,  0.075, 3,    0.25, 2.8,    30000)
PAIRS       = Recipe(8.0,    1.0,  4.0, 40,    0.68, 0.0,   0.0,   0.11,  4,    0.25, 1.0,    0)
# fmt: on

# Throughput, relative to an LSTM on running text in float32
UNFUSED_SPEED = 0.65  # torch has no kernel for a whole window
LONG_ITEM_SPEED, LONG_ITEM_LENGTH = 0.85, 20  # that kernel, plus a step after each item
PAIR_SPEED = 0.42
BFLOAT16_SPEED = 2.5  # of a CPU that supports it, which is also a newer one
COPY_HEAD_FLOPS = 50_000  # the time of its many small operations for a token
EAGER_STEP_COST = 5  # relative to a CUDA graph
RELATIVE_SCORING_COST = 1 / 3  # of training on as many tokens

MIN_MODEL_FLOPS = 90_000  # one layer of 96, the best for lists of 50 to 400 items
MIN_TOKENS, MIN_PAIR_TOKENS = 40_000, 150_000  # a run on a small corpus reads at least these
BATCH_FACTOR = 0.8  # tokens per batch, over the square root of all the training tokens
MIN_BATCH_TOKENS = 320  # a smaller step is hardly faster
MAX_FITTED_WINDOW = 48  # beyond it, the batch size is too small to be fast
UNITS_PER_WINDOW_TOKEN, MAX_GROWN_WINDOW = 40, 128  # extrapolated, not swept
BASE_LR, BASE_LR_STEPS = {"muon": 0.03, "adamw": 0.01, "sgd": 2.0}, 1600
FINE_TUNING_LR_FACTOR, IN_DOMAIN_LR_FACTOR = 0.3, 0.15
# In a smaller batch the optimiser takes much of the time, but an epoch needs this many steps.
MULTILINGUAL_BATCH_TOKENS, MULTILINGUAL_EPOCH_STEPS = 960, 18
EMA_SPAN = 40  # the weight average spans 1/40 of the run
SMALL_CORPUS_TOKENS = sizing.MIN_TOKENS_FOR_NGRAMS
MIN_SMALL_TEXT_TOKENS, MAX_SMALL_PAIR_EPOCHS = 16_000, 200
MAX_SMALL_CORPUS_EPOCHS, MAX_FINE_TUNING_EPOCHS = 55, 40  # or the old text is forgotten
MIN_VALID_SIZE, MIN_PAIR_VALID_SIZE, MAX_VALID_SIZE = 1000, 20_000, 500_000


class Plan(NamedTuple):
    config: Config
    model: ModelConfig
    steps: int  # in the whole budget; an estimate under `time`


@dataclass(frozen=True)
class HyperparameterPlanner:
    """Holds the inputs of the rules. `size` is always the corpus's length in tokens."""

    user_settings: Settings
    info: CorpusInfo
    vocab_size: int
    gpu: bool
    workers: int  # CPU threads, or GPUs
    pretrained_model: ModelConfig | None = None
    in_domain: bool = False  # whether it was trained on far more text of the same kind
    multilingual: bool = False  # whether it was trained on several languages
    bfloat16: bool = False
    profile: DeviceProfile = TWO_CORES
    novelty: float = 1.0  # the fraction of a small corpus's trigrams that occur once

    def complete(self) -> Plan:
        """Each step uses only the results of the steps before it."""
        # 1. The window, the n-gram embedding and the copy head, which select the recipe
        config = self._initial_config
        # 2. The training tokens: those in the budget, unless that many would overfit
        budget_tokens, useful_tokens = self._count_budget_tokens(), self._count_useful_tokens()
        tokens = min(budget_tokens, useful_tokens)
        # 3. The layers that are compute-optimal for those tokens
        model = self._fit_model(tokens, is_compute_bound=tokens == budget_tokens)
        # 4. The window for those layers, the batch size, and from it the steps
        config = self._fit_long_window(replace(config, hidden=model.hidden))
        model = replace(model, window=config.window)
        config = self._fit_batch_size(config, model, tokens)
        budget_steps = steps = config.steps or self._count_steps(config, budget_tokens)
        if config.has_pairs and self.gpu and not (config.steps or config.epochs):
            seconds = config.time or self.profile.default_seconds
            max_steps = math.ceil(seconds / self.profile.step_seconds / EAGER_STEP_COST)
            budget_steps = steps = min(budget_steps, max_steps)
        if useful_tokens < budget_tokens or config.has_pairs:
            steps = min(steps, self._count_steps(config, useful_tokens))
        # 5. The learning rate and the regularisation for that many steps
        config = self._fit_optimizer(config, steps)
        # 6. A small corpus has stronger regularisation, and its own number of steps
        if self._is_small:
            config = self._regularize_small_corpus(config)
            steps = self._count_small_corpus_steps(config, steps)
        if not self._has_budget:
            config, budget_steps = replace(config, steps=steps), steps
        elif steps < budget_steps:
            config = self._set_defaults(config, useful_steps=steps)
        # 7. The size and the interval of validation
        return Plan(self._fit_validation(config, model, budget_steps, steps), model, budget_steps)

    def _set_defaults(self, config: Config, **values: object) -> Config:
        """Sets those of `values` that the user left unset."""
        return replace(config, **{key: values[key] for key in values.keys() - self.user_settings})

    @property
    def _has_budget(self) -> bool:
        return any(key in self.user_settings for key in BUDGETS)

    @property
    def _is_small(self) -> bool:
        has_separate_rules = self.in_domain or self._recipe is PAIRS
        return self.info.train_tokens < SMALL_CORPUS_TOKENS and not has_separate_rules

    @cached_property
    def _initial_config(self) -> Config:
        config, item_length = build_config(self.user_settings), round(self.info.mean_item)
        if config.has_pairs:  # `window` is then only the unit of `batch_size`
            return self._set_defaults(config, window=max(1, item_length))
        if not config.windowed:  # an item's end may depend on its start, so a window covers one
            window = min(MAX_FITTED_WINDOW, self.info.train_tokens // 100, item_length)
            config = self._set_defaults(config, window=max(config.window, window))
        orders = sizing.fit_ngrams(config, self.info, self.vocab_size)
        context = sizing.fit_context(config, self.info, self.pretrained_model)
        return self._set_defaults(config, ngrams=orders, context=context)

    @cached_property
    def _recipe(self) -> Recipe:
        config = self._initial_config
        if config.has_pairs:
            return PAIRS
        if sizing.is_tied(config, self.vocab_size):
            return TIED
        if not config.ngrams:
            return PLAIN
        return NGRAM_ITEMS if self.info.items else NGRAM_TEXT

    @cached_property
    def _budget_flops(self) -> float:
        """The forward FLOPs that `time`, or the default time, allows."""
        config, recipe = self._initial_config, self._recipe
        if config.time:
            seconds = config.time * math.pow(self.workers if self.gpu else self.workers / 2, 0.6)
            seconds *= BFLOAT16_SPEED if self.bfloat16 and not self.gpu else 1
        else:  # independent of the CPU, so that a default run has one recipe
            megabytes = max(1, self.info.train_characters / 1e6)
            growth = min(recipe.max_time_growth, math.sqrt(megabytes))
            seconds = self.profile.default_seconds * recipe.time_factor * growth
            seconds *= 0.8 if self.info.labels else 1  # the linear classifier takes the rest
        return seconds * self.profile.flops * self._get_relative_speed(config)

    def _get_relative_speed(self, config: Config) -> float:
        if config.has_pairs:
            return PAIR_SPEED
        if uses_lookup(self.vocab_size, 0, self.gpu) and not config.ngrams:
            return UNFUSED_SPEED
        is_fused_on_cpu = not self.gpu and CELLS[config.cell].fused_on_cpu
        if self.info.items:
            has_long_items = self.info.mean_item > LONG_ITEM_LENGTH
            return LONG_ITEM_SPEED if is_fused_on_cpu and has_long_items else UNFUSED_SPEED
        return 1 if self.gpu or is_fused_on_cpu else UNFUSED_SPEED

    @property
    def _max_model_flops(self) -> float:
        """A larger model overfits. 100 MB gets the size of published LSTMs for enwik8."""
        size, recipe = self.info.train_tokens, self._recipe

        def compute_limit(growth: float) -> float:
            flops = max(MIN_MODEL_FLOPS, 1000 * math.sqrt(size) + growth * size / 2)
            flops *= NGRAM_TEXT.tokens_per_flop / recipe.tokens_per_flop
            return min(flops, self.profile.max_model_flops)

        if not self._initial_config.time:
            return compute_limit(1)
        # Time beyond a default run's epochs is divided between more epochs and wider layers.
        tokens = min(self._budget_flops / compute_limit(1), self._count_useful_tokens())
        return compute_limit(math.sqrt(max(1, tokens / size / recipe.max_epochs)))

    @property
    def _widths(self) -> range:
        return sizing.GPU_WIDTHS if self.gpu else sizing.CPU_WIDTHS

    def _estimate_overhead_flops(self, tokens: float) -> float:
        """The time that one token takes outside the layers, in a run of `tokens`."""
        step_flops = self.profile.step_seconds * self.profile.flops
        copy_flops = COPY_HEAD_FLOPS if self._initial_config.context else 0
        return self._recipe.ngram_flops + copy_flops + step_flops / self._count_batch_tokens(tokens)

    def _count_budget_tokens(self) -> float:
        config, size = self._initial_config, self.info.train_tokens
        if config.steps:  # the batch grows with the tokens, and so with the steps
            tokens = (BATCH_FACTOR * config.steps) ** 2
            if config.has_pairs:
                return tokens
            if "batch_size" in self.user_settings:
                return config.steps * config.batch_size * config.window
            return config.steps * self._count_batch_tokens(tokens)
        if config.epochs:
            steps = config.epochs * get_steps_per_epoch(config, size)
            return steps * config.batch_size * config.window
        if config.has_pairs:
            return self._budget_flops / sizing.estimate_pair_flops(self._pair_model, self.info)
        if self.pretrained_model or "hidden" in self.user_settings:
            model = self.pretrained_model or sizing.fit_model(config, self.info, self.vocab_size)
            if losses.uses_sampled_softmax(model, not self.gpu):
                model = replace(model, vocab_size=losses.MIN_SAMPLED_VOCAB_SIZE)
            overhead = self._estimate_overhead_flops(self._budget_flops / model.flops)
            tokens = self._budget_flops / (model.flops + overhead)
        else:
            optimal_flops = math.sqrt(self._budget_flops / self._recipe.tokens_per_flop)
            tokens = self._budget_flops / min(optimal_flops, self._max_model_flops)
            if tokens < size:
                return min(size, self._recipe.partial_epoch_gain * tokens)
        if config.ngrams and tokens > 0.8 * size:  # the embedding is best after a full epoch
            return size * round(tokens / size)
        return tokens

    def _count_useful_tokens(self) -> float:
        """With more tokens, a fitted model overfits. For explicit widths the limit is unknown."""
        config, size = self._initial_config, self.info.train_tokens
        max_epochs = self._recipe.max_epochs
        if config.has_pairs:
            tokens = max(MIN_PAIR_TOKENS, max_epochs * size)
            return tokens if self._has_budget else min(tokens, MAX_SMALL_PAIR_EPOCHS * size)
        if self.in_domain:  # a longer text needs fewer epochs, and the form of a short list more
            max_epochs = 6 if self.info.items and size < SMALL_CORPUS_TOKENS / 4 else 4
            if self.multilingual:  # no slower than a run from scratch
                max_epochs = min(max_epochs, round(math.sqrt(size) / 90))
            return size * max(2, min(max_epochs, round(1000 / math.sqrt(size))))
        # With n-grams, 20,000 tokens are best after 7 epochs.
        epochs = max(2 if config.ngrams else max_epochs, math.sqrt(size) / 20)
        if not self._has_budget:
            epochs = min(epochs, max_epochs)
        elif ("hidden" in self.user_settings and not self.pretrained_model) or config.windowed:
            return math.inf
        return size * max(round(epochs), MIN_TOKENS // size)

    @cached_property
    def _pair_model(self) -> ModelConfig:
        config, info = self._initial_config, self.info
        if self.pretrained_model:
            model = replace(self.pretrained_model, target_words=len(info.target_words))
            return sizing.extend_model(model, config, self.vocab_size, 0)
        flops = None if "hidden" in self.user_settings else self._budget_flops
        return sizing.fit_pair_model(
            config, info, self.vocab_size, flops, PAIRS.tokens_per_flop, self._widths
        )

    def _fit_model(self, tokens: float, is_compute_bound: bool) -> ModelConfig:
        config, info = self._initial_config, self.info
        if config.has_pairs:
            return self._pair_model
        if self.pretrained_model:
            label_count = len(info.labels)
            return sizing.extend_model(self.pretrained_model, config, self.vocab_size, label_count)
        if config.steps or config.epochs:
            flops = tokens / self._recipe.tokens_per_flop if is_compute_bound else math.inf
        else:
            flops = self._budget_flops / tokens - self._estimate_overhead_flops(tokens)
        flops = min(max(1, flops), self._max_model_flops)
        if config.steps and {"hidden", "batch_size"} <= self.user_settings.keys():
            # No setting fixes the embedding's rows, so explicit settings must always get the same.
            min_batch, max_batch = self.profile.batch_token_range
            tokens = config.steps * min(max_batch, max(min_batch, BATCH_FACTOR**2 * config.steps))
        if "hidden" in self.user_settings:
            return sizing.fit_model(config, info, self.vocab_size, tokens)
        while True:  # the weights may take half of a GPU's memory
            model = sizing.fit_model(config, info, self.vocab_size, tokens, flops, self._widths)
            if (
                hardware.estimate_weight_bytes(model) <= self.profile.memory / 2
                or flops < MIN_MODEL_FLOPS
            ):
                return model
            flops *= 0.8

    def _fit_long_window(self, config: Config) -> Config:
        """The wider layers of a long `time` can use gradients from further back in running text."""
        is_fitted = not (self.pretrained_model or {"hidden", "batch_size"} & {*self.user_settings})
        if not (config.time and is_fitted) or self.info.items or config.state != "carry":
            return config
        window = min(MAX_GROWN_WINDOW, sum(config.hidden) // UNITS_PER_WINDOW_TOKEN)
        return self._set_defaults(config, window=max(config.window, window))

    def _count_batch_tokens(self, tokens: float) -> float:
        size, (min_batch, max_batch) = self.info.train_tokens, self.profile.batch_token_range
        if self._recipe is PAIRS:
            min_batch = MIN_BATCH_TOKENS
        elif self.in_domain:
            min_batch = min(MULTILINGUAL_BATCH_TOKENS, size // MULTILINGUAL_EPOCH_STEPS)
            return min(max_batch, max(min_batch if self.multilingual else 0, 4 * math.sqrt(size)))
        elif self._is_small:
            return MIN_BATCH_TOKENS if size > SMALL_CORPUS_TOKENS / 4 else MIN_BATCH_TOKENS / 2
        elif self._initial_config.ngrams:  # the embedding learns only between steps
            min_batch //= 2
            max_batch = min(max_batch, size // self.profile.min_steps_per_epoch)
        batch_tokens = min(max_batch, max(min_batch, BATCH_FACTOR * math.sqrt(tokens)))
        return max(MIN_BATCH_TOKENS, batch_tokens)

    def _fit_batch_size(self, config: Config, model: ModelConfig, tokens: float) -> Config:
        batch_tokens = self._count_batch_tokens(tokens)
        if config.has_pairs:
            batch_size = round(batch_tokens / config.window)
        else:
            free_bytes = (
                (self.profile.memory - hardware.estimate_weight_bytes(model)) / 2 * self.workers
            )
            batch_tokens = min(batch_tokens, free_bytes / hardware.estimate_bytes_per_token(model))
            batch_size = 8 * max(1, round(batch_tokens / config.window / 8))
            batch_size = min(batch_size, self.info.train_tokens // (2 * config.window))
        min_batch_size = self.workers if self.gpu else 1
        return self._set_defaults(config, batch_size=max(batch_size, min_batch_size))

    def _count_steps(self, config: Config, tokens: float) -> int:
        """With n-grams, the steps are a whole number of epochs if `tokens` are."""
        batch_tokens, size = config.batch_size * config.window, self.info.train_tokens
        if config.ngrams and tokens % size == 0:
            return max(1, size // batch_tokens) * int(tokens // size)
        if config.has_pairs:
            batch_tokens = min(size, batch_tokens)
        return max(1, math.ceil(round(tokens / batch_tokens, 6)))

    def _fit_optimizer(self, config: Config, steps: int) -> Config:
        """More steps lower the learning rate, and more epochs raise the regularisation."""
        recipe, size = self._recipe, self.info.train_tokens
        lr_scale = min(1.5, (BASE_LR_STEPS / steps) ** 0.25)
        epochs = steps * get_targets_per_step(config) / size
        if config.has_pairs:  # in a short run, a higher rate would keep attention from forming
            lr_scale, epochs = min(1, (BASE_LR_STEPS / steps) ** 0.5), min(epochs, steps)
        lr = BASE_LR[config.optimizer] * lr_scale * recipe.lr_factor * CELLS[config.cell].lr_factor
        weight_decay = 0.035 * min(1, lr_scale)
        weight_decay += recipe.weight_decay_slope * math.log2(max(1, epochs / 1.2))
        dropout = recipe.dropout_slope * math.log2(max(1, epochs / recipe.dropout_epochs))
        dropout = round(min(recipe.max_dropout, dropout), 2)
        if self.in_domain:
            lr, weight_decay, dropout = lr * IN_DOMAIN_LR_FACTOR, 0.0, max(dropout, 0.1)
            if self.info.items:  # a short list has few steps in which to learn its items' form
                lr *= min(3, math.sqrt(max(1, SMALL_CORPUS_TOKENS / size)))
            # The embedding has converged. The layers, not the copy head, must learn the new names.
            # Several languages share each of its rows, so a few pages add more noise than signal.
            table_lr = round(min(0.08, math.sqrt(size) / 4000), 3) if self.multilingual else 0.08
            config = self._set_defaults(config, table_lr=table_lr, plain_share=0.9)
        elif self.pretrained_model:
            lr *= FINE_TUNING_LR_FACTOR
        config = self._set_defaults(config, dropout=dropout)
        if config.has_pairs:
            dropout, weight_decay = recipe.max_dropout, round(0.05 + config.dropout, 2)
        return self._set_defaults(
            config,
            lr=float(f"{lr:.2g}"),
            forget_bias=0.0 if self.pretrained_model else recipe.forget_bias,
            weight_dropout=min(dropout, config.dropout),
            weight_decay=0.0 if config.optimizer == "sgd" else round(weight_decay, 3),
            average=round(1 - EMA_SPAN / steps, 8) if EMA_SPAN < steps < 1e8 else 0.0,
        )

    @property
    def _regularization_strength(self) -> float:
        """A repetitive corpus needs less: 0 at a `novelty` of 2%, and 1 from 4%."""
        return min(1, max(0, 2 * self.novelty / 0.04 - 1))

    def _regularize_small_corpus(self, config: Config) -> Config:
        """The decays and the smoothing are priors, so they are inversely proportional to size."""
        size = max(350, self.info.train_tokens)
        strength = self._regularization_strength
        dropout = min(0.65, 0.25 + 0.1 * math.log2(SMALL_CORPUS_TOKENS / size))
        dropout = max(round(strength * dropout, 2), config.weight_dropout)
        if self.pretrained_model:  # stronger dropout keeps a few lines from being learned
            dropout = min(dropout, 0.15)
        config = self._set_defaults(config, dropout=dropout)
        config = self._set_defaults(config, weight_dropout=min(dropout, config.dropout))
        # Decay would erase pretrained weights. An explicit `weight_decay` replaces the priors.
        has_explicit_decay = "weight_decay" in self.user_settings
        if self.pretrained_model or has_explicit_decay or config.optimizer == "sgd":
            return config
        return self._set_defaults(
            config,
            lr=float(f"{config.lr / (1 + strength / 2):.2g}"),
            weight_decay=round(config.weight_decay + strength * min(3, 3000 / size), 3),
            embedding_decay=round(strength * 700 / size, 3),
            label_smoothing=round(strength * 20 / size, 4),
        )

    def _count_small_corpus_steps(self, config: Config, steps: int) -> int:
        """Where validation is too noisy to select a step, the run must end before it overfits."""
        size, valid_size = self.info.train_tokens, self.info.valid_characters
        max_epochs = MAX_FINE_TUNING_EPOCHS if self.pretrained_model else MAX_SMALL_CORPUS_EPOCHS
        is_reliable = valid_size >= get_min_validation_size(config)
        if self._has_budget and (is_reliable or not valid_size):
            return steps
        if is_reliable:
            return min(steps, self._count_steps(config, max_epochs * size))
        # Long contexts are unique, so they are memorised sooner than short items or repetitions.
        if 0 < self.info.mean_item <= LONG_ITEM_LENGTH or not self._regularization_strength:
            epochs = max(self._recipe.max_epochs, MIN_TOKENS // size)
        else:
            epochs = round(max(math.sqrt(size) / 5, MIN_SMALL_TEXT_TOKENS / size))
        return self._count_steps(config, min(epochs, max_epochs) * size)

    def _fit_validation(
        self, config: Config, model: ModelConfig, budget_steps: int, useful_steps: int
    ) -> Config:
        """One validation costs at most 4% of the training or 1.5 s, and all of them 5%."""
        batch_tokens = config.batch_size * config.window
        if config.has_pairs:
            tokens = useful_steps * min(batch_tokens, self.info.train_tokens)
            valid_size, count = max(MIN_PAIR_VALID_SIZE, 0.01 * tokens), 10.0
        else:
            tokens = budget_steps * batch_tokens
            cost = model.reads_per_token * RELATIVE_SCORING_COST  # of validating one character
            if config.words:  # a word has several characters, but the full softmax costs 3 times
                cost *= self.info.train_tokens / self.info.train_characters * 3
            min_tokens = 1.5 * TWO_CORES.flops / model.flops  # the same on every device
            valid_size = max(MIN_VALID_SIZE, max(min_tokens, 0.04 * tokens) / cost)
            config = self._set_defaults(config, valid_mid_pass="valid_every" in self.user_settings)
        config = self._set_defaults(config, valid_size=int(min(MAX_VALID_SIZE, valid_size)))
        if config.time:  # the trainer schedules validation by the clock
            return config
        if not config.has_pairs:
            # Quantising 20 rows of the embedding takes as long as scoring one character.
            size = min(config.valid_size, self.info.valid_characters) + 1 + model.table_rows / 20
            count = min(0.05 * tokens / (size * cost), max(20, budget_steps / 1000))
        return self._set_defaults(config, valid_every=math.ceil(budget_steps / max(1, int(count))))
