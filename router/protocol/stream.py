"""Sorts a worker's event stream into what the client gets, notes and orders. Pure."""

import re
from typing import NamedTuple

DONE = b"data: [DONE]\n\n"
SINGLE_EVENT = re.compile(rb"((?::\{.*\n)?(:\d.*\n)?)(data: .*\n\n(?:data: \[DONE]\n\n)?)")
"""Nearly every read is one of these, and needs no sorting: its notes, that of a token among them, and its events."""


class StreamSegment(NamedTuple):
    """Whole blocks, up to the first that has an order."""

    events: bytes
    notes: bytes
    tokens: int
    order: bytes  # its line, less the ":!" and the line's end
    data: bytes  # of the order's block


class StreamSplitter:
    """Gives whole blocks only, so that an error event, or another worker's next event, can always follow."""

    def __init__(self) -> None:
        self.pending = bytearray()
        self._searched = 0  # so that each byte is searched once, however long its event

    def take(self) -> StreamSegment | None:
        pending = self.pending
        if (end := pending.rfind(b"\n\n", self._searched) + 2) < 2:
            self._searched = max(0, len(pending) - 1)
            return None
        if (at := 0 if pending.startswith(b":!") else pending.find(b"\n:!", 0, end)) >= 0:
            end = pending.find(b"\n\n", at) + 2
        lines = bytes(pending[: end - 1]).split(b"\n")
        del pending[:end]
        self._searched = 0
        return _sort(lines)


def _sort(lines: list[bytes]) -> StreamSegment:
    events: list[bytes] = []
    notes: list[bytes] = []
    tokens, order, data = 0, b"", b""
    before = (0, 0, 0)  # the block at hand
    for line in lines:
        if not line:
            if not order:
                if len(events) > before[0]:
                    events.append(line)
                before = (len(events), len(notes), tokens)
        elif line[0] != 0x3A:
            events.append(line)
        elif line.startswith(b":!"):
            order = line[2:]
        else:
            notes.append(line)
            tokens += line[1:2].isdigit()
    if order.startswith((b"fail", b"whole")):  # their data is no event, so their notes belong to none
        data = b"\n".join(line.removeprefix(b"data: ") for line in events[before[0] :])
        del events[before[0] :], notes[before[1] :]
        tokens = before[2]
    elif len(events) > before[0]:
        events.append(b"")
    return StreamSegment(b"\n".join([*events, b""]), b"\n".join([*notes, b""]), tokens, order, data)
