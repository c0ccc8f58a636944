"""How each family of models marks reasoning and tool calls. The parser and the grammar both follow these tables.

Their keys are the values of --reasoning-parser and --tool-call-parser.
"""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

from pdserve.parsers.call_format import ID, KeyValues, ToolCallFormat, ValueSyntax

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

_HERMES = ToolCallFormat(
    "<tool_call>",
    ("<tool_call>", "</tool_call>"),
    arguments_key="arguments",
    after_start="\n",
    after_call="\n</tool_call>",
    separator="\n<tool_call>\n",
    markers_are_text=True,
)
_QWEN3_CODER = replace(
    _HERMES,
    markers=(*_HERMES.markers, "<function=", "</function>", "<parameter=", "</parameter>"),
    arguments_key=None,
    around_name=("<function=", ">\n"),
    key_values=KeyValues("<parameter=", ">\n", "\n</parameter>\n", python_literals=True),
    after_call="</function>\n</tool_call>",
)
_INLINE_PARAMETERS = KeyValues("<parameter=", ">", "</parameter>\n", python_literals=True)
_GLM = ToolCallFormat(
    "<tool_call>",
    (*_HERMES.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    key_values=KeyValues("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    after_call="</tool_call>",
    separator="<tool_call>",
    markers_are_text=True,
)
_KEYWORDS = KeyValues("", "=", separator=", ", syntax=ValueSyntax.PYTHON)
_PYTHONIC = ToolCallFormat(
    "[", around_name=("", "("), key_values=_KEYWORDS, after_call=")", separator=", ", end="]", start_is_common=True
)
_LFM2 = replace(
    _PYTHONIC,
    start="<|tool_call_start|>",
    markers=("<|tool_call_start|>", "<|tool_call_end|>"),
    after_start="[",
    end="]<|tool_call_end|>",
    start_is_common=False,
)


def _json_array(start: str, end: str = "") -> ToolCallFormat:
    """A JSON array of calls between two markers."""
    markers = (start, end) if end else (start,)
    return ToolCallFormat(start, markers, arguments_key="arguments", after_start="[", separator=", ", end="]" + end)


def _invoke_tags(block: str, prefix: str = "", *, marks_strings: bool = False) -> ToolCallFormat:
    """An XML element `block`, with an `invoke` for each call and a `parameter` for each argument."""
    key_values = KeyValues(f'<{prefix}parameter name="', '">', f"</{prefix}parameter>\n")
    if marks_strings:
        key_values = replace(key_values, after_key='" string="false">', after_string_key='" string="true">')
    start, end = f"<{prefix}{block}>", f"</{prefix}{block}>"
    return ToolCallFormat(
        start,
        (start, end, f"</{prefix}invoke>", f"</{prefix}parameter>"),
        around_name=(f'<{prefix}invoke name="', '">\n'),
        key_values=key_values,
        after_start="\n",
        after_call=f"</{prefix}invoke>\n",
        end=end,
    )


def _gigachat(start: str, *markers: str) -> ToolCallFormat:
    return ToolCallFormat(start, markers, arguments_key="arguments", separator=start)


_DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"

# Of a format's variants, a model gets the one that its chat template writes, or else the first.
TOOL_CALL_FORMATS: dict[str, tuple[ToolCallFormat, ...]] = {
    # A JSON object with the name and the arguments
    "hermes": (_HERMES, replace(_HERMES, separator="<tool_call>\n")),
    "llama3": (
        ToolCallFormat(
            "<|python_tag|>", ("<|python_tag|>",), arguments_key="parameters", separator="; ", start_is_optional=True
        ),
    ),
    "mistral": (
        replace(
            _MISTRAL,
            arguments_key="arguments",
            after_start="[",
            separator=", ",
            end="]",
            space_after_start=True,
            last_id_key="id",
            id_pattern="[a-zA-Z0-9]{9}",
        ),
        replace(
            _MISTRAL,
            around_name=("", f"{CALL_ID}{ID}[ARGS]"),
            separator="[TOOL_CALLS]",
            id_pattern="[a-zA-Z0-9]{9}",
            history_id="{id}",
        ),
        replace(_MISTRAL, around_name=("", "[ARGS]"), separator="[TOOL_CALLS]"),
    ),
    "apriel": (_json_array("<tool_calls>", "</tool_calls>"),),
    "granite": (_json_array("<|tool_call|>"),),
    "nemotron": (_json_array("<TOOLCALL>", "</TOOLCALL>"),),
    "firefunction": (replace(_json_array("functools"), markers=(), start_is_common=True),),
    "cohere": (
        replace(
            _json_array("<|START_ACTION|>", "<|END_ACTION|>"),
            arguments_key="parameters",
            name_key="tool_name",
            id_key="tool_call_id",
            after_start="[\n    ",
            separator=",\n    ",
            end="\n]<|END_ACTION|>",
        ),
    ),
    "command-r": (
        ToolCallFormat(
            "Action:",
            arguments_key="parameters",
            name_key="tool_name",
            line_breaks=("\n        ", "\n    "),
            after_start="\n```json\n[\n    ",
            separator=",\n    ",
            end="\n]```",
            start_is_common=True,
        ),
    ),
    "gigachat3": (
        _gigachat("<|function_call|>", "<|function_call|>"),
        _gigachat("<|message_sep|>\n\nfunction call<|role_sep|>\n", "<|message_sep|>\n\n", "<|role_sep|>\n"),
    ),
    # The name, and then a JSON object
    "deepseekv3": (
        replace(
            _DEEPSEEK,
            around_name=(f"function{_SEP}", "\n```json\n"),
            after_call=f"\n```{_CALL_END}",
            separator=f"\n{_CALL_BEGIN}",
        ),
    ),
    "deepseekv31": (replace(_DEEPSEEK, around_name=("", _SEP), after_call=_CALL_END, separator=_CALL_BEGIN),),
    "kimi_k2": (
        ToolCallFormat(
            "<|tool_calls_section_begin|>",
            (
                "<|tool_calls_section_begin|>",
                "<|tool_call_begin|>",
                "<|tool_call_argument_begin|>",
                "<|tool_call_end|>",
                "<|tool_calls_section_end|>",
            ),
            around_name=("<|tool_call_begin|>functions.", f":{ID}<|tool_call_argument_begin|>"),
            after_call="<|tool_call_end|>",
            end="<|tool_calls_section_end|>",
            history_id="functions.{name}:{id}",
        ),
    ),
    "apertus": (
        replace(
            _json_array("<|tools_prefix|>", "<|tools_suffix|>"),
            arguments_key=None,
            around_name=('{"', '": '),
            after_call="}",
        ),
    ),
    "functionary-v3.1": (
        ToolCallFormat(
            "<function=", around_name=("", ">"), after_call="</function>", separator="<function=", start_is_common=True
        ),
    ),
    "functionary-v3.2": (
        ToolCallFormat(">>>", around_name=("", "\n"), separator=">>>", start_is_common=True, before_text="all\n"),
    ),
    # XML
    "qwen3_coder": (_QWEN3_CODER, replace(_QWEN3_CODER, key_values=_INLINE_PARAMETERS)),
    "step3p5": (replace(_QWEN3_CODER, separator="<tool_call>\n"),),
    "seed_oss": (
        replace(
            _QWEN3_CODER,
            start="<seed:tool_call>",
            markers=("<seed:tool_call>", "</seed:tool_call>"),
            key_values=replace(_INLINE_PARAMETERS, python_containers=True),
            after_call="</function>\n</seed:tool_call>",
            separator="\n<seed:tool_call>\n",
        ),
    ),
    "minimax-m2": (_invoke_tags("minimax:tool_call"),),
    "deepseekv32": (_invoke_tags("function_calls", _DSML, marks_strings=True),),
    "deepseekv4": (_invoke_tags("tool_calls", _DSML, marks_strings=True),),
    # Keys and values
    "glm45": (
        replace(
            _GLM,
            around_name=("", "\n"),
            key_values=KeyValues("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
            separator="\n<tool_call>",
        ),
    ),
    "glm47": (_GLM,),
    "gemma4": (
        ToolCallFormat(
            "<|tool_call>",
            ("<|tool_call>", "<tool_call|>", '<|"|>'),
            around_name=("call:", "{"),
            key_values=KeyValues("", ":", separator=",", syntax=ValueSyntax.QUOTED, quote='<|"|>', sorts_keys=True),
            after_call="}<tool_call|>",
            separator="<|tool_call>",
        ),
    ),
    # Python
    "pythonic": (_PYTHONIC, replace(_PYTHONIC, key_values=replace(_KEYWORDS, quote='"'))),
    "lfm2": (_LFM2, replace(_LFM2, key_values=replace(_KEYWORDS, quote="'"))),
}

# The other names that SGLang and vLLM have for these formats.
TOOL_CALL_ALIASES = {
    **dict.fromkeys(("qwen", "qwen25", "granite4"), "hermes"),
    **dict.fromkeys(("llama3_json", "llama4_json"), "llama3"),
    **dict.fromkeys(("cohere_command3", "cohere_command4"), "cohere"),
    "apertus2509": "apertus",
    "deepseek_v3": "deepseekv3",
    "deepseek_v31": "deepseekv31",
    "deepseek_v32": "deepseekv32",
    "deepseek_v4": "deepseekv4",
    "glm": "glm45",
    "jamba": "apriel",
    "llama4_pythonic": "pythonic",
    "mimo": "qwen3_coder",
    "minimax_m2": "minimax-m2",
    "openai": HARMONY,
    "phi4_mini_json": "firefunction",
    "qwen3_xml": "qwen3_coder",
}

# For templates that render no calls, a text by which each is known: it shows which format the model was trained on.
TEMPLATE_HINTS = {
    "granite": "<|tool_call|> followed by a JSON list",
    "kimi_k2": "<|tool_calls_section_begin|>",
    "firefunction": "functools[",
    "lfm2": '"List of tools: ',
}

PLAIN_CALLS = ToolCallFormat("[", arguments_key="arguments", separator=", ", end="]")
"""A JSON array, for a call that is forced on a model with no format."""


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
