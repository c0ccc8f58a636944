"""What a grammar backend provides, and the compiled grammar that goes from the HTTP process to the engine."""

from abc import ABC, abstractmethod

import msgspec

from pdserve.grammars.ir import Expression

MAX_WHITESPACE = 32  # characters in a row between the parts of JSON; a weak model would go on for ever


class CompiledGrammar(msgspec.Struct, frozen=True):
    """A grammar that has compiled within the sandbox's limits, and is therefore safe to load in the engine."""

    key: bytes  # a digest of what was asked for, which is the same on every worker
    source: bytes  # for `GrammarBackend.load`
    slow_to_load: bool = False  # enough to be felt by a step on the same core


class GrammarMatcher(ABC):
    """A position in a grammar. One thread at a time may use it, and its slow calls release the GIL."""

    @abstractmethod
    def copy(self) -> "GrammarMatcher":
        """A matcher of its own at this position. Any number of threads may copy one that nobody advances."""

    @abstractmethod
    def accept_token(self, token: int) -> None:
        """Advances past a token. Raises GrammarError if the grammar does not allow it here."""

    @abstractmethod
    def next_token_mask(self) -> bytes:
        """Bit `t % 8` of byte `t // 8` says whether token `t` may come next. It is padded to whole 32-bit words.

        The end-of-text tokens are allowed exactly where the text is complete. Some token always is.
        """


class GrammarBackend(ABC):
    """A grammar library, set up for one vocabulary."""

    @abstractmethod
    def translate(self, root: Expression, *, any_whitespace: bool) -> bytes:
        """The source for `load`. This may take any time or memory, or crash, so only the sandbox calls it."""

    @abstractmethod
    def load(self, source: bytes) -> GrammarMatcher:
        """A matcher at the start of the grammar. Any thread may call this."""
