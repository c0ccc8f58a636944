"""uvicorn's HTTP protocol, with the limit on a request's headers that it lacks."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 << 10


class BoundedHeadersProtocol(HttpToolsProtocol):
    """Else a header or a trailer that never ends would be kept whole, outside the budget for bodies."""

    _header_bytes = 0  # received since the last part of a body, or the last request

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the request's headers are larger than {MAX_HEADER_BYTES >> 10} KiB")

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()
