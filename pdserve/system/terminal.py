"""Prints numbers and tables to a terminal, safely for text that comes from a server or a file."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """The text with `?` for each control character."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def format_number(value: float | None) -> str:
    """A number with at least three significant digits, or a dash for None."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def print_table(heads: str, rows: Iterable[Iterable[object]]) -> None:
    """Prints rows under `heads`, which are separated by `|`. A table without rows is not shown."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(head, overflow="fold") for head in heads.split("|")), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:  # a server's words must be neither markup nor escape sequences
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    if table.row_count:
        console = Console()
        if not console.is_terminal:
            console.width = 200
        console.print("", table)
