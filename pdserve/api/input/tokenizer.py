"""The model's tokenizer and chat template, as a thin layer over those of transformers."""

import asyncio
import functools
import inspect
import json
import re
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from pdserve.api.input.tokenizer_loading import load_hf_tokenizer, processor_template
from pdserve.errors import RequestError, one_line
from pdserve.grammars.vocabulary import BYTE_LEVEL_ALPHABET, Vocabulary
from pdserve.models.loading.folder import TIKTOKEN, tokenizer_config, vocabulary_file
from router.protocol.errors import text_over_context

INLINE_CHARACTERS = 4000  # longer texts are tokenized on a thread, so that streams keep flowing
USUAL_CHARACTERS_PER_TOKEN = 5
SLICE_CHARACTERS = 16384
SEAM_TOKENS = 16  # more than cutting a text can add to its count
BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
BOS_SWITCH_CLASSES = ("Llama", "CodeLlama", "Gemma", "Cohere")  # of tokenizers whose BOS `add_bos_token` can take away
NO_CHAT_TEMPLATE = (
    "this model has no chat template. Use /v1/completions, or start the workers with --chat-template and a Jinja file "
    "for its format"
)


class Tokenizer:
    """Encodes prompts, decodes tokens and renders chats.

    A folder with no tokenizer files gives one that takes token ids only, and decodes to no text.
    """

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        path = vocabulary_file(folder)
        self.has_text = path is not None
        self.eos_token_ids: set[int] = set()
        self.special_tokens: dict[int, str] = {}  # their text, by id
        self.byte_tokens: frozenset[int] = frozenset()  # those of byte fallback, such as <0x0A>
        self.plain_word: list[int] = []  # one ordinary token, to decode others in the middle of a text
        self.added_before: list[int] = []  # the special tokens around a prompt, such as BOS
        self.added_after: list[int] = []
        self.token_bytes = functools.cache(self._token_bytes)
        self._size = 0
        if path is not None:
            self._hf = load_hf_tokenizer(path)
            self._hf.chat_template = chat_template or self._hf.chat_template or processor_template(folder)
            self._sorts_tools = path.name == TIKTOKEN  # as Kimi's code does with their keys, before its template
            self.eos_token_ids = {self._hf.eos_token_id} - {None}
            self._scan_vocabulary()
            self._find_added_tokens(tokenizer_config(folder))

    def _scan_vocabulary(self) -> None:
        """Finds the special tokens, the byte-fallback tokens, the unused ids and a plain word."""
        self.special_tokens = {
            id: token.content for id, token in self._hf.added_tokens_decoder.items() if token.special
        }
        spellings = {id: spelling for spelling, id in self._hf.get_vocab().items()}
        self._size = max(spellings) + 1
        self._unused_ids = frozenset(range(self._size) - spellings.keys())
        self._longest_token = max(map(len, spellings.values()))
        like_bytes = (id for id, spelling in spellings.items() if BYTE_TOKEN.fullmatch(spelling))
        self.byte_tokens = frozenset(id for id in like_bytes if self.decode([id]) != spellings[id])
        words = (id for id in range(self._size) if spellings.get(id, "").isascii() and spellings.get(id, "").isalpha())
        self.plain_word = list(islice(words, 1))

    def _find_added_tokens(self, config: dict[str, Any]) -> None:
        """Finds the special tokens that go before and after a prompt, by encoding a sample."""
        encoded = self._hf("a", return_special_tokens_mask=True)
        is_added = encoded["special_tokens_mask"]
        num_before = len(list(takewhile(bool, is_added)))
        num_after = len(list(takewhile(bool, reversed(is_added[num_before:]))))
        self.added_before = encoded["input_ids"][:num_before]
        self.added_after = encoded["input_ids"][len(is_added) - num_after :]

        # transformers 5 passes over `add_bos_token` beside a tokenizer.json, but DeepSeek's models rely on it.
        add_bos = config.get("add_bos_token")
        bos = self._hf.bos_token_id
        if add_bos is True and bos is not None and not self.added_before:
            self.added_before = [bos]
        elif add_bos is False and str(config.get("tokenizer_class")).startswith(BOS_SWITCH_CLASSES):
            self.added_before = [token for token in self.added_before if token != bos]

    def has_token(self, token: int) -> bool:
        """Whether this id has any text. A model may have more logits than its tokenizer has tokens."""
        return 0 <= token < self._size and token not in self._unused_ids

    def spells_special(self, text: str) -> bool:
        """Whether the text contains that of a special token."""
        return self._special_spellings.search(text) is not None

    @functools.cached_property
    def _special_spellings(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, filter(None, self.special_tokens.values()))) or "(?!)")

    def settings(self) -> object:
        """For the fingerprint: what a config can change about one vocabulary. Spacing shows in a sample's tokens."""
        if not self.has_text:
            return None
        added = [(id, token.content, token.special) for id, token in sorted(self._hf.added_tokens_decoder.items())]
        sample = self._hf.encode(f"The cat{self._hf.eos_token}the  cat\n e\u0301 12345", add_special_tokens=False)
        return added, sorted(self._hf.special_tokens_map.items()), sample

    def offsets(self, text: str, num_tokens: int) -> list[int] | None:
        """Where each token of an encoded prompt begins in its text, if the tokenizer keeps track of that."""
        if not self._hf.is_fast:
            return None
        encoded = self._hf(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = encoded["offset_mapping"]
        num_added = num_tokens - len(spans)
        num_after = min(num_added, len(self.added_after))
        return [0] * (num_added - num_after) + [start for start, _ in spans] + [len(text)] * num_after

    @property
    def chat_templates(self) -> dict[str, str] | str | None:
        """The model's only chat template, or all of them by name."""
        return self._hf.chat_template if self.has_text else None

    @property
    def chat_template(self) -> str | None:
        """The chat template. Of several, it is the one that renders tools."""
        template = self.chat_templates
        return template.get("tool_use", template.get("default")) if isinstance(template, dict) else template

    def vocabulary(self, size: int, eos_token_ids: set[int]) -> Vocabulary:
        """The bytes of every token, which grammars are matched against."""
        if not (self.has_text and self._hf.is_fast):
            raise RequestError("structured output needs a model with a tokenizer.json")
        return Vocabulary.from_tokenizer(self._hf, size, eos_token_ids)

    async def encode(self, text: str, context_length: int, *, special_tokens: bool) -> list[int]:
        """Tokenizes a prompt. With `special_tokens` it gets those that the model expects, but no second BOS."""
        self._require_text()
        if not text:
            raise RequestError("the prompt is empty")
        if len(text) <= INLINE_CHARACTERS:
            tokens = self._encode(text)
        else:
            tokens = await asyncio.to_thread(self._encode_long, text, context_length)
        if not special_tokens:
            return tokens
        has_prefix = tokens[: len(self.added_before)] == self.added_before
        prefix = [] if has_prefix else self.added_before
        return [*prefix, *tokens, *self.added_after]

    def _encode(self, text: str) -> list[int]:
        return list(self._hf.encode(text, add_special_tokens=False, verbose=False))

    def _encode_long(self, text: str, context_length: int) -> list[int]:
        if self._cannot_fit(text, context_length):
            raise RequestError(text_over_context(len(text), context_length))
        return self._encode(text)

    def _cannot_fit(self, text: str, context_length: int) -> bool:
        """Whether a text is surely too long. It is counted in slices, to spend no more on it than on one that fits."""
        if len(text) > context_length * self._longest_token:
            return True
        if len(text) <= context_length * USUAL_CHARACTERS_PER_TOKEN:
            return False
        min_tokens = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            min_tokens += len(self._encode(text[start : start + SLICE_CHARACTERS])) - SEAM_TOKENS
            if min_tokens > context_length:
                return True
        return False

    def decode(self, ids: list[int], *, skip_special: bool = False) -> str:
        if not self.has_text:
            return ""
        return str(self._hf.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False))

    def _token_bytes(self, token: int) -> bytes:
        """A token's own bytes, which may be part of a character. `token_bytes` caches them."""
        if not self.has_token(token):
            return b""
        spelling = self._hf.convert_ids_to_tokens(token)
        if token in self.byte_tokens:
            return bytes.fromhex(spelling[3:5])
        text = self.decode([*self.plain_word, token]).removeprefix(self.decode(self.plain_word))
        if "\ufffd" in text and all(letter in BYTE_LEVEL_ALPHABET for letter in spelling):
            return bytes(BYTE_LEVEL_ALPHABET[letter] for letter in spelling)
        return text.encode()

    def render_chat(self, messages: list[dict[str, Any]], variables: dict[str, Any], **options: Any) -> str:
        """Applies the chat template. `options` are those of transformers, and `variables` the client's."""
        self._require_text()
        if not self._hf.chat_template:
            raise RequestError(NO_CHAT_TEMPLATE)
        if reserved := variables.keys() & inspect.signature(self._hf.apply_chat_template).parameters:
            raise RequestError(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}")
        if self._sorts_tools and options.get("tools"):
            options["tools"] = json.loads(json.dumps(options["tools"], sort_keys=True))
        try:
            return str(self._hf.apply_chat_template(messages, tokenize=False, **options, **variables))
        except Exception as error:  # a template is a program, and refuses a conversation in any way it likes
            raise RequestError(f"the model's chat template refused the messages: {one_line(error)}") from error

    def _require_text(self) -> None:
        if not self.has_text:
            raise RequestError("this model's folder has no tokenizer, so prompts must be token ids")
