"""Models whose numbers leave the range of float16 give their own tokens, or an error."""

import shutil

import pytest
import torch

from pdserve.errors import StartupError
from pdserve.ipc.request import EngineRequest, RequestFailed
from pdserve.sampling.params import SamplingParams
from tests.support import ranges
from tests.support.engine import generate, load
from tests.support.families import CASES
from tests.support.gpu import TRITON
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_tensors

SCALINGS = {
    "large values": ranges.LARGE_VALUES,
    "tiny keys": ranges.TINY_KEYS,
    "large keys": ranges.LARGE_KEYS,
    "tiny values": ranges.TINY_VALUES,
}
KERNELS = {"cpu": {}, "reference": {"attention_backend": "reference"}, "triton": TRITON}
PROMPT = prompt(20)
BAD_TOKEN = 256  # in no other prompt


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama", dtype=torch.bfloat16, num_hidden_layers=2)


def rescaled(folder, tmp_path, powers):
    return ranges.rescale(shutil.copytree(folder, tmp_path / "rescaled"), powers)


def outcomes(engine, prompts, **params):
    """For each prompt its tokens, or its failure. They run in one batch."""
    results = [[] for _ in prompts]
    for index, ids in enumerate(prompts):
        engine.core.handle_command(EngineRequest(index, ids, SamplingParams(4, top_logprobs=0, **params), 0), 0.0)
    for actions in iter(engine.step, None):
        for action in actions:
            if isinstance(action, RequestFailed):
                results[action.request_id] = action.failure
            else:
                results[action.request_id].append(action.token)
    return results


def assert_names_the_way_out(failure):
    assert failure.status == 500
    assert "not finite" in failure.message
    assert "--kv-cache-dtype bfloat16" in failure.message


@pytest.mark.parametrize("kernels", cases("cpu", "reference", rest=["triton"]))
def test_by_default_no_bit_of_a_bfloat16_models_answer_depends_on_the_scale_of_its_state(llama, tmp_path, kernels):
    plain = load(llama, **KERNELS[kernels])
    assert plain.pool.layout.dtype == "bfloat16"
    expected = generate(plain, [PROMPT], 4)
    for name, powers in SCALINGS.items():
        engine = load(rescaled(llama, tmp_path / name, powers), **KERNELS[kernels])
        assert generate(engine, [PROMPT], 4) == expected, name


@pytest.mark.parametrize(
    ("case", "powers"),
    [
        ("mistral", ranges.LARGE_VALUES | ranges.TINY_KEYS),
        ("deepseek_v32", {"kv_a_layernorm": 20, "kv_b_proj": -20, "k_norm": -30}),
        pytest.param("deepseek_v32", {"kv_a_layernorm": -30, "kv_b_proj": 30, "k_norm": 20}, marks=pytest.mark.matrix),
    ],
    ids=["windows", "large latents", "tiny latents"],
)
def test_windows_latents_and_index_keys_have_that_range_too(tmp_path, case, powers):
    family, changes = CASES[case]
    folder = save_tiny(tmp_path, family, dtype=torch.bfloat16, **changes)
    expected = generate(load(folder), [prompt(60)], 4)
    assert generate(load(ranges.rescale(folder, powers)), [prompt(60)], 4) == expected


@pytest.mark.parametrize(
    ("kernels", "pool"),
    [("cpu", "float16"), ("reference", "fp8"), pytest.param("triton", "float16", marks=pytest.mark.matrix)],
)
@pytest.mark.parametrize("scaling", ["large values", "tiny keys", "large keys"])
def test_a_narrow_pool_fails_the_requests_whose_state_does_not_fit(llama, tmp_path, scaling, kernels, pool):
    folder = rescaled(llama, tmp_path, SCALINGS[scaling])
    if (pool, scaling) == ("fp8", "tiny keys"):  # which start-up can tell
        with pytest.raises(StartupError, match="the keys have a size"):
            load(folder, kv_cache_dtype=pool, **KERNELS[kernels])
        return
    engine = load(folder, kv_cache_dtype=pool, **KERNELS[kernels])
    for _ in range(2):  # the second time from the cache
        assert_names_the_way_out(*outcomes(engine, [PROMPT]))


@pytest.mark.parametrize(
    ("case", "powers", "cause"),
    [
        ("mistral", ranges.TINY_VALUES, "cached values"),
        pytest.param(
            "deepseek_v32", {"kv_a_layernorm": -26, "kv_b_proj": 26}, "cached values", marks=pytest.mark.matrix
        ),
        ("deepseek_v32", {"k_norm": -26}, "index keys"),
        pytest.param("deepseek_v32", {"k_norm": 17}, "index keys", marks=pytest.mark.matrix),
        ("deepseek_v32", {"wq_b": -26}, "index queries"),
    ],
)
def test_a_narrow_pool_is_refused_where_the_weights_show_that_it_cannot_serve(tmp_path, case, powers, cause):
    family, changes = CASES[case]
    folder = save_tiny(tmp_path, family, dtype=torch.bfloat16, **changes)
    assert load(folder, kv_cache_dtype="float16").pool.layout.dtype == "float16"
    with pytest.raises(StartupError, match=f"{cause}.*Use --kv-cache-dtype bfloat16"):
        load(ranges.rescale(folder, powers), kv_cache_dtype="float16")


@pytest.mark.parametrize("kernels", cases("cpu", rest=["reference", "triton"]))
def test_an_overflow_harms_neither_a_neighbour_nor_a_request_that_shares_the_prefix(llama, tmp_path, kernels):
    folder = ranges.overflow_on_token(shutil.copytree(llama, tmp_path / "model"), BAD_TOKEN)
    settings = {"kv_cache_dtype": "float16", "page_size": 4, **KERNELS[kernels]}
    shared, neighbour = [*PROMPT, 5], prompt(9)
    engine = load(folder, **settings)
    failure, beside = outcomes(engine, [[*PROMPT, BAD_TOKEN, 1, 2, 3, 4], neighbour])
    assert_names_the_way_out(failure)
    (after,) = outcomes(engine, [shared])
    for ours, expected in zip((beside, after), generate(load(folder, **settings), [neighbour, shared], 4), strict=True):
        assert [token.id for token in ours] == [token.id for token in expected]


def test_an_overflow_that_a_recurrence_spread_to_earlier_tokens_is_not_served_from_the_cache(tmp_path):
    family, changes = CASES["granitemoehybrid"]
    layers = ["attention", "mamba", "attention"]
    changes = changes | {"layer_types": layers, "num_local_experts": 0, "tie_word_embeddings": False}
    folder = save_tiny(tmp_path, family, dtype=torch.bfloat16, **changes)
    ranges.overflow_on_token(folder, BAD_TOKEN)
    settings, shared = {"kv_cache_dtype": "float16", "page_size": 4}, [*PROMPT, 5]
    engine = load(folder, **settings)
    assert_names_the_way_out(*outcomes(engine, [[*PROMPT, BAD_TOKEN, 1]]))
    (ours,), (expected,) = generate(engine, [shared], 4), generate(load(folder, **settings), [shared], 4)
    assert [token.id for token in ours] == [token.id for token in expected]


def test_prompt_logprobs_that_an_overflow_reached_fail_though_the_window_has_left_it(tmp_path):
    family, changes = CASES["mistral"]
    folder = ranges.overflow_on_token(save_tiny(tmp_path, family, dtype=torch.bfloat16, **changes), BAD_TOKEN)
    engine, ids = load(folder, kv_cache_dtype="float16"), [1, BAD_TOKEN, *prompt(60)]
    assert_names_the_way_out(*outcomes(engine, [ids], prompt_logprobs_from=1))
    assert len(generate(engine, [ids], 4)[0]) == 4


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_float32_checkpoint_stays_in_float32_if_float16_lacks_the_range(tmp_path, scaling):
    oracle = Oracle(save_tiny(tmp_path, "llama", num_hidden_layers=2))
    assert load(tmp_path).model.dtype == "float16"
    engine = load(ranges.rescale(tmp_path, SCALINGS[scaling]))
    assert (engine.model.dtype, engine.pool.layout.dtype) == ("float32", "float32")
    (tokens,) = generate(engine, [PROMPT], 4)
    oracle.assert_greedy(PROMPT, [token.id for token in tokens], [token.logprob for token in tokens])


@pytest.mark.parametrize(
    "powers",
    [*SCALINGS.values(), {"up_proj": -22, "down_proj": 10}, {"input_layernorm": 20, "self_attn": -10}],
    ids=[*SCALINGS, "tiny weights", "a large norm"],
)
def test_dtype_float16_is_refused_for_weights_that_it_cannot_hold(llama, tmp_path, powers):
    with pytest.raises(StartupError, match=r"float16 lacks the range.*layers\.0\..*Use --dtype bfloat16"):
        load(rescaled(llama, tmp_path, powers), dtype="float16")


def test_dead_heads_and_unused_rows_do_not_count_against_float16(llama, tmp_path):
    def edit(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("k_proj.weight", "v_proj.weight", "embed_tokens.weight")):
                tensor[:12] *= 2.0**-30
        return tensors

    edit_tensors(folder := shutil.copytree(llama, tmp_path / "model"), edit)
    (tokens,) = generate(load(folder, dtype="float16"), [PROMPT], 4)
    expected = Oracle(folder).logprobs(PROMPT, [token.id for token in tokens])
    assert [token.id for token in tokens] == expected.argmax(-1).tolist()
