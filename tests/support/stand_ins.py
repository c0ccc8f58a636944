"""FlashInfer and sgl-kernel without a GPU: each call is bound to the real signature, and does what its docs say."""

import math
import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch
from torch.nn import functional

from tests.support.block_fp8_stand_ins import gemm_fp8_nt_groupwise
from tests.support.signatures import bind

OURS = "pdserve.kernels.cuda.flashinfer"
launches = []  # the attention kernels that ran. Calling one again is a replay: it reads the buffers as they are then.


class _Wrapper:
    module = None

    def __init__(self, *arguments, **keywords):
        self.made = self._bind("__init__", arguments, keywords)
        self.plans = torch.zeros(1, dtype=torch.uint8)
        assert self.made.backend in ("fa2", "fa3") and self.made.float_workspace_buffer.dtype is torch.uint8

    def reset_workspace_buffer(self, *arguments, **keywords):
        self.plans = self._bind("reset_workspace_buffer", arguments, keywords).int_workspace_buffer

    def _bind(self, method, arguments, keywords):
        return SimpleNamespace(**bind(self.module, f"{type(self).__name__}.{method}", self, *arguments, **keywords))

    def _keep(self, plan, vectors, buffers):
        """A graph's wrapper copies the vectors to its fixed buffers. The page indices may be the shorter."""
        assert all(vector.dtype is torch.int32 and vector.dim() == 1 and vector.is_contiguous() for vector in vectors)
        self.planned, self.plans.owner = plan, self
        if not self.made.use_cuda_graph:
            return [vector.clone() for vector in vectors]
        assert [len(v) for v in vectors[:-1]] == [len(b) for b in buffers[:-1]], "a graph's batch size is fixed"
        for vector, buffer in zip(vectors, buffers, strict=True):
            buffer[: len(vector)] = vector
        return buffers

    def _launch(self, kernel):
        def launch():
            assert self.plans.owner is self, "another wrapper's plan is in the workspace"
            kernel()

        launches.append(launch)
        launch()


class _Paged(_Wrapper):
    def run(self, *arguments, **keywords):
        call, plan = self._bind("run", arguments, keywords), self.planned
        keys, values = call.paged_kv_cache
        if self.made.kv_layout == "HND":
            keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        assert keys.shape[1:] == (plan.page_size, plan.num_kv_heads, self.dim) and keys.dtype is plan.kv_data_type
        assert call.q.shape == call.out.shape == (self.starts[-1], plan.num_qo_heads, self.dim)
        assert call.q.dtype is call.out.dtype is plan.q_data_type
        assert call.q.dtype is (torch.float16 if keys.dtype is torch.float8_e4m3fn else keys.dtype)
        assert keys.stride() == values.stride() and keys.stride(3) == 1
        assert self.made.backend == "fa2" or keys.dtype is call.q.dtype, "fa3 cannot mix types"

        def kernel():
            counts = self.page_starts.diff()
            assert ((self.tails >= counts.clamp(max=1)) & (self.tails <= plan.page_size)).all()
            lengths = torch.where(counts > 0, (counts - 1) * plan.page_size + self.tails, 0)
            out, lse = _attend(self, call.q, keys, values, lengths, plan.window_left, plan.logits_soft_cap)
            call.out.copy_(out)
            if call.return_lse:
                call.lse.copy_(lse / math.log(2))

        self._launch(kernel)


class BatchPrefillWithPagedKVCacheWrapper(_Paged):
    module = "flashinfer.prefill"

    def plan(self, *arguments, **keywords):
        plan = self._bind("plan", arguments, keywords)
        vectors = plan.qo_indptr, plan.paged_kv_indptr, plan.paged_kv_last_page_len, plan.paged_kv_indices
        self.starts, self.page_starts, self.tails, self.pages = self._keep(plan, vectors, None)
        self.dim, self.causal = plan.head_dim_qk, plan.causal


class BatchDecodeWithPagedKVCacheWrapper(_Paged):
    module = "flashinfer.decode"

    def plan(self, *arguments, **keywords):
        plan, made = self._bind("_plan_impl", arguments, keywords), self.made  # `plan` passes it any keywords
        buffers = made.paged_kv_indptr_buffer, made.paged_kv_last_page_len_buffer, made.paged_kv_indices_buffer
        assert not made.use_cuda_graph or plan.indices._base is buffers[2], "a copy from the host would synchronise"
        vectors = plan.indptr, plan.last_page_len, plan.indices
        self.page_starts, self.tails, self.pages = self._keep(plan, vectors, buffers)
        self.starts, self.dim, self.causal = torch.arange(len(plan.indptr)), plan.head_dim, False


class BatchMLAPagedAttentionWrapper(_Wrapper):
    module = "flashinfer.mla"

    def plan(self, *arguments, **keywords):
        plan, made = self._bind("plan", arguments, keywords), self.made
        assert torch.equal(plan.kv_indptr.diff(), -(-plan.kv_len_arr // plan.page_size))
        vectors = plan.qo_indptr, plan.kv_indptr, plan.kv_len_arr, plan.kv_indices
        buffers = made.qo_indptr, made.kv_indptr, made.kv_len_arr, made.kv_indices
        self.starts, self.page_starts, self.lengths, self.pages = self._keep(plan, vectors, buffers)
        self.causal = plan.causal

    def run(self, *arguments, **keywords):
        call, plan = self._bind("run", arguments, keywords), self.planned
        assert call.q_nope.shape == call.out.shape == (self.starts[-1], plan.num_heads, plan.head_dim_ckv)
        assert call.kpe_cache.shape[1:] == (plan.page_size, plan.head_dim_kpe)
        assert call.q_nope.dtype is call.out.dtype is plan.q_data_type is plan.kv_data_type is call.ckv_cache.dtype

        def kernel():
            q, keys = torch.cat([call.q_nope, call.q_pe], 2), torch.cat([call.ckv_cache, call.kpe_cache], 2)
            call.out.copy_(_attend(self, q, keys[:, :, None], call.ckv_cache[:, :, None], self.lengths, -1, None)[0])

        self._launch(kernel)


def _attend(wrapper, q, keys, values, lengths, window_left, softcap):
    """State is (page, token, head, dimension). What a mask hides is still read, so NaN there spreads."""
    outs, sums = [], []
    for index, length in enumerate(lengths.tolist()):
        rows = q[wrapper.starts[index] : wrapper.starts[index + 1]].float()
        pages = wrapper.pages[wrapper.page_starts[index] : wrapper.page_starts[index + 1]]
        k, v = (side[pages].float().flatten(0, 1)[:length] for side in (keys, values))
        k, v = (side.repeat_interleave(q.shape[1] // side.shape[1], 1) for side in (k, v))
        scores = torch.einsum("qhd,khd->qhk", rows, k) * wrapper.planned.sm_scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        back = torch.arange(length - len(rows), length)[:, None, None] - torch.arange(length)
        hidden = (back < 0) & wrapper.causal | (back > window_left) & (window_left >= 0)
        scores = scores.masked_fill(hidden, -torch.inf)
        outs.append(torch.einsum("qhk,khd->qhd", scores.softmax(2), v))
        sums.append(scores.logsumexp(2))
    return torch.cat(outs), torch.cat(sums)


def top_k_mask_logits(*arguments, **keywords):
    logits, top_k = bind("flashinfer.sampling", "top_k_mask_logits", *arguments, **keywords).values()
    assert not logits.isnan().any() and top_k.dtype is torch.int32
    least = logits.sort(descending=True).values.gather(1, top_k[:, None].long() - 1)
    return logits.masked_fill(logits < least, -torch.inf)


def top_p_renorm_probs(*arguments, **keywords):
    probs, top_p, deterministic = bind("flashinfer.sampling", "top_p_renorm_probs", *arguments, **keywords).values()
    assert deterministic and torch.allclose(probs.sum(1), torch.ones(1))
    falling = probs.sort(descending=True).values
    last = (falling.cumsum(1) < top_p[:, None]).sum(1, keepdim=True).clamp(max=probs.shape[1] - 1)
    return functional.normalize(probs * (probs >= falling.gather(1, last)), p=1)


def _gated(name, activation):
    def kernel(*arguments, **keywords):
        x = bind("sgl_kernel.elementwise", name, *arguments, **keywords)["input"]
        assert x.dtype.itemsize == 2 and x.shape[1] % 16 == 0 and x.is_contiguous()
        gate, up = x.float().chunk(2, dim=1)
        kernel.calls += 1
        return (activation(gate) * up).to(x.dtype)

    kernel.calls = 0
    return kernel


silu_and_mul = _gated("silu_and_mul", functional.silu)
gelu_tanh_and_mul = _gated("gelu_tanh_and_mul", lambda x: functional.gelu(x, approximate="tanh"))

FLASHINFER = {
    "flashinfer": {},
    "flashinfer.decode": {"BatchDecodeWithPagedKVCacheWrapper": BatchDecodeWithPagedKVCacheWrapper},
    "flashinfer.gemm": {"gemm_fp8_nt_groupwise": gemm_fp8_nt_groupwise},
    "flashinfer.mla": {"BatchMLAPagedAttentionWrapper": BatchMLAPagedAttentionWrapper},
    "flashinfer.prefill": {"BatchPrefillWithPagedKVCacheWrapper": BatchPrefillWithPagedKVCacheWrapper},
    "flashinfer.sampling": {"top_k_mask_logits": top_k_mask_logits, "top_p_renorm_probs": top_p_renorm_probs},
}
SGL_KERNEL = {
    "sgl_kernel": {},
    "sgl_kernel.elementwise": {"silu_and_mul": silu_and_mul, "gelu_tanh_and_mul": gelu_tanh_and_mul},
}


@contextmanager
def standing_in(modules):
    """While it lasts, these can be imported. Our modules that did are forgotten with them."""
    before = {name: sys.modules.pop(name) for name in list(sys.modules) if name in modules}
    known = set(sys.modules)
    for name, members in modules.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
    try:
        yield
    finally:
        for name in set(sys.modules) - known:
            if name in modules or name.startswith(OURS):
                del sys.modules[name]
        sys.modules.update(before)
