"""A worker's stream of server-sent events: how a worker writes its extra lines, and how the balancer splits them off.

A stream is a series of *blocks*, each of which ends with a blank line. A line that starts with a colon is a comment to
any other reader of server-sent events. Here it belongs to the resume log, or is a control event:

    :{"type":"Begun",...}     resume log: a JSON entry, which only workers read
    :0 31337                  resume log: choice 0 has generated token 31337. Its logprobs may follow.
    data: {...}               the event for the client, after the log lines that it accounts for

    event: name               several events for one token, with a break in place of the blank line between them.
    data: {...}               That keeps them in one block, so the client gets all of them or none.
    :+
    event: name
    data: {...}

    :!queued                  a control event

    data: [DONE]              the end. A stream that ends without it has failed. The balancer leaves it out
                              for the client if the API has no such event.

The balancer keeps the log lines of the events that it has passed on. It puts them before the body of a later attempt,
whose worker then sends only the events that the client lacks.

To send a control event, a worker may answer with a stream even if the client asked for none.
"""

import re
from typing import NamedTuple

CONTENT_TYPE = b"text/event-stream"
DONE = b"data: [DONE]\n\n"
EVENT_BREAK = b":+\n"
MAX_RESUME_LOG_BYTES = 256 << 20  # that a worker takes before a body

# The control events. Each is a line of ":!", its name, and perhaps a space and an argument.

FAIL = b"fail"
"""The request has failed after the 200. The argument is a status, and the block's data is the error's body."""

WHOLE = b"whole"
"""The block's data is the whole answer to a request that is not streamed."""

ROLE = b"role"
"""The worker has switched to the role in the argument. That, and not a drain, is why one of the next three follows."""

QUEUED = b"queued"
"""Nothing has been computed for the request, and the worker would like it placed elsewhere."""

PRECOPY = b"copy"
"""A migration's first phase. The balancer picks a worker and sends it the resume log, this line and the body, so that
it copies most of the KV cache. The stream goes on meanwhile. Only workers read the argument."""

CUTOVER = b"move"
"""Its second phase. The balancer stops reading, and sends the same to that worker. After a 200 it relays that worker's
answer. After an error or a timeout it reads on from this stream."""


# Writing, for workers.


def token_line(choice: int, token_id: int, logprobs: bytes = b"") -> bytes:
    """The resume log's line for one generated token. `logprobs` is in base64."""
    if logprobs:
        return b":%d %d %b\n" % (choice, token_id, logprobs)
    return b":%d %d\n" % (choice, token_id)


def entry_line(json_object: bytes) -> bytes:
    """The resume log's line for anything other than a token."""
    return b":%b\n" % json_object


def control_line(name: bytes, argument: bytes = b"") -> bytes:
    """The line of a control event, without the end of its block."""
    if argument:
        return b":!%b %b\n" % (name, argument)
    return b":!%b\n" % name


def control_event(name: bytes, argument: bytes = b"") -> bytes:
    """The block of a control event that has no data."""
    return control_line(name, argument) + b"\n"


def fail_event(status: int, error_body: bytes) -> bytes:
    """The block of a `FAIL` event."""
    return control_line(FAIL, b"%d" % status) + b"data: %b\n\n" % error_body


# A whole answer may be large, so a worker writes it in parts between these two.
WHOLE_EVENT_START = control_line(WHOLE) + b"data: "
WHOLE_EVENT_END = b"\n\n"


# Reading, for the balancer.

SINGLE_EVENT = re.compile(rb"((?::\{.*\n)?(:\d.*\n)?)((?:event: .*\n)?data: .*\n\n(?:data: \[DONE]\n\n)?)")
"""One event with at most one token. Nearly every read from a socket is exactly that, and needs no `StreamSplitter`.

The groups are its log lines, the token's line among them, and what the client gets.
"""

TOKEN_LINE = re.compile(rb"^:(\d+) ", re.MULTILINE)
"""Finds the tokens in a resume log. The group is the index of the choice."""


class ControlEvent(NamedTuple):
    """A control event, as the balancer has read it."""

    name: bytes
    argument: bytes = b""
    data: bytes = b""  # of `FAIL` and `WHOLE`


class StreamSegment(NamedTuple):
    """A run of whole blocks, of which only the last may have a control event."""

    events: bytes  # for the client
    log_lines: bytes
    num_tokens: int  # among the log lines
    control: ControlEvent | None


class StreamSplitter:
    """Splits a stream, wherever its reads were cut, into the client's events, the resume log and control events.

    It gives whole blocks only, so that an error event, or another worker's next event, can always follow.
    """

    def __init__(self) -> None:
        self.pending = bytearray()  # the caller appends what it reads
        self._num_searched = 0  # so that each byte is searched once, however long its event

    def take(self) -> StreamSegment | None:
        """Removes the next segment from `pending`. Returns None if no block is complete."""
        pending = self.pending
        last_blank_line = pending.rfind(b"\n\n", self._num_searched)
        if last_blank_line < 0:
            self._num_searched = max(0, len(pending) - 1)
            return None
        end = last_blank_line + 2

        # Stop after a control event, since acting on it may change what becomes of the rest.
        control_start = 0 if pending.startswith(b":!") else pending.find(b"\n:!", 0, end)
        if control_start >= 0:
            end = pending.find(b"\n\n", control_start) + 2

        lines = bytes(pending[: end - 1]).split(b"\n")
        del pending[:end]
        self._num_searched = 0
        return _sort_lines(lines)


def _sort_lines(lines: list[bytes]) -> StreamSegment:
    """Sorts the lines of one segment by their kind. An empty line ends a block."""
    event_lines: list[bytes] = []
    log_lines: list[bytes] = []
    num_tokens = 0
    control = b""
    # What the blocks before the current one have added.
    earlier_event_lines = earlier_log_lines = earlier_tokens = 0

    for line in lines:
        if not line:
            if control:
                continue
            if len(event_lines) > earlier_event_lines:
                event_lines.append(line)
            earlier_event_lines = len(event_lines)
            earlier_log_lines = len(log_lines)
            earlier_tokens = num_tokens
        elif line[0] != 0x3A:  # not a colon
            event_lines.append(line)
        elif line == b":+":
            event_lines.append(b"")
        elif line.startswith(b":!"):
            control = line[2:]
        else:
            log_lines.append(line)
            if line[1:2].isdigit():
                num_tokens += 1

    name, _, argument = control.partition(b" ")
    data = b""
    if name in (FAIL, WHOLE):
        # The client gets no event from this block, so its log lines must not count either.
        data = b"\n".join(line.removeprefix(b"data: ") for line in event_lines[earlier_event_lines:])
        del event_lines[earlier_event_lines:]
        del log_lines[earlier_log_lines:]
        num_tokens = earlier_tokens
    elif len(event_lines) > earlier_event_lines:
        event_lines.append(b"")

    return StreamSegment(
        events=b"\n".join([*event_lines, b""]),
        log_lines=b"\n".join([*log_lines, b""]),
        num_tokens=num_tokens,
        control=ControlEvent(name, argument, data) if control else None,
    )
