"""Hides from the template the markers of reasoning that an earlier answer only quotes.

Many templates cut an answer at `</think>`, even in `text.split("</think>")` or in a file that a call wrote. So such
markers are replaced by stand-ins for the render, and put back into the prompt.
"""

import re
from dataclasses import replace

from pdserve.api.input.chat_template.conversation import ChatTurn, PastToolCall, read_call

MARKERS = ("<think>", "</think>", "<|channel>", "<channel|>")
STAND_INS = {marker: f"quoted85916027403716{number}" for number, marker in enumerate(MARKERS)}
MARKER = re.compile("|".join(map(re.escape, MARKERS)))
QUOTED_MARKER = re.compile(f"(?<=[\"'`])(?:{MARKER.pattern})(?=[\"'`])")


def hide_markers(turn: ChatTurn) -> ChatTurn:
    """An assistant's turn with stand-ins for the markers that are between quotes, or in a call's arguments."""
    if turn.role != "assistant":
        return turn
    return replace(
        turn,
        parts=tuple(QUOTED_MARKER.sub(_stand_in, part) for part in turn.parts),
        calls=tuple(map(_hide_in_arguments, turn.calls)),
    )


def show_markers(prompt: str) -> str:
    for marker, stand_in in STAND_INS.items():
        prompt = prompt.replace(stand_in, marker)
    return prompt


def _hide_in_arguments(call: PastToolCall) -> PastToolCall:
    arguments, count = MARKER.subn(_stand_in, call.arguments_text)
    return read_call(call.id, call.name, arguments) if count else call


def _stand_in(marker: re.Match[str]) -> str:
    return STAND_INS[marker[0]]
