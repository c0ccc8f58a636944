"""A measured ratio beside its target."""

from typing import NamedTuple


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
        target = "".join(f"{words} {bound:.3g}" for words, bound in bounds if bound is not None)
        return f"| {self.name} | {self.value:.3g} | {target} | {'' if self.met else 'MISSED. '}{self.detail} |"
