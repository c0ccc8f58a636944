"""Text to token ids and back, and chat templates."""

import asyncio
import functools
import inspect
import re
import tempfile
from itertools import accumulate
from pathlib import Path
from typing import Any

from pdserve.errors import RequestError, StartupError, one_line
from pdserve.grammars.vocabulary import BYTE_LETTERS, Vocabulary
from pdserve.models.files import TOKENIZER_FILES, read_text

INLINE_CHARACTERS = 4000  # longer texts are tokenized on a thread, so that streams keep flowing
USUAL_CHARACTERS = 5  # of a token
SLICE_CHARACTERS = 16384
SEAM_TOKENS = 16  # more than cutting a text can add to its count


class Tokenizer:
    """A folder with no tokenizer files gives one that takes token ids only, and decodes to no text."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        self.has_text = any((folder / name).exists() for name in TOKENIZER_FILES)
        self.end_of_text: set[int] = set()
        self.special: dict[int, str] = {}  # and how they are spelled
        self.piece = functools.cache(self._piece)
        if self.has_text:
            self._inner = _load(folder)
            self._inner.chat_template = chat_template or self._inner.chat_template
            self.end_of_text = {self._inner.eos_token_id} - {None}
            self.special = {
                id: token.content for id, token in self._inner.added_tokens_decoder.items() if token.special
            }
            self._longest_token = max(len(self._inner.convert_ids_to_tokens(i) or "") for i in range(len(self._inner)))

    @property
    def chat_template(self) -> str | None:
        """Of several, the one that renders tools."""
        template = self._inner.chat_template if self.has_text else None
        return template.get("tool_use", template.get("default")) if isinstance(template, dict) else template

    def vocabulary(self, size: int, end_of_text: set[int]) -> Vocabulary:
        if not (self.has_text and self._inner.is_fast):
            raise RequestError("structured output needs a model with a tokenizer.json")
        return Vocabulary.of(self._inner, size, end_of_text)

    async def encode(self, text: str, limit: int, *, special_tokens: bool) -> list[int]:
        self._require_text()
        if not text:
            raise RequestError("the prompt is empty")

        def encode(part: str) -> list[int]:
            return list(self._inner.encode(part, add_special_tokens=special_tokens, verbose=False))

        def within_limit() -> list[int]:
            """A text that looks too long is counted in slices first, to spend no more on it than on one that fits."""
            slices = range(0, len(text), SLICE_CHARACTERS) if len(text) > USUAL_CHARACTERS * limit else ()
            counts = accumulate(len(encode(text[at : at + SLICE_CHARACTERS])) - SEAM_TOKENS for at in slices)
            if len(text) > limit * self._longest_token or any(count > limit for count in counts):
                raise RequestError(
                    f"the prompt of {len(text)} characters is too long for the context of {limit} tokens"
                )
            return encode(text)

        return encode(text) if len(text) <= INLINE_CHARACTERS else await asyncio.to_thread(within_limit)

    def decode(self, ids: list[int], *, skip_special: bool = False) -> str:
        if not self.has_text:
            return ""
        return str(self._inner.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False))

    def _piece(self, token: int) -> bytes:
        """A token's own bytes, which may be part of a character."""
        spelling = self._inner.convert_ids_to_tokens(token) if self.has_text and token >= 0 else None
        if spelling is None:
            return b""
        text = self.decode([token])
        if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        if "\ufffd" in text and all(letter in BYTE_LETTERS for letter in spelling):
            return bytes(BYTE_LETTERS[letter] for letter in spelling)
        return (spelling.replace("\u2581", " ") if spelling.startswith("\u2581") else text).encode()

    def render_chat(self, messages: list[dict[str, Any]], variables: dict[str, Any], **options: Any) -> str:
        """`options` are those of transformers, and `variables` the client's."""
        self._require_text()
        if not self._inner.chat_template:
            raise RequestError("this model has no chat template. Use /v1/completions, or start with --chat-template.")
        if reserved := variables.keys() & inspect.signature(self._inner.apply_chat_template).parameters:
            raise RequestError(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}")
        try:
            return str(self._inner.apply_chat_template(messages, tokenize=False, **options, **variables))
        except Exception as error:  # a template is a program, and refuses a conversation in any way it likes
            raise RequestError(f"the model's chat template refused the messages: {one_line(error)}") from error

    def _require_text(self) -> None:
        if not self.has_text:
            raise RequestError("this model's folder has no tokenizer, so prompts must be token ids")


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer

    # transformers rejects a byte-order mark, so it reads from a copy that has none.
    with tempfile.TemporaryDirectory() as plain:
        try:
            for path in folder.iterdir():
                if path.suffix in (".json", ".jinja", ".txt") and path.is_file():
                    Path(plain, path.name).write_text(read_text(path), encoding="utf-8")
                else:
                    Path(plain, path.name).symlink_to(path)
            return AutoTokenizer.from_pretrained(plain, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise StartupError(f"cannot load the tokenizer in {folder}: {one_line(error)}") from error
