import numpy as np

from charrnn.model.config import ModelConfig
from charrnn.model.state import State


def test_flat_order_matches_stored_layout():
    table = {"ngrams": (7,), "table_rows": 11, "feature_width": 4, "labels": 9}
    state = State.create_initial(ModelConfig(vocab_size=5, hidden=(3, 2), **table), 4)
    assert [part.shape[1] for part in state] == [3, 3, 2, 2, 7, 1]
    numbered = state.with_parts(part + n + np.arange(4)[:, None] for n, part in enumerate(state))
    selected = numbered.select(np.array([3, 3, 0]))
    assert selected.layers[1][0][:, 0].tolist() == [5, 5, 2]
    assert selected.label[:, 0].tolist() == [8, 8, 5]
