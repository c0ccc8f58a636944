"""A digest of the weights that ranks compute a cut at a time, and that is the same however they cut.

A cut's hash is the sum of each element's bits times an odd number that follows from its place in the whole
tensor, modulo 2**64. So the hashes of cuts add up to that of the whole, and no single change goes unseen.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray


def shard_digest(name: str, cuts: Sequence[range], bits: NDArray[Any]) -> dict[str, int]:
    """`bits` are the cut's elements as unsigned integers."""
    for axis in reversed(range(len(cuts))):
        bits = np.einsum("...i,i", bits, _factors(axis, cuts[axis]))  # widens through a small buffer
    return {f"{name} {','.join(f'{cut.start}:{cut.stop}' for cut in cuts)}": int(bits)}


def weights_digest(ranks: Iterable[dict[str, int]]) -> str:
    """From the digests of every rank. A cut that several hold counts once."""
    totals: Counter[str] = Counter()
    for cut, value in {item for digests in ranks for item in digests.items()}:
        totals[cut.rpartition(" ")[0]] += value
    return xxhash.xxh3_64_hexdigest(" ".join(f"{name} {totals[name] % 2**64}" for name in sorted(totals)).encode())


def _factors(axis: int, cut: range) -> NDArray[np.uint64]:
    mixed = np.arange(cut.start, cut.stop, dtype=np.uint64) + np.uint64(axis + 1 << 40)
    for _ in range(3):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(31)
    return mixed | np.uint64(1)
