"""Writes an Expression as rules in Lark, which both backends read."""

import json
from collections.abc import Callable

from pdserve.grammars import expressions as e


class Rules:
    """`special` writes the nodes that backends differ on, and any other that it likes. For the rest it gives None."""

    def __init__(self, special: Callable[[e.Expression], str | None]) -> None:
        self._special = special
        self._names: dict[e.Expression, str] = {}
        self._unwritten: list[e.Expression] = []

    def name(self, node: e.Expression) -> str:
        if node not in self._names:
            self._names[node] = f"r{len(self._names)}"
            self._unwritten.append(node)
        return self._names[node]

    def write(self) -> list[str]:
        """Every rule that was named, and all that those refer to."""
        lines = []
        while self._unwritten:
            node = self._unwritten.pop()
            lines.append(f"{self._names[node]}: {self._special(node) or self._body(node)}")
        return lines

    def _body(self, node: e.Expression) -> str:
        match node:
            case e.Sequence():
                return " ".join(map(self.name, node.parts)) or '""'
            case e.Choice():
                return " | ".join(map(self.name, node.parts))
            case e.Repeat():
                return repeated(self.name(node.part), node.least, node.most) or '""'
            case e.Recursion():
                return self.name(node.rule)
            case e.Literal():
                return quoted(node.text)
            case e.Characters():
                return f"/{one_of(node.ranges)}/"
            case e.Special():
                return f"<[{node.token}]>"
        assert isinstance(node, e.Cut)
        return '""'


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(ranges: e.Ranges) -> str:
    """In the syntax of regexes."""

    def one(code: int) -> str:
        return chr(code) if code > 0xFFFF or (code < 128 and chr(code).isalnum()) else f"\\u{code:04x}"

    return f"[{''.join(one(low) if low == high else f'{one(low)}-{one(high)}' for low, high in ranges)}]"


def repeated(part: str, least: int, most: int | None) -> str:
    usual = {(0, None): "*", (1, None): "+", (0, 1): "?", (1, 1): ""}
    counts = usual.get((least, most), f"{{{least},{'' if most is None else most}}}")
    return f"({part}){counts}" if part and most != 0 else ""
