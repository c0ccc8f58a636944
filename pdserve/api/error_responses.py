"""How a failure is written for a client, in the form of its API: as a JSON response, or as the end of a stream."""

from fastapi import Response

from pdserve.errors import Failure
from router.protocol.apis import Api

RETRY_AFTER = {"retry-after": "1"}


def error_body(api: Api, failure: Failure) -> bytes:
    return api.error_body(failure.status, failure.message)


def error_response(api: Api, failure: Failure, headers: dict[str, str] | None = None) -> Response:
    if failure.status == 429:
        headers = RETRY_AFTER
    return Response(error_body(api, failure), failure.status, headers, media_type="application/json")


def error_stream_response(api: Api, failure: Failure) -> Response:
    """An error status whose body is a stream of events."""
    headers = RETRY_AFTER if failure.status == 429 else None
    events = api.error_events(error_body(api, failure), num_sent_events=0)
    response = Response(events, failure.status, headers, media_type="text/event-stream")
    del response.headers["content-length"]  # SGLang's Rust router would cut its own, longer body to it
    return response
