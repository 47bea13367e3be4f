"""Fits the sampling options that the user left unset to the model's corpus."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from charrnn.checkpoint import run_directory
from charrnn.checkpoint.model_file import Model
from charrnn.config import MIN_LONG_ITEM_CHARACTERS
from charrnn.data.text_format import TextFormat
from charrnn.generation.options import SampleOptions
from charrnn.generation.particles import ParticleSettings
from charrnn.generation.stopping import get_sentence_prompt

PLAIN_TEMPERATURE = 0.8
# The corpus of `demo` mixes layouts. Its samples have a paragraph on each line, unless in verse.
_DEMO_FORMAT = TextFormat(
    is_prose=True,
    has_sentences=True,
    prefix=".\n\n",
    pairs=("()", "[]", '""', "''", "“”", "‘’"),
    line_biases=((-2, 0, 0, 0),) * 55 + ((-8, 0, 0, 0),),
)

_text_formats: WeakKeyDictionary[Model, TextFormat] = WeakKeyDictionary()


class Policy(NamedTuple):
    temperature: float
    particle_count: int
    min_p: float | None
    text_format: TextFormat | None
    """The part of the corpus's format that is enforced."""
    fits_edges: bool
    """Whether the start and the end of a text follow `text_format`."""
    language_prefix: str = ""
    """Precedes every seed, so that a multilingual model stays in its corpus's language."""
    default_prompt: str = ""
    """Replaces an empty seed."""

    def get_prompt(self, seed: str) -> str:
        return self.language_prefix + seed if seed else self.default_prompt


def fit_policy(model: Model, options: SampleOptions, prefers_particles: bool = True) -> Policy:
    policy, stored_format = (
        _fit_sampler(model, options, prefers_particles),
        model.corpus.text_format,
    )
    language_prefix = (
        stored_format.prefix if stored_format and stored_format.has_language_prompt else ""
    )
    default_prompt = language_prefix
    if not model.tokenizer.has_items:
        text_format = policy.text_format if policy.fits_edges else None
        if text_format and (text_format.has_sentences or not options.sentences):
            default_prompt = text_format.prefix or default_prompt
        if options.sentences:
            default_prompt = default_prompt or get_sentence_prompt(model.tokenizer)
    return policy._replace(language_prefix=language_prefix, default_prompt=default_prompt)


def _fit_sampler(model: Model, options: SampleOptions, prefers_particles: bool) -> Policy:
    is_fitted = options.temperature is None and not options.best
    temperature = PLAIN_TEMPERATURE if options.temperature is None else options.temperature
    policy = Policy(temperature, options.particles or 1, options.min_p, None, False)
    if not (is_fitted or options.sentences):
        return policy
    corpus, text_format = model.corpus, _load_text_format(model)
    item_characters = corpus.mean_item * corpus.train_characters / max(1, corpus.train_tokens)
    is_long = not model.tokenizer.has_items or item_characters >= MIN_LONG_ITEM_CHARACTERS
    if is_fitted and not options.has_filters:
        settings = ParticleSettings.from_model(model)
        # In code and logs, the likeliest text is the most repetitive.
        is_suitable = is_long and text_format.is_prose and prefers_particles
        if (count := options.particles or (settings.default_count if is_suitable else 1)) > 1:
            policy = Policy(settings.temperature, count, settings.min_p, None, False)
    if options.match is not None:  # the pattern is the format
        return policy
    if not is_fitted:
        text_format = TextFormat(text_format.is_prose, pairs=text_format.pairs)
    return policy._replace(text_format=text_format, fits_edges=is_fitted and is_long)


def _load_text_format(model: Model) -> TextFormat:
    """Drops the pairs and the prefix that need characters which the model does not write."""
    if model not in _text_formats:
        text_format = model.corpus.text_format or _measure_text_format(model)
        written = set(model.tokenizer.characters).difference(model.corpus.unwritten)
        _text_formats[model] = replace(
            text_format,
            pairs=tuple(pair for pair in text_format.pairs if written.intersection(pair[1:])),
            prefix=text_format.prefix if written.issuperset(text_format.prefix) else "",
        )
    return _text_formats[model]


def _measure_text_format(model: Model) -> TextFormat:
    """For a file that stores none. Without its corpus, only the kind of text can be told, from
    the model's own samples."""
    from charrnn.generation.generate import draw_samples

    if model.path == run_directory.DEMO:
        return _DEMO_FORMAT
    if (corpus := run_directory.find_corpus(model)) and corpus.is_intact(corpus.get_path("train")):
        return corpus.measure_format()
    options = SampleOptions(count=16, length=250, temperature=1, rng_seed=0, device="cpu")
    text = "\n".join(sample.text for sample in draw_samples(model, [""], options))
    measured = TextFormat.measure(text, model.tokenizer.eos_token)
    return replace(measured, absent_cases=(), line_biases=())
