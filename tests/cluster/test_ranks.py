"""Workers of several processes and several nodes: how they start, and how they end."""

import re

import psutil
import pytest

from tests.support.cluster import body, free_port, in_background, run_pdserve, wait_for
from tests.support.hosts import NEAR, two_hosts
from tests.support.hybrids import HybridCluster
from tests.support.models import prompt, save_tiny
from tests.support.needs import cases

IMPOSSIBLE = cases(
    ("--tp-size 4", "6 attention heads do not divide among 4 ranks"),
    ("--tp-size 2 --ep-size 4", "--ep-size 4 must divide --tp-size 2"),
    ("--tp-size 2 --dp-size 4 --enable-dp-attention", "--dp-size 4 must divide --tp-size 2"),
    ("--tp-size 3 --nnodes 2", "--nnodes 2 must divide the number of ranks"),
    ("--tp-size 2 --nnodes 2", "needs --dist-init-addr"),
    ("--tp-size 2 --nnodes 2 --node-rank 2", "--node-rank 2 must be below"),
    rest=[("--pp-size 4", "more than the model's 3 layers"), ("--tp-size 3", "2 KV heads")],
)


@pytest.mark.parametrize("impossible", IMPOSSIBLE, ids=lambda case: case[0])
def test_an_impossible_shape_is_one_clear_line(tiny, impossible):
    done = run_pdserve("serve", "--model", tiny, "--port", "0", *impossible[0].split(), timeout=90)
    (line,) = (line for line in done.stderr.splitlines() if not re.match(r"[\d:]+ serve", line))  # all but its log
    assert (done.returncode, done.stdout, impossible[1] in line) == (1, "", True), line


@pytest.mark.parametrize("rank", cases(1, rest=[0]))
def test_a_frozen_rank_makes_its_worker_stuck_and_a_dead_one_ends_it(servers, tmp_path, rank):
    rig = HybridCluster(servers, tmp_path, "llama")
    worker = rig.start("serve", tp_size=2, heartbeat_timeout=2).wait()
    members = worker.processes()
    members[1 + rank].suspend()
    try:
        response = worker.post("/generate", body(prompt(9)))
        assert (response.status_code, "silent" in response.text, worker.get("/health").status_code) == (503, True, 503)
    finally:
        members[1 + rank].resume()
    rig.check([worker.wait()], [prompt(30)])
    worker.wait_idle()

    long = in_background(worker.post, "/generate", body([prompt(9, seed) for seed in range(8)], 500))
    wait_for(lambda: worker.metric("generated_tokens_total") > 40)
    members[1 + rank].kill()
    assert (long.result().status_code, worker.process.wait(10)) == (503, 1)
    assert worker.log.splitlines()[-1] == f"error: {['the engine process', 'rank 1'][rank]} was killed by SIGKILL"
    assert not [left for left in psutil.wait_procs(members[1:], 5)[1] if left.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.matrix
def test_the_longest_bias_reaches_the_stage_that_samples_for_a_whole_batch(servers, tmp_path):
    model = save_tiny(tmp_path, "llama", vocab_size=32768)
    worker = servers.start(
        "serve", model=model, pp_size=2, threads=1, heartbeat_timeout=60, max_running_requests=128
    ).wait()
    biases = dict.fromkeys(range(32768), -100) | {7: 100}  # a copy for each of 64 sequences would be over 16 MiB
    results = worker.generate(body([[seed] for seed in range(128)], 2, logit_bias=biases))
    assert [result["output_ids"] for result in results] == [[7, 7]] * 128


@pytest.mark.parametrize("family", cases("granitemoehybrid", rest=["gemma3_text", "qwen3_next", "deepseek_v32"]))
def test_a_worker_spans_two_hosts_and_hands_over_across_them(servers, tmp_path, family):
    (key := tmp_path / "key").write_text("k" * 32)
    with two_hosts() as elsewhere:
        rig, exposed = HybridCluster(servers, tmp_path, family), {"host": "0.0.0.0", "cluster_key_file": key}
        nodes = exposed | {"tp_size": 2, "nnodes": 2, "dist_init_addr": f"{NEAR}:{free_port()}"}
        second = rig.start("prefill", within=elsewhere, node_rank=1, **nodes)
        first, decode = rig.start("prefill", **nodes | {"host": NEAR}), rig.start("decode", **exposed | {"host": NEAR})
        rig.check_all(first, decode)
        assert ("over shm+tcp" in decode.log, "node 1 is ready" in second.log) == (True, True)
        second.kill()
        assert (first.process.wait(10), "rank 1 on node 1 is lost" in first.log) == (1, True)
        servers.close()


@pytest.mark.matrix
def test_a_decode_worker_spans_two_hosts(servers, tmp_path):
    with two_hosts() as elsewhere:
        rig = HybridCluster(servers, tmp_path, "gpt_oss")
        nodes = {
            "tp_size": 2,
            "pp_size": 2,
            "nnodes": 2,
            "dist_init_addr": f"{NEAR}:{free_port()}",
            "trust_network": True,
        }
        second = rig.start("decode", within=elsewhere, node_rank=1, host="0.0.0.0", **nodes)
        first = rig.start("decode", host=NEAR, **nodes)
        rig.check_all(rig.start("prefill", host=NEAR, trust_network=True), first)
        first.kill()
        assert (second.process.wait(10), "has lost rank 0" in second.log) == (1, True)
        servers.close()


@pytest.mark.matrix
def test_nodes_that_differ_say_how(servers, tmp_path):
    rig = HybridCluster(servers, tmp_path, "llama")
    nodes = {"tp_size": 2, "nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}"}
    first, odd = rig.start("serve", **nodes), rig.start("serve", **nodes | {"node_rank": 1, "tp_size": 4})
    assert (odd.process.wait(60), "differ in --tp-size (2 on node 0, 4 on the other)" in odd.log) == (1, True)
    second = rig.start("serve", **nodes, node_rank=1, dtype="bfloat16")
    for node in (first, second):
        assert (node.process.wait(60), "the nodes differ in --dtype" in node.log) == (1, True)


@pytest.mark.matrix
def test_only_node_0_takes_requests_and_all_are_healthy(servers, tmp_path):
    rig = HybridCluster(servers, tmp_path, "mixtral")
    nodes = {"dp_size": 2, "nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}"}
    first, second = (rig.start("serve", node_rank=rank, **nodes) for rank in range(2))
    rig.check_all(first)
    response = second.wait().post("/generate", body(prompt(3)))
    assert (response.status_code, "only node 0" in response.text) == (421, True)
