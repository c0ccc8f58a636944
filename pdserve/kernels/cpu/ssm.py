"""The SSM kernels over the C++ library: csrc/conv1d.h, csrc/ssm_scan.h and csrc/gated_norm.h."""

from torch import Tensor

from pdserve.kernels.cpu.launcher import KernelLauncher
from pdserve.kernels.cpu.library import Argument
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.ssm import ConvWeight, DecayParams, GatedNorm, SSMKernels


class CpuSSM(SSMKernels):
    def __init__(self, launcher: KernelLauncher) -> None:
        self._launcher = launcher

    def causal_conv1d(self, x: Tensor, conv: ConvWeight, conv_state: Tensor, batch: ForwardBatch) -> Tensor:
        _, num_heads, sides, _, _ = conv_state.shape
        out = self._launcher.empty(*x.shape)
        tensors = (x, conv.weight, conv.bias, conv_state, out)
        shape = (num_heads, sides, x.shape[1] // (num_heads * sides), len(conv.weight))
        self._launcher.call("convolve", len(batch.state_pages), *_tables(batch), *tensors, *shape)
        return out

    def mamba(
        self,
        values: Tensor,
        keys: Tensor,
        dt: Tensor,
        decay: DecayParams,
        skip: Tensor,
        state: Tensor,
        batch: ForwardBatch,
    ) -> Tensor:
        return self._scan(values, keys, dt, decay, skip, state, batch)

    def gated_delta(
        self, values: Tensor, keys: Tensor, dt: Tensor, decay: DecayParams, state: Tensor, batch: ForwardBatch
    ) -> Tensor:
        return self._scan(values, keys, dt, decay, None, state, batch)

    def sum_squares(self, x: Tensor, gate: Tensor, norm: GatedNorm, group: int, num_groups: int) -> Tensor:
        out = self._launcher.empty(len(x), num_groups)
        gate_within_norm = None if norm.before_gate else gate
        self._launcher.call("group_squares", len(x), x, gate_within_norm, out, x.shape[1], group, num_groups)
        return out

    def gated_norm(
        self, x: Tensor, gate: Tensor, norm: GatedNorm | None, squares: Tensor | None = None, group: int = 0
    ) -> Tensor:
        rows, width = x.shape
        num_groups = 0 if squares is None else squares.shape[1]
        norm_arguments: tuple[Argument, ...] = (None, width, True, 0.0)
        if norm is not None:
            norm_arguments = (norm.weight, norm.group_size, norm.before_gate, float(norm.eps))
        out = self._launcher.empty(rows, width)
        self._launcher.call("gated_norm", rows, x, gate, out, width, squares, group, num_groups, *norm_arguments)
        return out

    def _scan(
        self,
        values: Tensor,
        keys: Tensor,
        dt: Tensor,
        decay: DecayParams,
        skip: Tensor | None,
        state: Tensor,
        batch: ForwardBatch,
    ) -> Tensor:
        """One kernel has both recurrences. Without `skip`, it applies the delta rule."""
        num_heads = state.shape[1]
        value_dim = values.shape[1] // num_heads
        key_dim = state.shape[4] // value_dim
        num_groups = keys.shape[1] // (2 * key_dim)

        out = self._launcher.empty(*values.shape)
        tensors = (values, keys, dt, decay.rate, decay.bias, skip, state, out)
        shape = (num_heads, num_groups, key_dim, value_dim)
        limits = map(float, decay.limits)
        self._launcher.call("scan", len(batch.state_pages), *_tables(batch), *tensors, *shape, *limits)
        return out


def _tables(batch: ForwardBatch) -> tuple[Tensor, ...]:
    return batch.query_start_loc, batch.state_pages, batch.snapshot_pages, batch.snapshot_rows, batch.draft_state_pages
