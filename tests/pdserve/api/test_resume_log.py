import pytest

from pdserve.api.failover.resume_log import (
    MAX_JSON_ENTRIES,
    MAX_LINE_BYTES,
    ChoiceFinished,
    ClosingEventsSent,
    MigrationTicket,
    PromptStarted,
    ResumeState,
)
from pdserve.api.input.limits import MAX_SEQUENCES
from pdserve.errors import RequestError
from pdserve.ipc.request import PrefillStats

FINISH = {"type": "stop", "matched": "," * 1000}


def test_the_log_of_the_largest_batch_is_read():
    rooms = dict.fromkeys(range(MAX_SEQUENCES), 2**63 - 1)
    entries = [MigrationTicket("name", True, rooms), *(ChoiceFinished(choice, FINISH) for choice in rooms)]
    resumed = ResumeState.parse(b"".join(entry.line() for entry in entries))
    assert (resumed.migration_ticket.rooms, resumed.finish_reasons) == (rooms, dict.fromkeys(rooms, FINISH))


@pytest.mark.parametrize(
    ("make_log", "cause"),
    [
        (lambda: ChoiceFinished(0, dict.fromkeys(map(str, range(100_000)), 1)).line(), "more entries"),
        (lambda: ChoiceFinished(0, dict.fromkeys("abcdefghi", 1)).line(), "length <= 8"),
        (lambda: ChoiceFinished(0, {}).line() * (MAX_JSON_ENTRIES + 1), "more entries"),
        (lambda: b":0 1 " + b"A" * MAX_LINE_BYTES, "too long"),
    ],
)
def test_a_log_that_would_take_much_memory_is_refused(make_log, cause):
    with pytest.raises(RequestError, match=cause):
        ResumeState.parse(make_log())


def test_entries_keep_the_spelling_that_workers_of_other_versions_read():
    started = PromptStarted(0, "r", 1, 2.0, 3.0, 4, PrefillStats(), True)
    stats = '"cached_tokens":0,"queue":0.0,"prefill":0.0,"transfer":0.0,"transfer_bytes":0,"transfer_backend":null'
    assert started.line().decode() == (
        ':{"type":"Begun","prompt":0,"rid":"r","created":1,"started":2.0,"first_token":3.0,"replica":4,'
        f'"receipt":{{{stats},"scores":""}},"repeats":true}}\n'
    )
    assert ChoiceFinished(1, {}).line() == b':{"type":"Ended","choice":1,"finish":{}}\n'
    assert ClosingEventsSent().line() == b':{"type":"Closed"}\n'
    ticket = MigrationTicket("n", True, {0: 7})
    assert ticket.control_event() == b':!move {"type":"Crossing","name":"n","whole":true,"rooms":{"0":7}}\n\n'
