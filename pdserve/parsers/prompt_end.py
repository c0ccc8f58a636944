"""Tells from a prompt whether the output begins inside reasoning. A marker in a user's words opens nothing."""

import re
from dataclasses import dataclass

from pdserve.parsers.model_formats import ReasoningFormat, ReasoningState, deepseek_marker

ASSISTANT_HEADER = re.compile(r"(?i)(assistant|\]ai|>model|\[/INST)\W{0,6}\Z")
TURN_BOUNDARY = re.compile(r"<\||<\N{FULLWIDTH VERTICAL LINE}|\[/INST\]|eos>|<SPECIAL_|\[e~\[|<turn\|>")


@dataclass(frozen=True)
class PromptEnd:
    """The last part of a prompt, and what the request says about it."""

    text: str
    is_chat: bool = True  # a chat template wrote it, and not the client
    continued: str = ""  # the assistant's words at its end, under `continue_final_message`
    thinking: bool | None = None  # True if the request requires reasoning, and False if it switches it off


def find_reasoning_state(prompt: PromptEnd, reasoning: ReasoningFormat) -> ReasoningState:
    """The state in which this prompt leaves a model that reasons between these markers."""
    return _after_chat(prompt, reasoning) if prompt.is_chat else _after_plain_prompt(prompt, reasoning)


def _after_chat(prompt: PromptEnd, reasoning: ReasoningFormat) -> ReasoningState:
    """A chat template puts its marker last, or right before the words that are continued."""
    continued = prompt.continued.strip()
    text = prompt.text.rstrip()
    if reasoning.end in continued:
        return ReasoningState.CLOSED
    from_template = text.removesuffix(continued).rstrip()
    if from_template.endswith(reasoning.begin) or continued.startswith(reasoning.begin):
        return ReasoningState.MIDWAY if continued.removeprefix(reasoning.begin) else ReasoningState.OPEN
    if from_template.endswith(reasoning.end) or continued:
        return ReasoningState.CLOSED
    after_tools = text.endswith(deepseek_marker("tool outputs end"))  # where R1 answers at once
    if prompt.thinking or (reasoning.always_reasons and prompt.thinking is None and not after_tools):
        return ReasoningState.OPEN
    return ReasoningState.OPTIONAL


def _after_plain_prompt(prompt: PromptEnd, reasoning: ReasoningFormat) -> ReasoningState:
    """A client's marker counts at the very end. Before other words, it must start the assistant's last turn."""
    before, marker, after = prompt.text.rpartition(reasoning.begin)
    if marker and reasoning.end not in after:
        if not after.strip():
            return ReasoningState.OPEN
        if ASSISTANT_HEADER.search(before[-32:]) and not TURN_BOUNDARY.search(after):
            return ReasoningState.MIDWAY
    if prompt.text.rstrip().endswith(reasoning.end):
        return ReasoningState.CLOSED
    return ReasoningState.OPEN if prompt.thinking else ReasoningState.OPTIONAL
