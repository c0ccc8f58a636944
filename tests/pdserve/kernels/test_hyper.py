"""The C++ kernels of hyper-connections against their references, and against themselves in other batches."""

import pytest
import torch

from pdserve.kernels.reference.hyper import ReferenceHyper
from tests.support.compressed import connection


@pytest.mark.parametrize(("count", "hidden", "iterations"), [(4, 64, 20), (2, 37, 1), (5, 3, 2)])
def test_each_step_matches_and_ignores_the_batch(kernels, count, hidden, iterations):
    torch.manual_seed(0)
    block, head = connection(count, hidden, iterations=iterations), connection(count, hidden, is_head=True)
    streams, x = torch.randn(11, count * hidden), torch.randn(11, hidden)

    def results(hyper, rows):
        gates = hyper.gates(streams[rows], block)
        return [
            hyper.expand(x[rows], count),
            gates,
            hyper.collapse(streams[rows], gates, count),
            hyper.combine(x[rows], streams[rows], gates),
            hyper.collapse(streams[rows], hyper.gates(streams[rows], head), count),
        ]

    together = results(kernels.hyper, slice(None))
    torch.testing.assert_close(together, results(ReferenceHyper(), slice(None)), rtol=1e-5, atol=1e-5)
    for rows in (slice(2, 3), slice(5, 11), slice(0, 0)):
        torch.testing.assert_close(results(kernels.hyper, rows), [each[rows] for each in together], rtol=0, atol=0)
