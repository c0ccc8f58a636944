"""Steps a model on meta tensors, and compiles every kernel that it launches.

Usage: python -m tests.support.meta_steps CAPABILITY [FOLDER DTYPE POOL_DTYPE]...
"""

import sys
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import msgspec
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pdserve.kernels.cuda import transfer
from pdserve.kernels.cuda.attention.sinks import apply_sinks_and_gate
from pdserve.kernels.cuda.kernels import TritonKernels
from pdserve.kernels.interface import BatchLimits
from pdserve.kernels.ssm import GatedNorm
from pdserve.kernels.transfer import ChecksumSpans
from pdserve.models.builders.weights import WeightLoader
from pdserve.models.loader import build_decoder
from pdserve.models.loading.config import read_config
from pdserve.models.loading.dummy import DummyCheckpoint
from pdserve.parallel.parallel_state import ParallelState
from pdserve.runner.commands import DrafterInfo
from pdserve.runner.cuda_graphs import verification_sizes
from pdserve.runner.drafting.load import LoadedDrafter
from pdserve.runner.memory_profile import COSTLIEST_PARAMS, dummy_drafting, dummy_step, warmup_batches
from pdserve.runner.model_runner import ModelRunner
from pdserve.runner.step_input import DrafterInput, PageTableUpdate, StepInput
from pdserve.sampling.inputs import PromptLogprobRequest, SamplingInput
from pdserve.state.layout import TARGET_CACHE_GROUPS, CacheGroup, DraftLayout, StateLayout, components_of
from pdserve.state.pool import StatePool
from tests.support.compiling import META, compile_launches

EVERYTHING = msgspec.structs.replace(
    COSTLIEST_PARAMS,
    repetition_penalty=2,
    logit_bias=((1, 1.0),),
    min_new_tokens=9,
    stop_token_ids=(2,),
    logprob_ids=(3,),
)


class NoWaiting(TorchDispatchMode):
    """Meta tensors have no values, so reading one raises. This also refuses what a GPU would copy in and wait for."""

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        tensors = [leaf for leaf in tree_leaves((arguments, options, result)) if isinstance(leaf, torch.Tensor)]
        if len({tensor.device for tensor in tensors}) > 1:
            assert (options or {}).get("non_blocking") or arguments[-1] is True, f"{operation} takes a host tensor"
        return result


def step_all(config, target, dtype, pool_dtype, compiled):
    decoder = build_decoder(
        config,
        WeightLoader(DummyCheckpoint(META), TritonKernels(target, dtype), dtype, ParallelState(), lambda _: None),
    )
    drafter = as_drafter(decoder)
    components = components_of(decoder.state_specs() + (drafter.info.state_specs if drafter else []))
    layout = StateLayout(components, pool_dtype, 64, (99, 99, 99), drafter=drafter and DraftLayout("", (99, 0)))
    pool = StatePool(layout, device=META)
    limits = BatchLimits(8192 + 64, 64, 4096, 32768, max_draft_tokens=192, max_drafts=15)
    runner = ModelRunner(decoder, pool, limits, drafter=drafter, use_cuda_graphs=True)

    def step(query_lens, has_drafts=False, drafts_are_future=False):
        """With every kind of sampling, a token that only the device knows, and pages to clear and to copy."""
        step_input = dummy_step(query_lens, 64, EVERYTHING)
        step_input.future_tokens = [(0, 0)] if len(query_lens) > 1 else []
        step_input.pages_to_zero = [(cache_group, 0) for cache_group in TARGET_CACHE_GROUPS]
        step_input.pages_to_copy = [(cache_group, 0, 1) for cache_group in TARGET_CACHE_GROUPS]
        sampling = step_input.sampling
        sampling.new_sequences = [msgspec.structs.replace(each, history=[0]) for each in sampling.new_sequences]
        sampling.positions = [2] * len(query_lens)
        sampling.grammar_masks = dict.fromkeys(sampling.seq_ids[1::2], bytes(-(-decoder.vocab_size // 32) * 4))
        sampling.prompt_logprobs = [PromptLogprobRequest(0, EVERYTHING, [0])]
        if has_drafts:
            add_drafts(step_input)
        if drafts_are_future:
            step_input.future_drafts = [(1, 0, 0), (2, 0, 1)]
        with NoWaiting():
            runner.sample(step_input, runner.forward(step_input))

    for query_lens in warmup_batches(8192, 64):
        step(query_lens)
        if drafter:  # as a worker does. Beside an FP8 pool, the drafter's cache has kernels of its own.
            with NoWaiting():
                runner.execute(dummy_drafting(query_lens, 64, COSTLIEST_PARAMS))
    for size in verification_sizes(limits.max_seqs, limits.max_draft_tokens):  # which their capture compiles
        step([4] * (size.rows // 4) or [2], has_drafts=True)
    before = set(compiled)
    for query_lens in ([1] * 49, [1] * 3, [8001, 15, 1], [3], [17], [100, 1], [300], [1500, 7], [1] * 40 + [9]):
        step(query_lens)
    for query_lens in ([3], [16, 1, 2], [1] * 40 + [9], [3] * 64):
        step(query_lens, has_drafts=True)
    if drafter:
        with NoWaiting():
            runner.execute(drafting_step())
        step([3], has_drafts=True, drafts_are_future=True)
    assert not (late := [compiled[key] for key in compiled.keys() - before]), f"{late} compiled again"
    launch_the_rest(target, decoder.kernels, pool)


def as_drafter(decoder):
    """The model as its own drafter, if it can be one."""
    if any(spec.recurrent for spec, _ in decoder.state_specs()):
        return None
    specs = [(spec.as_draft(), decoder.local_layers.stop + layer) for spec, layer in decoder.state_specs()]
    return LoadedDrafter(SimpleNamespace(decoder=decoder), DrafterInfo(specs, {}))


def drafting_step():
    """For the first two sequences of the step before."""
    inputs = DrafterInput(3, [0, 1], [2, 1], [4, 4], [3, 2], [0.5, 0.5], [0, 0, 0])
    tables = [PageTableUpdate(seq_id, CacheGroup.DRAFT, 0, [0]) for seq_id in inputs.seq_ids]
    return StepInput(page_table_updates=tables, drafter=inputs, drafter_only=True, sampling=SamplingInput())


def add_drafts(step):
    """Makes a draft of each token of a dummy step but the first of its sequence."""
    sampling = step.sampling
    drafts = {seq_id: count - 1 for seq_id, count in enumerate(step.query_lens) if count > 1}
    step.num_drafts = sampling.num_drafts = drafts
    step.draft_state_pages = {seq_id: [0] * count for seq_id, count in drafts.items()}
    step.logits_indices = list(range(len(step.input_ids)))
    sampling.logits_rows = list(accumulate(step.query_lens[:-1], initial=0))
    sampling.draft_masks = {
        seq_id: [mask] * drafts[seq_id] for seq_id, mask in sampling.grammar_masks.items() if seq_id in drafts
    }


def launch_the_rest(target, kernels, pool):
    """What only transfers, split norms, per-layer inputs and FlashInfer's attention call."""
    moves, index, x = transfer.TritonTransfers(), torch.tensor([0]), torch.empty(2, 4096, device=META)
    zero = index.numpy()
    transfer.copy(META, zero, zero, zero + 1)
    moves.checksum(pool.bytes, ChecksumSpans(zero, zero, zero, zero + 1, 0), index.to(META))
    for number, component in enumerate(pool.layout.components):
        if not component.state.recurrent:
            state = pool.component(number).flatten(2, 4)
            moves.pack(state.flatten(0, 2), index, "float8_e4m3fn", pool.bytes)
            if state.itemsize > 1:
                moves.unpack(state, index, "int8")
    kernels.ssm.sum_squares(x, x, GatedNorm(x[0], 1e-5, 8192, False), 0, 1)
    kernels.qk_mean_squares(x, 3072, 512, 0.5)
    kernels.multiply(x, x)
    apply_sinks_and_gate(target, x.half().view(2, 32, 128), x, x, x)


def main(capability, *words):
    target, compiled = compile_launches(int(capability))
    for folder, dtype, pool_dtype in zip(words[::3], words[1::3], words[2::3], strict=True):
        step_all(read_config(Path(folder)), target, getattr(torch, dtype), pool_dtype, compiled)
    print(*sorted(set(compiled.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
