"""What a request wants of a reply, and the pieces that a reply is read into."""

from dataclasses import dataclass
from typing import Any, Literal

from pdserve.grammars.formats import Format

Ending = Literal["model", "stop rule", "limit"]  # what ended a text


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Call:
    """A call begins. Its arguments follow before any other call."""

    index: int
    name: str


@dataclass(frozen=True)
class Arguments:
    """The next part of a call's JSON."""

    index: int
    text: str


Piece = Reasoning | Content | Call | Arguments


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None
    strict: bool


@dataclass(frozen=True)
class Wanted:
    tools: tuple[Tool, ...] = ()
    choice: Literal["none", "auto", "required"] = "none"
    parallel: bool = True
    answer: Format | None = None  # of the content, where the reply makes no call

    @property
    def is_free(self) -> bool:
        """The reply may be any text, with calls or without."""
        return self.choice == "auto" and self.answer is None

    @property
    def exact(self) -> bool:
        """Whitespace may be a part of the answer, so none is allowed before it and none is dropped."""
        return self.answer is not None and self.answer["type"] != "json_schema"
