"""Whole models on the Triton kernels, with padded static batches and overlapped steps."""

import pytest
import torch

from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import SamplingParams
from tests.support import capturing
from tests.support.engine import generate, load, skip_interpreted_kernel_check
from tests.support.families import CASES
from tests.support.gpu import DEVICE, ON_GPU, TRITON
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import QUANTIZABLE, write_quantized

KINDS = ["llama", "gemma3_text with caps", "gpt_oss", "granitemoehybrid", "qwen3_next", "deepseek_v32"]
OTHERS = ["gpt2", "qwen3", "mixtral", "falcon_h1", "nemotron_h", "deepseek_v3", "glm_moe_dsa"]
SMALL = {"page_size": 4, "max_running_requests": 4, "chunked_prefill_size": 16}
SMALL_LLAMA = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    if not ON_GPU:
        capturing.install(monkeypatch)


def saved(folder, case):
    family, changes = ("llama", SMALL_LLAMA) if case == "a small llama" else CASES[case]
    return save_tiny(folder, family, **changes)


@pytest.mark.parametrize("case", cases("a small llama", rest=KINDS + OTHERS))
def test_each_family_equals_transformers(tmp_path, case):
    engine, oracle = load(saved(tmp_path, case), dtype="float32", **TRITON, **SMALL), Oracle(tmp_path)
    prompts = [prompt(length) for length in (1, 6, 21)]
    for ids, tokens in zip(prompts, generate(engine, prompts, 40 if ON_GPU else 4), strict=True):
        oracle.assert_greedy(ids, [token.id for token in tokens], [token.logprob for token in tokens])


@pytest.mark.matrix
@pytest.mark.parametrize("types", [("bfloat16", "auto"), ("float16", "fp8")], ids=" ".join)
@pytest.mark.parametrize("case", KINDS)
def test_narrow_types_stay_near_transformers(tmp_path, case, types):
    engine = load(saved(tmp_path, case), dtype=types[0], kv_cache_dtype=types[1], **TRITON, **SMALL)
    ids, oracle = prompt(21), Oracle(tmp_path)
    (tokens,) = generate(engine, [ids], 30 if ON_GPU else 5)
    expected = oracle.logprobs(ids, [token.id for token in tokens])
    errors = sorted(abs(token.logprob - row[token.id]) for token, row in zip(tokens, expected, strict=True))
    assert errors[len(errors) // 2] < (0.4 if "fp8" in types else 0.15)  # some rows choose other experts or keys


CHECKPOINTS = [
    ("deepseek_v3", "fp8-block"),
    *[("gpt_oss", "mxfp4"), ("mixtral", "modelopt-nvfp4"), ("qwen3", "gptq"), ("llama", "ct-w8a8")] * ON_GPU,
]


@pytest.mark.matrix
@pytest.mark.parametrize(("case", "stored_as"), CHECKPOINTS)
def test_a_quantized_checkpoint_equals_transformers_on_its_dequantized_weights(tmp_path, monkeypatch, case, stored_as):
    skip_interpreted_kernel_check(monkeypatch)
    family, changes = CASES[case]
    quantized, dequantized = write_quantized(save_tiny(tmp_path / "model", family, **changes | QUANTIZABLE), stored_as)
    ids = prompt(21 if ON_GPU else 3)
    (tokens,) = generate(load(quantized, dtype="float32", **TRITON, **SMALL), [ids], 40 if ON_GPU else 2)
    Oracle(dequantized).assert_greedy(ids, [token.id for token in tokens], [token.logprob for token in tokens])


@pytest.mark.parametrize("plain_kernels", ["triton"] if ON_GPU else cases("reference", rest=["triton"]))
def test_graphs_and_overlap_change_no_token(tmp_path, monkeypatch, plain_kernels):
    """Batches of three are padded, requests stop with a step in flight, and penalties count a token still unread."""
    skip_interpreted_kernel_check(monkeypatch)
    saved(tmp_path, "a small llama")
    settings = [
        SamplingParams(7, temperature=1, top_k=3, presence_penalty=2, repetition_penalty=1.5),
        SamplingParams(7, temperature=1, logit_bias=((5, 6.0),), frequency_penalty=-1),
        SamplingParams(9, temperature=1, logit_bias=((5, 9.0),), stop_token_ids=(5,), min_new_tokens=3),
        SamplingParams(3, temperature=1, num_choices=2),
    ]

    def outputs(**switches):
        engine = load(tmp_path, dtype="float32", **TRITON | SMALL | switches)
        assert (engine.core.scheduler.max_steps_in_flight, engine.runner.cuda_graphs is None) == (
            (1, True) if switches else (2, False)
        )
        for index, params in enumerate(settings):
            engine.core.handle_command(EngineRequest(index, prompt(3 + index), params, 1), 0.0)
        results = [output for step in iter(engine.step, None) for output in step]
        assert not any(allocator.num_held for allocator in engine.core.ledger.values())
        return [
            (o.request_id, o.choice, o.token.id, o.finish_reason)
            for o in sorted(results, key=lambda o: (o.request_id, o.choice))
        ]

    plain = outputs(attention_backend=plain_kernels, disable_cuda_graph=True, disable_overlap_schedule=True)
    assert (2, 0, 5, "stop") in plain
    assert outputs() == plain


def test_many_choices_are_sampled_in_the_memory_of_one_batch(tiny, monkeypatch):
    roomy, narrow, rows = load(tiny), load(tiny, max_running_requests=2), []
    kernels, prompts = narrow.model.decoder.kernels, [prompt(5), prompt(6)]
    monkeypatch.setattr(
        kernels, "sample", lambda x, *rest, sample=kernels.sample: rows.append(len(x)) or sample(x, *rest)
    )
    assert generate(narrow, prompts, 2, num_choices=5, temperature=1) == generate(
        roomy, prompts, 2, num_choices=5, temperature=1
    )
    assert max(rows) == 2


def test_a_replay_sees_new_tensor_values_but_not_new_host_values():
    x, factor, graph = torch.ones(2, device=DEVICE), 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, None, capture_error_mode="thread_local"):
        y = x * factor + 1
    x[:], factor = 5, 3
    graph.replay()
    assert y.tolist() == [11, 11]
