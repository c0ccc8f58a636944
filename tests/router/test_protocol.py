"""What a worker writes with `router.protocol`, and what the balancer reads from it."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from router.protocol import errors, headers, stream
from router.protocol.metrics import FAILURE_CAUSES, failure_cause
from router.protocol.stream import DONE, SINGLE_EVENT, ControlEvent, StreamSegment, StreamSplitter
from router.workers.capacity import MinCapacity, min_capacity_from_refusal
from router.workers.load import WorkerLoad

LOG_LINES = st.lists(st.sampled_from([b":0 5\n", b":12 7\n", b':{"a": "data: :!"}\n', b":\n"]), max_size=3)
DATA = st.sampled_from([b"", b"data: {}\n", b"data: :!fail\n", b"event: a\ndata: :0 1\n"])
CONTROL = st.sampled_from([b"", b"", b":!copy x\n"])


def split(*chunks):
    splitter, segments = StreamSplitter(), []
    for chunk in chunks:
        splitter.pending += chunk
        segments += iter(splitter.take, None)
    return segments


@given(st.lists(st.tuples(LOG_LINES, CONTROL, DATA).filter(any)), st.lists(st.integers(0, 200)))
def test_a_stream_is_split_alike_wherever_it_is_cut(blocks, cuts):
    whole = b"".join(b"".join(lines) + control + data + b"\n" for lines, control, data in blocks)
    whole += b":0 9\ndata: half\n"
    cuts = [0, *sorted(cuts), None]
    segments = split(*(whole[cuts[i] : cuts[i + 1]] for i in range(len(cuts) - 1)))
    log_lines = [line for lines, _, _ in blocks for line in lines]
    assert b"".join(segment.events for segment in segments) == b"".join(data + b"\n" for _, _, data in blocks if data)
    assert b"".join(segment.log_lines for segment in segments) == b"".join(log_lines)
    assert sum(segment.num_tokens for segment in segments) == sum(line[1:2].isdigit() for line in log_lines)
    controls = [segment.control for segment in segments if segment.control]
    assert controls == [ControlEvent(b"copy", b"x") for _, control, _ in blocks if control]


@given(LOG_LINES, CONTROL, DATA, st.sampled_from([b"", DONE]))
@example([b":{}\n", b":0 5\n"], b"", b"data: {}\n", DONE)
@example([], b"", b"data: {}\n", b"")
def test_a_single_event_is_taken_apart_as_the_splitter_would(lines, control, data, end):
    whole = b"".join(lines) + control + data + b"\n" + end
    if match := SINGLE_EVENT.fullmatch(whole):
        assert split(whole) == [StreamSegment(match[3], match[1], bool(match[2]), None)]


def test_the_log_lines_of_a_failure_are_not_kept_and_its_data_is_no_event():
    assert split(b":0 1\ndata: 1\n\n:0 2\n:!fail 503\ndata: {}\n\n") == [
        StreamSegment(b"data: 1\n\n", b":0 1\n", 1, ControlEvent(b"fail", b"503", b"{}"))
    ]


def test_lines_and_headers_are_spelled_as_workers_and_balancers_of_other_versions_expect():
    assert stream.token_line(0, 77) + stream.token_line(1, 5, b"AA==") == b":0 77\n:1 5 AA==\n"
    assert stream.entry_line(b"{}") == b":{}\n"
    assert stream.fail_event(503, b"{}") == b":!fail 503\ndata: {}\n\n"
    assert stream.WHOLE_EVENT_START + b"{}" + stream.WHOLE_EVENT_END == b":!whole\ndata: {}\n\n"
    events = [(stream.ROLE, b"decode"), (stream.QUEUED, b""), (stream.PRECOPY, b"{}"), (stream.CUTOVER, b"{}")]
    written = b"".join(stream.control_event(*event) for event in events)
    assert written == b":!role decode\n\n:!queued\n\n:!copy {}\n\n:!move {}\n\n"
    names = {value for name, value in vars(headers).items() if name.endswith("_HEADER")}
    suffixes = ("whole", "token-ids", "alone", "leg", "seed", "local-below", "notes", "key", "stages", "server")
    assert names >= {"x-request-id", *(f"x-pdserve-{suffix}" for suffix in suffixes)}


@pytest.mark.parametrize(
    ("message", "needed"),
    [
        (errors.never_fits(90, 20, "decode", "context length", 100), MinCapacity(91, 110)),
        (errors.never_fits(90, 20, "prefill", "pool", 50), MinCapacity(91, 110)),
        (errors.text_over_context(9000, 100), MinCapacity(101, 101)),
        (errors.ids_over_context(100), MinCapacity(101, 101)),
        (errors.answer_does_not_fit("prefill"), MinCapacity(51, 51)),
        (errors.answer_does_not_fit("decode"), MinCapacity(0, 101)),
        ("top_p is out of range", None),
    ],
)
def test_the_balancer_reads_each_refusal_for_size_that_a_worker_words(message, needed):
    prefill, decode = WorkerLoad(max_request_tokens=50), WorkerLoad(max_request_tokens=100)
    assert min_capacity_from_refusal(message, prefill, decode) == needed


def test_every_error_has_a_cause_whose_series_exists_from_the_start():
    assert {failure_cause(status) for status in range(400, 600)} == set(FAILURE_CAUSES)
