"""The constraints on a result, as logits masks and as a final check."""

import numpy as np
from msgspec.structs import replace

from charrnn.checkpoint.model_file import Model
from charrnn.data.tokenizer import UNKNOWN, Ids
from charrnn.errors import SettingError, format_option_name
from charrnn.generation import stopping
from charrnn.generation.constraints.automaton import AutomatonMask, MatchEnd
from charrnn.generation.constraints.lexicon import Lexicon
from charrnn.generation.constraints.novelty import CopyMask, ItemIndex, PassageIndex
from charrnn.generation.constraints.pattern import Pattern
from charrnn.generation.logits_processors import LogitsProcessor, SuppressAtStart
from charrnn.generation.options import SampleOptions
from charrnn.generation.policy import fit_policy
from charrnn.generation.predict import predict
from charrnn.generation.stopping import Ending, Hypothesis, SampleChunk, SentenceSplitter
from charrnn.inference.backend import Arrays
from charrnn.io import decoding

_DEFAULT_LENGTH, _DEFAULT_WORD_COUNT = 500, 100
_FALLBACK_ITEM_LENGTH, _MAX_SENTENCE_LENGTH = 5000, 1000
# Running text is masked and streamed if a match needs more than the first length, or if it can run
# to a --length above the second. Given such a constraint, the likeliest long texts are degenerate.
_MAX_SHORT_MATCH_LENGTH, _MAX_CONDITIONED_LENGTH = 60, 300


class Constraints:
    """The options of one job, validated against the model and compiled."""

    def __init__(self, model: Model, options: SampleOptions, encoding: str = "utf-8") -> None:
        _validate_options(model, options)
        self.model, self.options, self.tokenizer = model, options, model.tokenizer
        self.has_items, self.stop_strings = self.tokenizer.has_items, options.stop_strings
        self.label_id = model.get_label_id(options.label)
        self.eos_id = self.tokenizer.end or UNKNOWN
        self.length = self._get_default_length() if options.length is None else options.length

        # Running text is cut after its sentences. An item is only checked for their number.
        self.sentence_count = None if self.has_items else options.sentences
        self.splitter = SentenceSplitter(bool(options.sentences) and self._is_lowercase())
        self.decode_length = self.length
        self.can_end_sentence = np.zeros(len(self.tokenizer), bool)
        if self.sentence_count:
            self.decode_length += stopping.SENTENCE_LOOKAHEAD if options.match is None else 0
            final_characters = stopping.SENTENCE_FINAL_CHARACTERS
            self.can_end_sentence[:] = [x[-1:] in final_characters for x in self.tokenizer.symbols]

        self.pattern = None if options.match is None else self._compile_pattern("")
        has_word_list = (options.known_words or options.dictionary) and not self.tokenizer.words
        self.lexicon = Lexicon(model, options, encoding) if has_word_list else None
        self.item_index = ItemIndex(model) if options.novel and self.has_items else None
        self.passage_index = PassageIndex(model) if options.novel and not self.has_items else None
        masks = [self.pattern, self.lexicon, self.passage_index, options.min_length]
        self.mask_count = sum(map(bool, masks))  # with two, a prefix can be a dead end

        self.match_can_end = False
        """Whether running text ends where the model leaves the pattern."""
        self.is_conditioned = self.has_items
        """Whether results follow p(text | constraints). Otherwise each step is only masked."""
        if self.pattern and not self.has_items:
            min_length = self.get_min_length("")  # the same after every seed
            max_length = _MAX_SHORT_MATCH_LENGTH if options.greedy else _MAX_CONDITIONED_LENGTH
            can_be_long = self.length > max_length and self.pattern.is_unbounded
            is_short = min_length <= _MAX_SHORT_MATCH_LENGTH and not can_be_long
            self.match_can_end = min_length > 0
            self.is_conditioned = self.match_can_end and bool(self.sentence_count or is_short)
        # Conditioning biases a sentence's length: upward on a pattern, and downward on a lexicon.
        self.has_length_penalty = self.is_conditioned and bool(self.sentence_count)
        self.unweighted_lexicon = self.lexicon if self.has_length_penalty else None

        # Greedy decoding cannot look ahead to a constraint, so beam search replaces it.
        needs_lookahead = self.is_conditioned and (self.mask_count or self.item_index)
        self.needs_search = options.best or bool(options.greedy and needs_lookahead)
        can_fail = self.mask_count > 1 or (self.stop_strings and (self.pattern or self.lexicon))
        self.can_stream = not (self.is_conditioned or self.sentence_count or can_fail)
        self.can_stream &= not options.best

        # A conditioned pattern has a particle filter of its own.
        self.policy = policy = fit_policy(
            model, options, not (self.pattern and self.is_conditioned)
        )
        self.options, self.ending = replace(options, min_p=policy.min_p), None
        has_open_length = options.length is None and not (options.sentences or self.has_items)
        if policy.text_format and policy.fits_edges and has_open_length:
            self.ending = Ending(policy.text_format, self.tokenizer, self.length)
            self.length = self.decode_length = self.ending.max_length

    def check_seed(self, seed: str) -> None:
        """Raises if no text after the normalised `seed` could meet the constraints."""
        if self.tokenizer.eos_token and self.tokenizer.eos_token in seed:
            raise SettingError(f"the seed {seed[:40]!r} starts one item; it cannot span lines")
        if self.lexicon and self.lexicon.get_min_length(seed) > self.length:
            raise SettingError(
                f"{format_option_name('length')} is {self.length:,}, which is too short to finish"
                " the seed's last word"
            )
        if self.pattern and self.has_items:
            extra_characters = self.pattern.extra_characters
            if new_characters := self.tokenizer.find_missing(seed).difference(extra_characters):
                self.pattern = self._compile_pattern(extra_characters + "".join(new_characters))
            self.get_min_length(seed)

    def get_min_length(self, seed: str) -> int:
        """Returns the minimum number of new characters. Raises if it exceeds the length."""
        min_length = self.options.min_length
        if not self.pattern:
            return min_length
        seed = decoding.normalize(seed)
        lower_bound = max(min_length, 1 if self.has_items and not seed.strip() else 0)
        match_length = self.pattern.find_min_length(self.pattern.get_start_state(seed), lower_bound)
        limits = f"{format_option_name('match')} {self.options.match!r:.80}"
        if match_length is None:
            if min_length > 1:
                limits += f" with {format_option_name('min_length')} {min_length:,}"
            if seed:
                limits += f" after {seed[:40]!r}"
            raise SettingError(f"no text of the model's characters satisfies {limits}")
        if match_length > self.length:
            raise SettingError(
                f"{limits} needs {match_length:,} characters or more, and"
                f" {format_option_name('length')} is {self.length:,}"
            )
        return match_length

    def create_hypothesis(self, seed: str, label: str | None) -> Hypothesis:
        stops, sentence_count = self.stop_strings, self.sentence_count
        return Hypothesis(seed, label, stops, sentence_count, self.splitter, self.ending)

    def create_masks(
        self, arrays: Arrays, seeds: list[str], last_tokens: Ids, masked: bool
    ) -> list[LogitsProcessor]:
        """The pattern's mask is last. Unless `masked`, omits those that `accept` replaces."""
        tokenizer, length = self.tokenizer, self.decode_length
        masks: list[LogitsProcessor] = []
        if self.has_items:  # an item is never empty
            min_length = self.options.min_length if masked else 0
            min_lengths = [max(min_length, 0 if seed.strip() else 1) for seed in seeds]
            token_lengths = tokenizer.lengths if self.options.min_length else None
            is_eos = np.arange(len(tokenizer)) == self.eos_id
            masks.append(SuppressAtStart(arrays, is_eos, min_lengths, token_lengths))
        if tokenizer.words and any(ends_with_space := [seed.endswith(" ") for seed in seeds]):
            # The seed's last space is part of the next token, so that token must start with one.
            lacks_space = [not (x[:1].isalnum() or x[:1] == " ") for x in tokenizer.symbols]
            masks.append(SuppressAtStart(arrays, lacks_space, ends_with_space))
        if self.passage_index:
            masks.append(CopyMask(arrays, self.passage_index, tokenizer, last_tokens))
        if self.lexicon and (masked or self.unweighted_lexicon):
            masks.append(AutomatonMask(arrays, self.lexicon, seeds, length, tokenizer.end))
        if self.pattern and masked and self.match_can_end:
            masks.append(MatchEnd(arrays, self.pattern, seeds, length, masked=True))
        elif self.pattern and masked:
            masks.append(AutomatonMask(arrays, self.pattern, seeds, length, tokenizer.end))
        return masks

    def create_match_end(self, arrays: Arrays, seeds: list[str]) -> MatchEnd | None:
        """Ends an unmasked sample of running text where the model leaves the pattern."""
        if self.pattern and self.match_can_end and not self.sentence_count:
            return MatchEnd(arrays, self.pattern, seeds, self.decode_length, masked=False)
        return None

    def accept(self, sample: SampleChunk) -> bool:
        """Returns whether a finished sample meets every constraint."""
        seed, text = decoding.normalize(sample.seed), sample.text
        sentence_count, min_length = self.options.sentences, self.options.min_length
        if self.has_items and (sample.finish == "length" or not decoding.trim(seed + text)):
            return False
        if sentence_count and not self.splitter.has_sentence_count(text, sentence_count, seed):
            return False
        text_format = self.policy.text_format
        if sentence_count and text_format and not text_format.is_balanced(text, seed):
            return False
        if (sentence_count or min_length) and not (
            min_length <= self.tokenizer.count(text) <= self.length
        ):
            return False
        for automaton in (self.lexicon, self.pattern):
            if automaton and not automaton.accept(seed, self.tokenizer.encode(text)):
                return False
        is_dead_end = self.passage_index and sample.finish == "end" and not self.pattern
        return not is_dead_end and self.is_novel(sample)

    def is_novel(self, sample: SampleChunk) -> bool:
        return not self.item_index or self.item_index.is_novel(sample.seed + sample.text)

    def record_result(self, sample: SampleChunk) -> None:
        if self.item_index:
            self.item_index.add(sample.seed + sample.text)

    def _get_default_length(self) -> int:
        length = max(_DEFAULT_LENGTH, 2 * self.options.min_length)
        if self.has_items:
            return max(length, 2 * (self.model.corpus.longest_item or _FALLBACK_ITEM_LENGTH))
        if self.options.sentences:
            return _MAX_SENTENCE_LENGTH * self.options.sentences
        return _DEFAULT_WORD_COUNT if self.tokenizer.words else length

    def _is_lowercase(self) -> bool:
        """Returns whether the model predicts lowercase more than uppercase, both after a sentence
        and at the start of a line. A corpus may have only one of these contexts."""
        prompts = [stopping.get_sentence_prompt(self.tokenizer), ""]
        [predictions] = predict(self.model, [prompts], 0, self.options.label, self.options.device)
        for prediction in predictions:
            lowercase_excess = 0.0
            for candidate in prediction.candidates:
                first = (candidate.character or "")[:1]
                if first not in self.model.corpus.unwritten:
                    lowercase_excess += candidate.probability * (first.islower() - first.isupper())
            if lowercase_excess <= 0:
                return False
        return True

    def _compile_pattern(self, extra_characters: str) -> Pattern:
        source = decoding.normalize(self.options.match or "")
        return Pattern(source, self.tokenizer, extra_characters, self.model.suppressed_token_ids)


def _validate_options(model: Model, options: SampleOptions) -> None:
    model.require_unidirectional("write from left to right")
    if options.min_length and not model.tokenizer.has_items:
        option = format_option_name("min_length")
        raise SettingError(f"{option} needs a model of items, and {model.name} writes running text")
    if model.tokenizer.words and (options.match is not None or options.dictionary):
        option = format_option_name("dictionary" if options.match is None else "match")
        raise SettingError(f"{option} needs a model of characters, and {model.name} writes words")
