"""`BlockHandler`: the base of the Messages and Responses routes, whose answer is a list of blocks.

A block is reasoning, text or one tool call: a *content block* to Anthropic, and an *output item* to OpenAI. A stream
opens each block, adds to it, and closes it before the next.
"""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pdserve.api.input.bodies import ChatBody, Json
from pdserve.api.input.chat import chat_input
from pdserve.api.input.generate_input import GenerateInput
from pdserve.api.output.assistant_turn import tool_call_id
from pdserve.api.output.choice import Choice
from pdserve.api.routes.base import RouteHandler
from pdserve.parsers.deltas import ArgumentsDelta, Delta, ReasoningDelta, ToolCallStart


@dataclass
class OutputBlock:
    """One block of an answer. The text of a call is its arguments."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    tool_name: str = ""
    call_id: str = ""
    parts: list[str] = field(default_factory=list)
    is_whole: bool = False  # another block has followed it

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockHandler(RouteHandler):
    """Folds the one choice of a chat into blocks. A subclass parses its body, and spells the events."""

    blocks: list[OutputBlock]

    def _accept(self, chat: ChatBody, max_tokens: int | None) -> list[GenerateInput]:
        """The input for a request that has been translated to a chat."""
        self.blocks = []
        self._has_begun = self.resumed is not None
        self._check_and_fill_in(chat)
        input = chat_input(chat, self.common, self.model, self.tokenizer)
        # Agents send one large limit to every model. So it is an upper bound here, and is cut to what fits.
        if max_tokens is not None and max_tokens <= (chat.min_tokens or 0):  # which leaves nothing to cut
            return [replace(input, max_tokens=max_tokens)]
        return [replace(input, default_max_tokens=max_tokens or input.default_max_tokens)]

    @abstractmethod
    def _first_events(self, choice: Choice) -> list[Json]:
        """The events that begin a stream."""

    @abstractmethod
    def _open_events(self, block: OutputBlock) -> list[Json]:
        """The events that open a block, which is still empty."""

    @abstractmethod
    def _delta_events(self, block: OutputBlock, text: str) -> list[Json]:
        """The events that add text to the open block."""

    @abstractmethod
    def _close_events(self, block: OutputBlock, choice: Choice) -> list[Json]:
        """The events that close a block."""

    @abstractmethod
    def _last_events(self, choice: Choice) -> list[Json]:
        """The events that end a stream."""

    @abstractmethod
    def _whole_answer(self, choice: Choice) -> Json:
        """The answer to a request that is not streamed, from `blocks`."""

    def stream_events(self, choice: Choice, choices: list[Choice]) -> list[Any]:
        events = [] if self._has_begun else self._first_events(choice)
        self._has_begun = True
        for block, is_new, text in self._add_unsent(choice):
            if is_new:
                if block.index:
                    events += self._close_events(self.blocks[block.index - 1], choice)
                events += self._open_events(block)
            if text:
                events += self._delta_events(block, text)
        return events

    def closing_events(self, choices: list[Choice]) -> list[Any]:
        (choice,) = choices
        events = self._close_events(self.blocks[-1], choice) if self.blocks else []
        return events + self._last_events(choice)

    def full_response(self, choices: list[Choice]) -> Any:
        (choice,) = choices
        self._add_unsent(choice)
        return self._whole_answer(choice)

    def _add_unsent(self, choice: Choice) -> list[tuple[OutputBlock, bool, str]]:
        """Adds a choice's unsent deltas to `blocks`. Returns each block that grew, whether it is new, and its gain."""
        num_old_blocks = len(self.blocks)
        gains: dict[int, list[str]] = {}  # by block
        for delta in choice.unsent_deltas:
            text = "" if isinstance(delta, ToolCallStart) else delta.text
            if text or isinstance(delta, ToolCallStart):
                block = self._block_for(delta, choice)
                block.parts.append(text)
                gains.setdefault(block.index, []).append(text)
        return [(self.blocks[index], index >= num_old_blocks, "".join(parts)) for index, parts in gains.items()]

    def _block_for(self, delta: Delta, choice: Choice) -> OutputBlock:
        """The open block if this delta continues it, and else a new one."""
        index = len(self.blocks)
        if isinstance(delta, ArgumentsDelta):
            return self.blocks[-1]
        if isinstance(delta, ToolCallStart):
            block = OutputBlock(index, "call", delta.name, tool_call_id(choice, delta, self.model))
        else:
            block = OutputBlock(index, "reasoning" if isinstance(delta, ReasoningDelta) else "text")
            if self.blocks and self.blocks[-1].kind == block.kind:
                return self.blocks[-1]
        if self.blocks:
            self.blocks[-1].is_whole = True
        self.blocks.append(block)
        return block

    def _timings(self, choice: Choice) -> Json:
        return choice.prompt.timings() | self._speculation_fields([choice])
