"""Every kind of state, between workers of unequal shapes and page sizes."""

import pytest

from tests.support.backends import flags_for, private_network
from tests.support.cluster import body
from tests.support.families import CASES, COMPONENTS
from tests.support.hybrids import HybridCluster, logprobs
from tests.support.models import prompt
from tests.support.needs import cases, need_backend


def assert_each_component_matters(rig, workers, components):
    for seed, component in enumerate(components):
        ids, switch = prompt(60, f"{component} {seed}"), rig.faults / "withhold"
        switch.write_text(component)
        result = rig.ask(workers, body(ids, 6))
        switch.unlink()
        rig.oracle.assert_greedy(ids, result["output_ids"][:1], logprobs(result)[:1])
        expected = rig.oracle.logprobs(ids, result["output_ids"]).max(-1).values
        assert abs(expected.numpy() - logprobs(result)).max() > 0.01, component


@pytest.mark.matrix
@pytest.mark.parametrize("family", COMPONENTS)
def test_each_family_passes_between_tensor_and_pipeline_sizes(servers, tmp_path, family):
    rig = HybridCluster(servers, tmp_path, family)
    one, split, staged = (rig.start("prefill", **shape) for shape in ({}, {"tp_size": 2}, {"pp_size": 2}))
    to_one, to_split = (rig.start("decode", **shape) for shape in ({}, {"tp_size": 2}))
    for pair in ((split, to_one), (one, to_split), (staged, to_one)):
        rig.check_all(*pair)
    assert_each_component_matters(rig, (split, to_one), COMPONENTS[family])


def case(family, prefill, decode, backend="shm"):
    return family, prefill, decode, backend


EXPERTS_SPLIT = {"tp_size": 2, "dp_size": 2, "ep_size": 2, "enable_dp_attention": True}
SHAPES = cases(
    case("granitemoehybrid", {"pp_size": 2}, {"tp_size": 2}),
    case("deepseek_v32", {"tp_size": 2, "ep_size": 2}, EXPERTS_SPLIT),
    rest=[
        case("gpt_oss", {"tp_size": 2}, {"pp_size": 2}, "tcp"),
        case("qwen3_next", {"tp_size": 4}, {"tp_size": 2, "pp_size": 2}, "tcp"),  # fewer KV heads than ranks
        case("falcon_h1", {"tp_size": 2, "pp_size": 2, "dp_size": 2}, {"tp_size": 4}),
        case("qwen3_moe", EXPERTS_SPLIT | {"pp_size": 2}, {"dp_size": 3}),
        case("glm_moe_dsa", EXPERTS_SPLIT | {"tp_size": 4}, {"pp_size": 3}, "tcp"),
        case("nemotron_h", {"pp_size": 4}, {"tp_size": 2, "dp_size": 2}),  # a stage with no state
        *(
            case(family, {"tp_size": 2}, {"pp_size": 2}, backend)
            for backend in ("mooncake", "nixl")
            for family in ("gemma3_text", "granitemoehybrid", "qwen3_next", "deepseek_v32")
        ),
        case("granitemoehybrid", {"tp_size": 2}, {"pp_size": 2}, "ascend"),
    ],
)


@pytest.mark.parametrize("shapes", SHAPES, ids=lambda shapes: " ".join(map(str, shapes)))
def test_shapes_differ_in_every_way_at_once_on_every_backend(servers, tmp_path, shapes):
    family, prefill, decode, backend = shapes
    need_backend(backend)
    with private_network():
        rig = HybridCluster(servers, tmp_path, family)
        workers = (
            rig.start("prefill", **prefill, **flags_for(backend)),
            rig.start("decode", **decode, **flags_for(backend)),
        )
        rig.check_all(*workers)
        assert_each_component_matters(rig, workers, COMPONENTS[family])
        assert workers[0].metric("transfer_bytes_total") == workers[1].metric("transfer_bytes_total")
        assert [len(worker.get("/get_load").json()) for worker in workers] == [s.get("dp_size", 1) for s in shapes[1:3]]
        servers.close()


@pytest.mark.matrix
@pytest.mark.parametrize("family", cases("gemma3_text", rest=["granitemoehybrid", "deepseek_v3"]))
def test_only_the_real_form_crosses_and_preempted_requests_resume(servers, tmp_path, family):
    rig, config = HybridCluster(servers, tmp_path, family), CASES[family][1]
    workers = rig.start("prefill", tp_size=2).wait(), rig.start("decode", max_total_tokens=280).wait()
    sizes = [r["meta_info"]["timings"]["transfer_bytes"] for n in (100, 200) for r in rig.check(workers, [prompt(n)])]
    settings = rig.oracle.model.config
    if family == "deepseek_v3":
        row = (config["kv_lora_rank"] + config["qk_rope_head_dim"]) * settings.num_hidden_layers
    else:
        dim = config.get("head_dim", settings.hidden_size // settings.num_attention_heads)
        row = 2 * settings.num_key_value_heads * dim * settings.layer_types.count("full_attention")
    assert sizes[1] - sizes[0] == 100 * row * 4

    rig.check(workers, [prompt(9, seed) for seed in range(3)], 200)
    assert workers[1].metric("preemptions_total") > 0
    workers[1].wait_idle()
