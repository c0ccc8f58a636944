"""State that changes its type on the way, and how much of it is checked."""

import pytest
import torch

from tests.support.backends import flags_for, injection
from tests.support.cluster import answer, at_once, body, free_port, with_variables
from tests.support.families.deepseek_v4 import PUBLISHED_RATES, V4
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases, need_backend
from tests.support.ranges import overflow_on_token
from tests.support.tcp_proxy import TcpProxy

ROWS = 3 * 2 * 2  # a token's, each of 12 values
LENGTHS = (1, 15, 16, 17, 700)


def error(oracle, request, result):
    """The largest, of the logprobs of the tokens that it chose."""
    output, ours = result["output_ids"], [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]
    expected = oracle.logprobs(request["input_ids"], output)[range(len(output)), output]
    return float((torch.tensor(ours) - expected).abs().max())


@pytest.mark.parametrize(
    ("backend", "pools"),
    [
        ("tcp", ("float32", "float16")),
        *(
            pytest.param(*case, marks=pytest.mark.matrix)
            for case in [
                ("shm", ("float16", "float32")),
                ("mooncake", ("float16", "float16")),
                ("nixl", ("float32", "float32")),
                ("ascend", ("float16", "float16")),
            ]
        ),
    ],
)
def test_int8_halves_the_bytes_and_stays_near_the_oracle(servers, tiny, tmp_path, backend, pools):
    need_backend(backend)
    cluster = servers.cluster(
        tiny,
        prefill={"wire_dtype": "int8", "kv_cache_dtype": pools[0], "page_size": 5, "chunked_prefill_size": 333},
        decode={"kv_cache_dtype": pools[1]},
        dtype="float32",
        launcher=with_variables(**injection(tmp_path)),
        **flags_for(backend),
    )
    oracle, bodies = Oracle(tiny), [body(prompt(length)) for length in LENGTHS]
    for request, result in zip(bodies, at_once(cluster.generate, bodies), strict=True):
        assert result["meta_info"]["timings"]["transfer_bytes"] == len(request["input_ids"]) * ROWS * (12 + 2)
        assert 1e-4 < error(oracle, request, result) < 0.15
    assert all(", as int8" in worker.log for worker in (cluster.prefill, cluster.decode))
    cluster.wait_idle()
    assert cluster.decode.metric("transfer_corruptions_total") == 0


@pytest.mark.matrix
@pytest.mark.parametrize("dtypes", cases(("float16", "float32"), rest=[("float32", "float16")]), ids="-".join)
def test_unequal_pools_meet_in_float16(servers, tiny, dtypes):
    cluster = servers.cluster(tiny, prefill={"dtype": dtypes[0], "page_size": 7}, decode={"dtype": dtypes[1]})
    oracle, bodies = Oracle(tiny), [body(prompt(length)) for length in LENGTHS]
    for request, result in zip(bodies, at_once(cluster.generate, bodies), strict=True):
        assert result["meta_info"]["timings"]["transfer_bytes"] == len(request["input_ids"]) * ROWS * 12 * 2
        assert error(oracle, request, result) < 0.05
    cluster.wait_idle()


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("prefill", "decode", "tolerance"),
    [
        ({}, {}, 0.1),
        ({"wire_dtype": "int8"}, {"kv_cache_dtype": "float16"}, 0.15),
        ({"kv_cache_dtype": "float16"}, {"kv_cache_dtype": "fp8"}, 0.8),
        ({"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "float32"}, 0.8),
    ],
    ids=["defaults", "int8", "to fp8", "from fp8"],
)
def test_compressed_state_changes_its_type_with_hits_inside_a_block(servers, tmp_path, prefill, decode, tolerance):
    # Every entry and every expert is chosen, so that rounding cannot change a choice.
    fields = V4 | PUBLISHED_RATES | {"index_topk": 256, "num_experts_per_tok": V4["n_routed_experts"]}
    folder = save_tiny(tmp_path, "deepseek_v4", tokenizer=True, dtype=torch.bfloat16, **fields)
    cluster = servers.cluster(folder, prefill=prefill, decode=decode | {"page_size": 7})
    oracle = Oracle(folder)
    ids = prompt(400)
    for shared, cached in [(400, 0), (280, 272), (135, 128), (50, 48)]:
        request = body(ids[:shared] + prompt(9, shared))
        result = cluster.generate(request)
        assert result["meta_info"]["cached_tokens"] == cached
        assert error(oracle, request, result) < tolerance
    cluster.wait_idle()
    assert cluster.decode.metric("transfer_corruptions_total") == 0


@pytest.mark.matrix
def test_a_cache_hit_of_several_staging_buffers_crosses_as_it_did_layer_by_layer(servers, tiny):
    prefill = {"wire_dtype": "int8", "max_total_tokens": 64000}
    cluster = servers.cluster(tiny, prefill=prefill, decode={"max_total_tokens": 16000})
    first, _, again = (cluster.generate(body(prompt(15900, seed))) for seed in (0, 1, 0))
    assert (again["meta_info"]["cached_tokens"], answer(again)) == (15888, answer(first))
    assert again["meta_info"]["timings"]["transfer_bytes"] > 2 << 20
    cluster.wait_idle()
    assert cluster.prefill.metric("staging_bytes") == 0


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("prefill", "decode", "caught"),
    [
        ("off", "off", 0),
        pytest.param("off", "sample", 1, marks=pytest.mark.matrix),
        pytest.param("full", "off", 1, marks=pytest.mark.matrix),
    ],
)
def test_the_stricter_side_says_whether_a_flip_in_the_last_layer_is_caught(servers, tiny, prefill, decode, caught):
    with TcpProxy(free_port()) as proxy:
        behind = {"advertise_host": TcpProxy.HOST, "transfer_port": proxy.port, "verify_transfer": decode}
        cluster = servers.cluster(tiny, prefill={"verify_transfer": prefill}, decode=behind, transfer_backend="tcp")
        cluster.generate(body("pair"))
        proxy.flips = 1
        cluster.generate(body(prompt(50), 1))
        assert (proxy.flips, cluster.decode.metric("transfer_corruptions_total")) == (0, caught)


def test_state_that_the_decode_pool_cannot_hold_fails_its_request_and_no_other(servers, tmp_path):
    folder = overflow_on_token(save_tiny(tmp_path, "llama", tokenizer=True, dtype=torch.bfloat16), 256)
    cluster = servers.cluster(folder, decode={"kv_cache_dtype": "float16"})
    sound = body(prompt(40))
    before = answer(cluster.generate(sound))
    for _ in range(2):
        with pytest.raises(AssertionError, match="not finite"):
            cluster.generate(body([*prompt(40), 256, *prompt(20)]))
    assert answer(cluster.generate(sound)) == before
    assert all(", as bfloat16" in worker.log for worker in (cluster.prefill, cluster.decode))
    cluster.wait_idle()
