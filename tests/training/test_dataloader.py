"""The order in which batches read the corpus, and their contents on each placement."""

import math
import threading
import types
import zlib

import numpy as np
import pytest
import torch
from harness import make_dataloader
from simulated_gpu import simulated_gpu

from charrnn.config import Config
from charrnn.data import spans
from charrnn.model.config import MATCH_KINDS, ModelConfig
from charrnn.training import shards

SIZE, BLOCK_SIZE, SHARD_COUNT = 2950, 150, 4
RANDOM_SPANS = spans.from_bounds([0, 140, 700, 703, 1500, 2940], [3, 165, 701, 730, 1501, SIZE])
PLACEMENTS = {
    "cpu": {"thread_count": 3},
    "resident": {"device": "cuda", "corpus_bytes": math.inf, "thread_count": 2},
    "prefetched": {"device": "cuda", "corpus_bytes": 1000, "thread_count": 2},
}


@pytest.mark.parametrize("stride", [1, 3, 10])
def test_epoch_of_reset_windows_visits_each_once(stride):
    loader = make_dataloader(np.arange(1000), Config(state="reset", stride=stride, batch_size=1))
    expected = list(range(0, 990, stride))
    assert sorted(loader.get_batch(step).inputs[0, 0] for step in range(len(expected))) == expected


def test_each_epoch_reads_positions_once_in_different_order():
    loader, epochs = make_dataloader(np.arange(10_370), Config(batch_size=7, ngrams=(2,))), []
    for start in (0, 148, 296):
        loader.start_epoch(start)
        epochs.append(np.ravel([loader.get_batch(start + step)[1] for step in range(148)]))
        assert len(np.unique(epochs[-1])) == 10_360
    assert len(np.unique(epochs)) == 10_370 and (epochs[0] != epochs[1]).all()


@pytest.fixture(params=PLACEMENTS)
def placement(request, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_SIZE", BLOCK_SIZE)
    monkeypatch.setattr(shards, "SHARD_BYTES", SIZE * 3)
    with simulated_gpu():
        yield PLACEMENTS[request.param]


def create_loader(placement, context=BLOCK_SIZE, has_labels=False, has_items=False, **settings):
    """Returns a loader of a text with `RANDOM_SPANS`. A token's label is its position."""
    ids = np.random.default_rng(0).choice(np.uint16([1, 2, 3, 4, 1999]), SIZE)
    lengths = (2, 3) if context else ()
    model = ModelConfig(vocab_size=2000, hidden=(4,), context=context, match_lengths=lengths)
    tokenizer = types.SimpleNamespace(start=1, has_items=has_items)
    labels = np.arange(SIZE, dtype=np.uint16) if has_labels else None
    config = Config(batch_size=6, window=7, **settings)
    loader = make_dataloader(ids, config, tokenizer, labels, model, **placement)
    loader.random_spans, loader.random_probs[10:14] = RANDOM_SPANS, 0.25
    return loader


def read_batches(loader, epoch_starts=(0, 25, 95), step_count=70):
    """On a GPU, the batches come from replays of one graph, which is captured before any upload."""
    graph = None
    if loader.reset_mask.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            batch = loader.gather_batch()
    for epoch_start in epoch_starts:
        loader.start_epoch(epoch_start)
        for step in range(epoch_start, epoch_start + step_count):
            loader.load_batch(step)
            if graph:
                graph.replay()
            else:
                batch = loader.gather_batch()
            yield batch._make(None if x is None else x.cpu().numpy().copy() for x in batch)


def test_batch_matches_text_and_naive_search(placement):
    loader = create_loader(placement, has_labels=True, ngrams=(2,))
    assert loader.shards.count == SHARD_COUNT
    assert loader.buffer.is_resident == (placement is PLACEMENTS["resident"])
    ids = loader.text.ids.tolist()
    random_positions = {i for start, stop in RANDOM_SPANS for i in range(start, stop)}

    def find_candidate(position):
        """The token after the latest earlier occurrence, in its block, of the last two tokens."""
        earlier = range(position - 1, position // BLOCK_SIZE * BLOCK_SIZE, -1)
        suffix = ids[position - 1 : position + 1]
        return next((ids[i + 1] for i in earlier if ids[i - 1 : i + 1] == suffix), 0)

    visited = set()
    for batch in read_batches(loader):
        assert (batch.inputs[1:] == batch.targets[:-1]).all()
        for (row, stream), position in np.ndenumerate(batch.labels[:-1]):
            visited.add(position)
            is_random = position in random_positions
            assert batch.loss_mask[row, stream] != is_random
            assert batch.targets[row, stream] in (range(10, 14) if is_random else [ids[position]])
            candidate = batch.matches[row + 1, stream, 0] // MATCH_KINDS
            assert candidate == (0 if is_random else find_candidate(position))
    assert len(visited) > 0.95 * SIZE


# The settings, and the CRC-32 of the batches that 0.3.0 reads
RECORDED_BATCHES = {
    "text": ({}, 235992297),
    "n-grams": ({"ngrams": (2,)}, 1386176294),
    "labelled items": ({"ngrams": (2,), "has_labels": True, "has_items": True}, 3343389510),
    "no copy head": ({"context": 0}, 2591269501),
    "last only": ({"context": 0, "state": "reset", "last_only": True, "stride": 3}, 1911110263),
    "bidirectional": ({"context": 0, "state": "reset", "bidirectional": True}, 1791446599),
}


@pytest.mark.parametrize("name", RECORDED_BATCHES)
def test_batches_match_released_version(name, placement):
    """Otherwise a stored run would not resume exactly."""
    settings, expected = RECORDED_BATCHES[name]
    batches = read_batches(create_loader(placement, **settings))
    values = np.concatenate([x.ravel() for batch in batches for x in batch if x is not None])
    assert zlib.crc32(values.astype("<i8")) == expected


def test_matches_are_found_in_threads_with_bounded_cache(placement, monkeypatch):
    threads, find_matches = [], shards.find_matches

    def record_thread(*arguments):
        threads.append(threading.current_thread())
        return find_matches(*arguments)

    monkeypatch.setattr(shards, "find_matches", record_thread)
    loader = create_loader(placement)
    cached = [set(loader.shards.cache) for _ in read_batches(loader)]
    assert threading.main_thread() not in threads
    if placement is PLACEMENTS["resident"]:
        assert len(threads) == math.ceil(SIZE / BLOCK_SIZE)
        assert cached[0] == {1} and not cached[-1]
    else:
        assert cached[0] == ({0, 1} if placement is PLACEMENTS["prefetched"] else {0})
        assert max(map(len, cached)) <= 2


def test_error_in_matching_thread_is_raised(placement, monkeypatch):
    monkeypatch.setattr(shards, "find_matches", lambda *_: np.empty(1 << 60, np.uint8))
    with pytest.raises(MemoryError):
        create_loader(placement).load_batch(0)
