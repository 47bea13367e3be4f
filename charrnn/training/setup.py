"""Creates a run from a request, or checks that a stored run matches it."""

import logging
from collections.abc import Iterator, Sequence

import msgspec
import torch

from charrnn.checkpoint import migrations, run_directory
from charrnn.checkpoint.model_file import Model, Results
from charrnn.checkpoint.run_directory import RunDirectory
from charrnn.config import (
    BUDGETS,
    MIN_LONG_ITEM_CHARACTERS,
    Config,
    Settings,
    build_config,
    require_settings,
)
from charrnn.data import builder, random_strings
from charrnn.data.corpus import CorpusInfo
from charrnn.errors import SettingError, format_option_name
from charrnn.io import sources
from charrnn.io.download import CATALOGUE
from charrnn.io.records import Records
from charrnn.model import ngrams
from charrnn.training import hardware, initialization, precision, pretrained
from charrnn.training.distributed import DistributedContext
from charrnn.training.hyperparameters import SMALL_CORPUS_TOKENS, HyperparameterPlanner
from charrnn.training.linear_head import add_linear_head
from charrnn.training.request import CorpusReader, TrainRequest
from charrnn.training.run import Progress, Run

_RUNTIME_SETTINGS = ("precision", "tensorboard")  # like the device, they may change on resuming
_SOURCE_SETTINGS = ("corpus", "valid", "init_from")  # the run has a copy of each
# Below these sizes, a model that is trained from scratch generates noise.
MIN_USEFUL_CHARACTERS, MIN_USEFUL_ITEMS = 1500, 20
MIN_SPELLING_CHARACTERS = 200_000  # below this size, it misspells many words

log = logging.getLogger(__name__)


def create_run(
    request: TrainRequest, directory: RunDirectory, distributed: DistributedContext
) -> Run:
    """Builds the run in the staging directory, so that bad input leaves an earlier run intact."""
    # 1. Resolve the pretrained model, `base`, and the settings. "auto" must first read the corpus.
    names, is_auto = request.corpus_names, request.init_from == "auto"
    base = None if request.init_from in ("auto", "none") else run_directory.load(request.init_from)
    settings = _resolve_settings(request, base)
    config = build_config(settings)
    has_items = request.has_items(config)
    if config.bidirectional and has_items:
        option = format_option_name("bidirectional")
        raise SettingError(f"a {option} model learns running text, not a list or a table")
    reader = CorpusReader(request, config, has_items)
    valid = pretrained.PeekableRecords(reader.read_files([config.valid]) if config.valid else ())
    records = pretrained.PeekableRecords(reader.read_corpus(names))
    if is_auto:
        base = pretrained.select_model(settings, config, has_items, records, valid)
        settings = _resolve_settings(request, base)
        config = build_config(settings)

    # 2. Split and encode the corpus.
    directory.staging.corpus.mkdir(parents=True)
    corpus, corpus_config, learned_fraction = builder.build_corpus(
        directory.staging.corpus,
        records,
        valid,
        has_items,
        config,
        pretrained.describe_corpus(base) if base else None,
        settings,
        exact_labels=request.labels is not None,
    )

    # 3. Fit the hyperparameters.
    device, vocab_size = distributed.device, len(corpus.tokenizer)
    token_ids = corpus.map_part(corpus.training_part).ids
    config, model_config, _ = HyperparameterPlanner(
        settings,
        corpus.info,
        vocab_size,
        gpu=device != "cpu",
        workers=distributed.size * (torch.get_num_threads() if device == "cpu" else 1),
        pretrained_model=base.config if base else None,
        in_domain=bool(base and (is_auto or pretrained.is_in_domain(base, corpus))),
        multilingual=bool(base and pretrained.is_multilingual(base)),
        bfloat16=precision.has_bfloat16(device) and config.precision in ("auto", "bfloat16"),
        profile=hardware.get_profile(device, config, vocab_size),
        novelty=float(random_strings.find_unique_trigrams(token_ids[:SMALL_CORPUS_TOKENS]).mean()),
    ).complete()
    config = msgspec.structs.replace(
        config,
        min_count=corpus_config.min_count,
        valid_fraction=corpus_config.valid_fraction,
        keep_repeats=corpus_config.keep_repeats,
        corpus=request.memory_sources or tuple(map(sources.get_display_name, names)),
        valid=config.valid and sources.get_display_name(config.valid),
        init_from=base.name if base and not is_auto else config.init_from,
    )
    distributed.shard(config.batch_size)  # raises unless every rank gets a row
    hardware.require_memory(config, model_config, distributed)

    # 4. Initialise the model.
    if base:
        info = pretrained.extend_corpus_info(corpus, base, is_auto)
        bos_id = corpus.tokenizer.start
        weights = initialization.extend_weights(base, model_config, bos_id, config.rng_seed)
    else:
        info, weights = corpus.info, initialization.init_weights(config, model_config, token_ids)
        _report_short_corpus(info, config)
    del token_ids  # Windows cannot move the corpus in step 5 while it is mapped
    settings = msgspec.to_builtins(config)
    model = Model(
        model_config, corpus.tokenizer, weights, info, Results(), settings, mask=reader.mask
    )
    model = add_linear_head(model, corpus, config, base)
    run = Run(directory.staging, model, Progress())
    if base:
        run.progress.validates_step_zero = not is_auto
        # An n-gram embedding that has learned the training text would make the layers overtrust
        # it. It is dropped only if validation can fall back on the pretrained model.
        is_new_text = learned_fraction < pretrained.MAX_LEARNED_FRACTION
        if model_config.ngrams and (is_new_text or not run.validation_size):
            run.pretrained_ngrams = {name: weights[name] for name in (ngrams.VALUES, ngrams.SCALES)}
        if config.valid_fraction and not run.validation_size:
            log.warning("%s has learned all of this text, so none of it is held out.", info.base)

    # 5. Move the run into its directory.
    run.save_state()
    directory.adopt_staging()
    run.directory = directory
    return run


def _resolve_settings(request: TrainRequest, base: Model | None) -> Settings:
    """Returns the user's settings, plus those that the catalogue or `base` implies."""
    settings = dict(request.settings)
    if settings.get("source_column") or request.pairs is not None:
        settings["has_pairs"] = True
    has_items = request.has_items(Config(**settings))
    if base:
        settings = pretrained.inherit_settings(settings, base)
    if has_items or settings.get("bidirectional") or "lines" in settings:
        return settings
    if all(sources.is_catalogued(name) and CATALOGUE[name].lines for name in request.corpus_names):
        return settings | {"lines": True}
    if base and base.tokenizer.has_items:
        separator = base.settings.get("separator")
        return settings | ({"separator": separator} if separator else {"lines": True})
    return settings


def _report_short_corpus(info: CorpusInfo, config: Config) -> None:
    """Logs at most one notice about the size of a corpus that is trained from scratch."""
    character_count = info.train_characters + info.valid_characters
    fine_tuning = f"fine-tune a model of similar text with {format_option_name('init_from')}"
    if character_count < MIN_USEFUL_CHARACTERS and (info.items or 0) < MIN_USEFUL_ITEMS:
        unit = "items" if info.items else "characters"
        min_size = MIN_USEFUL_ITEMS if info.items else MIN_USEFUL_CHARACTERS
        log.info(
            f"the text is too short to learn from ({info.items or character_count:,} {unit}), so"
            f" expect noise. Give at least {min_size:,} {unit}, or {fine_tuning}."
        )
        return
    is_list = 0 < info.mean_item < MIN_LONG_ITEM_CHARACTERS
    has_other_task = config.has_pairs or config.words or config.bidirectional or info.labels
    needs_base = config.init_from == "auto" and not (is_list or has_other_task)
    if needs_base and character_count < MIN_SPELLING_CHARACTERS:
        log.info(
            f"no packaged model suits this run, and the text is small ({character_count:,}"
            " characters), so expect many misspelt words. Give more text, sample with"
            f" {format_option_name('known_words')}, or {fine_tuning}."
        )


def resume_run(request: TrainRequest, directory: RunDirectory) -> Run:
    """Loads the run. The request may change only its budget and its `_RUNTIME_SETTINGS`."""
    run = Run.load(directory)
    settings, config, info = request.settings, run.config, run.best_model.corpus
    resume, force = map(format_option_name, ("resume", "force"))
    exempt_keys = (*BUDGETS, *_SOURCE_SETTINGS, *_RUNTIME_SETTINGS)
    expected = {key: getattr(config, key) for key in settings if key not in exempt_keys}
    require_settings(settings, expected, f"{resume} keeps the run's")
    if request.init_from == "none" and info.base:
        raise SettingError(
            f"this run started from {info.base}. To start from scratch, give {force}, not {resume}."
        )
    reader = CorpusReader(request, config, run.best_model.tokenizer.has_items)
    if "valid" in settings:
        names: Sequence[str] = [settings["valid"]]
        _require_same_text(run, names, reader.read_files(names), info.valid_sha256)
    # The built-in text changes with Python and with charrnn, so it is not compared.
    if (names := request.source_names) and not names == config.corpus == (sources.BUILT_IN,):
        _require_same_text(run, names, reader.read_corpus(names), info.sha256)

    run.recover_model_file()
    run.update_config(**{key: settings[key] for key in _RUNTIME_SETTINGS if key in settings})
    budget = {key: settings.get(key) for key in BUDGETS}
    if any(budget.values()) and budget != {key: getattr(config, key) for key in BUDGETS}:
        run.extend_budget(budget)
    if run.config != config:  # the other ranks load it from the state file
        run.save_state()
    if not run.is_finished:
        run.corpus.verify(run.corpus.training_part, "valid", "skipped")
    return run


def _require_same_text(
    run: Run, names: Sequence[str], batches: Iterator[Records], expected_sha256: str | None
) -> None:
    has_items, name = run.best_model.tokenizer.has_items, sources.get_display_name(names[0])
    if builder.compute_sha256(batches, run.config, has_items) == expected_sha256:
        return
    if not migrations.may_read_differently(names, run.best_model.corpus, run.config, has_items):
        raise SettingError(
            f"{name} is not the text that this run began with. Leave it out to resume with the"
            f" run's own copy, or use {format_option_name('init_from')}."
        )
    log.warning("%s now reads differently, so the run continues with its own copy.", name)
