"""Simplifies the schemas of strings and numbers, and filters enums, into the forms that both backends enforce.

Here as in `json_schema.py`, None stands for a schema that nothing satisfies.
"""

import math
import operator
import re
from typing import Any, NamedTuple

from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.automata import build_automaton
from pdserve.grammars.frontend.regexes import format_regex, has_lookahead, parse_regex
from pdserve.grammars.frontend.schema_keywords import (
    KEYWORDS,
    Conjunction,
    Schema,
    count_keywords,
    count_range,
    type_of,
)
from pdserve.grammars.ir import CharacterClass, Expression, any_characters, parts_of

MAX_NUMBER = 2**53 - 1  # the libraries compute in doubles

# For some formats, the libraries let through what most parsers refuse: the year 0, 31 November, a byte spelled 000.
_YEAR = "(000[1-9]|00[1-9][0-9]|0[1-9][0-9]{2}|[1-9][0-9]{3})"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|([0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29)"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOUR_AND_MINUTE})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMAT_PATTERNS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}"}

# The other formats are left to the library in JSON. Elsewhere these patterns stand for their usual forms.
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_WORD = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_GROUP = "[0-9a-fA-F]{1,4}"
_URI_TEXT = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_DURATION_TIME = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_SHORTENED_IPV6 = [f"{_GROUP}(:{_GROUP}){{{count}}}::({_GROUP}(:{_GROUP}){{0,{5 - count}}})?" for count in range(6)]
_LIBRARY_FORMATS = {
    "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_DURATION_TIME})?|{_DURATION_TIME})",
    "email": rf"[\w'+%-]+(\.[\w'+%-]+)*@{_WORD}(\.{_WORD})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv6": "|".join([f"({_GROUP}:){{7}}{_GROUP}", f"::({_GROUP}(:{_GROUP}){{0,6}})?", *_SHORTENED_IPV6]),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(//([\w.-]+(:\d+)?)?([/?]{_URI_TEXT})?|/?[\w.+~-]{_URI_TEXT})(#{_URI_TEXT})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_FORMATS = _FORMAT_PATTERNS | _LIBRARY_FORMATS
# A lookahead that only counts, as in zod's hostname. As a length it needs no state for each count.
_LENGTH_LOOKAHEAD = re.compile(r"\^\(\?=\.\{(\d+),(\d+)\}(?:\\\.\?)?\$\)")

_COMPARISONS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


class _Bound(NamedTuple):
    """One end of a range of numbers."""

    value: float
    is_exclusive: bool = False


def string_schema(conjunction: Conjunction) -> Schema | None:
    """One schema for the strings that all the parts allow."""
    patterns = list(dict.fromkeys(conjunction.values_of("pattern")))
    lengths = []
    for index, pattern in enumerate(patterns):
        if counts := _LENGTH_LOOKAHEAD.match(pattern):
            lengths.append({"minLength": int(counts[1]), "maxLength": int(counts[2])})
            rest = "^" + pattern[counts.end() :]
            if not _may_have_line_break(parse_regex(rest, search=True)):
                patterns[index] = rest
    min_length, max_length = count_range(Conjunction((*conjunction.parts, *lengths)), "Length")
    schema = {"type": "string"} | count_keywords("Length", min_length, max_length)

    if len(patterns) > 1 or any(map(has_lookahead, patterns)):
        schema["pattern"] = one_pattern([parse_regex(pattern, search=True) for pattern in patterns])
    elif patterns:
        schema["pattern"] = patterns[0]
    format_name = _only_value(conjunction, "format")
    if format_name in _FORMAT_PATTERNS and not patterns:
        schema["pattern"] = f"^{_FORMAT_PATTERNS[format_name]}$"
    elif format_name in _FORMATS:
        schema["format"] = format_name
    return None if max_length is not None and max_length < min_length else schema


def string_conditions(schema: Schema) -> list[Expression]:
    """What the text of a string must match, for each keyword that `string_schema` has left. Its length comes last."""
    conditions = []
    if "pattern" in schema:
        conditions.append(parse_regex(schema["pattern"], search=True))
    if "format" in schema:
        conditions.append(parse_regex(_FORMATS[schema["format"]]))
    if schema.keys() & {"minLength", "maxLength"}:
        conditions.append(any_characters(schema.get("minLength", 0), schema.get("maxLength")))
    return conditions


def one_pattern(conditions: list[Expression]) -> str:
    """A `pattern` for the texts that match all of these."""
    whole = conditions[0] if len(conditions) == 1 else build_automaton(conditions).as_regex()
    return f"^{format_regex(whole)}$"


def number_schema(conjunction: Conjunction, kind: str) -> Schema | None:
    """One schema for the numbers that all the parts allow. `kind` is "number" or "integer"."""
    step = _only_value(conjunction, "multipleOf")
    if step is not None and step == int(step):
        kind = "integer"
        step = None if step == 1 else int(step)
    low = _lower_bound(conjunction, whole=kind == "integer")
    high = _upper_bound(conjunction, whole=kind == "integer")
    if (low and low.value > MAX_NUMBER) or (high and high.value < -MAX_NUMBER):
        raise GrammarError(f"a minimum or maximum that allows only numbers beyond {MAX_NUMBER:,} is not supported")

    if low and high:
        if _is_empty(low, high, step):
            return None
        if low.value == high.value and step is None:
            return {"enum": [low.value]}
        low, high = _closed_if_narrow(low, high)

    schema: Schema = {"type": kind}
    if step is not None:
        schema["multipleOf"] = step
    if low:
        schema["exclusiveMinimum" if low.is_exclusive else "minimum"] = low.value
    if high:
        schema["exclusiveMaximum" if high.is_exclusive else "maximum"] = high.value
    return schema


def allows_member(conjunction: Conjunction, value: Any) -> bool:
    """Whether a member of an enum also satisfies the other keywords."""
    kind = type_of(value)
    if _has_huge_number(value):
        raise GrammarError(f"a number beyond {MAX_NUMBER:,} in an enum or const is not supported")
    if kind not in conjunction.types():
        return False
    if kind == "string":
        min_length, max_length = count_range(conjunction, "Length")
        fits = min_length <= len(value) and (max_length is None or len(value) <= max_length)
        return fits and all(re.search(pattern, value) for pattern in conjunction.values_of("pattern"))
    if kind in ("number", "integer"):
        is_within = all(
            holds(value, bound) for keyword, holds in _COMPARISONS.items() for bound in conjunction.values_of(keyword)
        )
        return is_within and all((value / step).is_integer() for step in conjunction.values_of("multipleOf"))
    for keyword in KEYWORDS.get(kind, ()):
        if conjunction.values_of(keyword):
            raise GrammarError(f"the schema keyword {keyword} is not supported beside an enum or const")
    return True


def _may_have_line_break(node: Expression) -> bool:
    """Whether a regex has a character that `.` does not match."""
    if isinstance(node, CharacterClass):
        return any(ord(letter) in node for letter in "\n\r\u2028\u2029")
    return any(map(_may_have_line_break, parts_of(node)))


def _only_value(conjunction: Conjunction, keyword: str) -> Any:
    """The value of a keyword of which several cannot be merged, or None if no part has it."""
    values = set(conjunction.values_of(keyword))
    if len(values) > 1:
        raise GrammarError(f"the schema gives one value more than one {keyword}, which is not supported")
    return values.pop() if values else None


def _bounds(conjunction: Conjunction, inclusive: str, exclusive: str) -> list[_Bound]:
    bounds = [_Bound(value) for value in conjunction.values_of(inclusive)]
    return bounds + [_Bound(value, is_exclusive=True) for value in conjunction.values_of(exclusive)]


def _lower_bound(conjunction: Conjunction, *, whole: bool) -> _Bound | None:
    """The tightest one, no lower than -MAX_NUMBER. For `whole` numbers it is itself allowed."""
    bound = max(_bounds(conjunction, "minimum", "exclusiveMinimum"), default=None)
    if bound is None:
        return None
    if whole:
        bound = _Bound(math.floor(bound.value) + 1 if bound.is_exclusive else math.ceil(bound.value))
    return bound._replace(value=max(bound.value, -MAX_NUMBER))


def _upper_bound(conjunction: Conjunction, *, whole: bool) -> _Bound | None:
    """The tightest one, no higher than MAX_NUMBER. For `whole` numbers it is itself allowed."""
    bounds = _bounds(conjunction, "maximum", "exclusiveMaximum")
    bound = min(bounds, key=lambda bound: (bound.value, not bound.is_exclusive), default=None)
    if bound is None:
        return None
    if whole:
        bound = _Bound(math.ceil(bound.value) - 1 if bound.is_exclusive else math.floor(bound.value))
    return bound._replace(value=min(bound.value, MAX_NUMBER))


def _is_empty(low: _Bound, high: _Bound, step: float | None) -> bool:
    """Whether no number lies between the bounds, or no multiple of a whole `step`."""
    if isinstance(step, int):
        first_multiple = low.value + -low.value % step
        return first_multiple > high.value
    return low.value > high.value or (low.value == high.value and (low.is_exclusive or high.is_exclusive))


def _closed_if_narrow(low: _Bound, high: _Bound) -> tuple[_Bound, _Bound]:
    """llguidance lets a whole number through as the open end of a range under 1 wide, so such an end is moved in."""
    width = high.value - low.value
    if not 0 < width < 1:
        return low, high
    margin = 10.0 ** (math.floor(math.log10(width)) - 3)
    if low.is_exclusive and low.value == int(low.value):
        low = _Bound(low.value + margin)
    if high.is_exclusive and high.value == int(high.value):
        high = _Bound(high.value - margin)
    return low, high


def _has_huge_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > MAX_NUMBER
