"""The words of a format's fixed text, such as `</function>\\n</tool_call>`. Models space them in more than one way."""

import re
from functools import cache

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]{2,}\]")  # a word that may be a special token
_PIECE = re.compile(rf"{TAG.pattern}|```|\s+|[\[\]{{}}(),\0]|<?[^\s<\[\]{{}}(),`\0]+|.")


def pieces(text: str) -> list[str]:
    """The whole text, cut into tags, code fences, brackets, other words, and runs of whitespace."""
    return _PIECE.findall(text)


@cache
def words(text: str) -> tuple[str, ...]:
    """The pieces of a fixed text, without the whitespace."""
    return tuple(piece for piece in pieces(text) if not piece.isspace())


def loose_pattern(text: str) -> str:
    """A regex for the words of a fixed text, with any whitespace before each."""
    return "".join(rf"\s*+{re.escape(word)}" for word in words(text))


def common_prefix(first: str, second: str) -> str:
    """The whole pieces with which both texts begin."""
    return "".join(_shared(pieces(first), pieces(second)))


def common_suffix(first: str, second: str) -> str:
    """The whole pieces with which both texts end."""
    return "".join(reversed(_shared(pieces(first)[::-1], pieces(second)[::-1])))


def _shared(first: list[str], second: list[str]) -> list[str]:
    shared = []
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        shared.append(one)
    return shared
