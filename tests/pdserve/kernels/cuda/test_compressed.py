"""The Triton kernels of compressed attention and of hyper-connections against their references."""

import pytest
import torch

from pdserve.kernels.compressed import WindowAttention
from pdserve.kernels.cuda.compressed.ops import TritonCompressed
from pdserve.kernels.cuda.hyper import TritonHyper
from pdserve.kernels.reference.hyper import ReferenceHyper
from tests.pdserve.kernels.cuda.test_mla import ROOMY, TARGET
from tests.pdserve.kernels.test_compressed import REFERENCE, assert_same_cache, layouts, prepare
from tests.support.compressed import connection, rotation, selection, whole_numbers
from tests.support.needs import cases
from tests.support.to_device import copy_to_device

STEPS = {  # each sequence's tokens, and the rows of padding
    "mixed": ([(398, 401), (0, 2)], 0),
    "graph": ([(1199, 1200), (254, 255)], 1),
}
steps = pytest.mark.parametrize("step", cases("graph", rest=["mixed"]))


def run(kernel, *arguments):
    return kernel(*copy_to_device(arguments)).cpu()


def prepare_step(layout, step):
    """The paging, the entries, the batch without its padding and with it, and the activations' type."""
    spans, padding = STEPS[step]
    paging, entries, batch = prepare(layout, spans)
    return paging, entries, batch, paging.batch(spans, padding), entries.inputs.dtype


@layouts
@steps
def test_compressing_matches_and_padding_stores_nothing(layout, step):
    _, entries, batch, padded, dtype = prepare_step(layout, step)
    x = 2 * torch.randn(len(padded.input_ids), entries.inputs.shape[4]).to(dtype)
    actual = copy_to_device(entries)
    TritonCompressed(TARGET, dtype).compress(copy_to_device(x), actual, copy_to_device(padded))
    REFERENCE.compress(x[: len(batch.input_ids)].float(), entries, batch)
    assert_same_cache(actual.inputs.cpu(), entries.inputs)
    assert_same_cache(actual.slices.cpu(), entries.slices)


@layouts
@steps
def test_selections_match(layout, step):
    _, entries, batch, padded, dtype = prepare_step(layout, step)
    entries = whole_numbers(entries)
    compressor = entries.compressor
    top_k = 300 // compressor.ratio
    widths = (5 * compressor.dim, 5, 2 * len(compressor.inv_freq))
    q, weights, cos_sin = (torch.randn(len(padded.input_ids), width).round() for width in widths)
    out = run(TritonCompressed(TARGET, dtype).select_entries, q.to(dtype), weights, entries, padded, cos_sin, top_k)
    real = slice(len(batch.input_ids))
    assert torch.equal(
        out[real], REFERENCE.select_entries(q[real], weights[real], entries, batch, cos_sin[real], top_k)
    )
    assert (out[real.stop :] == -1).all()


ATTENTION = {  # the step, the heads, the keys that a row sees, and the GPU
    "sparse and split": ("graph", 3, "some", ROOMY),
    "sparse": ("mixed", 33, "some", TARGET),
    "dense and split": ("graph", 33, "all", ROOMY),
    "window": ("mixed", 17, "window", TARGET),
}


@layouts
@pytest.mark.parametrize("case", cases("sparse and split", rest=list(ATTENTION)[1:]))
def test_attention_matches_whole_or_split_by_keys(layout, case):
    step, heads, sees, target = ATTENTION[case]
    paging, entries, batch, padded, dtype = prepare_step(layout, step)
    compressor = entries.compressor
    window_cache = paging.cache(compressor.dim, entries.slices.dtype)
    q = 3 * torch.randn(len(padded.input_ids), heads * compressor.dim).to(dtype)
    cos_sin = rotation(len(q), len(compressor.inv_freq))
    settings = WindowAttention(40 if sees == "window" else 7, compressor.dim**-0.5, 2 * torch.randn(heads), 0.5)
    chosen = selection(padded.positions, compressor.ratio, 600 // compressor.ratio) if sees == "some" else None
    entries = None if sees == "window" else entries
    out = run(TritonCompressed(target, dtype).attention, q, window_cache, padded, cos_sin, settings, entries, chosen)

    real = slice(len(batch.input_ids))
    seen = (entries, None if chosen is None else chosen[real])
    expected = REFERENCE.attention(q[real].float(), window_cache, batch, cos_sin[real], settings, *seen)
    tolerance = max(2e-5, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(out[real].float(), expected, rtol=tolerance, atol=tolerance)
    assert not out[real.stop :].any()


@pytest.mark.parametrize("sizes", cases((3, 200, 2), rest=[(4, 1100, 20), (1, 5, 1)]), ids=str)
def test_hyper_connections_match(sizes):
    count, hidden, iterations = sizes
    torch.manual_seed(0)
    hyper, reference = TritonHyper(TARGET), ReferenceHyper()
    streams, x = torch.randn(3, count * hidden), torch.randn(3, hidden).bfloat16()
    assert torch.equal(run(hyper.expand, x, count), reference.expand(x.float(), count))
    for is_head in (True, False):
        weights = connection(count, hidden, is_head, iterations)
        gates = reference.gates(streams, weights)
        torch.testing.assert_close(run(hyper.gates, streams, weights), gates)
        torch.testing.assert_close(
            run(hyper.collapse, streams, gates, count), reference.collapse(streams, gates, count)
        )
    torch.testing.assert_close(run(hyper.combine, x, streams, gates), reference.combine(x.float(), streams, gates))
