import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pdserve.handover.actions import Placement
from pdserve.handover.plan import plan
from pdserve.state.layout import Layout, PagedKV, pages_for

components = st.builds(PagedKV, st.sampled_from([(0,), (1, 3, 4)]), st.integers(1, 3), st.integers(1, 5))


def as_array(memory, layout, index):
    kv = layout.components[index]
    shape = (len(kv.layers), layout.pages, kv.heads, 2, layout.page_size, kv.dim)
    return memory[layout.offset(index) : layout.offset(index + 1)].view(np.uint16).reshape(shape)


@given(st.lists(components, min_size=1, max_size=2), st.integers(1, 9), st.integers(1, 9), st.data())
def test_the_plan_equals_a_token_by_token_copy(parts, source_page, destination_page, data):
    start = data.draw(st.integers(0, 30))
    stop, index, random = data.draw(st.integers(start + 1, 60)), len(parts) - 1, np.random.default_rng(start)
    sides, memories = [], []
    for size in (source_page, destination_page):
        layout, first = Layout(tuple(parts), "float16", size, 64), start - start % size
        pages = random.permutation(64) if data.draw(st.booleans()) else np.arange(64)
        sides.append(Placement(layout, pages[: pages_for(stop - first, size)].tolist(), first))
        memories.append(random.integers(0, 256, layout.nbytes, dtype=np.uint8))
    expected, layers = memories[1].copy(), range(len(parts[index].layers))

    def token(memory, side, at):
        page, slot = divmod(at - side.first, side.layout.page_size)
        return as_array(memory, side.layout, index)[:, side.pages[page], :, :, slot]

    for at in range(start, stop):
        token(expected, sides[1], at)[:] = token(memories[0], sides[0], at)
    pieces = plan(*sides, index, start, stop, layers)
    for source, destination, length in zip(*pieces, strict=True):
        memories[1][destination : destination + length] = memories[0][source : source + length]
    assert np.array_equal(memories[1], expected)
    assert pieces.nbytes == (stop - start) * len(layers) * parts[index].planes * parts[index].dim * 2

    # The receiver hashes in plan order without knowing the sender's pages.
    blind = plan(Placement(sides[0].layout, list(range(64))), sides[1], index, start, stop, layers)
    streams = [np.concatenate([np.arange(to, to + n) for _, to, n in zip(*p, strict=True)]) for p in (pieces, blind)]
    assert np.array_equal(*streams)


def test_neighbouring_pages_become_one_piece_a_layer():
    layout = Layout((PagedKV((0, 1), 3, 64),), "float16", 16, 50)
    pieces = plan(Placement(layout, [4, 5, 6, 9]), Placement(layout, [20, 21, 22, 23]), 0, 0, 64, range(2))
    assert pieces.length.tolist() == [3 * 12288, 12288] * 2
