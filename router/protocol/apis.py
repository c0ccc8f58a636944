"""The APIs that clients speak, and the routes of each. They differ in the form of their errors and of their streams."""

from typing import Any

import msgspec

from router.protocol.errors import NEVER_FITS, exceeded_context
from router.protocol.stream import DONE


class Api:
    """OpenAI's chat and completions, and SGLang's own routes. A stream is unnamed events, and then `[DONE]`."""

    names_events = False  # each event is named after its `type`, and the last of them takes the place of `[DONE]`
    numbers_events = False  # each has a `sequence_number`
    cuts_limit_to_fit = False  # a worker that cannot hold `max_tokens` ends the answer sooner, and does not refuse it
    length_marker = b'"length"'  # is in every whole answer that ran out of tokens

    def error_body(self, status: int, message: str) -> bytes:
        """An error's JSON. OpenAI's clients read the nested form, and SGLang's the flat one, whose code is a number."""
        code = str(status)
        limit = exceeded_context(status, message)
        if limit is not None:  # agents shorten their history when they meet this code, or these words
            code = "context_length_exceeded"
            message = f"this model's maximum context length is {limit} tokens, and {message}"
        kind = "invalid_request_error" if status < 500 else "server_error"
        error = {"message": message, "type": kind, "param": None, "code": code}
        return msgspec.json.encode({"error": error, "object": "error", **error, "code": status})

    def error_events(self, error_body: bytes, num_sent_events: int) -> bytes:
        """What ends a stream with this error."""
        return b"data: %b\n\n%b" % (error_body, DONE)


class _NestedError(msgspec.Struct):
    error: dict[str, Any]


class ResponsesApi(Api):
    """OpenAI's Responses API."""

    names_events = True
    cuts_limit_to_fit = True
    numbers_events = True
    length_marker = b'"incomplete"'

    def error_events(self, error_body: bytes, num_sent_events: int) -> bytes:
        try:
            error = msgspec.json.decode(error_body, type=_NestedError).error
        except (ValueError, msgspec.DecodeError, RecursionError):  # as from a proxy in front of a worker
            error = {"message": error_body[:1000].decode(errors="replace")}
        # The API describes the flat fields, but OpenAI's SDK raises only if there is a nested error.
        event = {**error, "type": "error", "sequence_number": num_sent_events, "error": error}
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(event)


ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class MessagesApi(Api):
    """Anthropic's Messages API."""

    names_events = True
    cuts_limit_to_fit = True
    length_marker = b'"model_context_window_exceeded"'

    def error_body(self, status: int, message: str) -> bytes:
        limit = exceeded_context(status, message)
        if limit is not None:  # the words and numbers that Anthropic's clients look for
            counted = NEVER_FITS.search(message)
            numbers = f"{int(counted[1]) + int(counted[2])} tokens > {limit} maximum: " if counted else ""
            message = f"prompt is too long: {numbers}{message.removeprefix('the prompt is too long: ')}"
        kind = ANTHROPIC_ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return msgspec.json.encode({"type": "error", "error": {"type": kind, "message": message}})

    def error_events(self, error_body: bytes, num_sent_events: int) -> bytes:
        return b"event: error\ndata: %b\n\n" % error_body


OPENAI = Api()
RESPONSES = ResponsesApi()
MESSAGES = MessagesApi()

RESPONSES_PATH = "/v1/responses"
MESSAGES_PATH = "/v1/messages"

GENERATION_ROUTES = {
    "/v1/chat/completions": OPENAI,
    "/v1/completions": OPENAI,
    RESPONSES_PATH: RESPONSES,
    MESSAGES_PATH: MESSAGES,
    "/generate": OPENAI,
}
"""The routes that generate. The balancer sends each request to a prefill and a decode worker."""

TOKENIZER_ROUTES = {
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/responses/input_tokens": RESPONSES,
    "/tokenize": OPENAI,
    "/detokenize": OPENAI,
    "/v1/tokenize": OPENAI,
    "/v1/detokenize": OPENAI,
}
"""The routes that need only the tokenizer, so that any one worker can answer."""

PROMPT_ROUTES = GENERATION_ROUTES | TOKENIZER_ROUTES
"""The routes whose body may be as large as a prompt."""


def api_of(path: str) -> Api:
    """The API in whose form a request for this path gets its errors."""
    if path in PROMPT_ROUTES:
        return PROMPT_ROUTES[path]
    return MESSAGES if path.startswith(f"{MESSAGES_PATH}/") else OPENAI


def no_such_route(method: str, path: str) -> str:
    """The message of a 404, which says what there is instead."""
    return (
        f"Not Found: {method} {path}. This server generates text, at POST {', '.join(GENERATION_ROUTES)}. "
        f"It also has POST {', '.join(TOKENIZER_ROUTES)}, and GET /v1/models."
    )
