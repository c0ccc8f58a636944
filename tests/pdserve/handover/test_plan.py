from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.handover.data.plan import TransferPlan
from pdserve.handover.protocol.rank_paths import linked_ranks, rank_paths
from pdserve.state.layout import CacheGroup, Component, Extent, StateLayout, StateSpec
from pdserve.state.pool import StatePool
from tests.support.layouts import LONGEST, components, extents, layouts, plain, scatter, views


def check_plan(parts, data, rng):
    source, destination = (data.draw(layouts(parts, 16)) for _ in range(2))
    start = data.draw(st.integers(0, 30))
    stop = data.draw(st.integers(start + 1, LONGEST))
    sent, wanted = (extents(layout, start, stop, rng) for layout in (source, destination))
    senders, receivers, expected = (
        [StatePool(layout, rank) for rank in range(layout.num_ranks)] for layout in (source, destination, destination)
    )
    for pool in senders:
        pool.bytes[:] = 0xFF
    scatter(expected, wanted, scatter(senders, sent))
    nbytes = 0
    for path in rank_paths(source, destination).values():
        at, layers = source.cache_groups.index(parts[path.component].state.cache_group), range(len(path.layers))
        pieces = TransferPlan(path, source, destination, sent[at], wanted[at]).pieces(layers)
        origin, target = (pool.bytes.numpy() for pool in (senders[path.sender], receivers[path.receiver]))
        for offset, place, length in zip(*pieces, strict=True):
            target[place : place + length] = origin[offset : offset + length]
        nbytes += pieces.nbytes

        # The receiver hashes in plan order without knowing the sender's pages.
        unknown = Extent(sent[at].cache_group, sent[at].start, sent[at].stop, list(range(len(sent[at].pages))))
        blind = TransferPlan(path, source, destination, unknown, wanted[at]).pieces(layers)
        assert np.array_equal(
            *(np.repeat(p.destination - p.length.cumsum() + p.length, p.length) for p in (pieces, blind))
        )
    assert all(torch.equal(ours.bytes, naive.bytes) for ours, naive in zip(receivers, expected, strict=True))
    assert nbytes == sum(view.nbytes for _, _, view in views(receivers, wanted)), "something crosses twice"


@given(components(), st.data(), st.randoms(use_true_random=True))
def test_the_plan_equals_a_naive_gather_and_scatter(parts, data, rng):
    check_plan(parts, data, rng)


@pytest.mark.matrix
@settings(max_examples=1000)
@given(components(), st.data(), st.randoms(use_true_random=True))
def test_the_same_holds_for_a_thousand_layouts(parts, data, rng):
    check_plan(parts, data, rng)


def test_neighbouring_pages_become_one_piece_a_layer():
    layout = plain(layers=(0, 1), heads=3, dim=64, page_size=16, pages=50)
    sides = (Extent(CacheGroup.FULL, 0, 64, pages) for pages in ([4, 5, 6, 9], [20, 21, 22, 23]))
    pieces = TransferPlan(rank_paths(layout, layout)[0, 0, 0], layout, layout, *sides).pieces(range(2))
    assert pieces.length.tolist() == [3 * 12288, 12288] * 2


@pytest.mark.parametrize(("senders", "receivers"), [(8, 1), (8, 2), (8, 8), (2, 8), (1, 4)])
def test_ranks_that_hold_copies_share_the_sending_over_few_links(senders, receivers):
    latent = (Component(StateSpec("latent", 1, 1, 576), tuple(range(64))),)
    source, destination = (StateLayout(latent, "float16", 16, (9, 0, 0), tp) for tp in (senders, receivers))
    work = Counter()
    for path in rank_paths(source, destination).values():
        work[path.sender] += len(path.layers)
    assert work == dict.fromkeys(range(senders), 64 * receivers // senders)
    assert len(linked_ranks(source, destination)) == max(senders, receivers)
