"""What a request asks of the model's output: the tools that it may call, and the format of its answer."""

from dataclasses import dataclass
from typing import Any, Literal

from pdserve.grammars.frontend.formats import GrammarSpec


@dataclass(frozen=True)
class ToolSpec:
    """A function that the request offers to the model."""

    name: str
    parameters: dict[str, Any] | None  # a JSON schema
    strict: bool  # the arguments are held to that schema even under tool_choice "auto"


@dataclass(frozen=True)
class OutputOptions:
    """A request's tools and response format. A named tool_choice comes as "required", with only that tool."""

    tools: tuple[ToolSpec, ...] = ()
    tool_choice: Literal["none", "auto", "required"] = "none"
    parallel_tool_calls: bool = True
    response_format: GrammarSpec | None = None  # of the content, where the output makes no call

    @property
    def allows_free_text(self) -> bool:
        """Whether the output may be any text, with tool calls or without."""
        return self.tool_choice == "auto" and self.response_format is None

    @property
    def keeps_whitespace(self) -> bool:
        """Whether whitespace may be a part of the answer, as under a regex. None is then added before it or dropped."""
        return self.response_format is not None and self.response_format["type"] != "json_schema"
