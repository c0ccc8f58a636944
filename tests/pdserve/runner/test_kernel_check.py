"""The start-up check passes right GPU kernels, and names a wrong one."""

import inspect
import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import pytest
import torch

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError
from pdserve.kernels.choice import KERNEL_SETS
from pdserve.kernels.cuda import transfer
from pdserve.kernels.cuda.attention import paged
from pdserve.kernels.cuda.compressed.ops import TritonCompressed
from pdserve.kernels.cuda.hyper import TritonHyper
from pdserve.kernels.cuda.kernels import TritonKernels
from pdserve.kernels.cuda.mla.ops import TritonMLA
from pdserve.kernels.cuda.moe.ops import TritonMoE
from pdserve.kernels.cuda.quantized import matmul
from pdserve.kernels.cuda.ssm.ops import TritonSSM
from pdserve.kernels.cuda.transfer import TritonTransfers
from pdserve.models.loader import load_model
from pdserve.models.loading.config import read_config
from pdserve.parallel.parallel_state import ParallelState
from pdserve.runner.kernel_check import check_gpu_kernels
from pdserve.runner.kernel_check.batches import gpu_sizes
from pdserve.runner.kernel_check.checker import TOLERANCES, relative_error
from tests.support import signatures, stand_ins
from tests.support.cluster import with_variables
from tests.support.engine import load
from tests.support.families import CASES
from tests.support.gpu import DEVICE, ON_GPU, TRITON
from tests.support.models import save_tiny
from tests.support.needs import cases, need
from tests.support.quantized_packing import pack_randomly
from tests.support.ranks import places

CAPS, SPARSE, MAMBA, DELTA = "gemma3_text with caps", "deepseek_v32", "nemotron_h", "qwen3_next"
COMPRESSED = "deepseek_v4"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(case, **more):
        family, changes = CASES[case]
        return save_tiny(tmp_path_factory.mktemp("model"), family, **changes | more)

    return save


def check(folder, dtype="bfloat16", pool="auto", kernels="triton", place=None, sizes=None, role="prefill"):
    model = load_model(
        folder, read_config(folder), dtype, pool, kernels, 1, place or ParallelState(), torch.device(DEVICE)
    )
    return check_gpu_kernels(WorkerConfig(role, str(folder)), model, sizes)


def assert_room_to_spare(errors):
    """A GPU sums in another order than the interpreter, so a kernel that only just passed here might fail there."""
    assert errors and max(errors.values()) < 0.6, errors


@pytest.mark.parametrize("case", cases("llama", rest=sorted(set(CASES) - {"llama"})))
def test_right_bfloat16_kernels_pass(saved, case):
    assert_room_to_spare(check(saved(case)))


@pytest.mark.matrix
@pytest.mark.parametrize("case", ["gpt_oss", SPARSE, MAMBA, DELTA])
@pytest.mark.parametrize(
    ("dtype", "pool"), [("float32", "auto"), ("float16", "auto"), ("bfloat16", "fp8"), ("float32", "float16")]
)
def test_right_kernels_pass_in_the_other_types(saved, case, dtype, pool):
    assert_room_to_spare(check(saved(case), dtype, pool))


@pytest.mark.matrix
def test_right_kernels_pass_on_the_batches_that_a_gpu_gets(saved):
    assert_room_to_spare(check(saved(MAMBA), sizes=gpu_sizes(window=0, chunk=2048)))


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("case", "shape", "kernel"),
    [
        (MAMBA, {"tp": 4}, "recurrent.squares"),
        ("glm_moe_dsa", {"pp": 3}, "latent.attention"),
        ("qwen3_moe", {"dp": 2, "ep": 2}, "experts.add"),
    ],
    ids=["tensor", "pipeline", "experts"],
)
def test_a_rank_checks_its_own_shard_and_waits_for_no_other(saved, case, shape, kernel):
    for place in places(**shape):  # one after the other, so a collective would time out
        errors = check(saved(case), place=place)
        assert_room_to_spare(errors)
        assert kernel in errors
        assert ("sample" in errors) == (place.tp_group.rank == 0 and place.pp_group.rank == place.pp_group.size - 1)


def test_further_layers_of_the_same_shapes_cost_nothing(saved, monkeypatch):
    calls, linear = [], TritonKernels.linear
    monkeypatch.setattr(TritonKernels, "linear", lambda *given: calls.append(1) or linear(*given))
    counts = []
    for layers in (1, 6):
        errors = check(saved("llama", num_hidden_layers=layers), role="colocated")
        counts.append(len(calls) - sum(counts))
    assert counts[0] == counts[1] > 0
    assert set(errors) == {"embed", "norm", "linear", "rotation", "write_kv", "attention", "select", "sample"}


def given(**changes):
    """A fault: the kernel is called with these arguments changed, each by a function of its right value."""

    def fault(kernel):
        def faulty(*arguments, **keywords):
            bound = inspect.signature(kernel).bind(*arguments, **keywords)
            bound.apply_defaults()
            for name, change in changes.items():
                bound.arguments[name] = change(bound.arguments[name])
            return kernel(*bound.args)

        return faulty

    return fault


def result(change):
    return lambda kernel: lambda *arguments: change(kernel(*arguments))


def dropped(_):
    return None


def last_column_lost(out):
    out[:, -1] = 0
    return out


def without(column, value):
    return lambda params: params.index_fill(1, torch.tensor([column]), value)


class LastSplitLost:
    """Stands in for the Triton kernel that merges the splits of a decode."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def launch(totals, *arguments, **options):
            totals[:, :, 1:] = 0
            self.kernel[grid](totals, *arguments, **options)

        return launch


def no_snapshots(batch):
    return batch._replace(snapshot_pages=torch.full_like(batch.snapshot_pages, -1))


def no_drafts(batch):
    return batch._replace(draft_state_pages=torch.full_like(batch.draft_state_pages, -1))


def padding_writes(batch):
    return batch._replace(slot_mapping=batch.slot_mapping.clamp(min=0))


def flipped(rope):
    return rope._replace(interleaved=not rope.interleaved)


def slices_lost(entries):
    return entries and entries._replace(slices=torch.zeros_like(entries.slices))


def no_sinks(settings):
    return settings._replace(sinks=settings.sinks - 99)


FAULTS = {  # the model, the kernel's name, what is replaced, and by what
    "a window one too long": (CAPS, "attention", TritonKernels, "attention", given(window=lambda w: w and w + 1)),
    "no snapshot": (MAMBA, "recurrent.mamba", TritonSSM, "mamba", given(batch=no_snapshots)),
    "a product's last column": ("llama", "linear", TritonKernels, "linear", result(last_column_lost)),
    "a product 5% off": ("llama", "linear", TritonKernels, "linear", result(lambda out: out * 1.05)),
    "no residual": ("llama", "linear", TritonKernels, "linear", given(residual=dropped)),
    "NaN": ("llama", "norm", TritonKernels, "norm", result(lambda out: out * torch.nan)),
    "no centring": ("gpt2", "norm", TritonKernels, "norm", given(norm=lambda norm: replace(norm, center=False))),
    "the wrong embedding": ("llama", "embed", TritonKernels, "embed", given(first_id=lambda first: first + 1)),
    "the wrong rows": ("llama", "select", TritonKernels, "select_rows", given(rows=lambda rows: rows.flip(0))),
    "16-bit angles": (
        "llama",
        "rotation",
        TritonKernels,
        "rope_cos_sin",
        given(inv_freq=lambda f: f.half().float()),
    ),
    "padding is stored": ("llama", "write_kv", TritonKernels, "write_kv", given(batch=padding_writes)),
    "no head norms": ("qwen3", "write_kv", TritonKernels, "write_kv", given(qk_norms=dropped)),
    "no query scale": ("ministral3", "write_kv", TritonKernels, "write_kv", given(query_scale=dropped)),
    "a norm of each head": ("minimax_m2", "write_kv", TritonKernels, "write_kv", given(mean_squares=torch.ones_like)),
    "a sliding chunk": ("llama4_text", "attention", TritonKernels, "attention", given(chunked=dropped)),
    "no sinks": ("gpt_oss", "attention", TritonKernels, "attention", given(sinks=dropped)),
    "no soft cap": (CAPS, "attention", TritonKernels, "attention", given(softcap=dropped)),
    "no output gate": (DELTA, "attention", TritonKernels, "attention", given(gate=dropped)),
    "scores 10% off": ("llama", "attention", TritonKernels, "attention", given(scale=lambda scale: scale * 1.1)),
    "a split of a decode": ("llama", "attention", paged, "_merge", LastSplitLost),
    "no top-k": ("llama", "sample", TritonKernels, "sample", given(params=without(1, 0))),
    "no top-p": ("llama", "sample", TritonKernels, "sample", given(params=without(2, 1))),
    "no min-p": ("llama", "sample", TritonKernels, "sample", given(params=without(3, 0))),
    "no mask": ("llama", "sample", TritonKernels, "sample", given(bitmasks=dropped)),
    "no bias": (SPARSE, "experts.route", TritonMoE, "select_experts", given(config=lambda r: replace(r, bias=None))),
    "no scale": (SPARSE, "experts.route", TritonMoE, "select_experts", given(config=lambda r: replace(r, scale=1.0))),
    "the wrong experts": (
        "mixtral",
        "experts.mix",
        TritonMoE,
        "fused_moe",
        given(first_expert=lambda first: first + 1),
    ),
    "no shared gate": (DELTA, "experts.add", TritonMoE, "gated_add", given(gate=dropped)),
    "keys' pairs": (SPARSE, "latent.write", TritonMLA, "write", given(rope=flipped)),
    "the indexer's pairs": (SPARSE, "latent.select", TritonMLA, "select_tokens", given(rope=flipped)),
    "no selection": (SPARSE, "latent.attention", TritonMLA, "attention", given(topk_indices=dropped)),
    "queries' pairs": ("deepseek_v3", "latent.attention", TritonMLA, "attention", given(rope=flipped)),
    "a slice for padding": (
        COMPRESSED,
        "compressed.compress",
        TritonCompressed,
        "compress",
        given(batch=padding_writes),
    ),
    "no older keys": (COMPRESSED, "compressed.select", TritonCompressed, "select_entries", given(entries=slices_lost)),
    "no older entries": (COMPRESSED, "compressed.attention", TritonCompressed, "attention", given(entries=slices_lost)),
    "every entry": (COMPRESSED, "compressed.attention", TritonCompressed, "attention", given(topk_indices=dropped)),
    "no window sinks": (COMPRESSED, "compressed.attention", TritonCompressed, "attention", given(settings=no_sinks)),
    "one Sinkhorn step": (
        *(COMPRESSED, "hyper.gates", TritonHyper, "gates"),
        given(connection=lambda connection: replace(connection, sinkhorn_iters=1)),
    ),
    "no block's result": (COMPRESSED, "hyper.combine", TritonHyper, "combine", given(x=torch.zeros_like)),
    "no new tail": (MAMBA, "recurrent.convolve", TritonSSM, "causal_conv1d", given(conv_state=torch.clone)),
    "no tails of drafts": (MAMBA, "recurrent.convolve", TritonSSM, "causal_conv1d", given(batch=no_drafts)),
    "no skip": (MAMBA, "recurrent.mamba", TritonSSM, "mamba", given(skip=torch.zeros_like)),
    "no old state": (DELTA, "recurrent.delta", TritonSSM, "gated_delta", given(state=torch.Tensor.zero_)),
    "no gated norm": (DELTA, "recurrent.gate", TritonSSM, "gated_norm", given(norm=dropped)),
    "a byte not copied": ("llama", "transfer.copy", transfer, "copy", given(lengths=lambda lengths: lengths - 1)),
    "no position": (
        *("llama", "transfer.checksum", TritonTransfers, "checksum"),
        given(spans=lambda spans: spans._replace(position=0)),
    ),
    "the wrong rows packed": ("llama", "transfer.pack", TritonTransfers, "pack", given(numbers=lambda n: n - 1)),
    "nothing unpacked": ("llama", "transfer.unpack", TritonTransfers, "unpack", given(state=torch.clone)),
}
QUICK_FAULTS = ("a product's last column", "no snapshot", "no bias")


@pytest.mark.parametrize("fault", cases(*QUICK_FAULTS, rest=[fault for fault in FAULTS if fault not in QUICK_FAULTS]))
def test_a_wrong_kernel_is_named(saved, monkeypatch, fault):
    case, name, owner, attribute, break_it = FAULTS[fault]
    monkeypatch.setattr(owner, attribute, break_it(getattr(owner, attribute)))
    with pytest.raises(StartupError, match=f"the triton kernel `{name}` differs from its reference"):
        check(saved(case))


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["fp8 by block", *["int8 by row", "int4 with zeros", "nvfp4"] * ON_GPU])
def test_right_kernels_pass_with_quantized_weights(saved, monkeypatch, kind):
    pack_randomly(monkeypatch, kind)
    errors = check(saved("deepseek_v3"), role="colocated")
    assert_room_to_spare(errors)
    kernels = {kernel.rpartition(".")[0] for kernel in errors}
    assert kernels >= {"embed", "linear", "experts.mix", "latent.attention"}


def no_zeros(packed):
    return replace(packed, zeros=None)


def first_rows_scales_for_all(inputs):
    return inputs._replace(scales=inputs.scales[:1].expand_as(inputs.scales).contiguous())


def other_nibble_first(packed):
    return replace(packed, weight=packed.weight << 4 | packed.weight >> 4)


QUANTIZED_FAULTS = {  # the model, the kind of its weights, the kernel's name, what is replaced, and by what
    "a table's zeros": ("llama", "int4 with zeros", "embed.int4", TritonKernels, "embed", given(packed=no_zeros)),
    "the inputs' scales": (
        *("llama", "int8 by row", "linear.int8", matmul, "round_for_matmul"),
        result(first_rows_scales_for_all),
    ),
    "experts' nibbles": (
        *("mixtral", "mxfp4", "experts.mix.fp4_e2m1", TritonMoE, "fused_moe"),
        given(down=other_nibble_first),
    ),
    "heads' zeros": (
        *("deepseek_v3", "int4 with zeros", "latent.attention.int4", TritonMLA, "attention"),
        given(w_uk=no_zeros),
    ),
}


@pytest.mark.parametrize(
    "fault", cases("the inputs' scales", rest=sorted(set(QUANTIZED_FAULTS) - {"the inputs' scales"}))
)
def test_a_wrong_kernel_for_quantized_weights_is_named_with_their_type(saved, monkeypatch, fault):
    case, kind, name, owner, attribute, break_it = QUANTIZED_FAULTS[fault]
    pack_randomly(monkeypatch, kind)
    monkeypatch.setattr(owner, attribute, break_it(getattr(owner, attribute)))
    with pytest.raises(StartupError, match=f"the triton kernel `{name}` differs from its reference"):
        check(saved(case))


@pytest.mark.matrix
def test_a_wrong_kernel_that_only_a_split_model_uses_is_named(saved, monkeypatch):
    monkeypatch.setattr(TritonSSM, "sum_squares", given(group=lambda group: 1 - group)(TritonSSM.sum_squares))
    with pytest.raises(StartupError, match=r"`recurrent\.squares` differs"):
        check(saved(MAMBA), place=places(tp=4)[3])


@pytest.mark.matrix
@pytest.mark.skipif(ON_GPU, reason="it takes two GPUs")
def test_a_wrong_kernel_on_one_rank_stops_the_whole_worker(saved, servers, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'pdserve.engine' in sys.orig_argv:\n"
        "    from pdserve.kernels.cuda.kernels import TritonKernels as Kernels\n"
        "    right = Kernels.embed\n"
        "    Kernels.embed = lambda self, ids, table, onto, first, scale: right(self, ids, table, onto, 0, scale)\n"
    )  # which is right on the rank that holds the start of the vocabulary
    launcher = with_variables(PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    worker = servers.start("serve", launcher=launcher, model=saved("llama"), tp_size=2, threads=1, **TRITON)
    assert worker.process.wait(180) != 0
    assert "the triton kernel `embed` differs from its reference" in worker.log


def test_a_kernel_that_does_not_run_stops_the_engine_with_its_name_and_the_cause(saved, monkeypatch):
    def out_of_resources(*_):
        raise RuntimeError("out of resource: shared memory")

    monkeypatch.setattr(TritonKernels, "norm", out_of_resources)
    with pytest.raises(StartupError, match=r"`norm` failed .*shared memory.*--attention-backend reference"):
        load(saved("llama"), **TRITON)


@pytest.fixture
def flashinfer(monkeypatch):
    monkeypatch.setitem(KERNEL_SETS, "cpu", ("flashinfer",))
    if ON_GPU:
        pytest.importorskip("flashinfer")
    else:
        need(all(map(signatures.wheels, signatures.DISTRIBUTIONS)), "the wheels that `make test` fetches")
    with nullcontext() if ON_GPU else stand_ins.standing_in(stand_ins.FLASHINFER):
        yield


FLASHINFER_MODELS = {  # with sizes for which FlashInfer has kernels
    "attention": ("gpt_oss", {"head_dim": 64}),
    "latent.attention": ("deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64}),
}


@pytest.mark.parametrize("kernel", cases("attention", rest=["latent.attention"]))
def test_flashinfer_passes_and_is_named_if_only_its_graphs_are_wrong(saved, flashinfer, monkeypatch, kernel):
    from pdserve.kernels.cuda.flashinfer.planning import Wrappers

    case, changes = FLASHINFER_MODELS[kernel]
    folder = saved(case, **changes)
    assert_room_to_spare(check(folder, kernels="flashinfer", role="colocated"))

    def plan(self, batch, graph, right=Wrappers.plan):
        right(self, batch._replace(seq_lens=batch.seq_lens - graph * (batch.seq_lens > 1).int()), graph)

    monkeypatch.setattr(Wrappers, "plan", plan)
    with pytest.raises(StartupError, match=f"the flashinfer kernel `{kernel}` differs.*--attention-backend triton"):
        check(folder, kernels="flashinfer")


def test_rounding_passes_whatever_the_outliers_and_one_wrong_edge_of_a_wide_row_does_not():
    generator, tolerance = torch.Generator().manual_seed(0), TOLERANCES[torch.bfloat16]
    scales = torch.ones(8192).index_fill(0, torch.tensor([5, 700]), 1000.0)  # real models have such channels
    halves = torch.randn(2, 100, 8192, generator=generator) * scales
    assert relative_error(halves.bfloat16().sum(0), halves.sum(0)) < tolerance / 2  # as cuBLAS may add up splits
    expected = torch.randn(16, 100_000, generator=generator)
    assert relative_error(last_column_lost(expected.clone()), expected) > tolerance
