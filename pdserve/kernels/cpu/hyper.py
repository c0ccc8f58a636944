"""The kernels of hyper-connections over the C++ library: csrc/hyper.h."""

from torch import Tensor

from pdserve.kernels.cpu.launcher import KernelLauncher
from pdserve.kernels.hyper import HyperConnection, HyperKernels


class CpuHyper(HyperKernels):
    def __init__(self, launcher: KernelLauncher) -> None:
        self._launcher = launcher

    def expand(self, x: Tensor, num_streams: int) -> Tensor:
        rows, hidden = x.shape
        out = self._launcher.empty(rows, num_streams * hidden)
        self._launcher.call("hyper_expand", rows, x, out, num_streams, hidden)
        return out

    def gates(self, streams: Tensor, connection: HyperConnection) -> Tensor:
        num_gates, width = connection.weight.shape
        out = self._launcher.empty(len(streams), num_gates)
        tensors = (streams, connection.weight, connection.scale, connection.bias, out)
        counts = (connection.num_streams, width, num_gates, connection.sinkhorn_iters)
        epsilons = (float(connection.norm_eps), float(connection.eps))
        self._launcher.call("hyper_gates", len(streams), *tensors, *counts, *epsilons)
        return out

    def collapse(self, streams: Tensor, gates: Tensor, num_streams: int) -> Tensor:
        rows = len(streams)
        hidden = streams.shape[1] // num_streams
        out = self._launcher.empty(rows, hidden)
        self._launcher.call("hyper_collapse", rows, None, streams, gates, out, num_streams, hidden, gates.shape[1])
        return out

    def combine(self, x: Tensor, streams: Tensor, gates: Tensor) -> Tensor:
        rows, width = streams.shape
        hidden = x.shape[1]
        out = self._launcher.empty(rows, width)
        self._launcher.call("hyper_combine", rows, x, streams, gates, out, width // hidden, hidden, gates.shape[1])
        return out
