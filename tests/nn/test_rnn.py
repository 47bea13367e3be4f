import pytest
import torch
from torch import nn

from charrnn.model.cells import Lstm
from charrnn.nn import rnn
from charrnn.nn.rnn import RecurrentLayer


@pytest.mark.parametrize("seed", range(8))
def test_state_reset_in_kernel_equals_unrolled_reset(seed):
    torch.manual_seed(seed)
    layer = RecurrentLayer(Lstm, 0, 5, 7, gpu=False)
    x, *state = (torch.randn(*shape, requires_grad=True) for shape in [(30, 6, 5), (6, 7), (6, 7)])
    keep_mask = (torch.rand(30, 6, 1) > 0.12).float()
    keep_mask[:, 0], keep_mask[[0, 1, -1], 1] = (
        1,
        0,
    )  # a row with no end, and one with ends position the edges
    sources, results = [x, *state, *(p for p in layer.parameters() if p.requires_grad)], []
    for output, last_state in (
        rnn.run_lstm_with_resets(layer.rnn, x, state, keep_mask),
        layer._run_unrolled(
            nn.functional.linear(x, *layer.rnn.all_weights[0][::2]), state, keep_mask
        ),
    ):
        loss = sum(part.sin().sum() for part in (output, *last_state))
        results.append([output, *last_state, *torch.autograd.grad(loss, sources)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
