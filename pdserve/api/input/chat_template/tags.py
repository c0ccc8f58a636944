"""Finds what a template leaves out of a prompt.

Searching the prompt for the client's text would not do: templates trim, escape and edit text, and a short message
can occur in the prompt by chance. So a copy of the conversation is rendered, in which each text, call and tool
carries a numbered tag. Tags are all digits, which no escaping or change of case alters.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal

from pdserve.api.input.chat_template.conversation import ChatTurn, Conversation, PastToolCall, TemplateTool, json_text

TAG_PREFIX = "9480271635104"  # its first digit does not recur, so digits in front of a tag cannot shift a match
TAG = re.compile(TAG_PREFIX + "[0-9]{7}")


@dataclass(frozen=True)
class TagSource:
    """What a tag stands for: the text or a call of `messages[index]`, or `tools[index]`."""

    kind: Literal["text", "call", "tool"]
    index: int


class TaggedConversation:
    """A conversation's copy with a tag in each text, call and tool. Render `tagged`, and give `missing` the prompt."""

    def __init__(self, conversation: Conversation) -> None:
        self._sources: dict[str, TagSource] = {}
        # transformers itself checks that the text of a continued message is in the prompt.
        continued = conversation.turns[-1] if conversation.continue_final_message else None
        turns = [self._tag_turn(turn, with_text=turn is not continued) for turn in conversation.turns]
        tools = [self._tag_tool(index, tool) for index, tool in enumerate(conversation.tools)]
        self.tagged = replace(conversation, turns=turns, tools=tools)

    def missing(self, prompt: str) -> list[TagSource]:
        """The parts of the conversation whose tags are not in this prompt."""
        found = {match[0] for match in TAG.finditer(prompt) if match[0] in self._sources}
        return [source for tag, source in self._sources.items() if tag not in found]

    def _new_tag(self, source: TagSource) -> str:
        tag = f"{TAG_PREFIX}{len(self._sources):07}"
        self._sources[tag] = source
        return tag

    def _tag_turn(self, turn: ChatTurn, with_text: bool) -> ChatTurn:
        parts = self._tag_text(turn) if with_text else turn.parts
        calls = tuple(self._tag_call(turn, call) for call in turn.calls)
        return replace(turn, parts=parts, calls=calls)

    def _tag_text(self, turn: ChatTurn) -> tuple[str, ...]:
        if not turn.text.strip() and turn.role != "tool":  # that a tool returned nothing is a result too
            return turn.parts
        tag = self._new_tag(TagSource("text", turn.index))
        parts = list(turn.parts) or [""]
        parts[-1] += tag
        if turn.role == "assistant":
            # Templates cut off reasoning that was never closed, and the tag with it. So the answer's start counts too.
            parts[0] = tag + parts[0]
            parts = [f"</think>{tag}".join(part.rsplit("</think>", 1)) for part in parts]
        return tuple(parts)

    def _tag_call(self, turn: ChatTurn, call: PastToolCall) -> PastToolCall:
        tag = self._new_tag(TagSource("call", turn.index))
        if not call.arguments:
            return replace(call, name=call.name + tag)
        # One at each end, since a template that strips reasoning may cut a call at a marker in its arguments.
        arguments = {"first_tag": tag} | call.arguments | {"last_tag": self._new_tag(TagSource("call", turn.index))}
        return replace(call, arguments=arguments, arguments_text=json_text(arguments))

    def _tag_tool(self, index: int, tool: TemplateTool) -> TemplateTool:
        tag = self._new_tag(TagSource("tool", index))
        if not tool.description:
            return replace(tool, name=tool.name + tag)
        return replace(tool, description=tool.description + tag)
