import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from charrnn.data import spans


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9)), max_size=8))
def test_spans_behave_as_sets_of_positions(starts_and_lengths):
    bounds = [(start, start + length) for start, length in starts_and_lengths]
    unmerged = np.array(bounds, np.int64).reshape(-1, 2)
    members = {position for start, stop in bounds for position in range(start, stop)}
    merged, positions = spans.merge(unmerged), np.arange(60)
    assert spans.list_positions(merged).tolist() == sorted(members)
    complement = spans.complement(unmerged, 45)
    assert spans.list_positions(complement).tolist() == sorted({*range(45)} - members)
    assert spans.contains(merged, positions).tolist() == [n in members for n in positions]
    expected_counts = [sum(member < n for member in members) for n in positions]
    assert spans.count_covered(merged, positions).tolist() == expected_counts
