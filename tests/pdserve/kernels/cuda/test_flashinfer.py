"""The FlashInfer kernel set against the references: on the real packages with a GPU, and otherwise on stand-ins."""

import itertools
import logging
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from pdserve.errors import StartupError
from pdserve.kernels.choice import KERNEL_SETS
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.mla import RopeSlice
from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.kernels.weights import Activation
from tests.support import signatures, stand_ins
from tests.support.engine import generate, load
from tests.support.gpu import DEVICE, ON_GPU
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases, need
from tests.support.to_device import copy_to_device

reference, target = ReferenceKernels(), GpuTarget.from_device(torch.device(DEVICE))
on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
off_gpu = pytest.mark.skipif(ON_GPU, reason="needs the stand-ins")
BF16, F16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
PAGES, DIM = 64, 128

# For each sequence, its new tokens and its length. A length of 0 is padding.
MIXED = [(1, 1), (1, 130), (37, 37), (1, 64), (20, 150), (140, 141)]
PREFILL = [(70, 200), (2, 2)]
DECODE = [(1, 300), (1, 1), (1, 64), (1, 65)]
IDLE = [(1, 0)] * 4
PADDED = [(1, 17), (1, 290), (1, 0), (1, 0)]


@pytest.fixture(scope="module")
def kind():
    if ON_GPU:
        pytest.importorskip("flashinfer")
    else:
        need(all(map(signatures.wheels, signatures.DISTRIBUTIONS)), "the wheels that `make test` fetches")
    with nullcontext() if ON_GPU else stand_ins.standing_in(stand_ins.FLASHINFER):
        from pdserve.kernels.cuda.flashinfer import FlashInferKernels

        yield FlashInferKernels


@pytest.fixture
def kernels(kind):
    torch.manual_seed(0)
    return kind(target, F16)


def batch_of(sequences, page_size, window=None, room=PAGES):
    """With a window, the plain tables are empty and the windowed ones lack the pages before it."""
    free, pages, page_starts, positions = iter(torch.randperm(room - 1).add(1).tolist()), [], [], []
    for new, length in sequences:
        first = max(0, length - new - window + 1) // page_size if window else 0
        page_starts.append(len(pages) - first)
        pages += itertools.islice(free, -(-length // page_size) - first)
        positions += range(length - new, length) if length else [0] * new
    starts = [0, *itertools.accumulate(new for new, _ in sequences)]
    tables = page_starts, pages + [0] * (room - len(pages))
    vectors = dict.fromkeys(ForwardBatch._fields, ()) | {
        "input_ids": positions,
        "positions": positions,
        "query_start_loc": starts,
    }
    vectors |= dict(
        zip(
            ("window_page_table_starts", "window_page_table") if window else ("page_table_starts", "page_table"),
            tables,
            strict=True,
        )
    )
    vectors["seq_lens"] = [length for _, length in sequences]
    return ForwardBatch(**{name: torch.tensor(values, dtype=torch.int32) for name, values in vectors.items()})


class Step:
    """Random input for one layer, in a pool that is NaN wherever no sequence has state."""

    def __init__(self, sequences, page_size, window, shape, width, dtype, room=PAGES):
        self.host = batch_of(sequences, page_size, window, room)
        self.batch = self.host.windowed if window else self.host
        self.real = sum(new for new, length in sequences if length)
        heads, sides, dim = shape
        pool = torch.full((room, heads, sides, page_size, dim), torch.nan, dtype=F16)
        for (new, length), start in zip(sequences, self.batch.page_table_starts.tolist(), strict=True):
            tokens = torch.arange(max(0, length - new - window + 1) // page_size * page_size if window else 0, length)
            pages = self.batch.page_table[start + tokens // page_size]
            pool[pages, :, :, tokens % page_size] = torch.randn(len(tokens), heads, sides, dim).half()
        self.pool, self.q = pool.to(dtype), torch.randn(len(self.host.input_ids), width).half()
        self.inputs = copy_to_device(self.q), copy_to_device(self.pool), copy_to_device(self.batch)

    def plan(self, kernels, graph=False, is_drafter=False):
        kernels.plan(self.host, int(self.host.seq_lens.max()), graph, is_drafter=is_drafter)

    def check(self, got):
        """Padding may give anything that is finite."""
        count = int(self.batch.seq_lens.count_nonzero())
        batch = self.batch._replace(
            seq_lens=self.batch.seq_lens[:count], page_table_starts=self.batch.page_table_starts[:count]
        )
        got = got.cpu().float()
        torch.testing.assert_close(got[: self.real], self.expected(batch), rtol=1e-2, atol=self.tolerance)
        assert got.isfinite().all()


class Paged(Step):
    tolerance = 4e-3

    def __init__(self, sequences, page_size=16, special=False, dtype=F16, heads=(6, 2), dim=DIM, room=PAGES):
        window = 40 if special else None
        super().__init__(sequences, page_size, window, (heads[1], 2, dim), heads[0] * dim, dtype, room)
        sinks, gate = torch.randn(heads[0]) + 3, torch.randn(self.q.shape)
        self.options = (0.11, window, *((sinks, 2.5, gate) if special else (None,) * 3))
        self.there = [copy_to_device(option) for option in self.options]

    def run(self, kernels):
        return kernels.attention(*self.inputs, *self.there)

    def expected(self, batch):
        *options, gate = self.options
        gate = None if gate is None else gate[: self.real]
        return reference.attention(self.q[: self.real].float(), self.pool.float(), batch, *options, gate)


class Latent(Step):
    tolerance = 1e-2

    def __init__(self, sequences, page_size=16, dtype=F16, heads=16 if ON_GPU else 2, rank=512, selection=None):
        super().__init__(sequences, page_size, None, (1, 1, rank + 64), heads * (16 + 64), dtype, 80)
        weights = torch.Generator().manual_seed(1)
        self.absorb, self.expand = (
            reference.moe.stack_weights(
                (reference.pack(torch.randn(shape, generator=weights) / 16, F16) for _ in range(heads)), heads
            )
            for shape in ((rank, 16), (16, rank))
        )
        self.rotation = reference.rope_cos_sin(torch.arange(len(self.q)), torch.linspace(0, 1, 32), 1.0)
        self.selection = selection
        stacks = (replace(stack, weight=copy_to_device(stack.weight)) for stack in (self.absorb, self.expand))
        self.there = RopeSlice(copy_to_device(self.rotation), 16, False), *stacks, 0.08, copy_to_device(selection)

    def run(self, kernels):
        return kernels.mla.attention(*self.inputs, *self.there)

    def expected(self, batch):
        q, rope = self.q[: self.real].float(), RopeSlice(self.rotation[: self.real], 16, False)
        return reference.mla.attention(
            q, self.pool.float(), batch, rope, self.absorb, self.expand, 0.08, self.selection
        )


class Chunked(Step):
    tolerance = 4e-3

    def __init__(self, sequences, page_size=16):
        super().__init__(sequences, page_size, 32, (2, 2, DIM), 6 * DIM, F16)
        self.there = [0.11, 32, None, None, None, True]

    def run(self, kernels):
        return kernels.attention(*self.inputs, *self.there)

    def expected(self, batch):
        return reference.attention(self.q[: self.real].float(), self.pool.float(), batch, *self.there)


def check(kernels, step):
    step.plan(kernels)
    step.check(step.run(kernels))


def capture(kernels, step, is_drafter=False):
    """As the runner does it. Returns what replays the graph with another step's input, and gives its output."""
    step.plan(kernels, graph=True, is_drafter=is_drafter)
    num_launches = len(stand_ins.launches)
    step.run(kernels)
    captured = stand_ins.launches[num_launches:]
    step.plan(kernels, graph=True, is_drafter=is_drafter)
    if ON_GPU:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step.run(kernels)

    def replay(other):
        step.inputs[0].copy_(other.inputs[0])
        step.inputs[1].copy_(other.inputs[1])
        for mine, theirs in zip([*step.inputs[2], *step.there], [*other.inputs[2], *other.there], strict=True):
            if isinstance(mine, torch.Tensor):
                mine.copy_(theirs)
        other.plan(kernels, graph=True, is_drafter=is_drafter)
        if ON_GPU:
            graph.replay()
            return out.clone()
        for launch in captured:  # FlashInfer's kernel alone, which fails or goes wrong unless `plan` has done its part
            launch()
        return step.run(kernels)

    return replay


@pytest.mark.parametrize("page_size", cases(7, rest=[1, 64]))
@pytest.mark.parametrize("special", cases(True, rest=[False]), ids=["window-sinks-cap-gate", "plain"])
def test_attention_matches_its_reference_through_prefill_mixed_and_decode_steps(kernels, page_size, special):
    for sequences in (PREFILL, MIXED, DECODE):
        check(kernels, Paged(sequences, page_size, special, room=600 // page_size + 10))


@pytest.mark.parametrize("layer", cases(Paged, rest=[Latent]))
def test_flashinfer_itself_reads_bfloat16_state(kind, caplog, layer):
    caplog.set_level("INFO")
    for sequences in (MIXED, DECODE):
        step = layer(sequences, dtype=BF16)
        step.tolerance *= 8  # bfloat16 has three bits fewer
        check(kind(target, F16), step)
    assert "no kernel" not in caplog.text


@pytest.mark.parametrize("page_size", cases(16, rest=[7]))
def test_chunked_attention_is_flashinfers_where_a_chunk_is_whole_pages(kernels, caplog, page_size):
    caplog.set_level("INFO")
    for sequences in (PREFILL, MIXED, DECODE, [(1, 5), (2, 33), (1, 33), (17, 17)]):
        check(kernels, Chunked(sequences, page_size))
    assert ("no kernel for attention chunks" in caplog.text) == (page_size == 7)


def test_attention_reads_fp8_state(kernels):
    check(kernels, Paged(MIXED, dtype=FP8))


@off_gpu
@pytest.mark.parametrize(
    ("capability", "dtype", "backend"), [(80, F16, "fa2"), (90, F16, "fa3"), (90, BF16, "fa3"), (90, FP8, "fa2")]
)
def test_prefill_uses_hoppers_kernel_where_it_can(kind, monkeypatch, capability, dtype, backend):
    wrapper, used = stand_ins.BatchPrefillWithPagedKVCacheWrapper, []
    run = wrapper.run
    monkeypatch.setattr(wrapper, "run", lambda self, *a, **k: (used.append(self.made.backend), run(self, *a, **k)))
    step = Paged(PREFILL, dtype=dtype)
    step.tolerance *= 8 if dtype is BF16 else 1
    check(kind(replace(target, capability=capability), F16), step)
    assert used == [backend]


def test_layers_of_two_shapes_share_a_step(kernels):
    full, local = Paged(MIXED), Paged(MIXED, special=True)
    both = full.host._replace(
        window_page_table_starts=local.batch.page_table_starts, window_page_table=local.batch.page_table
    )
    kernels.plan(both, 150, False)
    for layer in (full, local, full):
        layer.check(layer.run(kernels))


@pytest.mark.parametrize("page_size", cases(7, rest=[64]))
def test_latent_attention_matches_its_reference(kernels, page_size):
    for sequences in ([(1, 70), (9, 9), (20, 90)], DECODE):
        check(kernels, Latent(sequences, page_size))


@pytest.mark.parametrize(
    "make",
    cases(Paged, Latent, rest=[lambda sequences: Paged(sequences, special=True), Chunked]),
    ids=["plain", "latent", "window", "chunked"],
)
def test_graphs_of_two_sizes_replay_new_batches_between_eager_steps(kernels, make):
    idle = make(IDLE)
    four, two = capture(kernels, idle), capture(kernels, make(IDLE[:2]))
    for replay, sequences in ((four, IDLE), (four, DECODE), (two, PADDED[1:3]), (None, DECODE[:3]), (four, PADDED)):
        step = make(sequences)
        if replay:
            step.check(replay(step))
        else:
            check(kernels, step)


@pytest.mark.parametrize("make", cases(Latent, rest=[Paged]))
def test_a_graph_with_drafts_replays_any_mix_of_lengths_beside_a_decode_graph_of_as_many_sequences(kernels, make):
    decode, verify = capture(kernels, make(IDLE)), capture(kernels, make([*IDLE[:3], (3, 0)]))
    for replay, sequences in (
        (verify, [(6, 70), (0, 0), (0, 0), (0, 0)]),
        (decode, PADDED),
        (verify, [(1, 17), (2, 33), (1, 0), (2, 0)]),
    ):
        step = make(sequences)
        step.check(replay(step))


def test_a_drafters_graph_plans_none_of_the_targets_layers(kernels):
    """The target has a sliding window, and so page tables that the drafter's batch lacks."""
    target_graph = capture(kernels, Paged(IDLE[:2], special=True))
    drafter_graph = capture(kernels, Paged(IDLE[:2]), is_drafter=True)
    for replay, special in ((drafter_graph, False), (target_graph, True)):
        step = Paged(PADDED[1:3], special=special)
        step.check(replay(step))


@on_gpu
@pytest.mark.parametrize("make", [Paged, Latent])
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
def test_a_step_is_planned_while_the_one_before_it_runs(kernels, make, graph):
    steps = [make(sequences) for sequences in ((DECODE, PADDED, DECODE[::-1]) if graph else (MIXED, DECODE, PREFILL))]
    launch = capture(kernels, make(IDLE)) if graph else lambda step: (step.plan(kernels), step.run(kernels))[1]
    for step in steps * 2:  # compiles, and fills the allocators' caches
        launch(step)
    torch.cuda.synchronize()

    first = launch(steps[0])
    torch.cuda._sleep(10**9)
    (slept := torch.cuda.Event()).record()
    second = launch(steps[1])
    assert not slept.query(), "planning waited for the step before"
    third = launch(steps[2])  # its plan must not replace the second's, which the GPU has yet to read
    for step, out in zip(steps, (first, second, third), strict=True):
        step.check(out)


@pytest.mark.matrix
def test_a_model_stays_near_transformers_through_chunks_graphs_and_overlap(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(KERNEL_SETS, "cpu", ("flashinfer",))
    save_tiny(tmp_path, "llama", num_hidden_layers=2 if ON_GPU else 1, num_attention_heads=4, head_dim=DIM)
    flags = {"page_size": 4, "max_running_requests": 4, "chunked_prefill_size": 8, "dtype": "float16"}
    engine = load(tmp_path, device=target.device.type, attention_backend="flashinfer", **flags)
    prompts, oracle, before = [prompt(length) for length in (1, 3, 9)], Oracle(tmp_path), len(stand_ins.launches)
    outputs = generate(engine, prompts, 40 if ON_GPU else 3, temperature=1, top_k=5, top_p=0.9)
    for ids, tokens in zip(prompts, outputs, strict=True):
        expected = oracle.logprobs(ids, [token.id for token in tokens])
        assert max(abs(token.logprob - row[token.id]) for token, row in zip(tokens, expected, strict=True)) < 0.05
    assert engine.runner.cuda_graphs is not None and (ON_GPU or len(stand_ins.launches) > before)


@on_gpu
@pytest.mark.parametrize("special", [False, True], ids=["plain", "window"])
def test_attention_at_an_8b_models_size(kernels, special):
    def make(sequences):
        return Paged(sequences, 64, special, heads=(32, 8), room=800)

    check(kernels, make([(1, 5000), (1, 77), (1500, 2600), (3, 4000)]))
    step = make([(1, 9000), *((1, 1 + length) for length in range(200)), *[(1, 0)] * 55])
    step.check(capture(kernels, make([(1, 0)] * 256))(step))


@pytest.mark.parametrize(
    ("make", "lacking"),
    [
        (lambda: Paged([(3, 20)], dtype=torch.float32, dim=64), "torch.float32 state"),
        (lambda: Paged([(3, 20)], dim=40), "heads of size 40"),
        (lambda: Latent([(2, 9)], rank=64), "latents of 64 + 64"),
        (lambda: Latent([(2, 9)], rank=64, dtype=FP8), "latents in torch.float8_e4m3fn"),
        (lambda: Latent([(2, 9)], rank=64, selection=torch.tensor([[0.0, 7], [3, 8]])), "sparse attention"),
        (lambda: Latent([(2, 9)], heads=3), "with 3 heads"),
    ],
    ids=["float32", "head size", "rank", "fp8 latents", "sparse", "heads"],
)
def test_what_flashinfer_lacks_runs_on_triton_and_is_logged_once(kernels, caplog, make, lacking):
    step = make()
    with caplog.at_level(logging.INFO, "pdserve"):
        check(kernels, step)
        step.run(kernels)
    assert caplog.text.count(lacking) == 1


def test_a_step_with_no_rows_needs_no_plan_but_any_other_does(kernels):
    step = Paged(DECODE)
    with pytest.raises(RuntimeError, match="without a plan"):
        step.run(kernels)
    q, pool, _ = step.inputs
    assert kernels.attention(q[:0], pool, copy_to_device(batch_of([], 16)), 0.1, None).shape == (0, q.shape[1])


@pytest.mark.parametrize("vocab", [300, *([128256] if ON_GPU else [])])
def test_filters_leave_the_token_that_the_reference_samples(kernels, vocab):
    settings = [
        (0, 5, 0.5, 0),
        (0.7, 5, 1, 0),
        (1.3, 0, 0.6, 0),
        (2, 20, 0.8, 0.2),
        (1, 0, 1, 0.01),
        (1e-40, 3, 0.9, 0),
    ]
    settings += [(1, vocab + 1, 1e-6, 0), (1, 1, 1, 0)]
    params = torch.tensor([(*setting, u) for setting in settings for u in (0.03, 0.52, 0.97)], dtype=torch.float64)
    logits = (4 * torch.randn(len(params), vocab)).mul(2).round() / 2  # with many ties
    logits[:, ::7] = -torch.inf
    for rows in (slice(None), slice(3, 6), slice(6, 9), slice(12, 15)):  # both filters, each alone, and neither
        got = kernels.sample(copy_to_device(logits[rows]), params[rows])
        assert got.tolist() == reference.sample(logits[rows], params[rows]).tolist()
    masks = torch.randint(-(2**31), 2**31, (len(params), -(-vocab // 32)), dtype=torch.int32)
    assert (
        kernels.sample(copy_to_device(logits), params, copy_to_device(masks)).tolist()
        == reference.sample(logits, params, masks).tolist()
    )


def test_a_filter_does_not_hide_a_broken_row(kernels):
    logits = torch.randn(4, 300) + 10
    logits[0, 9], logits[1, 9], logits[2] = torch.nan, torch.inf, -torch.inf
    params = torch.tensor([[1, 3, 0.5, 0, 0.5]] * 4, dtype=torch.float64)
    assert kernels.sample(copy_to_device(logits), params).tolist() == [
        -1,
        -1,
        -1,
        int(reference.sample(logits, params)[3]),
    ]


@off_gpu
@pytest.mark.parametrize(
    ("activation", "rows", "width", "bias", "fused"),
    [
        (Activation.SWIGLU, 4, 24, False, stand_ins.silu_and_mul),
        (Activation.GEGLU_TANH, 4, 24, False, stand_ins.gelu_tanh_and_mul),
        (Activation.SWIGLU, 3, 24, False, None),
        (Activation.SWIGLU, 4, 20, False, None),
        (Activation.SWIGLU, 4, 24, True, None),
    ],
)
def test_sgl_kernel_takes_the_plain_activations_of_long_steps(kind, monkeypatch, activation, rows, width, bias, fused):
    monkeypatch.setattr(sys.modules[kind.__module__], "FUSED_ROWS", 4)
    with stand_ins.standing_in(stand_ins.SGL_KERNEL):
        kernels = kind(target, F16)
    x, both = torch.randn(rows, 32).half(), (stand_ins.silu_and_mul, stand_ins.gelu_tanh_and_mul)
    packed = reference.pack(torch.randn(2 * width, 32) / 4, F16, torch.randn(2 * width) if bias else None, activation)
    before = [kernel.calls for kernel in both]
    torch.testing.assert_close(
        kernels.linear(x, packed).float(), reference.linear(x.float(), packed), rtol=1e-2, atol=1e-2
    )
    assert [kernel.calls - calls for kernel, calls in zip(both, before, strict=True)] == [k is fused for k in both]


def broken(*_, **__):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [(lambda x: x[:, 72:], "SWIGLU disagrees with the Triton kernel"), (broken, r"SWIGLU does not run \(no kernel")],
    ids=["wrong", "broken"],
)
def test_a_bad_sgl_kernel_stops_the_start(kind, kernel, message):
    modules = {"sgl_kernel": {}, "sgl_kernel.elementwise": {"silu_and_mul": kernel, "gelu_tanh_and_mul": kernel}}
    with stand_ins.standing_in(modules), pytest.raises(StartupError, match=message):
        kind(target, F16)


def test_the_set_says_that_it_goes_without_sgl_kernel(kind, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "sgl_kernel.elementwise", None)
    with caplog.at_level(logging.INFO, "pdserve"):
        kind(target, F16)
    assert "sgl-kernel is absent" in caplog.text


def test_a_missing_compiler_stops_the_start(kind, monkeypatch):
    monkeypatch.setattr(sys.modules["pdserve.kernels.cuda.flashinfer.sampling"], "top_k_mask_logits", broken)
    with pytest.raises(StartupError, match=r"cannot build its kernels \(no kernel image\).*--attention-backend triton"):
        kind(target, F16)


def test_importing_the_set_without_flashinfer_is_an_import_error(monkeypatch):
    for name in [name for name in sys.modules if name.startswith((stand_ins.OURS, "flashinfer."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(ImportError, match="flashinfer"):
        __import__(stand_ins.OURS)


@off_gpu
def test_a_call_that_only_the_newest_release_takes_is_refused(kind):
    with pytest.raises(TypeError, match=r"0\.6\.18.*batch_invariant"):
        stand_ins.BatchPrefillWithPagedKVCacheWrapper(torch.zeros(1), batch_invariant=True)
