"""The checks of Mamba-2 and the gated delta net. Each compares the output and all state, with drafts and without."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.ssm import ConvWeight, DecayParams, GatedNorm, SSMKernels
from pdserve.runner.kernel_check.batches import VERIFYING
from pdserve.runner.kernel_check.checker import CheckGroup, checks


class SSMChecks(CheckGroup, SSMKernels):
    @checks("recurrent.convolve")
    def causal_conv1d(self, x: Tensor, conv: ConvWeight, conv_state: Tensor, batch: ForwardBatch) -> Tensor:
        conv = ConvWeight(self.checker.like(conv.weight), self.checker.like_or_none(conv.bias))
        return self._check_steps(
            lambda kernels, inputs, state, batch: kernels.causal_conv1d(inputs[0], conv, state, batch), [x], conv_state
        )

    @checks("recurrent.mamba")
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
        decay = self._decay_like(decay)
        skip = self.checker.like(skip, scale=4.0)

        def call(kernels: SSMKernels, inputs: list[Tensor], pages: Tensor, batch: ForwardBatch) -> Tensor:
            return kernels.mamba(inputs[0], inputs[1], inputs[2], decay, skip, pages, batch)

        return self._check_steps(call, [values, keys, dt], state)

    @checks("recurrent.delta")
    def gated_delta(
        self, values: Tensor, keys: Tensor, dt: Tensor, decay: DecayParams, state: Tensor, batch: ForwardBatch
    ) -> Tensor:
        decay = self._decay_like(decay)

        def call(kernels: SSMKernels, inputs: list[Tensor], pages: Tensor, batch: ForwardBatch) -> Tensor:
            return kernels.gated_delta(inputs[0], inputs[1], inputs[2], decay, pages, batch)

        return self._check_steps(call, [values, keys, dt], state)

    @checks("recurrent.squares")
    def sum_squares(self, x: Tensor, gate: Tensor, norm: GatedNorm, group: int, num_groups: int) -> Tensor:
        checker = self.checker
        rows = self.checker.sizes.rows[-1]
        x = checker.like(x, rows)
        gate = checker.like(gate, rows)
        expected = checker.reference.ssm.sum_squares(x.float(), gate.float(), norm, group, num_groups)
        actual = checker.kernels.ssm.sum_squares(x, gate, norm, group, num_groups)
        checker.compare(actual, expected, f"rows of width {x.shape[1]}")
        return actual

    @checks("recurrent.gate")
    def gated_norm(
        self, x: Tensor, gate: Tensor, norm: GatedNorm | None, squares: Tensor | None = None, group: int = 0
    ) -> Tensor:
        checker = self.checker
        rows = self.checker.sizes.rows[-1]
        x = checker.like(x, rows, scale=2.0)
        gate = checker.like(gate, rows)
        if norm is not None:
            norm = replace(norm, weight=checker.like(norm.weight))
        if squares is not None:
            squares = (checker.like(squares, rows).abs() + 1) * x.shape[1]
        expected = checker.reference.ssm.gated_norm(x.float(), gate.float(), norm, squares, group)
        actual = checker.kernels.ssm.gated_norm(x, gate, norm, squares, group)
        checker.compare(actual, expected, f"rows of width {x.shape[1]}")
        return actual

    def _check_steps(
        self,
        call: Callable[[SSMKernels, list[Tensor], Tensor, ForwardBatch], Tensor],
        examples: list[Tensor],
        state: Tensor,
    ) -> Tensor:
        checker = self.checker
        for step in chain(checker.steps((VERIFYING,), drafts=True), checker.steps(checker.sizes.recurrent)):
            inputs = [checker.like(x, step.rows) for x in examples]
            pages = checker.like(state, step.num_state_pages)
            expected_state = pages.clone()
            expected = call(checker.reference.ssm, list(map(step.real, inputs)), expected_state, step.unpadded)
            actual = call(checker.kernels.ssm, inputs, pages, step.batch)
            checker.compare(step.real(actual), expected, step)
            checker.compare(pages, expected_state, f"the state after {step}")
        return actual

    def _decay_like(self, decay: DecayParams) -> DecayParams:
        """Some heads remember for hundreds of tokens, so that a chunk depends on the state that it was handed."""
        rate = (self.checker.like(decay.rate, scale=1.5) - 4).exp()
        return replace(decay, rate=rate, bias=self.checker.like(decay.bias, scale=0.5))
