"""Quantized weights in real prefill and decode workers of unequal shapes, and through a failover."""

from functools import partial

import pytest

from tests.support.answers import result
from tests.support.cluster import at_once, body, both_legs, run_pdserve
from tests.support.failover import FailoverCluster
from tests.support.hybrids import logprobs
from tests.support.models import Oracle, prompt
from tests.support.quantize import write_quantized
from tests.support.quantized_models import quantized_on_load, save_quantizable

USUAL = {"dtype": "float32", "threads": 1, "max_total_tokens": 1024, "heartbeat_timeout": 30}
PROMPTS = [prompt(length) for length in (1, 17, 70)]


def assert_greedy(oracle, answers):
    for ids, answer in zip(PROMPTS, answers, strict=True):
        oracle.assert_greedy(ids, answer["output_ids"], logprobs(answer))


@pytest.mark.matrix
def test_a_quantized_checkpoint_crosses_unequal_shapes_and_outlives_a_decode_worker(servers, tmp_path):
    quantized, dequantized = write_quantized(save_quantizable(tmp_path / "model", "qwen3_moe"), "awq")
    cluster = FailoverCluster(servers, tmp_path, "--strict-roles")
    start = partial(servers.start, model=quantized, launcher=cluster.launcher, **USUAL)
    prefill = start("prefill", tp_size=2, quantization="awq")
    first = start("decode", tp_size=2, dp_size=2, ep_size=2, enable_dp_attention=True)
    second = start("decode", pp_size=2)
    requests = [partial(result, cluster.lb, "/generate", body(ids, 40, stream=True)) for ids in PROMPTS]

    cluster.use(prefill, first, second)
    cluster.use(prefill, first)
    with cluster.slow():
        futures = cluster.begin(requests, first)
        cluster.use(prefill, first, second)
        first.kill()
    last_events = [event for future in futures for event in future.result().values()]
    assert_greedy(Oracle(dequantized), last_events)
    assert cluster.lb.metric("lb_failovers_total") == len(PROMPTS)
    assert second.metric("transfer_bytes_total") > 0


def test_workers_that_quantize_on_load_pair_whatever_their_shapes(servers, tmp_path):
    folder = save_quantizable(tmp_path / "model", "llama", num_hidden_layers=2)
    start = partial(servers.start, model=folder, quantization="int4", **USUAL)
    workers = [worker.wait() for worker in (start("prefill", tp_size=2), start("decode"))]
    results = at_once(lambda ids: both_legs(body(ids), *workers).json(), PROMPTS)
    assert_greedy(Oracle(quantized_on_load(folder, "int4")), results)

    info = workers[1].get("/server_info").json()
    assert info["quantization"] == "int4"
    assert info["weight_bytes"] < (folder / "model.safetensors").stat().st_size / 4
    assert "int4 weights on" in workers[1].log


@pytest.mark.matrix
def test_a_worker_that_quantizes_otherwise_is_refused_by_name(servers, tiny):
    prefill = servers.start("prefill", model=tiny, quantization="int8", **USUAL)
    decode = servers.start("decode", model=tiny, **USUAL)
    response = both_legs(body(prompt(5)), prefill.wait(), decode.wait())
    assert response.status_code != 200
    assert "quantized as int8 on prefill" in response.text


def test_up_refuses_a_contradicting_flag_once_for_all_its_workers(tiny):
    process = run_pdserve("up", "--model", tiny, "--port", 0, "--quantization", "gptq")
    assert process.returncode == 1
    assert process.stderr.count("this checkpoint is not quantized") == 1
