"""Tells from a prompt whether the reply begins inside reasoning. A marker in a user's words opens nothing."""

from dataclasses import dataclass

from pdserve.replies.dialects import Opening, Thinking, deepseek


@dataclass(frozen=True)
class PromptEnd:
    """The last part of a prompt, and what the request says about it."""

    text: str
    is_chat: bool = True  # a chat template wrote it, and not the client
    continued: str = ""  # the assistant's words at its end, under `continue_final_message`
    thinking: bool | None = None  # the request's own switch


def find_opening(prompt: PromptEnd, thinking: Thinking) -> Opening:
    return _in_chat(prompt, thinking) if prompt.is_chat else _in_plain_prompt(prompt, thinking)


def _in_chat(prompt: PromptEnd, thinking: Thinking) -> Opening:
    """A template puts its marker last, or right before the words that are continued."""
    words = prompt.continued.strip()
    text = prompt.text.rstrip()
    if thinking.end in words:
        return Opening.CLOSED
    lead = text.removesuffix(words).rstrip()
    if lead.endswith(thinking.begin) or words.startswith(thinking.begin):
        return Opening.OPEN
    if lead.endswith(thinking.end):
        return Opening.CLOSED
    after_tools = text.endswith(deepseek("tool outputs end"))  # where R1 answers at once
    if thinking.always and prompt.thinking is not False and not after_tools:
        return Opening.OPEN
    return Opening.CLOSED if words else Opening.OPTIONAL


def _in_plain_prompt(prompt: PromptEnd, thinking: Thinking) -> Opening:
    """The marker counts at the very end. Before other words, it must start a line or a turn that has not ended."""
    before, marker, after = prompt.text.rpartition(thinking.begin)
    if marker and thinking.end not in after:
        starts_turn = not before or before.endswith(("\n", ">", "]"))
        turn_has_ended = any(sign in after for sign in ("<|", "<\N{FULLWIDTH VERTICAL LINE}", "[/"))
        if not after.strip() or (starts_turn and not turn_has_ended):
            return Opening.OPEN
    if prompt.text.rstrip().endswith(thinking.end):
        return Opening.CLOSED
    return Opening.OPEN if prompt.thinking else Opening.OPTIONAL
