"""A tiny model whose tokenizer has several formats' markers as special tokens, and whose template renders tools."""

import transformers
from tokenizers import AddedToken

from pdserve.parsers import harmony
from pdserve.parsers.model_formats import HARMONY, REASONING_FORMATS, TOOL_CALL_FORMATS
from tests.support import models

FORMATS = ("hermes", "llama3", "mistral", "deepseekv3", "deepseekv31")
MARKERS = sorted(
    {marker for name in FORMATS for marker in TOOL_CALL_FORMATS[name][0].markers}
    | {
        marker
        for name in ("qwen3", "mistral")
        for marker in (REASONING_FORMATS[name].begin, REASONING_FORMATS[name].end)
    }
    | set(harmony.MARKERS)
)
VOCAB = models.VOCAB + len(MARKERS)

_TEMPLATE = """
{%- if tools %}<role>tools{{ "\\n" }}{% for tool in tools %}{{ tool | tojson }}{{ "\\n" }}{% endfor %}<end>{% endif %}
{%- for m in messages %}<role>{{ m.role }}{% if m.tool_call_id %} {{ m.tool_call_id }}{% endif %}{{ "\\n" }}
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or "" }}
    {%- for call in m.tool_calls or [] %}CALL{% endfor %}<end>
{%- endfor %}
{%- if add_generation_prompt %}OPENING{% endif %}"""
_THINKING = """<role>assistant{{ "\\n" }}
{%- if enable_thinking is true %}<think>{{ "\\n" }}{% elif enable_thinking is false %}<think></think>{% endif %}"""


def template(tool_format="hermes"):
    """One that "auto" detects as `tool_format`. `enable_thinking` opens reasoning if true and closes it if false."""
    if tool_format == HARMONY:
        call = "<|channel|>commentary to=functions.{{ call.function.name }}<|message|>"
        call, opening = call + "{{ call.function.arguments | tojson }}", harmony.TURN
    else:
        calls, opening = TOOL_CALL_FORMATS[tool_format][-(tool_format == "mistral")], _THINKING
        arguments = '"" + call.function.arguments' if "deepseek" in tool_format else "call.function.arguments | tojson"
        head = calls.before_arguments("{{ call.function.name }}")
        first = f"{{{{ {calls.start + calls.after_start!r} if loop.first else {calls.separator!r} }}}}"
        last = f"{{% if loop.last %}}{calls.end}{{% endif %}}"
        call = f"{first}{head}{{{{ {arguments} }}}}{calls.after_arguments}{last}"
    return _TEMPLATE.replace("OPENING", opening).replace("CALL", call)


def save_tokenizer(folder, tool_format="hermes", *, special=True):
    """The byte tokenizer of `models`, then the markers. Qwen's and DeepSeek's are single tokens, but not special."""
    models.save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken(marker, special=special, normalized=False) for marker in MARKERS], special)
    tokenizer.chat_template = template(tool_format)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_tiny(folder, tool_format="hermes", **changes):
    models.save_tiny(folder, "llama", **{"vocab_size": VOCAB, "max_position_embeddings": 16384} | changes)
    save_tokenizer(folder, tool_format)
    return folder
