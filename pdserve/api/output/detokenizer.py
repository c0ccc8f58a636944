"""Incremental detokenization: the texts of a choice's tokens add up to the tokenizer's decoding of them all."""

from pdserve.api.input.tokenizer import Tokenizer

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
CONTEXT_TOKENS = 4  # enough for any one character
WINDOW_TOKENS = 12  # at this length the window is cut back to its context
MAX_HELD_TOKENS = 256


class Detokenizer:
    """Decodes a sliding window of tokens, since a token's text may depend on its neighbours.

    Two kinds of text are held back, because the next token can still change them:

    - the first bytes of a character, which decode to one U+FFFD for now;
    - a run of byte-fallback tokens. The tokenizer turns all of a run into U+FFFD if any of it is not UTF-8.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int] | None) -> None:
        """With a `prompt`, the text continues it. Without one, a SentencePiece tokenizer drops the first space."""
        self._tokenizer = tokenizer
        self._window: list[int] = []
        self._num_returned_chars = 0  # of the window's text
        self._num_byte_tokens = 0  # in the run at the window's end
        self.tentative = ""  # the whole characters of that run
        if prompt is not None:
            self._restart_after(prompt[-CONTEXT_TOKENS:])

    def push(self, token: int) -> str:
        """Adds a token, and returns the text that it makes final."""
        if token in self._tokenizer.byte_tokens:
            return self._push_byte(token)
        self._window.append(token)
        self._num_byte_tokens = 0
        self.tentative = ""
        text = self._tokenizer.decode(self._window).removesuffix(REPLACEMENT)
        new_text = text[self._num_returned_chars :]
        self._num_returned_chars += len(new_text)
        # A token without text may be a space that the tokenizer trims until a word follows.
        if len(self._window) >= (WINDOW_TOKENS if new_text else MAX_HELD_TOKENS):
            self._window = self._window[-CONTEXT_TOKENS:]
            self._num_returned_chars = len(self._tokenizer.decode(self._window).removesuffix(REPLACEMENT))
        return new_text

    def flush(self) -> str:
        """Returns all the text that is held back, as it decodes if nothing follows."""
        held = self._held_text()
        if held:
            self._restart_after(self._window[-CONTEXT_TOKENS:])
        return held

    def _push_byte(self, token: int) -> str:
        """Adds a byte-fallback token to the open run of them."""
        # A very long run is decoded in parts that end between characters, so that the stream keeps flowing.
        continues_character = self._tokenizer.token_bytes(token)[0] & 0xC0 == 0x80
        limit = MAX_HELD_TOKENS + (CONTEXT_TOKENS if continues_character else 0)
        new_text = self.flush() if self._num_byte_tokens >= limit else ""
        self._window.append(token)
        self._num_byte_tokens += 1
        held = self._held_text()
        if not held.endswith(REPLACEMENT):
            self.tentative = held
        return new_text

    def _held_text(self) -> str:
        return self._tokenizer.decode(self._window)[self._num_returned_chars :]

    def _restart_after(self, context: list[int]) -> None:
        """Starts a new window with these tokens, whose text counts as returned."""
        # A plain word goes first, to take any trimming. It also ends any bytes, which must not join the next ones.
        word = self._tokenizer.plain_word
        self._window = [*word, *context]
        ends_in_byte = not self._tokenizer.byte_tokens.isdisjoint(context[-1:])
        if ends_in_byte or self._tokenizer.decode(self._window).endswith(REPLACEMENT):
            self._window += word
        self._num_returned_chars = len(self._tokenizer.decode(self._window))
        self._num_byte_tokens = 0
        self.tentative = ""
