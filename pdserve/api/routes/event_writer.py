"""`EventWriter`: encodes a handler's JSON values as server-sent events, in the form of the route's API."""

from collections.abc import Iterable
from typing import Any

import msgspec

from pdserve.api.input.headers import RouterHeaders
from router.protocol import stream
from router.protocol.apis import Api


class EventWriter:
    """Writes the events of one stream. It goes on counting from those that other workers have sent."""

    def __init__(self, api: Api, headers: RouterHeaders) -> None:
        self.num_events = headers.num_sent_events
        self._api = api
        self._for_balancer = headers.keeps_resume_log

    def events(self, values: Iterable[Any]) -> bytes:
        """Events that belong together. For our balancer they are one block, so that a client gets all or none."""
        separator = stream.EVENT_BREAK if self._for_balancer else b"\n"
        return separator.join(map(self._event_lines, values)) + b"\n"

    def last_events(self, values: list[Any]) -> bytes:
        """The events that close the stream, and its end."""
        if not values:
            return stream.DONE
        if not self._api.names_events:
            return self.events(values) + stream.DONE
        if self._for_balancer:  # it stores a response once that is whole, and before its client sees that
            return self.events(values).removesuffix(b"\n") + stream.EVENT_BREAK + stream.DONE
        return self.events(values)

    def _event_lines(self, value: Any) -> bytes:
        if not self._api.names_events:
            return b"data: %b\n" % msgspec.json.encode(value)
        if self._api.numbers_events:
            value["sequence_number"] = self.num_events
        self.num_events += 1
        return b"event: %b\ndata: %b\n" % (value["type"].encode(), msgspec.json.encode(value))
