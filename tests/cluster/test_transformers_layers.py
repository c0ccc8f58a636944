"""A family that runs through transformers' layers, in a cluster."""

import pytest

from tests.support.cluster import body, events
from tests.support.failover import FailoverCluster
from tests.support.families import CASES
from tests.support.hybrids import HybridCluster, logprobs
from tests.support.models import prompt

OLMO3 = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


@pytest.mark.matrix
def test_it_is_handed_over_between_unequal_workers_and_fails_over(servers, tmp_path, monkeypatch):
    monkeypatch.setitem(CASES, "olmo3", ("olmo3", OLMO3))
    rig, cluster = HybridCluster(servers, tmp_path, "olmo3"), FailoverCluster(servers, tmp_path)
    monkeypatch.setenv("PDSERVE_TEST_COLD_START", "1")  # the fork server's transformers believes that there is no torch
    prefill, decode = rig.start("prefill", tp_size=2), rig.start("decode")
    assert prefill.wait().get("/server_info").json()["model_impl"] == "transformers"
    rig.check_all(prefill, decode)
    assert prefill.metric("cached_tokens_total") > 0

    ids = prompt(75, 1)

    def last_event():
        with cluster.lb.stream("/generate", body(ids, 60, stream=True)) as response:
            return [event for event in events(response) if event != "[DONE]"][-1]

    cluster.use(prefill, decode)
    with cluster.slow(0.3):
        (future,) = cluster.begin([last_event], decode)
        decode.kill()
    answer = future.result()
    assert (len(answer["output_ids"]), cluster.lb.metric("lb_failovers_total")) == (60, 1)
    rig.oracle.assert_greedy(ids, answer["output_ids"], logprobs(answer))
