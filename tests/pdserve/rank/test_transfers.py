"""The transfer thread between two real pools, over `shm`."""

import contextlib
import functools
import itertools
import queue

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pdserve.handover import messages as m
from pdserve.handover.actions import Placement, Session, Verify, Write
from pdserve.state.layout import Layout, PagedKV, pages_for
from pdserve.state.ledger import BUFFERS_PER_HOLDER, Ledger
from pdserve.state.pool import Pool
from pdserve.worker.backends import start_collectives
from pdserve.worker.transfers import Transfers
from tests.support.cluster import wait_for
from transfer_backends import Batch, Options, load

DTYPES = st.sampled_from(["float16", "float32"])


class End:
    def __init__(self, layout, length, seed):
        self.pool, self.ledger, self.results = Pool(layout, buffers=True), Ledger(1, 1), queue.Queue()
        generator = torch.Generator().manual_seed(seed)
        self.pool.component(0).normal_(generator=generator)
        pages = torch.randperm(layout.pages, generator=generator)[: pages_for(length, layout.page_size)]
        self.placement, self.backend = Placement(layout, pages.tolist()), load("shm")(self.pool.region, Options())

        def report(_, *result):
            self.results.put(result)

        held = contextlib.nullcontext(self.ledger)
        self.transfers = Transfers(self.pool, ledger=lambda: held, written=report, broken=report, checked=report)

    def rows(self, length):
        paged = self.pool.component(0)[:, self.placement.pages]
        return paged.permute(0, 1, 4, 2, 3, 5).flatten(1, 2)[:, :length].float()


def ends(kv, dtypes, sizes, length):
    layouts = [
        Layout((kv,), dtype, size, pages_for(length, size) + 3) for dtype, size in zip(dtypes, sizes, strict=True)
    ]
    return [End(layout, length, seed) for seed, layout in enumerate(layouts)]


def hand_over(sender, receiver, edges, damage=lambda: None, **asked):
    """Whether the receiver finds it intact."""
    hellos = [m.Hello(m.PROTOCOL, "", {}, [end.pool.layout], {}, **asked) for end in (sender, receiver)]
    assert m.mismatch(*hellos) is None
    outward, inward = (Session("", "", end.pool.layout, "shm", True, *m.terms(*hellos)) for end in (receiver, sender))
    link, parts = sender.backend.connect(receiver.backend.open_inlet("").ticket), []
    for index, (start, stop) in enumerate(itertools.pairwise(edges)):
        sender.transfers.start(
            Write(outward, 0, 0, sender.placement, receiver.placement, start, stop, index == 0), link
        )
        for layer in sender.pool.layout.components[0].layers:
            sender.transfers.layer_done(layer)
        parts.append(m.Part(0, 0, start, stop, sender.results.get(timeout=30)[0]))
    damage()
    receiver.transfers.verify(Verify(inward, 0, receiver.placement, parts))
    for closable in (link, sender.backend, receiver.backend):
        closable.close()
    assert sender.ledger.staging_bytes == 0
    return receiver.results.get(timeout=30)[0]


def assert_near(sent, landed, dtypes, wire):
    if wire == "int8":  # half a step of each row's own scale, and the rounding of a float16 pool
        assert ((sent - landed).abs() <= sent.abs().amax(-1, keepdim=True) * (0.51 / 127 + 2**-10)).all()
    else:
        assert torch.equal(landed, sent.half().float() if "float16" in dtypes else sent)


@given(
    st.builds(PagedKV, st.sampled_from([(0,), (1, 3, 4)]), st.integers(1, 3), st.integers(2, 9)),
    st.tuples(DTYPES, DTYPES),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.sets(st.integers(1, 60), min_size=1, max_size=3),
    st.sampled_from(["auto", "int8"]),
)
def test_state_arrives_between_any_pools_and_no_other_page_changes(kv, dtypes, sizes, stops, wire):
    sender, receiver = ends(kv, dtypes, sizes, length := max(stops))
    others = [page for page in range(receiver.pool.layout.pages) if page not in receiver.placement.pages]
    before = receiver.pool.component(0)[:, others]
    assert hand_over(sender, receiver, [0, *sorted(stops)], wire=wire)
    assert_near(sender.rows(length), receiver.rows(length), dtypes, wire)
    assert torch.equal(receiver.pool.component(0)[:, others], before)


@pytest.mark.parametrize("wire", ["auto", "int8"])
def test_layers_larger_than_a_buffer_wait_their_turn(wire):
    dtypes = ("float32", "float16")
    sender, receiver = ends(PagedKV((0, 1, 2), 8, 128), dtypes, (16, 7), 1500)
    assert hand_over(sender, receiver, [0, 801, 1500], wire=wire)
    assert_near(sender.rows(1500), receiver.rows(1500), dtypes, wire)


def test_int8_keeps_zeros_and_extremes_and_does_not_hide_an_overflow():
    sender, receiver = ends(PagedKV((0,), 2, 4), ("float16", "float16"), (1, 1), 1)
    rows = [[0, 0, 0, 0], [65504, -65504, 0, 1], [6e-8, 0, 0, 0], [torch.inf, 1, 1, 1]]
    sender.pool.component(0)[0, sender.placement.pages[0]] = torch.tensor(rows).view(2, 2, 1, 4)
    assert hand_over(sender, receiver, [0, 1], wire="int8")
    sent, landed = (end.rows(1).view(4, 4) for end in (sender, receiver))
    assert_near(sent[:3], landed[:3], (), "int8")
    assert not landed[3].isfinite().any()


@pytest.mark.parametrize("wire", ["auto", "int8"])
@pytest.mark.parametrize(("verify", "covered"), [("full", range(10)), ("sample", [1, 9]), ("off", [])])
def test_a_flipped_bit_is_found_in_the_layers_that_are_covered(wire, verify, covered):
    for layer in range(10):
        sender, receiver = ends(PagedKV(tuple(range(10)), 1, 4), ("float16", "float16"), (4, 4), 9)
        row = receiver.pool.component(0)[layer, receiver.placement.pages[1], 0, 0, 0].view(torch.uint8)
        flip = functools.partial(row[5:6].bitwise_xor_, 1)  # as int8, a bit of the scale
        assert hand_over(sender, receiver, [0, 5, 9], flip, wire=wire, verify=verify) == (layer not in covered)


def test_a_stalled_peer_holds_only_its_share_of_the_buffers_and_only_until_they_drain():
    class Stalled:
        def write(self, _):
            batches.append(Batch())
            return batches[-1]

    (sender, receiver), batches = ends(PagedKV(tuple(range(8)), 8, 128), ("float16",) * 2, (16, 16), 500), []
    session = Session("", "", receiver.pool.layout, "", wire="int8")
    sender.transfers.start(write := Write(session, 0, 0, sender.placement, receiver.placement, 0, 500, True), Stalled())
    wait_for(lambda: len(batches) == BUFFERS_PER_HOLDER)
    sender.transfers.abandon(write)
    for batch in batches:
        batch.landed.set_result(None)
    with pytest.raises(queue.Empty):
        sender.results.get(timeout=0.2)
    assert sender.ledger.staging_bytes == BUFFERS_PER_HOLDER << 20
    for batch in batches:
        batch.drained.set_result(None)
    assert (sender.results.get(timeout=30)[0], sender.ledger.staging_bytes, len(batches)) == (
        None,
        0,
        BUFFERS_PER_HOLDER,
    )


def test_collectives_are_started_by_a_real_all_gather(tmp_path, monkeypatch):
    gathered, real = [], torch.distributed.all_gather
    monkeypatch.setattr(torch.distributed, "all_gather", lambda *tensors: gathered.append(real(*tensors)))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    start_collectives("cpu")
    assert not gathered
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        start_collectives("cpu")
    finally:
        torch.distributed.destroy_process_group()
    assert len(gathered) == 1
