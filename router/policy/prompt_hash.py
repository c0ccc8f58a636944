"""Estimates a prompt's length and hashes its prefixes, without tokenizing or even decoding it. Pure.

It works on the JSON as the client spelled it, in which the next turn of a chat extends the last.
"""

import re
from bisect import bisect_left
from collections.abc import Mapping
from itertools import islice, pairwise
from typing import NamedTuple
from zlib import crc32

from msgspec import Raw

from router.protocol.response_store import STRING_ITEM_START

PROMPT_FIELDS = ("text", "input_ids", "prompt", "messages", "input")  # the first that is set counts
CONVERSATION_FIELDS = ("messages", "input")
PREAMBLE_FIELDS = ("tools", "system", "instructions")  # which templates put before a conversation
CACHE_NAMESPACE_FIELDS = ("cache_salt", "extra_key")  # workers share no cache between different values

BYTES_PER_TOKEN = 4  # of text
MIN_BLOCK_BYTES = 512
MAX_HASHED_BYTES = 2 << 20  # about half a million tokens. More would hold up streams.
MAX_NAMESPACE_BYTES = 2048
JSON_NULL = memoryview(b"null")
BILLING_HEADER = re.compile(rb'.{0,64}"x-anthropic-billing-header:[^"]{0,1024}', re.DOTALL)
STARTS_WITH_TOKEN_IDS = re.compile(rb"\[[\s\[]{0,256}\d")

# Blocks also end with a conversation's first messages. Otherwise conversations that differ only in a short question
# would look alike to the end of its block, and their next turns could go to any worker that has the system prompt.
MESSAGE_END = re.compile(rb'"(?<!\\")(?=\s*(?:\}|,\s*"cache_control"))')  # the end of an object's last string
MAX_MESSAGE_ENDS = 16
MAX_SEARCHED_BYTES = 64 << 10


class HashedPrompt(NamedTuple):
    """A prompt, cut into blocks."""

    num_tokens: int  # an estimate, as are the `prefix_tokens`
    block_hashes: list[int]  # each covers everything up to the end of its block
    prefix_tokens: list[int]  # the tokens in no block, in the first, in the first two, and so on


def _block_ends() -> list[int]:
    """Blocks grow with their offset, so a match is known to within an eighth and a long prompt has few of them."""
    ends = [MIN_BLOCK_BYTES]
    while ends[-1] < MAX_HASHED_BYTES:
        block_bytes = max(MIN_BLOCK_BYTES, ends[-1] // 8)
        ends.append(min(MAX_HASHED_BYTES, ends[-1] + block_bytes))
    return ends


def _prefix_tokens(block_ends: list[int], bytes_per_token: float) -> list[int]:
    return [0, *(int(end / bytes_per_token) + 1 for end in block_ends)]


BLOCK_ENDS = _block_ends()


def hash_prompt(fields: Mapping[str, Raw]) -> HashedPrompt:
    """Hashes the prompt in a body's fields. A body without one gives an empty prompt."""
    for prompt_field in PROMPT_FIELDS:
        text = memoryview(fields.get(prompt_field, b"null"))
        if text != JSON_NULL and bytes(text[:1]) != b"{":  # on the Responses API, `text` is an object of options
            break
    else:
        return HashedPrompt(0, [], [0])
    num_bytes = len(text)
    bytes_per_token = _bytes_per_token(text)
    conversation = text if prompt_field in CONVERSATION_FIELDS else memoryview(b"")
    if prompt_field in CONVERSATION_FIELDS and (parts := _before_conversation(fields, text)):
        num_bytes += sum(map(len, parts))
        text = memoryview(b"".join(part[:MAX_HASHED_BYTES] for part in [*parts, text]))

    # Each hash continues the one before, and the first continues that of the cache's namespace.
    running_hash = 0
    for name in CACHE_NAMESPACE_FIELDS:
        if name in fields and (namespace := memoryview(fields[name])) != JSON_NULL:
            running_hash = crc32(namespace[:MAX_NAMESPACE_BYTES], crc32(name.encode(), running_hash))
    num_hashed_bytes = min(num_bytes, MAX_HASHED_BYTES)
    block_ends = BLOCK_ENDS[: bisect_left(BLOCK_ENDS, num_hashed_bytes)]
    if message_ends := _message_ends(conversation, offset=num_bytes - len(conversation)):
        block_ends = sorted({*block_ends, *message_ends})
    block_ends.append(num_hashed_bytes)
    block_hashes = []
    for start, end in pairwise([0, *block_ends]):
        running_hash = crc32(text[start:end], running_hash)
        block_hashes.append(running_hash)
    return HashedPrompt(int(num_bytes / bytes_per_token) + 1, block_hashes, _prefix_tokens(block_ends, bytes_per_token))


def _message_ends(conversation: memoryview, offset: int) -> list[int]:
    """Where the first messages end in the hashed text, in which the conversation begins at `offset`."""
    matches = MESSAGE_END.finditer(conversation[:MAX_SEARCHED_BYTES])
    ends = (offset + match.end() for match in islice(matches, MAX_MESSAGE_ENDS))
    return [end for end in ends if end < MAX_HASHED_BYTES]


def _before_conversation(fields: Mapping[str, Raw], conversation: memoryview) -> list[memoryview]:
    parts = [_without_billing_header(fields[name]) for name in PREAMBLE_FIELDS if name in fields]
    if bytes(conversation[:1]) == b'"':  # a string is hashed as the item that it will be when its response is continued
        parts.append(memoryview(b"[" + STRING_ITEM_START))
    return parts


def _without_billing_header(preamble: Raw) -> memoryview:
    """Claude Code starts its system prompt with a text that differs in each request, and that workers leave out."""
    text = memoryview(preamble)
    match = BILLING_HEADER.match(text)
    return text if match is None else text[match.end() :]


def _bytes_per_token(text: memoryview) -> float:
    """A guess for text. Token ids are counted by their commas."""
    if STARTS_WITH_TOKEN_IDS.match(text) is None:
        return BYTES_PER_TOKEN
    sample = bytes(text[:MAX_HASHED_BYTES])
    return len(sample) / (sample.count(b",") + 1)
