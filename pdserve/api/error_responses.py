"""How a failure is written for a client: as a JSON response, or as the last events of a stream."""

import msgspec
from fastapi import Response

from pdserve.errors import Failure
from router.protocol.stream import DONE

RETRY_AFTER = {"retry-after": "1"}


def error_body(failure: Failure) -> bytes:
    """The JSON of an error. OpenAI's clients read the nested form and SGLang's the flat one, so it has both."""
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    error = {"message": failure.message, "type": kind, "param": None, "code": failure.status}
    return msgspec.json.encode({"error": error, "object": "error", **error})


def error_events(failure: Failure) -> bytes:
    """The server-sent events that end a stream with an error."""
    return b"data: %b\n\n%b" % (error_body(failure), DONE)


def error_response(failure: Failure, headers: dict[str, str] | None = None) -> Response:
    if failure.status == 429:
        headers = RETRY_AFTER
    return Response(error_body(failure), failure.status, headers, media_type="application/json")


def error_stream_response(failure: Failure) -> Response:
    """An error status whose body is a stream of events."""
    headers = RETRY_AFTER if failure.status == 429 else None
    response = Response(error_events(failure), failure.status, headers, media_type="text/event-stream")
    del response.headers["content-length"]  # SGLang's Rust router would cut its own, longer body to it
    return response
