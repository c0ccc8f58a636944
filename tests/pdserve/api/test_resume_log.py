import pytest

from pdserve.api.failover.resume_log import MAX_JSON_ENTRIES, MAX_LINE_BYTES, Crossing, Ended, ResumeState
from pdserve.api.input.limits import MAX_SEQUENCES
from pdserve.errors import RequestError

FINISH = {"type": "stop", "matched": "," * 1000}


def test_the_notes_of_the_largest_batch_are_read():
    rooms = dict.fromkeys(range(MAX_SEQUENCES), 2**63 - 1)
    notes = [Crossing("name", True, rooms), *(Ended(choice, FINISH) for choice in rooms)]
    past = ResumeState.read(b"".join(note.line() for note in notes))
    assert (past.crossing.rooms, past.finishes) == (rooms, dict.fromkeys(rooms, FINISH))


@pytest.mark.parametrize(
    ("notes", "cause"),
    [
        (lambda: Ended(0, dict.fromkeys(map(str, range(100_000)), 1)).line(), "more entries"),
        (lambda: Ended(0, dict.fromkeys("abcdefghi", 1)).line(), "length <= 8"),
        (lambda: Ended(0, {}).line() * (MAX_JSON_ENTRIES + 1), "more entries"),
        (lambda: b":0 1 " + b"A" * MAX_LINE_BYTES, "too long"),
    ],
)
def test_notes_that_would_take_much_memory_are_refused(notes, cause):
    with pytest.raises(RequestError, match=cause):
        ResumeState.read(notes())
