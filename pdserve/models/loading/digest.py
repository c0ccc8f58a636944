"""A digest of the weights that ranks compute a shard at a time, and that is the same however they are sharded.

A shard's hash is the sum of each element's bits times an odd number that follows from its place in the whole
tensor, modulo 2**64. So the hashes of shards add up to that of the whole, and no single change goes unseen.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray


def shard_digest(name: str, shard: Sequence[range], bits: NDArray[Any]) -> dict[str, int]:
    """The hash of one shard, under a key of its tensor's name and its ranges. `bits` are its elements as integers."""
    for axis in reversed(range(len(shard))):
        bits = np.einsum("...i,i", bits, _factors(axis, shard[axis]))  # which upcasts through a small buffer
    ranges = ",".join(f"{each.start}:{each.stop}" for each in shard)
    return {f"{name} {ranges}": int(bits)}


def weights_digest(ranks: Iterable[dict[str, int]]) -> str:
    """The digest of a whole model, from the shard digests of every rank. A shard that several hold counts once."""
    totals: Counter[str] = Counter()
    for key, value in {item for digests in ranks for item in digests.items()}:
        name, _, _ = key.rpartition(" ")
        totals[name] += value
    return xxhash.xxh3_64_hexdigest(" ".join(f"{name} {totals[name] % 2**64}" for name in sorted(totals)).encode())


def _factors(axis: int, indices: range) -> NDArray[np.uint64]:
    """A pseudo-random odd number for each of these indices along an axis."""
    mixed = np.arange(indices.start, indices.stop, dtype=np.uint64) + np.uint64((axis + 1) << 40)
    for _ in range(3):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(31)
    return mixed | np.uint64(1)
