"""The formats in which chat templates take messages, and rendering a conversation in one of them."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from pdserve.api.input.chat_template.conversation import ChatTurn, Conversation, Json, PastToolCall, paragraphs
from pdserve.api.input.tokenizer import Tokenizer

OTHER_ROLE = "other"  # stands for any role that OpenAI's API does not have


class ContentFormat(Enum):
    """How a template takes the content of a message."""

    STRING = auto()
    PARTS = auto()
    ONE_PART = auto()  # a list, of which the template reads only the first entry


class ReasoningPlacement(Enum):
    """Where a template looks for the reasoning of an earlier turn. The first five are keys of the message."""

    REASONING_CONTENT = "reasoning_content"
    THINKING = "thinking"
    REASONING = "reasoning"
    TOOL_PLAN = "tool_plan"
    THOUGHT = "thought"
    PART = "a thinking part"
    INLINE = "between <think> and </think> in the content"


class CallIds(Enum):
    """The ids that a template needs for tool calls."""

    ANY = auto()
    SHORT = auto()  # Mistral's: nine letters and digits
    NAMED = auto()  # Kimi's: `functions.NAME:NUMBER`, since the prompt has the tool's name nowhere else


@dataclass(frozen=True)
class TemplateRules:
    """What a template demands of a conversation. `rules.py` makes a conversation keep them."""

    no_system: bool = False
    no_later_system: bool = False
    no_results: bool = False  # it refuses the role "tool"
    no_empty_answer: bool = False
    needs_question: bool = False
    roles_alternate: bool = False
    one_call_a_turn: bool = False
    results_have_names: bool = False
    call_ids: CallIds = CallIds.ANY


@dataclass(frozen=True)
class TemplateFormat:
    """What one template wants, and what it can show. `probes.py` finds that out."""

    content: dict[str, ContentFormat] = field(default_factory=dict)  # for each role that the template shows
    arguments_as_text: bool = False
    null_beside_calls: bool = False  # the content of a turn that has only calls is None, not ""
    reasoning: ReasoningPlacement = ReasoningPlacement.REASONING_CONTENT
    text_joins_reasoning: bool = False  # beside calls, the template takes text or reasoning but not both
    shows_system: bool = True  # a first system message, whatever follows it
    shows_calls: bool = True
    shows_second_call: bool = True
    text_precedes_calls: bool = False  # it shows text and calls in consecutive turns, but not in one
    system_goes_last: bool = False  # it writes the system message into the last question
    question_changes_history: bool = False  # a new question changes earlier turns, as by stripping their reasoning
    rules: TemplateRules = TemplateRules()


def render(tokenizer: Tokenizer, format: TemplateFormat, conversation: Conversation) -> str:
    """Applies the chat template once, to the conversation as it is."""
    return tokenizer.render_chat(
        [_message(turn, format) for turn in conversation.turns],
        conversation.variables,
        tools=[tool.as_json() for tool in conversation.tools] or None,
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
    )


def inline_reasoning(turn: ChatTurn) -> ChatTurn:
    """The turn with its reasoning at the start of its text, where a model writes it."""
    if not turn.reasoning:
        return turn
    # Templates count on one block, so it joins any that the text has already.
    rest = turn.text.removeprefix("<think>") if "</think>" in turn.text else "</think>" + turn.text
    return replace(turn.with_text(f"<think>\n{turn.reasoning}\n{rest}"), reasoning="")


def _message(turn: ChatTurn, format: TemplateFormat) -> Json:
    """A turn as the dict that the template gets."""
    if format.text_joins_reasoning and turn.calls and turn.reasoning:
        turn = replace(turn, parts=(), reasoning=paragraphs([turn.reasoning, turn.text]))
    optional = {
        "name": turn.name,
        format.reasoning.value: None if format.reasoning is ReasoningPlacement.PART else turn.reasoning,
        "tool_call_id": turn.tool_call_id,
        "tool_calls": [_call(call, format) for call in turn.calls],
    }
    present = {key: value for key, value in optional.items() if value}
    if (
        turn.role == "assistant"
        and format.reasoning is ReasoningPlacement.REASONING_CONTENT
        and _mentions_end_of_reasoning(turn)
    ):
        present.setdefault("reasoning_content", "")  # without it, templates take all before the marker for reasoning
    return {"role": turn.role, "content": _content(turn, format), **present}


def _mentions_end_of_reasoning(turn: ChatTurn) -> bool:
    """Whether `</think>` is only quoted. Real reasoning starts with its marker, or ends at the end of a line."""
    text = turn.text
    return "</think>" in text and "</think>\n" not in text and not text.lstrip().startswith("<think>")


def _content(turn: ChatTurn, format: TemplateFormat) -> str | list[Json] | None:
    if turn.reasoning and format.reasoning is ReasoningPlacement.PART:
        return [{"type": "thinking", "thinking": turn.reasoning}, {"type": "text", "text": turn.text}]
    if turn.calls and format.null_beside_calls and not turn.text:
        return None
    content = (
        format.content.get(turn.role)
        or format.content.get(OTHER_ROLE)
        or format.content.get("user", ContentFormat.STRING)
    )
    if content is ContentFormat.STRING:
        return turn.text
    parts = turn.parts if content is ContentFormat.PARTS and turn.parts else (turn.text,)
    return [{"type": "text", "text": part} for part in parts]


def _call(call: PastToolCall, format: TemplateFormat) -> Json:
    arguments = call.arguments_text if format.arguments_as_text else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
