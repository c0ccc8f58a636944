"""A measured ratio beside its target."""

import statistics
import sys
from collections.abc import Sequence
from typing import NamedTuple

from pdserve.system.terminal import format_number


class Figure(NamedTuple):
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    def __str__(self) -> str:
        bounds = (("at least", self.at_least), ("at most", self.at_most))
        target = ", ".join(f"{words} {bound:.3g}" for words, bound in bounds if bound is not None)
        return f"| {self.name} | {self.value:.3g} | {target} | {'' if self.met else 'MISSED. '}{self.detail} |"


def spread(values: Sequence[float]) -> str:
    """The median, and the range."""
    low, middle, high = map(format_number, (min(values), statistics.median(values), max(values)))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def conclude(figures: Sequence[Figure]) -> None:
    """Exits with an error if one has missed its target."""
    print("\n| Figure | Measured | Target | |\n|---|---|---|---|", *figures, sep="\n")
    if missed := sum(not figure.met for figure in figures):
        sys.exit(f"{missed} missed")
