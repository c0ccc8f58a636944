"""Turns values into JSON text, from the spellings that models use: JSON, Python, a mix of both, or Gemma's."""

import json
import re
from functools import cache

ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[0-7]{3}|[^xuU0-7])"
JSON_CONSTANTS = ("true", "false", "null")
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_ESCAPED = dict(zip("abfnrtv\\'\"\n", [*"\a\b\f\n\r\t\v\\'\"", ""], strict=True))
_ESCAPE_OR_TEXT = re.compile(rf"({ESCAPE})|[^\\]+|\\")
_PUNCTUATION = {"(": "[", ")": "]", ",": ", ", ":": ": "}


def json_characters(text: str) -> str:
    """A text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def escape_as_json(escape: str) -> str:
    """A match of `ESCAPE` as it stands inside a JSON string. As in Python, an unknown one keeps its backslash."""
    kind = escape[1]
    if kind == "u":  # it may be half of a pair
        return escape
    if kind in "xU":
        return json.dumps(chr(int(escape[2:], 16)))[1:-1]
    if kind in "01234567":
        return json.dumps(chr(int(escape[1:], 8)))[1:-1]
    return json_characters(_ESCAPED.get(kind, escape))


def is_json(text: str) -> bool:
    """Whether a text is strictly JSON, in which there is no NaN."""
    try:
        json.loads(text, parse_int=str, parse_constant=int)  # `int` refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
    return True


def literal_as_json(text: str, quote: str = "") -> str | None:
    """The JSON for a literal, or None if the text is none. With a `quote`, strings may stand unescaped between two."""
    text = text.strip()
    if is_json(text):
        return text
    parts: list[str] = []
    brackets: list[str] = []  # those that are open
    position = 0
    while position < len(text):
        expects_key = bool(quote) and brackets[-1:] == ["{"] and parts[-1] in ("{", ", ")
        token = _token_pattern(quote, expects_key).match(text, position)
        if token is None:
            return None
        position = token.end()
        part = _token_as_json(token)
        if part in ("[", "{"):
            brackets.append(part)
        elif part in ("]", "}") and brackets:
            brackets.pop()
            if parts[-1] == ", ":
                parts.pop()
        parts.append(part)
    converted = "".join(parts)
    return converted if is_json(converted) else None


@cache
def _token_pattern(quote: str, expects_key: bool) -> re.Pattern[str]:
    tokens = [
        r"""(?P<escaped>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')""",
        r"(?P<punctuation>[][{}(),:])",
        r"(?P<word>[\w.+-]++)(?=\s*(?:[]}),:]|\Z))",
    ]
    quoted = re.escape(quote)
    if expects_key:  # a bare key may have a colon itself, so it ends at the one before a value
        value = rf"\s*(?:{quoted}|[\[{{\"']|[\w.+-]+\s*[,}}])"
        tokens.insert(0, rf"""(?P<key>[^}}"'].{{0,256}}?)(?=:{value})""")
    if quote:
        tokens.insert(0, rf"{quoted}(?P<verbatim>.*?){quoted}")
    return re.compile(rf"\s*+(?:{'|'.join(tokens)})", re.DOTALL)


def _token_as_json(token: re.Match[str]) -> str:
    assert token.lastgroup
    text = token[token.lastgroup]
    if token.lastgroup in ("verbatim", "key"):
        return f'"{json_characters(text)}"'
    if token.lastgroup == "escaped":
        return f'"{_ESCAPE_OR_TEXT.sub(_part_as_json, text[1:-1])}"'
    return _PUNCTUATION.get(text) or PYTHON_CONSTANTS.get(text, text)


def _part_as_json(part: re.Match[str]) -> str:
    return escape_as_json(part[0]) if part[1] else json_characters(part[0])
