"""Random layouts, and their state seen whole, by the most naive means."""

import torch
from hypothesis import strategies as st
from msgspec.structs import replace

from pdserve.state.layout import Component, DraftLayout, Extent, StateLayout, StateSpec, can_shard_heads, pages_for

LAYERS, LONGEST = 6, 60


def plain(layers=(0,), heads=1, dim=1, dtype="float16", page_size=4, pages=20):
    return StateLayout(
        (Component(StateSpec("attention", heads, 2, dim), tuple(layers)),), dtype, page_size, (pages, 0, 0)
    )


@st.composite
def components(draw):
    kinds = draw(st.lists(st.sampled_from([{}, {"window": 9}, {"recurrent": True}]), min_size=1, max_size=3))
    return tuple(
        Component(
            StateSpec(
                str(index),
                *map(draw, (st.sampled_from([1, 2, 4, 12, 16]), st.integers(1, 2), st.integers(2, 5))),
                **kind,
            ),
            tuple(sorted(draw(st.sets(st.integers(0, LAYERS - 1), min_size=1)))),
        )
        for index, kind in enumerate(kinds)
    )


@st.composite
def layouts(draw, parts, most_ranks, dtypes=("float16",)):
    sizes = [tp for tp in range(1, most_ranks + 1) if all(can_shard_heads(part.state.heads, tp) for part in parts)]
    tp, size = draw(st.sampled_from(sizes)), draw(st.integers(1, 9))
    stages = draw(st.sets(st.integers(1, LAYERS - 1), max_size=most_ranks // tp - 1))
    pages = pages_for(LONGEST, size) + 3
    return StateLayout(parts, draw(st.sampled_from(dtypes)), size, (pages, pages, 3), tp, (0, *sorted(stages)))


def with_draft_head(layout, heads=2, digest="head", pages=None):
    """The layout with a head's KV cache and hidden states, in layers that follow the target's."""
    kv_cache = Component(StateSpec("attention", heads, 2, 4, draft=True), (LAYERS,))
    hidden_states = Component(StateSpec("hidden", 1, 1, 48, recurrent=True, draft=True), (LAYERS + 1,))
    components = (*layout.components, kv_cache, hidden_states)
    return replace(layout, components=components, drafter=DraftLayout(digest, pages or (layout.pages[0], 3)))


def extents(layout, start, stop, rng):
    """An extent in each cache group, on scattered pages or on neighbours."""
    found = []
    for cache_group in layout.cache_groups + layout.draft_cache_groups:
        (first, last), size = (
            (0, 1) if cache_group.is_single_page else (start, stop),
            layout.tokens_per_page(cache_group),
        )
        count = pages_for(last, size) - first // size
        pages = rng.sample(range(layout.num_pages(cache_group)), count) if rng.random() < 0.7 else list(range(count))
        found.append(Extent(cache_group, first, last, pages))
    return found


def views(pools, placed):
    """For each rank, component, layer and token: the model's heads that it holds, and a view of their state."""
    for pool in pools:
        layout = pool.layout
        stage, tp_rank = divmod(pool.rank, layout.tp_size)
        for index, (state, layers) in enumerate((part.state, part.layers) for part in layout.components):
            each = max(1, state.heads // layout.tp_size)
            first = tp_rank * each if state.heads >= layout.tp_size else tp_rank // (layout.tp_size // state.heads)
            extent, size = (
                next(each for each in placed if each.cache_group is state.cache_group),
                layout.tokens_per_page(state.cache_group),
            )
            for layer in layers:
                if sum(edge <= layer for edge in layout.stages) - 1 == stage:
                    pages = pool.layer(state, layer)
                    for token in range(extent.start, extent.stop):
                        page = pages[extent.pages[token // size - extent.start // size]]
                        yield (index, layer, token), slice(first, first + each), page[:, :, token % size]


def scatter(pools, placed, whole=None):
    """Give each rank its shard of the whole, which is made up if there is none."""
    whole, generator = {} if whole is None else whole, torch.Generator().manual_seed(0)
    for key, heads, view in views(pools, placed):
        if key not in whole:
            state = pools[0].layout.components[key[0]].state
            whole[key] = torch.randn(state.heads, state.sides, state.dim, generator=generator).to(view.dtype)
        view.copy_(whole[key][heads])
    return whole
