"""Has a chat template render sample tool calls, and cuts out the text that a model would have written for them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from pdserve.parsers.call_writer import Call
from pdserve.parsers.fixed_text import TAG, common_prefix, words
from pdserve.parsers.model_formats import REASONING_FORMATS
from pdserve.parsers.options import ToolSpec

# No template has these words, or alters them. The keys are in alphabetical order, since some templates sort them.
SAMPLE_PREFIX = "qz"
QUESTION, ANSWER, DESCRIPTION = "qzquestion", "qzanswer", "qzdescription"
SIMPLE_CALLS = (
    Call("qz_first", {"qza": "qzone", "qzb": 7301948, "qzc": "qztwo"}),
    Call("qz_second", {"qzd": "qzthree"}),
)
NESTED_CALLS = (Call("qz_first", {"qzb": -1.5, "qze": {"k": [True, None, "v"]}, "qzf": ["1", "w"], "qzg": False}),)
HARD_CALLS = (Call("qz_first", {"qza": "a \"b\" 'c' \\n <d> & é\n  e(f, g=h, i: j)] k", "qzc": "12"}),)
CALL_IDS = ("qzcallidA", "qzcallidB", "qzcallidC")  # Mistral's templates take no other length

# The schema lists only plain types, since some templates fail on any other.
_TYPES = {"qza": "string", "qzb": "number", "qzc": "string", "qzd": "string", "qzg": "boolean"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": name, "description": "A value."} for key, name in _TYPES.items()},
    "required": [],
}
TOOLS = tuple(ToolSpec(call.name, _PARAMETERS, strict=False) for call in SIMPLE_CALLS)
_SPECIAL_TOKENS = {f"{name}_token": f"<|{name}|>" for name in ("bos", "eos", "pad", "unk")}
_REASONING_MARKERS = {marker for known in REASONING_FORMATS.values() for marker in (known.begin, known.end)}
_EMPTY_REASONING = re.compile(rf"(?:\s|{'|'.join(map(re.escape, sorted(_REASONING_MARKERS)))})*")

Message = dict[str, Any]


@dataclass(frozen=True)
class CallStyle:
    """One way to hand calls to a template."""

    arguments_as_text: bool
    null_content: bool
    names_in_ids: bool  # as in `functions.name:0`. Kimi's templates write the id in place of the name.


class TemplateCalls:
    """One chat template, rendered as transformers does it."""

    def __init__(self, template: str) -> None:
        self._template = template
        # A template that fails on tools, or takes only content parts, is asked in the way that it can answer.
        for self._with_tools, self._as_parts in product((True, False), (False, True)):
            self.prompt = self._render([], add_generation_prompt=True)
            if QUESTION in self.prompt:
                break
        self.renders_chats = QUESTION in self.prompt
        self._generation_prompt = self.prompt.rpartition(QUESTION)[2]
        self.shows_tools = any(
            TOOLS[0].name in self._render([], system=system, add_generation_prompt=True) for system in (False, True)
        )
        answered = self._render([self._message("assistant", ANSWER)]).rpartition(QUESTION)[2]
        self._before_answer, _, self._after_answer = answered.partition(ANSWER)

    def styles(self) -> list[CallStyle]:
        """For arguments as an object and as text, the first style in which the template shows a call, if any."""
        styles = []
        for as_text in (False, True):
            candidates = (CallStyle(as_text, *flags) for flags in product((False, True), repeat=2))
            shown = (style for style in candidates if SIMPLE_CALLS[0].name in self.turn(SIMPLE_CALLS[:1], style))
            if style := next(shown, None):
                styles.append(style)
        return styles

    def turn(self, calls: Sequence[Call], style: CallStyle) -> str:
        """The calls as the template writes them, without the turn's header and end. Empty if it refuses them."""
        message = self._message("assistant", "")
        if style.null_content:
            message["content"] = None
        message["tool_calls"] = [_tool_call(number, call, style) for number, call in enumerate(calls)]
        text = self._render([message]).partition(QUESTION)[2]
        header = max(common_prefix(text, self._generation_prompt), common_prefix(text, self._before_answer), key=len)
        text = _EMPTY_REASONING.sub("", text.removeprefix(header), count=1)
        return self._without_end_of_turn(text).rstrip()

    def _without_end_of_turn(self, text: str) -> str:
        """Cuts at what also ends an answer. Some templates end a turn of calls with a token of its own instead."""
        end_tags = TAG.findall(self._after_answer)
        if not end_tags:
            return text.removesuffix(self._after_answer)
        last_argument = max((found.end() for found in re.finditer("qz[a-g]", text)), default=0)
        positions = [position for tag in end_tags if (position := text.find(tag, last_argument)) >= 0]
        if positions:
            return text[: min(positions)]
        last_word = "".join(words(text)[-1:])
        return text.rstrip().removesuffix(last_word) if last_word.startswith("<|") else text

    def _message(self, role: str, text: str) -> Message:
        return {"role": role, "content": [{"type": "text", "text": text}] if self._as_parts else text}

    def _render(self, answers: list[Message], *, system: bool = False, add_generation_prompt: bool = False) -> str:
        """The question and these messages, or an empty string if the template refuses them."""
        from transformers.utils.chat_template_utils import render_jinja_template

        messages = [self._message("system", "Be brief.")] if system else []
        messages += [self._message("user", QUESTION), *answers]
        functions = [{"name": tool.name, "description": DESCRIPTION, "parameters": tool.parameters} for tool in TOOLS]
        tools: Any = [{"type": "function", "function": function} for function in functions]
        options: dict[str, Any] = {"add_generation_prompt": add_generation_prompt, **_SPECIAL_TOKENS}
        try:
            rendered = render_jinja_template(
                [messages], tools if self._with_tools else None, chat_template=self._template, **options
            )
        except Exception:  # a template is a program, and refuses a conversation in any way it likes
            return ""
        return str(rendered[0][0])  # the prompts come first, and there is one


def _tool_call(number: int, call: Call, style: CallStyle) -> Message:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if style.arguments_as_text else call.arguments
    call_id = f"functions.{call.name}:{number}" if style.names_in_ids else CALL_IDS[number]
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
