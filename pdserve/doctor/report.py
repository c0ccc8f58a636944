"""The doctor's findings, as lines of text."""

from collections.abc import Iterable
from typing import NamedTuple


class ReportLine(NamedTuple):
    """Whether one backend, device or kernel set works, and how or why not."""

    subject: str
    works: bool
    detail: str


def print_section(title: str, lines: Iterable[ReportLine]) -> list[ReportLine]:
    """Print each line as soon as it is known, and return them all."""
    print(title, flush=True)
    shown = []
    for line in lines:
        text = f"  {line.subject:<10} {'yes' if line.works else 'no':<4} {line.detail}"
        # Some of it may come from a peer, which must not send escape sequences to the terminal.
        print("".join(character if character.isprintable() else " " for character in text), flush=True)
        shown.append(line)
    return shown
