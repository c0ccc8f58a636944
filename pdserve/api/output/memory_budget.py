"""Bounds the memory that the answers under way hold together, each of which is within the bounds of cost.py.

It counts what they hold so far. Reserving the most that each might come to would turn ordinary requests away, since
few run to their max_tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pdserve.errors import Failure

OWN_BYTES = 4 << 20  # that an answer may hold whatever the others do
LEAST_SHARED_BYTES = 256 << 20
SHARE_OF_FREE_MEMORY = 0.05  # when the worker starts

NO_MEMORY = Failure(
    429,
    "the worker's memory for large requests is in use. Try again later, read streams as they come, "
    "or send fewer prompts, choices or logprobs in each request",
)


@dataclass(eq=False, slots=True)
class ResponseMemory:
    """The bytes of one answer."""

    holdings: "ResponseMemoryBudget"
    nbytes: int = 0

    def grow(self, nbytes: int) -> bool:
        """False if the answer must end for lack of memory."""
        before = self.nbytes
        self.nbytes += nbytes
        return self.nbytes <= OWN_BYTES or self.holdings.share(self, self.nbytes - max(before, OWN_BYTES))


class ResponseMemoryBudget:
    def __init__(self, free_bytes: int) -> None:
        self._left = max(LEAST_SHARED_BYTES, int(SHARE_OF_FREE_MEMORY * free_bytes))
        self._shared: dict[
            ResponseMemory, int
        ] = {}  # bytes beyond their own, in the order in which they came to need any

    @contextmanager
    def open(self) -> Iterator[ResponseMemory]:
        holding = ResponseMemory(self)
        try:
            yield holding
        finally:
            self._left += self._shared.pop(holding, 0)

    def share(self, holding: ResponseMemory, nbytes: int) -> bool:
        """The oldest may always grow, so that one large answer gets through however many are sent at once.

        It is not counted, or it alone could end all the others.
        """
        self._shared[holding] = self._shared.get(holding, 0) + nbytes
        self._left -= nbytes
        oldest, its_bytes = next(iter(self._shared.items()))
        return holding is oldest or self._left + its_bytes >= 0
