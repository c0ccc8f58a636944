"""The collectives of a group of ranks, over torch.distributed.

Each goes through `Kernels.host_call`, so that a recorded forward pass pauses for it and makes it again on replay.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from pdserve.errors import one_line
from pdserve.kernels.interface import Kernels

POINT_TO_POINT_DEVICES = ("cpu",)  # on these, an all-reduce is made of sends and receives
ONE_TRIP_BYTES = 1 << 19  # an all-reduce that would send more takes two trips: a reduce-scatter and an all-gather


class LostRankError(Exception):
    """A collective failed, because another rank has gone."""


@contextmanager
def reporting_lost_ranks() -> Iterator[None]:
    """Turns a failure of torch.distributed into a `LostRankError`."""
    try:
        yield
    except RuntimeError as error:  # gloo has no narrower kind for a connection that has closed
        raise LostRankError(one_line(error)) from error


class ParallelGroup:
    """Ranks that compute together. Every member must make the same calls in the same order.

    With no process group it is one rank alone, and every collective returns its input.
    """

    def __init__(self, process_group: Any = None) -> None:
        self._process_group = process_group
        self.rank: int = 0 if process_group is None else process_group.rank()
        self.size: int = 1 if process_group is None else process_group.size()
        self._gathered_rows = [0] * self.size  # how many each member gave to the last `all_gather`

    def all_reduce(self, kernels: Kernels, x: Tensor) -> Tensor:
        """The sum over the members, which is the same on each, bit for bit. It may overwrite `x`."""
        if self.size == 1:
            return x
        return kernels.host_call(self._all_reduce, x, *x.shape)

    def broadcast(self, x: Tensor) -> Tensor:
        """Copies the first member's `x` into that of every other."""
        if self.size > 1:
            with reporting_lost_ranks():
                self._process_group.broadcast([x]).wait()
        return x

    def gather(self, kernels: Kernels, x: Tensor, width: int) -> Tensor:
        """Joins each member's `shard_range` of `width` columns on the first member. The others' result is garbage."""
        if self.size == 1:
            return x
        widths = [len(shard_range(width, rank, self.size)) for rank in range(self.size)]

        def gather(local: Tensor) -> Tensor:
            if self.rank != 0:
                self._send(local, 0)
                return local.new_empty(len(local), width)
            others = [self._recv(rank, local, widths[rank]) for rank in range(1, self.size)]
            return torch.cat([local, *others], dim=1)

        return kernels.host_call(gather, x, len(x), width)

    def all_gather(self, kernels: Kernels, x: Tensor) -> Tensor:
        """The rows of all members, end to end. Members may have different numbers of rows."""
        if self.size == 1:
            return x
        return kernels.host_call(self._all_gather, x, self.size * len(x), x.shape[1])

    def reduce_scatter(self, kernels: Kernels, gathered: Tensor, like: Tensor) -> Tensor:
        """Sums over the members, and returns the rows that this one gave to the last `all_gather`, as `like`."""
        if self.size == 1:
            return gathered

        def reduce_scatter(rows: Tensor) -> Tensor:
            first_row = sum(self._gathered_rows[: self.rank])
            return self._all_reduce(rows).narrow(0, first_row, self._gathered_rows[self.rank])

        return kernels.host_call(reduce_scatter, gathered, len(like), gathered.shape[1])

    def send_next(self, kernels: Kernels, x: Tensor) -> None:
        """Sends `x` to the next member, which is the next pipeline stage."""

        def send(rows: Tensor) -> Tensor:
            self._send(rows, self.rank + 1)
            return rows[:, :0]  # a host call must have a result

        kernels.host_call(send, x, len(x), 0)

    def recv_prev(self, kernels: Kernels, like: Tensor, width: int) -> Tensor:
        """Receives from the previous member a row of `width` floats for each element of `like`."""
        return kernels.host_call(lambda rows: self._recv(self.rank - 1, rows, width), like, len(like), width)

    def _all_reduce(self, x: Tensor) -> Tensor:
        """On a CPU it adds in the order of the members: gloo's all-reduce is slower, and its order varies."""
        x = x.float()
        if x.device.type not in POINT_TO_POINT_DEVICES:
            return self._library_all_reduce(x)

        # Each member adds up one piece: all of a small tensor, or its own shard of a large one, which it then sends on.
        flat = x.view(-1)
        two_trips = x.nbytes * (self.size - 1) > ONE_TRIP_BYTES
        pieces = flat.tensor_split(self.size) if two_trips else [flat] * self.size
        local = pieces[self.rank]
        terms = [local if rank == self.rank else torch.empty_like(local) for rank in range(self.size)]
        self._all_to_all(pieces, terms)
        local.copy_(reduce(Tensor.add_, terms))
        if two_trips:
            self._all_to_all([local] * self.size, pieces)
        return x

    def _library_all_reduce(self, x: Tensor) -> Tensor:
        if x.numel():
            with reporting_lost_ranks():
                self._process_group.allreduce([x]).wait()  # it is the stream that waits, and not the host
        return x

    def _all_gather(self, x: Tensor) -> Tensor:
        """The members first tell each other how many rows they have."""
        counts = torch.full((self.size, 1), len(x))
        self._all_to_all([counts[self.rank]] * self.size, counts.unbind())
        self._gathered_rows = counts.view(-1).tolist()

        gathered = x.new_zeros(sum(self._gathered_rows), x.shape[1])
        pieces = gathered.split(self._gathered_rows)
        pieces[self.rank].copy_(x)
        if x.device.type not in POINT_TO_POINT_DEVICES:  # the library's all-gather needs pieces of one size
            return self._library_all_reduce(gathered)
        self._all_to_all([pieces[self.rank]] * self.size, pieces)
        return gathered

    def _all_to_all(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Sends each other member its entry of `outgoing`, and fills its entry of `incoming`."""
        group = self._process_group
        others = [rank for rank in range(self.size) if rank != self.rank]
        with reporting_lost_ranks():
            pending = [group.recv([incoming[rank]], rank, 0) for rank in others if incoming[rank].numel()]
            pending += [group.send([outgoing[rank]], rank, 0) for rank in others if outgoing[rank].numel()]
            for work in pending:
                work.wait()

    def _send(self, x: Tensor, rank: int) -> None:
        if x.numel():
            with reporting_lost_ranks():
                self._process_group.send([x], rank, 0).wait()

    def _recv(self, rank: int, like: Tensor, width: int) -> Tensor:
        x = like.new_empty(len(like), width, dtype=torch.float32)
        if x.numel():
            with reporting_lost_ranks():
                self._process_group.recv([x], rank, 0).wait()
        return x


def shard_range(count: int, rank: int, num_ranks: int) -> range:
    """A rank's contiguous shard of `count` things, which need not divide evenly."""
    return range(rank * count // num_ranks, (rank + 1) * count // num_ranks)
