"""The two kinds of error that users see: a process that cannot start, and a request that fails."""

from typing import Annotated

import msgspec


class StartupError(Exception):
    """Ends the command with this one line, which names the cause and the way out."""


class Failure(msgspec.Struct, frozen=True):
    """Why a request ended early, with the HTTP status that its client gets. It is data, and crosses processes."""

    status: Annotated[int, msgspec.Meta(ge=400, le=599)]
    message: str


ABORTED = Failure(499, "the request was aborted")
"""Ends a request that /abort_request names. Its client gets what there is so far, and no error."""


PREFILLED_LOCALLY = Failure(410, "the decode worker computes this prompt itself")
"""Ends the prefill worker's side of a request whose prompt needs no hand-over. It is no error either."""


class RequestError(Exception):
    """Refuses or ends a request in the HTTP process. The route answers with its `failure`."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.failure = Failure(status, message)


def one_line(error: BaseException) -> str:
    """A library's error message, which may be empty or span many lines, as one short line to quote in ours."""
    return " ".join(str(error).split())[:400] or type(error).__name__
