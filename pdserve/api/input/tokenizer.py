"""Text to token ids and back, and chat templates."""

import asyncio
import functools
import inspect
import re
import tempfile
from itertools import accumulate, islice, takewhile
from pathlib import Path
from typing import Any

from pdserve.errors import RequestError, StartupError, one_line
from pdserve.grammars.vocabulary import BYTE_LEVEL_ALPHABET, Vocabulary
from pdserve.models.loading.files import TOKENIZER_FILES, copy_tokenizer, read_json

INLINE_CHARACTERS = 4000  # longer texts are tokenized on a thread, so that streams keep flowing
USUAL_CHARACTERS = 5  # of a token
SLICE_CHARACTERS = 16384
SEAM_TOKENS = 16  # more than cutting a text can add to its count
BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
BOS_SWITCH_CLASSES = ("Llama", "CodeLlama", "Gemma", "Cohere")  # of tokenizers whose BOS `add_bos_token` can take away


class Tokenizer:
    """A folder with no tokenizer files gives one that takes token ids only, and decodes to no text."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        self.has_text = any((folder / name).exists() for name in TOKENIZER_FILES)
        self.eos_token_ids: set[int] = set()
        self.special_tokens: dict[int, str] = {}  # and how they are spelled
        self.byte_tokens: frozenset[int] = frozenset()  # those of byte fallback, such as <0x0A>
        self.plain_word: list[int] = []  # one ordinary token, to decode others in the middle of a text
        self.added_before: list[int] = []  # the special tokens around a prompt, such as BOS
        self.added_after: list[int] = []
        self.token_bytes = functools.cache(self._piece)
        self._size = 0
        if self.has_text:
            self._inner = _load(folder)
            self._inner.chat_template = chat_template or self._inner.chat_template
            self.eos_token_ids = {self._inner.eos_token_id} - {None}
            self._survey_vocabulary()
            self._find_added_tokens(folder / "tokenizer_config.json")

    def _survey_vocabulary(self) -> None:
        self.special_tokens = {
            id: token.content for id, token in self._inner.added_tokens_decoder.items() if token.special
        }
        spellings = {id: spelling for spelling, id in self._inner.get_vocab().items()}
        self._size = max(spellings) + 1
        self._gaps = frozenset(range(self._size) - spellings.keys())
        self._longest_token = max(map(len, spellings.values()))
        like_bytes = (id for id, spelling in spellings.items() if BYTE_TOKEN.fullmatch(spelling))
        self.byte_tokens = frozenset(id for id in like_bytes if self.decode([id]) != spellings[id])
        words = (id for id in range(self._size) if spellings.get(id, "").isascii() and spellings.get(id, "").isalpha())
        self.plain_word = list(islice(words, 1))

    def _find_added_tokens(self, config_path: Path) -> None:
        """transformers 5 passes over `add_bos_token` beside a tokenizer.json, but DeepSeek's models rely on it."""
        encoded = self._inner("a", return_special_tokens_mask=True)
        is_added = encoded["special_tokens_mask"]
        num_before = len(list(takewhile(bool, is_added)))
        num_after = len(list(takewhile(bool, reversed(is_added[num_before:]))))
        self.added_before = encoded["input_ids"][:num_before]
        self.added_after = encoded["input_ids"][len(is_added) - num_after :]

        config = read_json(config_path) if config_path.exists() else {}
        add_bos, bos = config.get("add_bos_token"), self._inner.bos_token_id
        if add_bos is True and bos is not None and not self.added_before:
            self.added_before = [bos]
        elif add_bos is False and str(config.get("tokenizer_class")).startswith(BOS_SWITCH_CLASSES):
            self.added_before = [token for token in self.added_before if token != bos]

    def has_token(self, token: int) -> bool:
        """A model may have more logits than its tokenizer has tokens."""
        return 0 <= token < self._size and token not in self._gaps

    def spells_special(self, text: str) -> bool:
        return self._special_spellings.search(text) is not None

    @functools.cached_property
    def _special_spellings(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, filter(None, self.special_tokens.values()))) or "(?!)")

    def settings(self) -> object:
        """What a tokenizer's config can change about one vocabulary. The spacing shows in a sample's tokens."""
        if not self.has_text:
            return None
        added = [(id, token.content, token.special) for id, token in sorted(self._inner.added_tokens_decoder.items())]
        sample = self._inner.encode(f"The cat{self._inner.eos_token}the  cat\n e\u0301 12345", add_special_tokens=False)
        return added, sorted(self._inner.special_tokens_map.items()), sample

    def offsets(self, text: str, num_tokens: int) -> list[int] | None:
        """Where each token of an encoded prompt begins in its text, if the tokenizer keeps track of that."""
        if not self._inner.is_fast:
            return None
        spans = self._inner(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)[
            "offset_mapping"
        ]
        num_added = num_tokens - len(spans)
        num_after = min(num_added, len(self.added_after))
        return [0] * (num_added - num_after) + [start for start, _ in spans] + [len(text)] * num_after

    @property
    def chat_templates(self) -> dict[str, str] | str | None:
        """The only one, or all by name."""
        return self._inner.chat_template if self.has_text else None

    @property
    def chat_template(self) -> str | None:
        """Of several, the one that renders tools."""
        template = self.chat_templates
        return template.get("tool_use", template.get("default")) if isinstance(template, dict) else template

    def vocabulary(self, size: int, end_of_text: set[int]) -> Vocabulary:
        if not (self.has_text and self._inner.is_fast):
            raise RequestError("structured output needs a model with a tokenizer.json")
        return Vocabulary.from_tokenizer(self._inner, size, end_of_text)

    async def encode(self, text: str, limit: int, *, special_tokens: bool) -> list[int]:
        """With `special_tokens`, the prompt gets those that the model expects, but no BOS if it starts with one."""
        self._require_text()
        if not text:
            raise RequestError("the prompt is empty")

        def encode(part: str) -> list[int]:
            return list(self._inner.encode(part, add_special_tokens=False, verbose=False))

        def within_limit() -> list[int]:
            """A text that looks too long is counted in slices first, to spend no more on it than on one that fits."""
            slices = range(0, len(text), SLICE_CHARACTERS) if len(text) > USUAL_CHARACTERS * limit else ()
            counts = accumulate(len(encode(text[at : at + SLICE_CHARACTERS])) - SEAM_TOKENS for at in slices)
            if len(text) > limit * self._longest_token or any(count > limit for count in counts):
                raise RequestError(
                    f"the prompt of {len(text)} characters is too long for the context of {limit} tokens"
                )
            return encode(text)

        tokens = encode(text) if len(text) <= INLINE_CHARACTERS else await asyncio.to_thread(within_limit)
        if not special_tokens:
            return tokens
        already_there = tokens[: len(self.added_before)] == self.added_before
        return [*([] if already_there else self.added_before), *tokens, *self.added_after]

    def decode(self, ids: list[int], *, skip_special: bool = False) -> str:
        if not self.has_text:
            return ""
        return str(self._inner.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False))

    def _piece(self, token: int) -> bytes:
        """A token's own bytes, which may be part of a character."""
        if not self.has_token(token):
            return b""
        spelling = self._inner.convert_ids_to_tokens(token)
        if token in self.byte_tokens:
            return bytes.fromhex(spelling[3:5])
        text = self.decode([*self.plain_word, token]).removeprefix(self.decode(self.plain_word))
        if "\ufffd" in text and all(letter in BYTE_LEVEL_ALPHABET for letter in spelling):
            return bytes(BYTE_LEVEL_ALPHABET[letter] for letter in spelling)
        return text.encode()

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
        copy_tokenizer(folder, Path(plain))
        try:
            return AutoTokenizer.from_pretrained(plain, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise StartupError(f"cannot load the tokenizer in {folder}: {one_line(error)}") from error
