"""Makes a regular expression of the JSON numbers that a simplified schema allows."""

import math
from fractions import Fraction

from pdserve.grammars.frontend.regexes import parse_regex
from pdserve.grammars.frontend.schema_keywords import KEYWORDS, Schema
from pdserve.grammars.frontend.schema_scalars import MAX_NUMBER
from pdserve.grammars.ir import Expression
from pdserve.grammars.outlines.errors import cannot_enforce

MAX_DECIMALS = 6  # of a number that has a bound
MAX_MULTIPLES = 10_000  # that are listed one by one

_INTEGER = r"-?(0|[1-9]\d*)"
_UNBOUNDED = {"integer": parse_regex(_INTEGER), "number": parse_regex(rf"{_INTEGER}(\.\d+)?([eE][+-]?\d+)?")}


def json_number(schema: Schema) -> Expression:
    if schema.keys().isdisjoint(KEYWORDS["number"]):
        return _UNBOUNDED[schema["type"]]
    if "multipleOf" in schema:
        return _multiples(schema)

    # The numbers with so many decimals are a range of integers, written with a point.
    options = []
    for decimals in range(1 if schema["type"] == "integer" else MAX_DECIMALS + 1):
        low, high = _integer_bounds(schema, scale=10**decimals)
        options += _unsigned_range(max(low, 0), high, decimals)
        options += [f"-{option}" for option in _unsigned_range(max(-high, 1), -low, decimals)]
    if not options:
        raise cannot_enforce(f"a minimum and a maximum between which no number has {MAX_DECIMALS} decimals or fewer")
    return parse_regex("|".join(options))


def _multiples(schema: Schema) -> Expression:
    step = schema["multipleOf"]
    low, high = _integer_bounds(schema, scale=1)
    if schema["type"] != "integer" or not isinstance(step, int) or high - low >= step * MAX_MULTIPLES:
        raise cannot_enforce("multipleOf with a fraction, or in a wide or open range")
    first_multiple = low + -low % step
    return parse_regex("|".join(map(str, range(first_multiple, high + 1, step))))


def _integer_bounds(schema: Schema, scale: int) -> tuple[int, int]:
    """The lowest and the highest integer that is within the schema's bounds once it is divided by `scale`."""
    low = Fraction(str(schema.get("minimum", schema.get("exclusiveMinimum", -MAX_NUMBER)))) * scale
    high = Fraction(str(schema.get("maximum", schema.get("exclusiveMaximum", MAX_NUMBER)))) * scale
    return (
        math.floor(low) + 1 if "exclusiveMinimum" in schema else math.ceil(low),
        math.ceil(high) - 1 if "exclusiveMaximum" in schema else math.floor(high),
    )


def _unsigned_range(low: int, high: int, decimals: int) -> list[str]:
    """Regexes for the integers from `low` to `high`, with a point before their last `decimals` digits.

    Each covers a block such as 1200 to 1599, whose digits are independent: `1[2-5][0-9][0-9]`.
    """
    options = []
    while low <= high:
        digits = list(str(low).zfill(decimals + 1))
        num_free = 0  # last digits, which may be any
        while num_free + 1 < len(digits) and digits[-1 - num_free] == "0" and low + 10 ** (num_free + 1) - 1 <= high:
            num_free += 1
        first_digit = int(digits[-1 - num_free])
        num_steps = min(10 - first_digit, (high - low + 1) // 10**num_free)
        digits[-1 - num_free :] = [f"[{first_digit}-{first_digit + num_steps - 1}]"] + ["[0-9]"] * num_free
        if decimals:
            digits.insert(-decimals, r"\.")
        options.append("".join(digits))
        low += num_steps * 10**num_free
    return options
