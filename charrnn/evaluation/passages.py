"""Reads, splits and scores passages, so that the jobs treat every kind of text alike.

A passage of items has whole items, each with a label and followed by the EOS token. A pair is an
item that consists of a source, a tab and a target. A passage of running text has one label, and
either has a context or continues the previous passage. Label ids count from 1, and 0 means none.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from charrnn.checkpoint.model_file import Model
from charrnn.config import RecordOptions
from charrnn.data.corpus import Passage
from charrnn.inference.engine import BLOCK_SIZE, Engine
from charrnn.inference.scoring import Scores
from charrnn.io import decoding, pairs, records
from charrnn.io.sources import Document

MAX_EXAMPLE_LENGTH = 1000  # characters of running text that are classified together

Example = tuple[str, int]
"""A text and its label id."""


def normalize_lines(model: Model, lines: Iterable[str]) -> list[str]:
    """Converts raw lines to the model's form, without its mask. An incomplete pair becomes ""."""
    texts, as_item = [*map(decoding.normalize_line, lines)], model.tokenizer.as_item
    if model.config.encoder:
        texts = [pairs.join(*map(as_item, pairs.split(text))) for text in texts]
        return [text if pairs.is_complete(text) else "" for text in texts]
    return [*map(as_item, texts)] if model.tokenizer.has_items else texts


def prepare_lines(model: Model, lines: Iterable[str]) -> list[str]:
    """Normalises and masks raw lines."""
    texts = normalize_lines(model, lines)
    return [*map(model.mask.apply, texts)] if model.mask else texts


def iter_passages(
    model: Model, documents: Iterable[Document], options: RecordOptions
) -> Iterator[Passage]:
    """Reads `documents` in the form that `model` was trained on."""
    tokenizer, get_label_id = model.tokenizer, functools.cache(model.get_label_id)
    if not (tokenizer.has_items or options.makes_items):
        chunks = model.mask.apply_to_records(records.read_running_text(documents, options), False)
        for labels, group in itertools.groupby(chunks, lambda chunk: chunk.labels):
            label_ids = None if labels is None else np.array([get_label_id(labels[0])])
            for block in tokenizer.split_blocks((chunk.texts[0] for chunk in group), BLOCK_SIZE):
                yield Passage(block, "", label_ids)
        return

    batches: Iterable[records.Records] = records.read_items(documents, options)
    if model.config.encoder:
        validated = (pairs.validate_pairs(batch.texts) for batch in batches)
        batches = (records.Records(normalize_lines(model, texts)) for texts in validated)
    batches = records.trim_items(batches, "row" if options.columns else None)
    for items, labels in model.mask.apply_to_records(batches, True):
        label_ids = None if labels is None else np.array([*map(get_label_id, labels)])
        if tokenizer.eos_token:
            text = tokenizer.eos_token.join(map(tokenizer.as_item, items)) + tokenizer.eos_token
            yield Passage(text, "", label_ids)
            continue
        for index, item in enumerate(items):  # each is read as the start of a running text
            item_label_ids = None if label_ids is None else label_ids[index, None]
            yield Passage(item, tokenizer.bos_token, item_label_ids)


def batch_passages(passages: Iterable[Passage], min_characters: int) -> Iterator[list[Passage]]:
    """Groups `passages` into lists of at least `min_characters`, except for the last."""
    batch, size = [], 0
    for passage in passages:
        batch.append(passage)
        size += len(passage.context) + len(passage.text)
        if size >= min_characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def split_passage(model: Model, passage: Passage, default_label_id: int = 0) -> list[Example]:
    """Returns the passage's items, or its running text as one example."""
    eos_token = model.tokenizer.eos_token
    texts = passage.text.split(eos_token)[:-1] if eos_token else [passage.text]
    if passage.labels is None:
        return [(text, default_label_id) for text in texts]
    return list(zip(texts, passage.labels.tolist(), strict=True))


def split_examples(
    model: Model, passages: Iterable[Passage], by_line: bool = False
) -> Iterator[Example]:
    """Yields the texts to classify: the items, or running text in blocks of bounded length."""
    for passage in passages:
        examples = split_passage(model, passage)
        if model.tokenizer.has_items:
            yield from examples
            continue
        [(text, label_id)] = examples
        for part in filter(str.strip, text.split("\n")) if by_line else [text]:
            for block in decoding.split_blocks([part], MAX_EXAMPLE_LENGTH):
                yield block, label_id


def get_context(model: Model, passage: Passage) -> str:
    """Returns the text to read between the BOS token and `passage`."""
    return "" if passage.context == model.tokenizer.bos_token else passage.context


def score_passages(engine: Engine, passages: Iterable[Passage], label_id: int) -> Iterator[Scores]:
    """Scores every token, in order. `label_id` applies to the passages that have no labels."""
    model, has_items = engine.model, engine.model.tokenizer.has_items

    def get_stream_label_id(passage: Passage) -> int | None:
        is_independent = has_items or passage.context
        return None if is_independent else split_passage(model, passage, label_id)[0][1]

    for stream_label_id, group in itertools.groupby(passages, get_stream_label_id):
        if stream_label_id is not None:
            yield from engine.score_stream((passage.text for passage in group), stream_label_id)
            continue
        for batch in batch_passages(group, BLOCK_SIZE // 8 if has_items else BLOCK_SIZE):
            examples = (x for passage in batch for x in split_passage(model, passage, label_id))
            texts, label_ids = zip(*examples, strict=True)
            contexts = None if has_items else [get_context(model, passage) for passage in batch]
            yield engine.score(texts, np.array(label_ids), contexts)
