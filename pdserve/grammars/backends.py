"""The grammar backends by the names of --grammar-backend. Each library is imported only when it is opened."""

import importlib.util

from pdserve.errors import StartupError
from pdserve.grammars.interface import GrammarBackend
from pdserve.grammars.vocabulary import Vocabulary


def check_backend(name: str) -> None:
    """Raises StartupError for a backend that is unknown or not installed, without importing it."""
    if name not in ("llguidance", "xgrammar", "none"):
        raise StartupError(f"--grammar-backend {name} is not supported. Use llguidance, xgrammar or none.")
    if name == "xgrammar" and importlib.util.find_spec(name) is None:
        raise StartupError("--grammar-backend xgrammar is not installed. Run: pip install 'pdserve[xgrammar]'")


def open_backend(name: str, vocabulary: Vocabulary) -> GrammarBackend:
    """Imports the library, and indexes the vocabulary for it."""
    if name == "xgrammar":
        from pdserve.grammars.xgrammar.backend import XGrammarBackend

        return XGrammarBackend(vocabulary)
    from pdserve.grammars.llguidance.backend import LLGuidanceBackend

    assert name == "llguidance", name
    return LLGuidanceBackend(vocabulary)
