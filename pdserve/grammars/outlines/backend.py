"""The backend of the extra `outlines`. The library compiles a regex to a deterministic automaton over bytes.

It could index the model's tokens instead of bytes, but then each state inside a string would list nearly the whole
vocabulary, and the engine would have to hold that. So a state's mask is computed when a sequence first reaches it.
"""

import functools
from collections.abc import Callable

import msgspec
import numpy as np
import outlines_core
from numpy.typing import NDArray

from pdserve.grammars import ir
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.interface import GrammarBackend, GrammarMatcher
from pdserve.grammars.outlines.errors import cannot_enforce
from pdserve.grammars.outlines.regex_writer import END_MARK, ESCAPED_NUL, START_MARK, RegexWriter, special_token_mark
from pdserve.grammars.vocabulary import Vocabulary

MAX_STATES = 2**16 - 1
CACHED_MASKS = 128  # for each grammar

# The automaton's symbols are the 256 bytes, the end of the text, and then the grammar's special tokens.
_END_SYMBOL = 256
_FIRST_SPECIAL_SYMBOL = 257
_DEAD_STATE = 0
_START_STATE = 1


class _Source(msgspec.Struct):
    """An automaton as a table of next states, with a row for each state. Symbols that act alike share a column."""

    columns: list[bytes]  # of uint16
    column_of_symbol: list[int]
    special_tokens: list[int]  # in the order of their symbols


class OutlinesBackend(GrammarBackend):
    """Its source is the automaton itself, so only the sandbox runs the library."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = _TokenColumns(vocabulary)

    def translate(self, root: ir.Expression, *, any_whitespace: bool) -> bytes:
        writer = RegexWriter(any_whitespace)
        regex = writer.write(root)
        special_tokens = sorted(writer.special_tokens)
        symbols = [ESCAPED_NUL, *(bytes([byte]) for byte in range(1, 256)), END_MARK]
        symbols += map(special_token_mark, special_tokens)

        numbers: dict[bytes, int] = {}  # of the distinct columns
        column_of_symbol = [numbers.setdefault(column.tobytes(), len(numbers)) for column in _compile(regex, symbols)]
        return msgspec.msgpack.encode(_Source(list(numbers), column_of_symbol, special_tokens))

    def load(self, source: bytes) -> GrammarMatcher:
        automaton = _Automaton(msgspec.msgpack.decode(source, type=_Source), self._tokens)
        return _OutlinesMatcher(automaton, functools.lru_cache(CACHED_MASKS)(automaton.mask), _START_STATE)


def _compile(regex: str, symbols: list[bytes]) -> NDArray[np.uint16]:
    """The next state for each symbol and state."""
    start_symbol = len(symbols)
    library_eos = start_symbol + 1  # it needs one, which we never use
    spellings = {text: [symbol] for symbol, text in enumerate([*symbols, START_MARK])}
    alphabet = outlines_core.Vocabulary(library_eos, spellings)
    try:
        index = outlines_core.Index(regex, alphabet)
    except ValueError:  # our regexes are well formed, so it has met a limit. Its message would quote the whole regex.
        raise cannot_enforce("a grammar that is this deep") from None
    transitions = index.get_transitions()
    start = transitions.pop(index.get_initial_state())[start_symbol]
    states = dict.fromkeys([start, *transitions])
    if len(states) > MAX_STATES:
        raise cannot_enforce(f"a grammar of more than {MAX_STATES:,} states, as from a large maxLength or maxItems")

    numbers = {state: number for number, state in enumerate(states, _START_STATE)}
    table = np.full((library_eos + 1, len(states) + 1), _DEAD_STATE, np.uint16)
    for state, next_states in transitions.items():
        table[list(next_states), numbers[state]] = [numbers[next_state] for next_state in next_states.values()]
    return table[:start_symbol]


class _TokenColumns:
    """The tokens that have text, longest first. `columns[i]` holds byte `i` of all those that are long enough."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        lengths = np.array([len(text) for text in vocabulary.token_bytes])
        self.token_ids = np.argsort(-lengths)[: np.count_nonzero(lengths)]
        all_bytes = np.frombuffer(b"".join(vocabulary.token_bytes), np.uint8)
        starts = (np.cumsum(lengths) - lengths)[self.token_ids]
        self.columns = [all_bytes[starts[: np.count_nonzero(lengths > i)] + i] for i in range(lengths.max())]


class _Automaton:
    """A loaded grammar. Nothing in it changes, so its matchers share it."""

    def __init__(self, source: _Source, tokens: _TokenColumns) -> None:
        self._table = np.stack([np.frombuffer(column, np.uint16) for column in source.columns], axis=1)
        self._column_of_symbol = np.array(source.column_of_symbol)
        self._special_symbols = {token: _FIRST_SPECIAL_SYMBOL + i for i, token in enumerate(source.special_tokens)}
        self._tokens = tokens
        self._vocabulary = tokens.vocabulary

    def after_token(self, state: int, token: int) -> int:
        """The state after a token, which is the dead one if the token is not allowed."""
        if token in self._vocabulary.eos_token_ids:
            if self._after_symbol(state, _END_SYMBOL) != _DEAD_STATE:
                return self._after_symbol(state, _END_SYMBOL)
            if state != _DEAD_STATE and not self._table[state].any():  # the text has ended already
                return state
        if token in self._special_symbols:
            return self._after_symbol(state, self._special_symbols[token])
        text = self._vocabulary.token_bytes[token] if 0 <= token < len(self._vocabulary.token_bytes) else b""
        return functools.reduce(self._after_symbol, text, state) if text else _DEAD_STATE

    def mask(self, state: int) -> bytes:
        num_words = (len(self._vocabulary.token_bytes) + 31) // 32
        is_allowed = np.zeros(32 * num_words, bool)
        is_allowed[self._allowed_text_tokens(state)] = True
        for token in [*self._vocabulary.eos_token_ids, *self._special_symbols]:
            is_allowed[token] = self.after_token(state, token) != _DEAD_STATE
        if not is_allowed.any():
            raise GrammarError("the grammar allows nothing here, not even the end")
        return np.packbits(is_allowed, bitorder="little").tobytes()

    def _after_symbol(self, state: int, symbol: int) -> int:
        return int(self._table[state, self._column_of_symbol[symbol]])

    def _allowed_text_tokens(self, state: int) -> NDArray[np.intp]:
        """Walks all the tokens whose first byte is allowed through the automaton together, a byte at a time."""
        first_bytes, *later_columns = self._tokens.columns
        states = self._table[state, self._column_of_symbol][first_bytes]
        candidates = np.flatnonzero(states)
        states = states[candidates]
        for column in later_columns:
            count = np.searchsorted(candidates, len(column))  # of the candidates that are this long
            if not states[:count].any():
                break
            states[:count] = self._table[states[:count], self._column_of_symbol[column[candidates[:count]]]]
        return self._tokens.token_ids[candidates[np.flatnonzero(states)]]


class _OutlinesMatcher(GrammarMatcher):
    def __init__(self, automaton: _Automaton, cached_mask: Callable[[int], bytes], state: int) -> None:
        self._automaton = automaton
        self._cached_mask = cached_mask
        self._state = state

    def copy(self) -> GrammarMatcher:
        return _OutlinesMatcher(self._automaton, self._cached_mask, self._state)

    def accept_token(self, token: int) -> None:
        state = self._automaton.after_token(self._state, token)
        if state == _DEAD_STATE:
            raise GrammarError(f"the grammar does not allow token {token} here")
        self._state = state

    def next_token_mask(self) -> bytes:
        return self._cached_mask(self._state)
