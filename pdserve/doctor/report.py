"""The doctor's findings, as lines of text."""

from collections.abc import Iterable
from typing import NamedTuple


class ReportLine(NamedTuple):
    subject: str
    works: bool
    detail: str


def print_section(title: str, lines: Iterable[ReportLine]) -> list[ReportLine]:
    print(title, flush=True)
    shown = []
    for line in lines:
        text = f"  {line.subject:<10} {'yes' if line.works else 'no':<4} {line.detail}"
        print("".join(c if c.isprintable() else " " for c in text), flush=True)  # a peer's words stay words
        shown.append(line)
    return shown
