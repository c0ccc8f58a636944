"""The checks of hyper-connections."""

from dataclasses import replace

from torch import Tensor

from pdserve.kernels.hyper import HyperConnection, HyperKernels
from pdserve.runner.kernel_check.checker import CheckGroup, checks


class HyperChecks(CheckGroup, HyperKernels):
    @checks("hyper.expand")
    def expand(self, x: Tensor, num_streams: int) -> Tensor:
        checker = self.checker
        counts = list(checker.sizes.rows)
        x = checker.like(x, counts[-1])
        expected = checker.reference.hyper.expand(x.float(), num_streams)
        return checker.compare_by_rows(lambda n: checker.kernels.hyper.expand(x[:n], num_streams), expected, counts)

    @checks("hyper.gates")
    def gates(self, streams: Tensor, connection: HyperConnection) -> Tensor:
        """The weights are random too. The model's own might leave every gate fully open or shut."""
        checker = self.checker
        counts = list(checker.sizes.rows)
        streams = checker.like(streams, counts[-1], scale=3.0)
        weight = checker.like(connection.weight, scale=streams.shape[1] ** -0.5)
        scale = checker.like(connection.scale)
        connection = replace(connection, weight=weight, scale=scale, bias=checker.like(connection.bias))
        expected = checker.reference.hyper.gates(streams, connection)
        return checker.compare_by_rows(lambda n: checker.kernels.hyper.gates(streams[:n], connection), expected, counts)

    @checks("hyper.collapse")
    def collapse(self, streams: Tensor, gates: Tensor, num_streams: int) -> Tensor:
        checker = self.checker
        counts = list(checker.sizes.rows)
        streams = checker.like(streams, counts[-1])
        gates = checker.like(gates, counts[-1])
        expected = checker.reference.hyper.collapse(streams, gates, num_streams)
        collapse = checker.kernels.hyper.collapse
        return checker.compare_by_rows(lambda n: collapse(streams[:n], gates[:n], num_streams), expected, counts)

    @checks("hyper.combine")
    def combine(self, x: Tensor, streams: Tensor, gates: Tensor) -> Tensor:
        checker = self.checker
        counts = list(checker.sizes.rows)
        x, streams, gates = (checker.like(example, counts[-1]) for example in (x, streams, gates))
        expected = checker.reference.hyper.combine(x.float(), streams, gates)
        combine = checker.kernels.hyper.combine
        return checker.compare_by_rows(lambda n: combine(x[:n], streams[:n], gates[:n]), expected, counts)
