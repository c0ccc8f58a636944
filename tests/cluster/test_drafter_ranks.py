"""A drafter on several ranks proposes what it does on one, and changes no answer."""

import pytest

from tests.support.cluster import answer, at_once, body, run_pdserve
from tests.support.drafting import drafted_by, save_similar
from tests.support.heads import save_eagle3, save_target, save_with_mtp
from tests.support.models import prompt
from tests.support.needs import cases

SHAPES = {
    "tp2": {"tp_size": 2},
    "pp2": {"pp_size": 2},
    "pp3": {"pp_size": 3},
    "tp2 pp2": {"tp_size": 2, "pp_size": 2},
    "DP attention": {"tp_size": 2, "dp_size": 2, "ep_size": 2, "enable_dp_attention": True},
}
REQUESTS = [
    body(prompt(length), 20, temperature=temperature, sampling_seed=5, presence_penalty=0.1)
    for length, temperature in ((3, 0), (45, 0.3), (20, 0))
]


def save_drafted(folder, algorithm):
    if algorithm == "NEXTN":
        return save_with_mtp(folder, "deepseek_v3", agreeing=True), None
    target = save_target(folder / "target", "llama", predictable=algorithm == "EAGLE3")
    if algorithm == "EAGLE3":
        return target, save_eagle3(folder / "head", target, agreeing=True)
    return target, save_similar(folder / "draft", target)


def acceptance(result):
    return {name: value for name, value in result["meta_info"].items() if name.startswith("spec_")}


@pytest.mark.parametrize(
    "case",
    cases(
        "EAGLE3, tp2 pp2",
        rest=["EAGLE3, pp3", "STANDALONE, tp2", "STANDALONE, pp2", "NEXTN, tp2 pp2", "NEXTN, DP attention"],
    ),
)
def test_a_drafter_proposes_the_same_in_any_parallel_shape(servers, tmp_path, case):
    algorithm, shape = case.split(", ")
    target, draft_folder = save_drafted(tmp_path, algorithm)
    flags = {"model": target, "threads": 1, "dtype": "float32", "max_total_tokens": 1024, "chunked_prefill_size": 32}
    flags |= {name: value for name, value in drafted_by(draft_folder, algorithm).items() if value is not None}
    workers = servers.start("serve", **flags), servers.start("serve", **flags | SHAPES[shape])
    whole, split = (at_once(worker.wait().generate, REQUESTS) for worker in workers)

    assert [answer(each)[1] for each in split] == [answer(each)[1] for each in whole]
    assert [acceptance(each) for each in split] == [acceptance(each) for each in whole]
    assert 0 < sum(each["meta_info"]["spec_accept_rate"] for each in split) < len(REQUESTS)
    layouts = [worker.get("/server_info").json()["state_layout"] for worker in workers]
    assert layouts[0]["drafter"]["digest"] == layouts[1]["drafter"]["digest"]
    workers[1].wait_idle()


@pytest.mark.matrix
def test_a_chain_that_ends_early_ends_on_every_rank(servers, tmp_path):
    """With adaptive lengths, only the rank that samples knows when a chain has become too unlikely."""
    target, draft_folder = save_drafted(tmp_path, "STANDALONE")
    flags = {"model": target, "threads": 1, "tp_size": 2, "max_total_tokens": 1024}
    plain = servers.start("serve", **flags, speculative_algorithm="none")
    drafting = servers.start(
        "serve", **flags, speculative_algorithm="STANDALONE", speculative_draft_model_path=draft_folder
    )
    expected, results = (at_once(worker.wait().generate, REQUESTS) for worker in (plain, drafting))
    assert list(map(answer, results)) == list(map(answer, expected))
    assert drafting.metric("spec_draft_tokens_total")


@pytest.mark.matrix
def test_a_drafter_whose_heads_do_not_divide_is_one_clear_line(tiny, tmp_path):
    save_target(tmp_path, "llama", num_attention_heads=3, num_key_value_heads=3)
    words = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", tmp_path]
    done = run_pdserve("serve", "--model", tiny, "--port", "0", "--tp-size", 2, *words, timeout=120)
    assert done.returncode == 1
    assert "cannot load the STANDALONE drafter: the model's 3 attention heads do not divide among 2" in done.stderr
