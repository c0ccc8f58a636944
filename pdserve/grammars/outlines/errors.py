"""The error for a grammar that this backend refuses and another may take."""

from pdserve.grammars.errors import GrammarError


def cannot_enforce(what: str) -> GrammarError:
    return GrammarError(f"outlines cannot enforce {what}; try --grammar-backend llguidance")
