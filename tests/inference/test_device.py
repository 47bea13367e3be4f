import itertools
import threading

from hypothesis import given
from hypothesis import strategies as st

from charrnn.inference.device import Workers


@given(st.integers(1, 4), st.lists(st.lists(st.integers(), max_size=4), max_size=9))
def test_nested_jobs_return_results_in_order(threads, lists):
    workers = Workers(threads)

    def run_job(numbers):
        yield from workers.map(str, numbers)

    assert list(workers.chain(map(run_job, lists))) == [
        str(x) for numbers in lists for x in numbers
    ]
    assert workers.idle == threads - 1


def test_chain_prefetches_next_job_and_cancels_it_on_close():
    started, stopped = threading.Event(), threading.Event()

    def iterate_forever():
        try:
            started.set()
            yield from itertools.repeat(0, 10**9)
        finally:
            stopped.set()

    results = Workers(2).chain([iter(["first"]), iterate_forever()])
    assert next(results) == "first" and started.wait(60)
    results.close()
    assert stopped.wait(60)


@given(st.integers(1, 8), st.integers(0, 3000), st.integers(1, 64), st.integers(1, 512))
def test_split_batch_partitions_rows_within_limit(threads, batch_size, min_rows, max_rows):
    shards = [
        range(batch_size)[x] for x in Workers(threads).split_batch(batch_size, min_rows, max_rows)
    ]
    assert [*itertools.chain(*shards)] == [*range(batch_size)]
    assert all(0 < len(shard) <= max_rows for shard in shards)
    assert len(shards) >= min(threads, batch_size // min_rows)
