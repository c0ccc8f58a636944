"""Follows JSON as it arrives, to find where a value ends. The text is passed on as the model wrote it."""

from pdserve.parsers.cursor import Parse, TextCursor, TextSink


def read_json_string(cursor: TextCursor, sink: TextSink) -> Parse[None]:
    """Passes on a JSON string, from its opening quote to its closing one."""
    sink(cursor.advance(1))
    while found := (yield from cursor.read_until(('"', "\\"), sink)):
        sink(cursor.advance(1))
        if found == '"':
            return
        if (yield from cursor.peek()):  # the escaped character
            sink(cursor.advance(1))


def read_json_value(cursor: TextCursor, markers: tuple[str, ...], sink: TextSink) -> Parse[None]:
    """Passes on a JSON value, unchecked. Outside its strings, a marker or a code fence ends one that is broken."""
    depth = 0
    while True:
        ends = ("```", *markers, *(() if depth else ",}]"))
        found = yield from cursor.read_until((*ends, *'"{}[]'), sink)
        if not found or found in ends:
            return
        if found == '"':
            yield from read_json_string(cursor, sink)
        else:
            sink(cursor.advance(1))
            depth += 1 if found in "{[" else -1
        if not depth:
            return
