"""How each family of models spells reasoning and calls. The readers and the grammars both follow these tables."""

import json
import re
from dataclasses import dataclass, replace
from enum import Enum, auto

HARMONY = "gpt-oss"  # a format of channels, which these tables cannot describe


class Opening(Enum):
    """Where the prompt leaves reasoning."""

    OPEN = auto()
    MIDWAY = auto()  # open, and its first words are in the prompt
    CLOSED = auto()
    OPTIONAL = auto()  # the model may begin with it


@dataclass(frozen=True)
class Thinking:
    begin: str
    end: str
    always: bool = False  # the model reasons even where neither it nor the prompt writes `begin`
    answer_begin: tuple[str, ...] = ()  # some models put their answer between markers too
    answer_end: tuple[str, ...] = ()


@dataclass(frozen=True)
class Calling:
    """The calls of a reply are written as: start first CALL tail (between CALL tail)* close."""

    start: str
    markers: tuple[str, ...] = ()
    key: str | None = None  # a CALL is a JSON object, with its arguments under this key,
    around_name: tuple[str, str] = ("", "")  # or else the name between these two, and then the arguments
    first: str = ""
    tail: str = ""
    between: str = ""
    close: str = ""
    padded: bool = False  # some tokenizers put a space after `start`
    bare: bool = False  # a reply that begins with a call may leave `start` out
    textual: bool = False  # the markers are ordinary text to a client that reads calls for itself

    @property
    def triggers(self) -> tuple[str, ...]:
        """What begins a call in an answer. A textual `start` that words follow is only being mentioned."""
        return tuple(self.start + after for after in ("\n", "{", " {", " \n")) if self.textual else (self.start,)

    @property
    def triggers_in_reasoning(self) -> tuple[str, ...]:
        """Narrower, since models quote their format and sketch calls while they reason."""
        if not self.textual:
            return (self.start,) if self.markers else ()
        return self.start + self.first + self.before_name, self.start + self.before_name

    @property
    def before_name(self) -> str:
        return self.head("*").partition("*")[0]

    def head(self, name: str) -> str:
        """A CALL up to its arguments."""
        if self.key:
            return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.key}": '
        return name.join(self.around_name)

    @property
    def foot(self) -> str:
        """What follows the arguments."""
        return ("}" if self.key else "") + self.tail


_THINK = Thinking("<think>", "</think>")
_MAY_THINK = "deepseek-v3 qwen3 glm45 kimi_k2 mimo nemotron_3 interns1"
_ALWAYS_THINK = "deepseek-r1 qwen3-thinking minimax step3 step3p5"
THINKING = {
    **dict.fromkeys(_MAY_THINK.split(), _THINK),
    **dict.fromkeys(_ALWAYS_THINK.split(), replace(_THINK, always=True)),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "apertus": Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
    "apriel": Thinking("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", answer_end=("[END FINAL RESPONSE]",)),
    "cohere": Thinking(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        answer_begin=("<|START_RESPONSE|>", "<|START_TEXT|>"),
        answer_end=("<|END_RESPONSE|>", "<|END_TEXT|>"),
    ),
    "gemma4": Thinking("<|channel>thought", "<channel|>"),
    "granite": replace(_THINK, answer_begin=("<response>",), answer_end=("</response>",)),
    "kimi": Thinking("◁think▷", "◁/think▷"),
    "seed_oss": Thinking("<seed:think>", "</seed:think>"),
}


def deepseek(words: str) -> str:
    return "<\N{FULLWIDTH VERTICAL LINE}" + words.replace(" ", "▁") + "\N{FULLWIDTH VERTICAL LINE}>"


_CALLS, _END_CALLS = deepseek("tool calls begin"), deepseek("tool calls end")
_CALL, _SEP, _END_CALL = deepseek("tool call begin"), deepseek("tool sep"), deepseek("tool call end")
_DEEPSEEK = Calling(_CALLS, (_CALLS, _CALL, _SEP, _END_CALL, _END_CALLS), first=_CALL, close=_END_CALLS)
CALL_ID = "[CALL_ID]"
_MISTRAL = Calling("[TOOL_CALLS]", ("[TOOL_CALLS]", CALL_ID, "[ARGS]"))

# A format's variants share their start and markers. All but the last are told apart by their `first`.
CALLING = {
    "hermes": (
        Calling(
            "<tool_call>",
            ("<tool_call>", "</tool_call>"),
            key="arguments",
            first="\n",
            tail="\n</tool_call>",
            between="\n<tool_call>\n",
            textual=True,
        ),
    ),
    "llama3": (Calling("<|python_tag|>", ("<|python_tag|>",), key="parameters", between="; ", bare=True),),
    "mistral": (
        replace(_MISTRAL, key="arguments", first="[", between=", ", close="]", padded=True),
        replace(_MISTRAL, around_name=("", "[ARGS]"), between="[TOOL_CALLS]"),
    ),
    "deepseekv3": (
        replace(
            _DEEPSEEK, around_name=(f"function{_SEP}", "\n```json\n"), tail=f"\n```{_END_CALL}", between=f"\n{_CALL}"
        ),
    ),
    "deepseekv31": (replace(_DEEPSEEK, around_name=("", _SEP), tail=_END_CALL, between=_CALL),),
}
ALIASES = {"qwen": "hermes", "qwen25": "hermes"}
PLAIN = Calling("[", key="arguments", between=", ", close="]")  # for a call that is forced on a model with no format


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
        if THINKING[name].begin in template or THINKING[name].end in template:
            return name
    return None


def joins_arguments(template: str) -> bool:
    """Whether it adds a call's arguments to a string as they are, which fails for an object."""
    joined = re.search(r"""[+~]\s*[\w.\[\]'"]+arguments\b""", template)
    return bool(joined) and not re.search(r"""arguments['"\]]*\s*(\|\s*tojson|is\s)""", template)
