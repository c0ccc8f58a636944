"""What a request wants of a reply, and the pieces that a reply is read into."""

from dataclasses import dataclass
from typing import Any, Literal

from pdserve.grammars.frontend.formats import GrammarSpec

StopCause = Literal["model", "stop rule", "limit"]  # what ended a text


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True)
class ContentDelta:
    text: str


@dataclass(frozen=True)
class ToolCallStart:
    """A call begins. Its arguments follow before any other call."""

    index: int
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    """The next part of a call's JSON."""

    index: int
    text: str


Delta = ReasoningDelta | ContentDelta | ToolCallStart | ArgumentsDelta


@dataclass(frozen=True)
class ToolSpec:
    name: str
    parameters: dict[str, Any] | None
    strict: bool


@dataclass(frozen=True)
class OutputOptions:
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: Literal["none", "auto", "required"] = "none"
    parallel_tool_calls: bool = True
    response_format: GrammarSpec | None = None  # of the content, where the reply makes no call

    @property
    def allows_free_text(self) -> bool:
        """The reply may be any text, with calls or without."""
        return self.tool_choice == "auto" and self.response_format is None

    @property
    def keeps_whitespace(self) -> bool:
        """Whitespace may be a part of the answer, so none is allowed before it and none is dropped."""
        return self.response_format is not None and self.response_format["type"] != "json_schema"
