"""Strings, numbers and the members of enums, in the forms that both backends enforce."""

import math
import operator
import re
from typing import Any

from pdserve.grammars.frontend.schema_keywords import (
    KEYWORDS,
    Conjunction,
    Schema,
    count_keywords,
    count_range,
    type_of,
)
from pdserve.grammars.interface import GrammarError

MAX_NUMBER = 2**53 - 1  # the libraries compute in doubles
_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# The libraries' own let through what most parsers refuse: the year 0, 31 November, a byte spelled 000.
_YEAR = "(000[1-9]|00[1-9][0-9]|0[1-9][0-9]{2}|[1-9][0-9]{3})"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_FOURS, _MINUTE = "(0[48]|[2468][048]|[13579][26])", "([01][0-9]|2[0-3]):[0-5][0-9]"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_PATTERNS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}"}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


def _only(whole: Conjunction, keyword: str) -> Any:
    found = set(whole.values_of(keyword))
    if len(found) > 1:
        raise GrammarError(f"the schema gives one value more than one {keyword}, which is not supported")
    return found.pop() if found else None


def string_schema(whole: Conjunction) -> Schema | None:
    least, most = count_range(whole, "Length")
    schema = {"type": "string"} | count_keywords("Length", least, most)
    if (pattern := _only(whole, "pattern")) is not None:
        schema["pattern"] = pattern
    if (name := _only(whole, "format")) in _PATTERNS and pattern is None:
        schema["pattern"] = f"^{_PATTERNS[name]}$"
    elif name in _FORMATS:
        schema["format"] = name
    return None if most is not None and most < least else schema


def number_schema(whole: Conjunction, kind: str) -> Schema | None:
    step = _only(whole, "multipleOf")
    lows = [
        (bound, keyword != "minimum")
        for keyword in ("minimum", "exclusiveMinimum")
        for bound in whole.values_of(keyword)
    ]
    highs = [
        (bound, keyword == "maximum")
        for keyword in ("maximum", "exclusiveMaximum")
        for bound in whole.values_of(keyword)
    ]
    (low, above), (high, up_to) = max(lows, default=(None, False)), min(highs, default=(None, True))
    if step is not None and step == int(step):
        kind, step = "integer", None if step == 1 else int(step)
    if kind == "integer":
        low = None if low is None else math.floor(low) + 1 if above else math.ceil(low)
        high = None if high is None else math.floor(high) if up_to else math.ceil(high) - 1
        above, up_to = False, True
    if (low is not None and low > MAX_NUMBER) or (high is not None and high < -MAX_NUMBER):
        raise GrammarError(f"a minimum or maximum that allows only numbers beyond {MAX_NUMBER:,} is not supported")
    low, high = low and max(low, -MAX_NUMBER), high and min(high, MAX_NUMBER)
    if low is not None and high is not None:
        if low > high or (low == high and (above or not up_to)) or (isinstance(step, int) and low + -low % step > high):
            return None
        if low == high and step is None:
            return {"enum": [low]}
        if 0 < high - low < 1:  # llguidance lets a whole number through as the open end of a range this narrow
            margin = 10.0 ** (math.floor(math.log10(high - low)) - 3)
            if above and low == int(low):
                low, above = low + margin, False
            if not up_to and high == int(high):
                high, up_to = high - margin, True
    bounds = {"exclusiveMinimum" if above else "minimum": low, "maximum" if up_to else "exclusiveMaximum": high}
    return {
        keyword: value for keyword, value in {"type": kind, "multipleOf": step, **bounds}.items() if value is not None
    }


def _is_huge(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_huge, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > MAX_NUMBER


def allows_member(whole: Conjunction, value: Any) -> bool:
    """For a member of an enum."""
    kind = type_of(value)
    if _is_huge(value):
        raise GrammarError(f"a number beyond {MAX_NUMBER:,} in an enum or const is not supported")
    if kind not in whole.types():
        return False
    if kind == "string":
        least, most = count_range(whole, "Length")
        fits = least <= len(value) <= (len(value) if most is None else most)
        return fits and all(re.search(pattern, value) for pattern in whole.values_of("pattern"))
    if kind in ("number", "integer"):
        within = all(holds(value, bound) for keyword, holds in _BOUNDS.items() for bound in whole.values_of(keyword))
        return within and all((value / step).is_integer() for step in whole.values_of("multipleOf"))
    for keyword in KEYWORDS.get(kind, ()):
        if whole.values_of(keyword):
            raise GrammarError(f"the schema keyword {keyword} is not supported beside an enum or const")
    return True
