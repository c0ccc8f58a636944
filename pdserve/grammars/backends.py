"""The grammar libraries by name, and what the compiler needs of one besides what the engine does."""

import importlib.util
from abc import abstractmethod

from pdserve.errors import StartupError
from pdserve.grammars.interface import GrammarBackend
from pdserve.grammars.ir import Expression
from pdserve.grammars.vocabulary import Vocabulary

MAX_WHITESPACE = 32  # characters in a row between the parts of JSON; a weak model would go on for ever


class Library(GrammarBackend):
    @abstractmethod
    def translate(self, root: Expression, *, any_whitespace: bool) -> bytes:
        """The source for `load`. This may take any time or memory, or crash, so only a trial calls it."""


def check_backend(name: str) -> None:
    if name not in ("llguidance", "xgrammar", "none"):
        raise StartupError(f"--grammar-backend {name} is not supported. Use llguidance, xgrammar or none.")
    if name == "xgrammar" and importlib.util.find_spec(name) is None:
        raise StartupError("--grammar-backend xgrammar is not installed. Run: pip install 'pdserve[xgrammar]'")


def open_backend(name: str, vocabulary: Vocabulary) -> Library:
    if name == "xgrammar":
        from pdserve.grammars.xgrammar.backend import XGrammarBackend

        return XGrammarBackend(vocabulary)
    from pdserve.grammars.llguidance.backend import LLGuidanceBackend

    assert name == "llguidance", name
    return LLGuidanceBackend(vocabulary)
