"""Clusters on the Triton kernels: on a GPU under `make gpu-check`, and otherwise interpreted."""

import importlib.util

import pytest

from tests.support.backends import flags_for
from tests.support.cluster import body, free_port
from tests.support.gpu import ON_GPU, TRITON
from tests.support.hybrids import HybridCluster, logprobs
from tests.support.models import prompt
from tests.support.needs import cases

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
SMALL = {"max_running_requests": 8}
GPU, CPU = TRITON | SMALL, {"device": "cpu"}


def check(rig, *workers):
    if ON_GPU:
        rig.check_all(*workers)
    else:  # the interpreter takes a second for a step
        rig.check([worker.wait() for worker in workers], [prompt(13), prompt(2), prompt(3)], 3)
    return rig.ask(workers, body([1], 1))["meta_info"]["timings"]["transfer_backend"]


@pytest.mark.parametrize("family", cases("llama", rest=["qwen3_next", "gpt_oss", "granitemoehybrid", "deepseek_v32"]))
def test_each_kind_of_state_passes_through_a_cluster(servers, tmp_path, family):
    rig = HybridCluster(servers, tmp_path, family)
    assert check(rig, rig.start("prefill", **GPU), rig.start("decode", **GPU)) == ("cuda_ipc" if ON_GPU else "shm")


@pytest.mark.parametrize("sides", cases(rest=[(GPU, CPU), (CPU, GPU)]), ids=["to a CPU", "from a CPU"])
def test_the_other_side_may_be_a_cpu(servers, tmp_path, sides):
    rig = HybridCluster(servers, tmp_path, "granitemoehybrid")
    assert check(rig, rig.start("prefill", **sides[0]), rig.start("decode", **sides[1])) == ("tcp" if ON_GPU else "shm")


@pytest.mark.matrix
@pytest.mark.parametrize("narrowing", [{"kv_cache_dtype": "fp8"}, {"wire_dtype": "int8"}], ids=str)
def test_state_is_narrowed_on_its_way(servers, tmp_path, narrowing):
    rig, ids = HybridCluster(servers, tmp_path, "llama"), prompt(30)
    workers = rig.start("prefill", **GPU), rig.start("decode", **GPU, **narrowing)
    result = rig.ask([worker.wait() for worker in workers], body(ids, 4))
    errors = rig.oracle.logprobs(ids, result["output_ids"])[range(4), result["output_ids"]].numpy() - logprobs(result)
    assert 1e-4 < abs(errors).max() < 0.5
    assert result["meta_info"]["timings"]["transfer_bytes"] == 30 * 3 * 4 * (18 if "wire_dtype" in narrowing else 16)


@needs_gpu
@pytest.mark.parametrize(("backend", "package"), [("tcp", "socket"), ("nixl", "nixl_cu13"), ("mooncake", "mooncake")])
def test_gpu_memory_crosses_on_each_backend(servers, tmp_path, backend, package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {backend}")
    rig, flags = HybridCluster(servers, tmp_path, "granitemoehybrid"), GPU | flags_for(backend)
    assert check(rig, rig.start("prefill", **flags), rig.start("decode", **flags)) == backend


@needs_gpu
def test_the_plain_torch_kernels_run_on_a_device(servers, tmp_path):
    """As they must on an NPU."""
    rig, flags = HybridCluster(servers, tmp_path, "qwen3_next"), GPU | {"attention_backend": "reference"}
    check(rig, rig.start("prefill", **flags), rig.start("decode", **flags))


SHAPES = [{"tp_size": 2}, {"pp_size": 2}, {"tp_size": 2, "dp_size": 2, "ep_size": 2, "enable_dp_attention": True}]


@pytest.mark.parametrize("shape", cases(rest=SHAPES), ids=str)
def test_ranks_compute_together(servers, tmp_path, shape):
    rig = HybridCluster(servers, tmp_path, "qwen3_moe")
    check(rig, start_two_ranks(rig, **shape))


@pytest.mark.matrix
def test_every_rank_gets_the_drafts_that_no_host_has_seen(servers, tmp_path):
    """The model is its own drafter, so a rank with other drafts would spoil those that are accepted."""
    rig = HybridCluster(servers, tmp_path, "llama")
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": rig.model}
    worker = start_two_ranks(rig, tp_size=2, speculative_num_steps=2, disable_adaptive_speculation=True, **drafting)
    [result] = rig.check([worker.wait()], [prompt(3)], 40 if ON_GPU else 4)
    assert result["meta_info"]["spec_accept_rate"] > 0.9


def start_two_ranks(rig, **flags):
    """NCCL takes a GPU only once for each host, so each rank is a node that says it is another host."""
    flags |= {"nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}"} | GPU
    nodes = [rig.start("serve", within=["env", f"NCCL_HOSTID={rank}"], node_rank=rank, **flags) for rank in range(2)]
    return nodes[0]
