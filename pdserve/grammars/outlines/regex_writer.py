"""Writes an expression as one regex for outlines-core.

What is not text is spelled as a mark that begins with NUL, so a NUL in the text is escaped too. Special tokens have
marks, and so do both ends of the text:

- The library also builds the states for a match that starts later in a text, which can be exponentially many.
  With a mark at the start, no two matches are ever under way together.
- It stops at the first alternative that matches. Without a mark at the end, `a|ab` would lose `ab`.
"""

from functools import cache

from pdserve.grammars import ir
from pdserve.grammars.outlines.errors import cannot_enforce
from pdserve.grammars.outlines.json_values import intersection, json_value

MAX_REGEX_LENGTH = 4 << 20
ESCAPED_NUL = b"\0n"
START_MARK = b"\0s"
END_MARK = b"\0e"


def special_token_mark(token: int) -> bytes:
    return b"\0%d;" % token


class RegexWriter:
    """Writes one grammar, and collects the special tokens in it."""

    def __init__(self, any_whitespace: bool) -> None:
        self.special_tokens: set[int] = set()
        self._any_whitespace = any_whitespace
        self._regex = cache(self._write_regex)
        self._open_references: set[ir.RuleReference] = set()

    def write(self, root: ir.Expression) -> str:
        return START_MARK.decode() + self._regex(root) + END_MARK.decode()

    def _write_regex(self, node: ir.Expression) -> str:
        """The regex for an expression, in a form that may stand in a row with others."""
        match node:
            case ir.Literal():
                return "".join(_character(ord(letter)) for letter in node.text.replace("\0", ESCAPED_NUL.decode()))
            case ir.CharacterClass():
                return _character_class(node.ranges)
            case ir.SpecialToken():
                self.special_tokens.add(node.token)
                return special_token_mark(node.token).decode()
            case ir.LexemeBoundary():
                return ""
            case ir.FreeText():
                return self._regex(intersection([node], "free text with this many excludes"))
            case ir.Intersection():
                return self._regex(intersection(node.parts, "this pattern, format or length in this format of calls"))
            case ir.JsonValue():
                return self._regex(json_value(node.schema, any_whitespace=self._any_whitespace))
            case ir.RuleReference():
                if node in self._open_references:
                    raise cannot_enforce("a recursive rule")
                self._open_references.add(node)
                return self._regex(node.rule)
            case ir.Repeat():
                return ir.format_repeat(f"(?:{self._regex(node.part)})", node)
            case ir.Concatenation():
                return self._joined("", node.parts)
            case ir.Alternation(parts=[ir.Concatenation(parts=[*start, end]), other]) if end is other:
                # Optional parts in a row are often given so. Written out, each would double the regex.
                return self._joined("", [ir.optional(ir.Concatenation(start)), end])
            case ir.Alternation(parts=[]):
                raise cannot_enforce("a part that matches nothing")
            case ir.Alternation():
                return f"(?:{self._joined('|', node.parts)})"
        assert isinstance(node, ir.LarkGrammar)
        raise cannot_enforce("a Lark grammar")

    def _joined(self, separator: str, parts: list[ir.Expression]) -> str:
        regexes = [self._regex(part) for part in parts]
        if sum(map(len, regexes)) > MAX_REGEX_LENGTH:
            raise cannot_enforce(f"a grammar whose regex is longer than {MAX_REGEX_LENGTH >> 20} MiB")
        return separator.join(regexes)


def _character(code: int) -> str:
    return chr(code) if chr(code).isalnum() else f"\\x{{{code:x}}}"


def _character_class(ranges: ir.Ranges) -> str:
    spans = "".join(f"{_character(max(low, 1))}-{_character(high)}" for low, high in ranges if high > 0)
    if ranges[0][0] > 0:
        return f"[{spans}]"
    return f"(?:[{spans}]|{ESCAPED_NUL.decode()})" if spans else ESCAPED_NUL.decode()
