"""The transfer threads of two workers' ranks, between real pools, over `shm`."""

import functools
import itertools
import queue
import random
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.handover.data.backend_startup import start_collectives
from pdserve.handover.data.commands import StartWrite, VerifyChecksums
from pdserve.handover.data.links import SessionLinks
from pdserve.handover.data.transfers import TransferExecutor
from pdserve.handover.protocol import messages as m
from pdserve.handover.protocol.rank_paths import rank_paths
from pdserve.state.layout import Component, StateLayout, StateSpec, pages_for
from pdserve.state.ledger import MAX_BUFFERS_PER_HOLDER
from pdserve.state.pool import StatePool
from tests.support.cluster import wait_for
from tests.support.layouts import LAYERS, LONGEST, components, extents, layouts, plain, scatter, views, with_draft_head
from tests.support.needs import cases
from transfer_backends import Batch, Options, load


class End:
    def __init__(self, layout, start, stop):
        self.layout, self.placed = layout, extents(layout, start, stop, random.Random(layout.page_size))
        self.pools, self.answers = (
            [StatePool(layout, rank, buffers=True) for rank in range(layout.num_ranks)],
            queue.Queue(),
        )
        self.transfers = [TransferExecutor(pool, self.answers.put) for pool in self.pools]

    def answered(self):
        return [self.answers.get(timeout=30) for _ in self.pools]

    def staged(self):
        with self.transfers[0].staging() as staging:
            return staging.nbytes


def ends(length, dtypes=("float16",) * 2, sizes=(4, 4), **shape):
    pair = zip(dtypes, sizes, strict=True)
    return [End(plain(dtype=d, page_size=s, pages=pages_for(length, s) + 3, **shape), 0, length) for d, s in pair]


def hand_over(sender, receiver, edges, damage=lambda: None, **asked):
    """Whether the receiver finds it intact."""
    hellos = [m.Hello(m.PROTOCOL_VERSION, "", {}, end.layout, **asked) for end in (sender, receiver)]
    assert m.describe_mismatch(*hellos) is None
    terms, paths, parts = m.negotiate_terms(*hellos), rank_paths(sender.layout, receiver.layout).values(), []
    outlets, inlets = ([load("shm")(pool.region, Options()) for pool in end.pools] for end in (sender, receiver))
    sessions = [
        SessionLinks(receiver.layout, terms, [r for r in paths if r.sender == pool.rank]) for pool in sender.pools
    ]
    for session, backend in zip(sessions, outlets, strict=True):
        for rank in {path.receiver for path in session.paths}:
            session.links[rank] = backend.connect(inlets[rank].open_inlet("").ticket)
    for sides in zip(sender.placed, receiver.placed, strict=True):
        cache_group = sides[0].cache_group
        for index, span in enumerate(itertools.pairwise([0, 1] if cache_group.is_single_page else edges)):
            cuts = [
                e.cut(*span, end.layout.tokens_per_page(cache_group))
                for e, end in zip(sides, (sender, receiver), strict=True)
            ]
            for transfers, session in zip(sender.transfers, sessions, strict=True):
                transfers.start_write(
                    StartWrite(index, 0, *cuts, already_computed=index == 0), session, sender.answers.put
                )
                for layer in range(2 * LAYERS) if (layer_done := transfers.take_layer_callback()) else ():
                    layer_done(layer)
            parts += [part for done in sender.answered() for part in done.ranges]
    damage()
    for transfers in receiver.transfers:
        transfers.verify(
            VerifyChecksums(0, receiver.placed, parts), SessionLinks(sender.layout, terms, []), receiver.answers.put
        )
    for closable in (*(link for session in sessions for link in session.links.values()), *outlets, *inlets):
        closable.close()
    assert sender.staged() == 0
    return all(done.intact for done in receiver.answered())


def assert_arrived(whole, sender, receiver, wire):
    dtypes = {sender.layout.dtype, receiver.layout.dtype}
    crossing = next(getattr(torch, name) for name in ("bfloat16", "float16", "float32") if name in dtypes)
    held = getattr(torch, receiver.layout.dtype)
    rounding = 2**-8 if held is torch.bfloat16 else 2**-10
    for key, heads, view in views(receiver.pools, receiver.placed):
        sent, landed = whole[key][heads].float(), view.float()
        if receiver.layout.components[key[0]].state.recurrent:
            assert torch.equal(landed, sent)
        elif wire == "int8":  # half a step of each row's own scale, and the rounding of the receiver's pool
            assert ((sent - landed).abs() <= sent.abs().amax(-1, keepdim=True) * (0.51 / 127 + rounding)).all()
        else:
            assert torch.equal(landed, sent.to(crossing).to(held).float())


any_hand_over = given(
    components(), st.data(), st.sets(st.integers(0, LONGEST), min_size=2, max_size=4), st.sampled_from(["auto", "int8"])
)


@settings(max_examples=15)
@any_hand_over
def test_state_arrives_between_any_pools_and_no_other_page_changes(parts, data, edges, wire):
    check_hand_over(parts, data, edges, wire)


@pytest.mark.matrix
@any_hand_over
def test_the_same_holds_for_more_pools(parts, data, edges, wire):
    check_hand_over(parts, data, edges, wire)


@settings(max_examples=8)
@any_hand_over
def test_a_draft_heads_state_arrives_too_and_its_hidden_states_exactly(parts, data, edges, wire):
    check_hand_over(parts, data, edges, wire, partial(with_draft_head, heads=12))


def check_hand_over(parts, data, edges, wire, extend=lambda layout: layout):
    shapes = layouts(parts, 4, ("bfloat16", "float16", "float32")).map(extend)
    sender, receiver = (End(data.draw(shapes), min(edges), max(edges)) for _ in range(2))
    whole = scatter(sender.pools, sender.placed)
    assert hand_over(sender, receiver, sorted(edges), wire=wire)
    assert_arrived(whole, sender, receiver, wire)
    for pool in receiver.pools:
        for extent in receiver.placed:
            for page in extent.pages:
                pool.zero_page(extent.cache_group, page)
        assert not pool.bytes[: pool.layout.nbytes(pool.rank)].any()


@pytest.mark.parametrize("wire", cases("int8", rest=["auto"]))
def test_layers_larger_than_a_buffer_wait_their_turn(wire):
    sender, receiver = ends(1500, ("float32", "float16"), (16, 7), layers=range(3), heads=8, dim=128)
    whole = scatter(sender.pools, sender.placed)
    assert hand_over(sender, receiver, [0, 801, 1500], wire=wire)
    assert_arrived(whole, sender, receiver, wire)


@pytest.mark.parametrize(
    ("dtypes", "wire", "crossing"),
    [
        (("float32", "float32"), "int8", torch.float32),
        (("float32", "float8_e4m3fn"), "auto", torch.bfloat16),
        (("float8_e4m3fn", "float16"), "auto", torch.bfloat16),
        (("float8_e4m3fn", "bfloat16"), "int8", torch.bfloat16),
    ],
)
def test_precise_state_keeps_16_bits_where_the_rest_of_its_cache_group_crosses_in_8(dtypes, wire, crossing):
    parts = tuple(Component(StateSpec(str(precise), 1, 1, 8, precise=precise), (0, 1)) for precise in (False, True))
    pools = (StateLayout(parts, dtype, size, (9, 0, 0)) for dtype, size in zip(dtypes, (4, 7), strict=True))
    sender, receiver = (End(layout, 0, 20) for layout in pools)
    whole = scatter(sender.pools, sender.placed)
    assert hand_over(sender, receiver, [0, 9, 20], wire=wire)
    for key, _, view in views(receiver.pools, receiver.placed):
        if parts[key[0]].state.precise:
            assert view.itemsize > 1
            assert torch.equal(view, whole[key].to(crossing).to(view.dtype))
        else:
            torch.testing.assert_close(view.float(), whole[key].float(), atol=0.02, rtol=2**-4)


def test_int8_keeps_zeros_and_extremes_and_does_not_hide_an_overflow():
    sender, receiver = ends(1, heads=2, dim=4)
    rows = torch.tensor([[0, 0, 0, 0], [65504, -65504, 0, 1], [6e-8, 0, 0, 0], [torch.inf, 1, 1, 1]]).half()
    scatter(sender.pools, sender.placed, {(0, 0, 0): rows.view(2, 2, 4)})
    assert hand_over(sender, receiver, [0, 1], wire="int8")
    ((_, _, view),) = views(receiver.pools, receiver.placed)
    landed = view.reshape(4, 4).float()
    assert ((rows - landed)[:3].abs() <= rows[:3].float().abs().amax(-1, keepdim=True) / 127).all()
    assert not landed[3].isfinite().any()


@pytest.mark.parametrize("wire", ["auto", "int8"])
@pytest.mark.parametrize("source", ["bfloat16", "float32"])
@pytest.mark.parametrize("target", ["bfloat16", "float16", "float8_e4m3fn"])
def test_a_number_lands_as_itself_or_as_nan_where_the_pool_lacks_the_range(source, target, wire):
    sender, receiver = ends(1, (source, target), heads=2, dim=4)
    rows = torch.tensor([[1.0], [2**9], [-(2**17)], [2**100]]).expand(4, 4)
    scatter(sender.pools, sender.placed, {(0, 0, 0): rows.reshape(2, 2, 4).to(getattr(torch, source))})
    assert hand_over(sender, receiver, [0, 1], wire=wire)
    ((_, _, view),) = views(receiver.pools, receiver.placed)
    expected = rows.where(rows.abs() <= torch.finfo(view.dtype).max, torch.nan)
    torch.testing.assert_close(view.reshape(4, 4).float(), expected, rtol=1 / 127, atol=0, equal_nan=True)


@pytest.mark.parametrize("wire", ["auto", "int8"])
def test_tiny_numbers_cross_between_pools_that_hold_them(wire):
    sender, receiver = ends(1, ("float32", "bfloat16"), heads=2, dim=4)
    rows = torch.tensor([[2**-26], [2**-60], [2**-110], [-(2**-115)]]).expand(4, 4)
    scatter(sender.pools, sender.placed, {(0, 0, 0): rows.reshape(2, 2, 4)})
    assert hand_over(sender, receiver, [0, 1], wire=wire)
    ((_, _, view),) = views(receiver.pools, receiver.placed)
    torch.testing.assert_close(view.reshape(4, 4).float(), rows, rtol=1 / 127, atol=0)


@pytest.mark.parametrize(
    "mode", cases("full int8", "sample auto", "off auto", rest=["full auto", "sample int8", "off int8"])
)
def test_a_flipped_bit_is_found_in_the_layers_that_are_covered(mode):
    verify, wire = mode.split()
    covered = {"full": range(10), "sample": [1, 9], "off": []}[verify]
    for layer in range(10):
        sender, receiver = ends(9, layers=range(10), dim=4)
        row = receiver.pools[0].component(0)[layer, receiver.placed[0].pages[1], 0, 0, 0].view(torch.uint8)
        flip = functools.partial(row[5:6].bitwise_xor_, 1)  # as int8, a bit of the scale
        assert hand_over(sender, receiver, [0, 5, 9], flip, wire=wire, verify=verify) == (layer not in covered)


def test_a_stalled_peer_holds_only_its_share_of_the_buffers_and_only_until_they_drain():
    class Stalled:
        def write(self, _):
            batches.append(Batch())
            return batches[-1]

    (sender, receiver), batches = ends(500, sizes=(16, 16), layers=range(8), heads=8, dim=128), []
    (transfers,), paths = sender.transfers, list(rank_paths(sender.layout, receiver.layout).values())
    session = SessionLinks(receiver.layout, m.TransferTerms("int8"), paths, {0: Stalled()})
    transfers.start_write(
        StartWrite(0, 0, *sender.placed, *receiver.placed, already_computed=True), session, sender.answers.put
    )
    wait_for(lambda: len(batches) == MAX_BUFFERS_PER_HOLDER)
    transfers.abandon(0)
    for batch in batches:
        batch.landed.set_result(None)
    with pytest.raises(queue.Empty):
        sender.answers.get(timeout=0.2)
    assert sender.staged() == MAX_BUFFERS_PER_HOLDER << 20
    for batch in batches:
        batch.drained.set_result(None)
    assert (sender.answered()[0].intact, sender.staged(), len(batches)) == (False, 0, MAX_BUFFERS_PER_HOLDER)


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
