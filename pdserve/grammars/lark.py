"""Writes an Expression as rules in Lark, a character at a time. Both backends read that."""

import json
from collections.abc import Callable

from pdserve.grammars import expressions as e


class Rules:
    def __init__(self, embed: Callable[[e.FreeText | e.Json | e.Lark], str], literal: Callable[[str], str]) -> None:
        self._embed, self._literal = embed, literal
        self._names: dict[e.Expression, str] = {}
        self.lines: list[str] = []

    def name(self, node: e.Expression) -> str:
        if node not in self._names:
            name = self._names[node] = f"r{len(self._names)}"
            self.lines.append(f"{name}: {self._body(node)}")
        return self._names[node]

    def _body(self, node: e.Expression) -> str:
        match node:
            case e.Sequence():
                return " ".join(map(self._inline, node.parts)) or '""'
            case e.Choice():
                return " | ".join(map(self._inline, node.parts))
            case e.Repeat():
                return repeated(self._inline(node.part), node.least, node.most)
            case e.Recursion():
                return self.name(node.rule)
            case e.FreeText() | e.Json() | e.Lark():
                return self._embed(node)
        return self._inline(node)

    def _inline(self, node: e.Expression) -> str:
        match node:
            case e.Literal():
                return self._literal(node.text)
            case e.Characters():
                return one_of(node)
            case e.Special():
                return f"<[{node.token}]>"
            case e.Cut():
                return '""'
        return self.name(node)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(node: e.Characters) -> str:
    if len(node.ranges) == 1 and node.ranges[0][0] == node.ranges[0][1]:
        return quoted(chr(node.ranges[0][0]))
    return f"/[{''.join(f'{_escaped(low)}-{_escaped(high)}' for low, high in node.ranges)}]/"


def _escaped(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else chr(code)


def repeated(part: str, least: int, most: int | None) -> str:
    if most == 0:
        return '""'
    usual = {(0, None): "*", (1, None): "+", (0, 1): "?", (1, 1): ""}
    return f"({part})" + usual.get((least, most), f"{{{least},{'' if most is None else most}}}")
