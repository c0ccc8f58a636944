"""How each family of models marks reasoning and tool calls. The parser and the grammar both follow these tables.

Their keys are the values of --reasoning-parser and --tool-call-parser.
"""

import json
import re
from dataclasses import dataclass, replace
from enum import Enum, auto

HARMONY = "gpt-oss"  # a format of channels, which these tables cannot describe


class ReasoningState(Enum):
    """Whether the output begins inside reasoning, as the end of the prompt decides."""

    OPEN = auto()  # it begins with the reasoning's first word
    MIDWAY = auto()  # open, and its first words are in the prompt
    CLOSED = auto()  # it is all answer
    OPTIONAL = auto()  # the model may open reasoning for itself


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning, such as <think> and </think>."""

    begin: str
    end: str
    always_reasons: bool = False  # even where neither the model nor the prompt writes `begin`
    answer_begin: tuple[str, ...] = ()  # some models put their answer between markers too
    answer_end: tuple[str, ...] = ()


@dataclass(frozen=True)
class ToolCallFormat:
    """How a model writes tool calls: `start after_start CALL after_call (separator CALL after_call)* end`.

    With an `arguments_key`, a CALL is a JSON object that has a name, and its arguments under that key. Otherwise it is
    the name between the two strings of `around_name`, and then the arguments.
    """

    start: str
    markers: tuple[str, ...] = ()  # all that may be special tokens
    arguments_key: str | None = None
    around_name: tuple[str, str] = ("", "")
    after_start: str = ""
    after_call: str = ""
    separator: str = ""
    end: str = ""
    space_after_start: bool = False  # some tokenizers put one there
    start_is_optional: bool = False  # where the output begins with a call
    markers_are_text: bool = False  # they are ordinary text to a client that parses calls for itself

    @property
    def triggers(self) -> tuple[str, ...]:
        """The texts that begin a call in an answer. A textual `start` that words follow is only being mentioned."""
        if self.markers_are_text:
            return tuple(self.start + after for after in ("\n", "{", " {", " \n"))
        return (self.start,)

    @property
    def triggers_in_reasoning(self) -> tuple[str, ...]:
        """The texts that begin a call in reasoning. They are narrower, since models quote their format there."""
        if not self.markers_are_text:
            return (self.start,) if self.markers else ()
        return self.start + self.after_start + self.before_name, self.start + self.before_name

    @property
    def before_name(self) -> str:
        """A CALL up to its name."""
        return self.before_arguments("*").partition("*")[0]

    def before_arguments(self, name: str) -> str:
        """A CALL of this tool, up to its arguments."""
        if self.arguments_key:
            return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
        return name.join(self.around_name)

    @property
    def after_arguments(self) -> str:
        """The rest of a CALL, and `after_call`."""
        return ("}" if self.arguments_key else "") + self.after_call


_THINK = ReasoningFormat("<think>", "</think>")
_MAY_THINK = ("deepseek-v3", "qwen3", "glm45", "kimi_k2", "mimo", "nemotron_3", "interns1")
_ALWAYS_THINK = ("deepseek-r1", "qwen3-thinking", "minimax", "step3", "step3p5")

REASONING_FORMATS = {
    **dict.fromkeys(_MAY_THINK, _THINK),
    **dict.fromkeys(_ALWAYS_THINK, replace(_THINK, always_reasons=True)),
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
    """One of DeepSeek's special tokens, whose bars and spaces are not the ASCII ones."""
    return "<\N{FULLWIDTH VERTICAL LINE}" + words.replace(" ", "▁") + "\N{FULLWIDTH VERTICAL LINE}>"


_CALLS_BEGIN = deepseek_marker("tool calls begin")
_CALLS_END = deepseek_marker("tool calls end")
_CALL_BEGIN = deepseek_marker("tool call begin")
_CALL_END = deepseek_marker("tool call end")
_SEP = deepseek_marker("tool sep")
_DEEPSEEK = ToolCallFormat(
    _CALLS_BEGIN, (_CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END), after_start=_CALL_BEGIN, end=_CALLS_END
)
CALL_ID = "[CALL_ID]"  # Mistral's models may write an id of their own after it
_MISTRAL = ToolCallFormat("[TOOL_CALLS]", ("[TOOL_CALLS]", CALL_ID, "[ARGS]"))

# A format's variants share their start and markers. All but the last are told apart by their `after_start`.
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
            after_call=f"\n```{_CALL_END}",
            separator=f"\n{_CALL_BEGIN}",
        ),
    ),
    "deepseekv31": (replace(_DEEPSEEK, around_name=("", _SEP), after_call=_CALL_END, separator=_CALL_BEGIN),),
}
TOOL_CALL_ALIASES = {"qwen": "hermes", "qwen25": "hermes"}

PLAIN_CALLS = ToolCallFormat("[", arguments_key="arguments", separator=", ", end="]")
"""A JSON array, for a call that is forced on a model with no format."""


def tool_format_of(template: str) -> str | None:
    """The name of the tool-call format that a chat template writes, if it is one that we parse."""
    if "<|channel|>" in template:
        return HARMONY
    if not re.search(r"\btools\b", template):  # the model would never hear of them
        return None
    if _CALLS_BEGIN in template:
        return "deepseekv3" if "```json" in template else "deepseekv31"
    if _MISTRAL.start in template:
        return "mistral"
    if "<tool_call>" in template:  # other families put XML between the same tags
        return None if "<function=" in template or "<arg_key>" in template else "hermes"
    return "llama3" if "<|start_header_id|>ipython" in template else None


def reasoning_format_of(template: str) -> str | None:
    """The name of a chat template's reasoning format. Either marker counts, as some only open it or only strip it."""
    if "<response></response>" in template and _THINK.end in template:
        return "granite"
    for name in ("qwen3", "mistral", "apertus", "apriel", "cohere", "gemma4", "kimi", "seed_oss"):
        if REASONING_FORMATS[name].begin in template or REASONING_FORMATS[name].end in template:
            return name
    return None


def joins_arguments(template: str) -> bool:
    """Whether a chat template adds a call's arguments to a string as they are, which fails for an object."""
    joined = re.search(r"""[+~]\s*[\w.\[\]'"]+arguments\b""", template)
    converted = re.search(r"""arguments['"\]]*\s*(\|\s*tojson|is\s)""", template)
    return bool(joined) and not converted
