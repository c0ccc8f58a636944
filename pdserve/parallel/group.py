"""Ranks that compute together. Every member must make the same calls in the same order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pdserve.errors import one_line
from pdserve.kernels.interface import Kernels


class LostRankError(Exception):
    pass


@contextmanager
def collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo has no narrower kind for a connection that has closed
        raise LostRankError(one_line(error)) from error


class Group:
    """With no process group it is one rank alone, and every collective returns its input."""

    def __init__(self, processes: Any = None) -> None:
        self._processes = processes
        self.rank: int = 0 if processes is None else processes.rank()
        self.size: int = 1 if processes is None else processes.size()
        self._rows = [0] * self.size  # that each member gave to the last `stack`

    def sum(self, kernels: Kernels, x: Tensor) -> Tensor:
        """The same on every member, bit for bit. It may overwrite `x`."""
        return x if self.size == 1 else kernels.outside(self._sum, x, *x.shape)

    def join(self, kernels: Kernels, x: Tensor, width: int) -> Tensor:
        """Each member's `span` of `width` columns, side by side. Only the first member's result is whole."""
        widths = [len(span(width, rank, self.size)) for rank in range(self.size)]

        def join(own: Tensor) -> Tensor:
            if self.rank:
                self._send(own, 0)
                return own.new_empty(len(own), width)
            return torch.cat([own, *(self._receive(rank, len(own), widths[rank]) for rank in range(1, self.size))], 1)

        return x if self.size == 1 else kernels.outside(join, x, len(x), width)

    def stack(self, kernels: Kernels, x: Tensor) -> Tensor:
        """The rows of all members, who may have different numbers of them, end to end."""
        return x if self.size == 1 else kernels.outside(self._stack, x, self.size * len(x), x.shape[1])

    def unstack(self, kernels: Kernels, stacked: Tensor, like: Tensor) -> Tensor:
        """The sum over the members of the rows that this one gave to the last `stack`, which were `like`."""

        def own_rows(rows: Tensor) -> Tensor:
            return self._sum(rows).narrow(0, sum(self._rows[: self.rank]), self._rows[self.rank])

        return stacked if self.size == 1 else kernels.outside(own_rows, stacked, len(like), stacked.shape[1])

    def pass_on(self, kernels: Kernels, x: Tensor) -> None:
        """To the next member."""
        kernels.outside(lambda rows: self._send(rows, self.rank + 1)[:, :0], x, len(x), 0)

    def take_over(self, kernels: Kernels, like: Tensor, width: int) -> Tensor:
        """From the member before: a row for each of `like`."""
        return kernels.outside(lambda rows: self._receive(self.rank - 1, len(rows), width), like, len(like), width)

    def _sum(self, x: Tensor) -> Tensor:
        if x.numel():
            with collective():
                self._processes.allreduce([x]).wait()
        return x

    def _stack(self, x: Tensor) -> Tensor:
        counts = torch.zeros(self.size, dtype=torch.int64)
        counts[self.rank] = len(x)
        self._rows = self._sum(counts).tolist()
        padded = x.new_empty(self.size, max(self._rows), x.shape[1])
        padded[self.rank, : len(x)] = x
        if padded.numel():
            with collective():
                self._processes.allgather([list(padded)], [padded[self.rank].clone()]).wait()
        return torch.cat([rows[:count] for rows, count in zip(padded, self._rows, strict=True)])

    def _send(self, x: Tensor, rank: int) -> Tensor:
        if x.numel():
            with collective():
                self._processes.send([x], rank, 0).wait()
        return x

    def _receive(self, rank: int, rows: int, width: int) -> Tensor:
        x = torch.empty(rows, width)
        if x.numel():
            with collective():
                self._processes.recv([x], rank, 0).wait()
        return x


def span(count: int, rank: int, ranks: int) -> range:
    """A rank's part of things that need not divide evenly."""
    return range(rank * count // ranks, (rank + 1) * count // ranks)
