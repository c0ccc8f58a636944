"""Tables for a terminal, of words that may be anybody's."""

from collections.abc import Iterable


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def format_number(value: float | None) -> str:
    """With three digits at least."""
    return "-" if value is None else f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def print_table(heads: str, rows: Iterable[Iterable[object]]) -> None:
    """`heads` are between bars. A table without rows is not shown."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    made = Table(*(Column(head, overflow="fold") for head in heads.split("|")), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:  # a server's words must be neither markup nor orders to the terminal
        made.add_row(*(Text(printable(str(cell))) for cell in row))
    if made.row_count:
        console = Console()
        console.width = console.width if console.is_terminal else 200
        console.print("", made)
