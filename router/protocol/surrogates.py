r"""Repairs JSON that has half of a surrogate pair, such as `"\ud83d"`.

JavaScript writes that when it cuts a string in the middle of an emoji, as agents do with long tool results. JSON's
grammar allows it, but UTF-8 cannot hold it, so msgspec refuses the whole body.
"""

import re

MAX_REPAIRS = 1 << 17  # in one body. Each costs time and memory, and a body with more stays invalid.
REPLACEMENT = rb"\\ufffd"
ESCAPED_BACKSLASH = b"\\\\"
MASK = b"\0\0"  # which no JSON holds

LONE_SURROGATE = re.compile(
    rb"""\\u[dD] (?:
        [89abAB] [0-9a-fA-F]{2} (?! \\u[dD][c-fC-F] )            # a first half that no second follows
      | [c-fC-F] (?<! \\u[dD][89abAB].. \\u.. ) [0-9a-fA-F]{2}   # a second half that follows no first
    )""",
    re.VERBOSE,
)


def replace_lone_surrogates(json: bytes) -> bytes | None:
    """The same JSON, of the same length, with U+FFFD for each lone surrogate. None if there is none."""
    if b"\0" in json:
        return None
    masked = json.replace(ESCAPED_BACKSLASH, MASK)  # now every backslash starts an escape
    repaired, num_repairs = LONE_SURROGATE.subn(REPLACEMENT, masked, count=MAX_REPAIRS)
    return repaired.replace(MASK, ESCAPED_BACKSLASH) if num_repairs else None
