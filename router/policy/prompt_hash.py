"""What a policy knows of a prompt: about how long it is, and hashes of its beginnings. Pure."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple
from zlib import crc32

from msgspec import Raw

FIELDS = ("text", "input_ids", "prompt", "messages")
NAMESPACES = ("cache_salt", "extra_key")  # workers share no cache between different values
NULL = memoryview(b"null")
BYTES_PER_TOKEN = 4
IDS = re.compile(rb"\[[\s\[]{0,256}\d")
NAMESPACE_BYTES = 2048
HASHED_BYTES = 2 << 20  # about half a million tokens. More would hold up streams.

# Blocks grow with their offset, so a match is known to within an eighth and a long prompt still has few of them.
EDGES = [512]
while EDGES[-1] < HASHED_BYTES:
    EDGES.append(min(HASHED_BYTES, EDGES[-1] + max(512, EDGES[-1] // 8)))
BLOCKS = list(map(slice, [0, *EDGES], EDGES))


def _ends(edges: list[int], width: float) -> list[int]:
    return [0, *(int(edge / width) + 1 for edge in edges)]


TEXT_ENDS = _ends(EDGES, BYTES_PER_TOKEN)


class HashedPrompt(NamedTuple):
    tokens: int
    hashes: list[int]  # of all up to the end of each block
    ends: list[int]  # the tokens in no block, in the first, in the first two, and so on


def hash_prompt(fields: Mapping[str, Raw]) -> HashedPrompt:
    """From the JSON as the client spelled it, in which the next turn of a chat extends the last."""
    for name in FIELDS:
        if name in fields and (text := memoryview(fields[name])) != NULL:
            break
    else:
        return HashedPrompt(0, [], [0])
    size, width = len(text), _bytes_per_token(text)
    if name == "messages" and "tools" in fields:  # templates put them first
        size += len(tools := memoryview(fields["tools"]))
        text = memoryview(b"".join((tools[:HASHED_BYTES], text[:HASHED_BYTES])))
    running = 0
    for name in NAMESPACES:
        if name in fields and (space := memoryview(fields[name])) != NULL:
            running = crc32(space[:NAMESPACE_BYTES], crc32(name.encode(), running))
    hashed = min(size, HASHED_BYTES)
    whole = bisect_left(EDGES, hashed)
    hashes = [running := crc32(text[block], running) for block in BLOCKS[:whole]]
    hashes.append(crc32(text[BLOCKS[whole].start : hashed], running))
    ends = TEXT_ENDS[: whole + 1] if width == BYTES_PER_TOKEN else _ends(EDGES[:whole], width)
    ends.append(int(hashed / width) + 1)
    return HashedPrompt(int(size / width) + 1, hashes, ends)


def _bytes_per_token(text: memoryview) -> float:
    if IDS.match(text) is None:
        return BYTES_PER_TOKEN
    sample = bytes(text[:HASHED_BYTES])
    return len(sample) / (sample.count(b",") + 1)
