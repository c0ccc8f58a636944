"""The two kinds of error that users see: a process that cannot start, and a request that fails."""

from typing import Annotated

import msgspec


class StartupError(Exception):
    """Ends the command with this one line, which names the cause and the way out."""


class Failure(msgspec.Struct, frozen=True):
    """Why a request ended early, with the HTTP status that its client gets."""

    status: Annotated[int, msgspec.Meta(ge=400, le=599)]
    message: str


ABORTED = Failure(499, "the request was aborted")
"""By /abort_request. Its client gets what there is so far, and no error."""


PREFILLED_LOCALLY = Failure(410, "the decode worker computes this prompt itself")
"""Ends a prefill leg, with no error."""


class RequestError(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.failure = Failure(status, message)


def one_line(error: BaseException) -> str:
    """A library's message, which may be empty or span many lines, as a part of ours."""
    return " ".join(str(error).split())[:400] or type(error).__name__
