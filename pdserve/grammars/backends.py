"""The grammar backends by the names of --grammar-backend. Each library is imported only when it is opened."""

import importlib.util

from pdserve.errors import StartupError
from pdserve.grammars.interface import GrammarBackend
from pdserve.grammars.vocabulary import Vocabulary

_EXTRAS = {"xgrammar": "xgrammar", "outlines": "outlines_core"}  # the module that each needs


def check_backend(name: str) -> None:
    """Raises StartupError for a backend that is unknown or not installed, without importing it."""
    if name not in ("llguidance", *_EXTRAS, "none"):
        raise StartupError(f"--grammar-backend {name} is not supported. Use llguidance, xgrammar, outlines or none.")
    if name in _EXTRAS and importlib.util.find_spec(_EXTRAS[name]) is None:
        raise StartupError(f"--grammar-backend {name} is not installed. Run: pip install 'pdserve[{name}]'")


def open_backend(name: str, vocabulary: Vocabulary) -> GrammarBackend:
    """Imports the library, and indexes the vocabulary for it."""
    if name == "xgrammar":
        from pdserve.grammars.xgrammar.backend import XGrammarBackend

        return XGrammarBackend(vocabulary)
    if name == "outlines":
        from pdserve.grammars.outlines.backend import OutlinesBackend

        return OutlinesBackend(vocabulary)
    from pdserve.grammars.llguidance.backend import LLGuidanceBackend

    assert name == "llguidance", name
    return LLGuidanceBackend(vocabulary)
