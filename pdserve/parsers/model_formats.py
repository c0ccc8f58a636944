"""How each family of models spells reasoning and calls. The readers and the grammars both follow these tables."""

import json
import re
from dataclasses import dataclass, replace
from enum import Enum, auto

HARMONY = "gpt-oss"  # a format of channels, which these tables cannot describe


class ReasoningState(Enum):
    """Where the prompt leaves reasoning."""

    OPEN = auto()
    MIDWAY = auto()  # open, and its first words are in the prompt
    CLOSED = auto()
    OPTIONAL = auto()  # the model may begin with it


@dataclass(frozen=True)
class ReasoningFormat:
    begin: str
    end: str
    always_reasons: bool = False  # the model reasons even where neither it nor the prompt writes `begin`
    answer_begin: tuple[str, ...] = ()  # some models put their answer between markers too
    answer_end: tuple[str, ...] = ()


@dataclass(frozen=True)
class ToolCallFormat:
    """The calls of a reply are written as: start first CALL tail (between CALL tail)* close."""

    start: str
    markers: tuple[str, ...] = ()
    arguments_key: str | None = None  # a CALL is a JSON object, with its arguments under this key,
    around_name: tuple[str, str] = ("", "")  # or else the name between these two, and then the arguments
    after_start: str = ""
    after_call: str = ""
    separator: str = ""
    end: str = ""
    space_after_start: bool = False  # some tokenizers put a space after `start`
    start_is_optional: bool = False  # a reply that begins with a call may leave `start` out
    markers_are_text: bool = False  # the markers are ordinary text to a client that reads calls for itself

    @property
    def triggers(self) -> tuple[str, ...]:
        """What begins a call in an answer. A textual `start` that words follow is only being mentioned."""
        return (
            tuple(self.start + after for after in ("\n", "{", " {", " \n")) if self.markers_are_text else (self.start,)
        )

    @property
    def triggers_in_reasoning(self) -> tuple[str, ...]:
        """Narrower, since models quote their format and sketch calls while they reason."""
        if not self.markers_are_text:
            return (self.start,) if self.markers else ()
        return self.start + self.after_start + self.before_name, self.start + self.before_name

    @property
    def before_name(self) -> str:
        return self.before_arguments("*").partition("*")[0]

    def before_arguments(self, name: str) -> str:
        """A CALL up to its arguments."""
        if self.arguments_key:
            return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
        return name.join(self.around_name)

    @property
    def after_arguments(self) -> str:
        """What follows the arguments."""
        return ("}" if self.arguments_key else "") + self.after_call


_THINK = ReasoningFormat("<think>", "</think>")
_MAY_THINK = "deepseek-v3 qwen3 glm45 kimi_k2 mimo nemotron_3 interns1"
_ALWAYS_THINK = "deepseek-r1 qwen3-thinking minimax step3 step3p5"
REASONING_FORMATS = {
    **dict.fromkeys(_MAY_THINK.split(), _THINK),
    **dict.fromkeys(_ALWAYS_THINK.split(), replace(_THINK, always_reasons=True)),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "apertus": ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    "apriel": ReasoningFormat(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", answer_end=("[END FINAL RESPONSE]",)
    ),
    "cohere": ReasoningFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        answer_begin=("<|START_RESPONSE|>", "<|START_TEXT|>"),
        answer_end=("<|END_RESPONSE|>", "<|END_TEXT|>"),
    ),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "granite": replace(_THINK, answer_begin=("<response>",), answer_end=("</response>",)),
    "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
}


def deepseek_marker(words: str) -> str:
    return "<\N{FULLWIDTH VERTICAL LINE}" + words.replace(" ", "▁") + "\N{FULLWIDTH VERTICAL LINE}>"


_CALLS, _END_CALLS = deepseek_marker("tool calls begin"), deepseek_marker("tool calls end")
_CALL, _SEP, _END_CALL = (
    deepseek_marker("tool call begin"),
    deepseek_marker("tool sep"),
    deepseek_marker("tool call end"),
)
_DEEPSEEK = ToolCallFormat(_CALLS, (_CALLS, _CALL, _SEP, _END_CALL, _END_CALLS), after_start=_CALL, end=_END_CALLS)
CALL_ID = "[CALL_ID]"
_MISTRAL = ToolCallFormat("[TOOL_CALLS]", ("[TOOL_CALLS]", CALL_ID, "[ARGS]"))

# A format's variants share their start and markers. All but the last are told apart by their `first`.
TOOL_CALL_FORMATS = {
    "hermes": (
        ToolCallFormat(
            "<tool_call>",
            ("<tool_call>", "</tool_call>"),
            arguments_key="arguments",
            after_start="\n",
            after_call="\n</tool_call>",
            separator="\n<tool_call>\n",
            markers_are_text=True,
        ),
    ),
    "llama3": (
        ToolCallFormat(
            "<|python_tag|>", ("<|python_tag|>",), arguments_key="parameters", separator="; ", start_is_optional=True
        ),
    ),
    "mistral": (
        replace(_MISTRAL, arguments_key="arguments", after_start="[", separator=", ", end="]", space_after_start=True),
        replace(_MISTRAL, around_name=("", "[ARGS]"), separator="[TOOL_CALLS]"),
    ),
    "deepseekv3": (
        replace(
            _DEEPSEEK,
            around_name=(f"function{_SEP}", "\n```json\n"),
            after_call=f"\n```{_END_CALL}",
            separator=f"\n{_CALL}",
        ),
    ),
    "deepseekv31": (replace(_DEEPSEEK, around_name=("", _SEP), after_call=_END_CALL, separator=_CALL),),
}
TOOL_CALL_ALIASES = {"qwen": "hermes", "qwen25": "hermes"}
PLAIN_CALLS = ToolCallFormat(
    "[", arguments_key="arguments", separator=", ", end="]"
)  # for a call that is forced on a model with no format


def tool_format_of(template: str) -> str | None:
    if "<|channel|>" in template:
        return HARMONY
    if not re.search(r"\btools\b", template):  # the model would never hear of them
        return None
    if _CALLS in template:
        return "deepseekv3" if "```json" in template else "deepseekv31"
    if _MISTRAL.start in template:
        return "mistral"
    if "<tool_call>" in template:  # other families put XML between the same tags
        return None if "<function=" in template or "<arg_key>" in template else "hermes"
    return "llama3" if "<|start_header_id|>ipython" in template else None


def reasoning_format_of(template: str) -> str | None:
    """Any of its markers tells a format. Some templates only open reasoning, and others only strip it."""
    if "<response></response>" in template and _THINK.end in template:
        return "granite"
    for name in ("qwen3", "mistral", "apertus", "apriel", "cohere", "gemma4", "kimi", "seed_oss"):
        if REASONING_FORMATS[name].begin in template or REASONING_FORMATS[name].end in template:
            return name
    return None


def joins_arguments(template: str) -> bool:
    """Whether it adds a call's arguments to a string as they are, which fails for an object."""
    joined = re.search(r"""[+~]\s*[\w.\[\]'"]+arguments\b""", template)
    return bool(joined) and not re.search(r"""arguments['"\]]*\s*(\|\s*tojson|is\s)""", template)
