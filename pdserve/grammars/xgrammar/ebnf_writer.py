"""Writes an expression in xgrammar's EBNF, in the forms whose masks it computes quickly."""

import itertools
import re
from functools import cache

import xgrammar

from pdserve.grammars import ir
from pdserve.grammars.frontend.automata import build_automaton
from pdserve.grammars.xgrammar.json_rules import json_rules

MAX_INLINE_LENGTH = 1000  # characters of source, from which a part gets a rule of its own

_RULE_NAME = re.compile(r"(?m)^[\w.-]+")
_LITERAL_CLASS_OR_NAME = re.compile(r'"(?:[^"\\]|\\.)*"|\[(?:[^\]\\]|\\.)*\]|[\w.-]+')


class EbnfWriter:
    """Writes one grammar. Short parts go in place: a token that crosses a rule's end is checked anew for every mask."""

    def __init__(self, tokenizer_info: xgrammar.TokenizerInfo, any_whitespace: bool) -> None:
        self._tokenizer_info = tokenizer_info
        self._any_whitespace = any_whitespace
        self._source = cache(self._write_source)
        self._numbers = itertools.count()
        self._rule_names: dict[str, str] = {}  # by body
        self._lines: list[str] = []
        self._unwritten: list[tuple[str, ir.Expression]] = []  # rules that have been referred to by name

    def write(self, root: ir.Expression) -> str:
        self._unwritten.append(("root", root))
        while self._unwritten:
            name, node = self._unwritten.pop()
            self._lines.append(f"{name} ::= {self._source(node)}")
        return "\n".join(self._lines + [f"{name} ::= {body}" for body, name in self._rule_names.items()])

    def _write_source(self, node: ir.Expression) -> str:
        """The EBNF for an expression, in a form that a quantifier may follow."""
        match node:
            case ir.Literal():
                return ir.format_literal(node.text)
            case ir.CharacterClass() if node.ranges[-1][1] == ir.LAST_CHARACTER:
                return f"[^{ir.format_ranges(ir.complement(node.ranges))}]"  # it counts wide classes quickly only so
            case ir.CharacterClass():
                return f"[{ir.format_ranges(node.ranges)}]"
            case ir.SpecialToken():
                return self._rule(f"Token({node.token})")
            case ir.FreeText():
                excludes = ", ".join(map(ir.format_literal, dict.fromkeys([*node.excludes, "\0"])))
                return self._rule(f"TagDispatch(excludes=({excludes}))")
            case ir.BoundedText(parts=[*others, ir.Repeat(max_count=max_length)]):
                # The library counts the characters itself. An automaton would need its states again for each count.
                name = self._new_name()
                self._lines.append(f"{name}[max_chars={max_length}] ::= {self._source(ir.Intersection(others))}")
                return name
            case ir.Intersection():
                return self._source(build_automaton(node.parts).as_rules())
            case ir.RuleReference():
                name = self._new_name()
                self._unwritten.append((name, node.rule))
                return name
            case ir.LarkGrammar():
                return self._embed(xgrammar.Grammar.from_lark(node.text, tokenizer_info=self._tokenizer_info))
            case ir.JsonValue():
                value = json_rules(node.schema, any_whitespace=self._any_whitespace)
                if isinstance(value, ir.JsonValue):  # one of the few that are left to the library
                    return self._embed(xgrammar.Grammar.from_json_schema(node.schema))
                return self._source(value)
            case ir.Repeat(part=ir.Alternation() as alternation, max_count=None):
                # As a recursive rule. With a star, a mask can cost a thousand times more.
                name = self._new_name()
                options = [f"{self._source(part)} {name}" for part in alternation.parts]
                self._lines.append(f'{name} ::= "" | {" | ".join(options)}')
                body = f"{self._source(ir.Repeat(alternation, node.min_count, node.min_count))} {name}"
            case ir.Repeat():
                body = ir.format_repeat(self._source(node.part), node)
            case ir.Concatenation(parts=[only]) | ir.Alternation(parts=[only]):
                return self._source(only)
            case _:
                separator = " | " if isinstance(node, ir.Alternation) else " "
                body = separator.join(map(self._source, ir.parts_of(node)))
        if not body:
            return '""'
        return f"({body})" if len(body) < MAX_INLINE_LENGTH else self._rule(body)

    def _new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def _rule(self, body: str) -> str:
        """The name of a rule with this body."""
        return self._rule_names.setdefault(body, self._new_name())

    def _embed(self, grammar: xgrammar.Grammar) -> str:
        """Adds the rules of a grammar that the library has made, under a prefix, and returns the name of its root."""
        text = str(grammar)
        prefix = f"g{next(self._numbers)}_"
        names = set(_RULE_NAME.findall(text))

        def prefixed(word: re.Match[str]) -> str:
            return prefix + word[0] if word[0] in names else word[0]

        self._lines.append(_LITERAL_CLASS_OR_NAME.sub(prefixed, text))
        return f"{prefix}root"
