from hypothesis import example, given
from hypothesis import strategies as st

from router.protocol.stream import DONE, SINGLE_EVENT, StreamSegment, StreamSplitter
from router.proxy.resume_log import OWN_BYTES, ResumeLogBudget, ResumeLogBuffer

NOTES = st.lists(st.sampled_from([b":0 5\n", b":12 7\n", b':{"a": "data: :!"}\n', b":\n"]), max_size=3)
DATA = st.sampled_from([b"", b"data: {}\n", b"data: :!fail\n", b"event: a\ndata: :0 1\n"])
ORDERS = st.sampled_from([b"", b"", b":!copy x\n"])


def runs(*chunks):
    blocks, found = StreamSplitter(), []
    for chunk in chunks:
        blocks.pending += chunk
        found += iter(blocks.take, None)
    return found


@given(st.lists(st.tuples(NOTES, ORDERS, DATA).filter(any)), st.lists(st.integers(0, 200)))
def test_a_stream_is_sorted_alike_wherever_it_is_cut(blocks, cuts):
    stream = b"".join(b"".join(notes) + order + data + b"\n" for notes, order, data in blocks) + b":0 9\ndata: half\n"
    cuts = [0, *sorted(cuts), None]
    found = runs(*(stream[cuts[i] : cuts[i + 1]] for i in range(len(cuts) - 1)))
    notes = [note for own, _, _ in blocks for note in own]
    assert b"".join(run.events for run in found) == b"".join(data + b"\n" for _, _, data in blocks if data)
    assert b"".join(run.notes for run in found) == b"".join(notes)
    assert sum(run.tokens for run in found) == sum(note[1:2].isdigit() for note in notes)
    assert [run.order for run in found if run.order] == [b"copy x" for _, order, _ in blocks if order]


@given(NOTES, ORDERS, DATA, st.sampled_from([b"", DONE]))
@example([b":{}\n", b":0 5\n"], b"", b"data: {}\n", DONE)
@example([], b"", b"data: {}\n", b"")
def test_what_is_taken_for_plain_is_what_sorting_would_give(notes, order, data, end):
    stream = b"".join(notes) + order + data + b"\n" + end
    if match := SINGLE_EVENT.fullmatch(stream):
        assert runs(stream) == [StreamSegment(match[3], match[1], bool(match[2]), b"", b"")]


def test_the_notes_of_a_failure_are_not_kept_and_its_data_is_no_event():
    assert runs(b":0 1\ndata: 1\n\n:0 2\n:!fail 503\ndata: {}\n\n") == [
        StreamSegment(b"data: 1\n\n", b":0 1\n", 1, b"fail 503", b"{}")
    ]


def test_large_notes_share_an_allowance_and_small_ones_need_none():
    allowance = ResumeLogBudget(4 * OWN_BYTES)
    first, second, small = (ResumeLogBuffer(allowance) for _ in range(3))
    first.add(bytes(4 * OWN_BYTES))
    second.add(bytes(2 * OWN_BYTES))
    second.add(b":0 1\n")
    small.add(bytes(OWN_BYTES))
    assert [(notes.dropped, len(notes.lines)) for notes in (first, second, small)] == [
        (False, 4 * OWN_BYTES),
        (True, 0),
        (False, OWN_BYTES),
    ]
    for notes in (first, second, small):
        notes.clear()
    assert allowance.left == 4 * OWN_BYTES
