"""What a parser splits a model's output into. Each delta becomes a part of a streamed chunk, or of the message."""

from dataclasses import dataclass
from typing import Literal

StopCause = Literal["model", "stop rule", "limit"]
"""What ended a text: the model's end-of-text token, a stop string, regex or token, or a limit on its length."""


@dataclass(frozen=True)
class ReasoningDelta:
    """The next part of the reasoning."""

    text: str


@dataclass(frozen=True)
class ContentDelta:
    """The next part of the answer's text."""

    text: str


@dataclass(frozen=True)
class ToolCallStart:
    """A tool call begins. Its arguments follow before any other call."""

    index: int
    name: str
    id: str | None = None  # the id or number that the model wrote, in formats whose templates print it again


@dataclass(frozen=True)
class ArgumentsDelta:
    """The next part of a tool call's JSON."""

    index: int
    text: str


Delta = ReasoningDelta | ContentDelta | ToolCallStart | ArgumentsDelta
