"""What the engine needs of a grammar library."""

from abc import ABC, abstractmethod

import msgspec


class CompiledGrammar(msgspec.Struct, frozen=True):
    """One that has compiled within the limits, and is therefore safe to load in the engine."""

    key: bytes  # a digest of what was asked for, which is the same on every worker
    source: bytes  # for `Backend.load`
    slow_to_load: bool = False  # loading it takes long enough to be felt by a step on the same core


class GrammarError(Exception):
    """The grammar is invalid or too complex, or it does not allow a token. The message is for the client."""


class GrammarMatcher(ABC):
    """A place in a grammar. One thread at a time may use it, and its slow calls release the GIL."""

    @abstractmethod
    def copy(self) -> "GrammarMatcher":
        """Any number of threads may copy a matcher that nobody moves."""

    @abstractmethod
    def accept_token(self, token: int) -> None: ...

    @abstractmethod
    def next_token_mask(self) -> bytes:
        """Bit `t % 8` of byte `t // 8` says whether token `t` may come next. It is padded to whole 32-bit words.

        The end-of-text tokens are allowed exactly where the text is complete. Some token always is.
        """


class GrammarBackend(ABC):
    @abstractmethod
    def load(self, source: bytes) -> GrammarMatcher:
        """At the start of the grammar. From any thread."""
