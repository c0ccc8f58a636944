"""A drafter's state crosses with the target's, so its drafts are the same wherever a request is decoded."""

import signal
from functools import partial

import pytest

from tests.support.backends import flags_for, injection, private_network
from tests.support.cluster import answer, at_once, body, both_legs, events, free_port, wait_for, with_variables
from tests.support.drafting import drafted_by, save_similar
from tests.support.failover import FailoverCluster
from tests.support.heads import save_eagle3, save_target, save_with_mtp
from tests.support.models import prompt
from tests.support.needs import cases, need_backend

SAMPLED = {"temperature": 0.8, "sampling_seed": 3}
REQUESTS = [
    *(body(prompt(length, length), 24) for length in (1, 2, 8, 15, 29, 41, 100)),
    body(prompt(57, 1), 24, repetition_penalty=1.2, **SAMPLED),
    body(prompt(31, 2), 24, n=3, **SAMPLED),
]
LONG = body(prompt(75, 1), 200, **SAMPLED)
COUNTS = ("spec_verify_ct", "spec_num_proposed_drafts", "spec_num_correct_drafts", "spec_correct_drafts_histogram")
DRAFTERS = ("EAGLE3", "STANDALONE", "NEXTN of deepseek_v3", "NEXTN of qwen3_next")


class Workers:
    """Starts workers of one model, with its drafter or without. Their page sizes differ by role."""

    def __init__(self, servers, folder, drafter):
        self._servers = servers
        self.cluster = partial(FailoverCluster, servers, folder)
        algorithm, _, case = drafter.partition(" of ")
        if algorithm == "NEXTN":
            self._model, draft_model = save_with_mtp(folder / "model", case, agreeing=True), None
        elif algorithm == "EAGLE3":
            self._model = save_target(folder / "model", "llama", predictable=True)
            draft_model = save_eagle3(folder / "head", self._model, agreeing=True, feature_layers=[0, 1, 2])
        else:
            self._model = save_target(folder / "model", "llama")
            draft_model = save_similar(folder / "similar", self._model)
        self._drafting = {name: value for name, value in drafted_by(draft_model, algorithm).items() if value}

    def start(self, role, *, drafts=True, **flags):
        usual = {"model": self._model, "dtype": "float32", "threads": 1, "heartbeat_timeout": 30}
        usual |= {"max_total_tokens": 2048, "chunked_prefill_size": 40, "page_size": 4 if role == "prefill" else 7}
        usual |= self._drafting if drafts else {"speculative_algorithm": "none"}
        return self._servers.start(role, **usual | flags)


def results(*workers, send=at_once):
    """Of every choice of REQUESTS, from one worker or from a prefill and a decode worker."""

    def ask(request):
        response = both_legs(request, *workers) if len(workers) == 2 else workers[0].post("/generate", request)
        assert response.status_code == 200, response.text
        return response.json() if request["sampling_params"].get("n") else [response.json()]

    for worker in workers:
        worker.wait()
    return [choice for choices in send(ask, REQUESTS) for choice in choices]


def answers(results):
    return list(map(answer, results))


def acceptance(results):
    return [(result["output_ids"], *(result["meta_info"][name] for name in COUNTS)) for result in results]


def assert_mixed(results):
    """Some drafts are right and some wrong, so that other drafts would give other counts."""
    proposed, correct = (sum(result["meta_info"][name] for result in results) for name in COUNTS[1:3])
    assert 0.1 < correct / proposed < 0.9


def assert_no_draft_page_is_held(*workers):
    for worker in workers:
        worker.wait_idle()
        wait_for(lambda worker=worker: 'pdserve_pool_held_pages{arena="draft"} 0.0' in worker.get("/metrics").text)


@pytest.mark.parametrize("drafter", cases(DRAFTERS[0], rest=DRAFTERS[1:]))
def test_behind_a_hand_over_answers_are_those_without_drafts_and_acceptance_that_of_one_worker(
    servers, tmp_path, drafter
):
    workers = Workers(servers, tmp_path, drafter)
    prefill, decode, alone = map(workers.start, ("prefill", "decode", "serve"))
    plain = workers.start("decode", drafts=False)
    expected = results(alone)
    assert_mixed(expected)

    # A recurrence rounds by where its prompt is cut into chunks, and that depends on the other prompts of a step.
    send = map if "qwen3_next" in drafter else at_once
    rounds = [results(prefill, plain, send=send) for _ in range(2)]  # the second from both workers' prefix caches
    assert prefill.post("/flush_cache", {}).status_code == 200
    sent_bytes = []
    for without_drafts in rounds:
        handed_over = results(prefill, decode, send=send)
        assert answers(handed_over) == answers(without_drafts)
        assert acceptance(handed_over) == acceptance(expected)
        sent_bytes.append(decode.metric("transfer_bytes_total"))
    assert plain.metric("transfer_bytes_total") < sent_bytes[1] < 2 * sent_bytes[0]
    assert decode.metric("prefill_tokens_total") == 0
    assert_no_draft_page_is_held(prefill, decode)
    assert prefill.log.count("does not have this worker's draft head") == (drafter != "STANDALONE")


SHAPES = {
    "tensor ranks to pipeline stages": ({"tp_size": 2}, {"pp_size": 2}),
    "pipeline stages to tensor ranks": ({"pp_size": 2}, {"tp_size": 2}),
}


@pytest.mark.matrix
@pytest.mark.parametrize(("drafter", "shape"), [*zip(DRAFTERS, [*SHAPES] * 2, strict=True), ("EAGLE3", [*SHAPES][1])])
def test_acceptance_is_the_same_between_unequal_shapes(servers, tmp_path, drafter, shape):
    workers = Workers(servers, tmp_path, drafter)
    pair = [workers.start(role, **flags) for role, flags in zip(("prefill", "decode"), SHAPES[shape], strict=True)]
    assert acceptance(results(*pair)) == acceptance(results(workers.start("serve")))
    assert_no_draft_page_is_held(*pair)


@pytest.mark.matrix
@pytest.mark.parametrize("backend", ["tcp", "mooncake", "nixl", "ascend"])
def test_and_on_every_backend(servers, tmp_path, backend):
    need_backend(backend)
    with private_network(), servers:
        workers = Workers(servers, tmp_path, "EAGLE3")
        flags = flags_for(backend) | {"launcher": with_variables(**injection(tmp_path))}
        pair = [workers.start(role, **flags) for role in ("prefill", "decode")]
        assert acceptance(results(*pair)) == acceptance(results(workers.start("serve")))


@pytest.mark.matrix
@pytest.mark.parametrize("flags", [{"wire_dtype": "int8"}, {"kv_cache_dtype": "bfloat16"}], ids=str)
def test_a_head_drafts_as_well_from_state_that_is_rounded_on_the_wire(servers, tmp_path, flags):
    workers = Workers(servers, tmp_path, "EAGLE3")
    prefill, decode, alone = workers.start("prefill", **flags), workers.start("decode"), workers.start("serve")
    plain = workers.start("decode", drafts=False)
    rounded = results(prefill, decode)
    assert answers(rounded) == answers(results(prefill, plain))
    results(alone)
    accepted = [worker.metric("spec_accepted_tokens_total") for worker in (decode, alone)]
    assert accepted[0] == pytest.approx(accepted[1], rel=0.1)


@pytest.mark.matrix
@pytest.mark.parametrize("drafter", DRAFTERS[:2])
def test_without_the_senders_draft_state_a_smaller_model_catches_up_and_a_head_stays_out(servers, tmp_path, drafter):
    workers = Workers(servers, tmp_path, drafter)
    prefill, decode, alone = workers.start("prefill", drafts=False), workers.start("decode"), workers.start("serve")
    handed_over, expected = results(prefill, decode), results(alone)
    assert answers(handed_over) == answers(expected)
    if drafter == "STANDALONE":
        assert acceptance(handed_over) == acceptance(expected)
    else:
        assert decode.metric("spec_draft_tokens_total") == 0
        assert decode.log.count("does not have this worker's draft head") == 1


def streamed(server):
    """The last event of LONG, which repeats all before it. Only a stream is resumed from its tokens."""
    with server.stream("/generate", LONG | {"stream": True}) as response:
        *_, last, done = events(response)
    assert done == "[DONE]" and "error" not in last, last
    return last


def interrupted(cluster, prefill, source, target, fault):
    """The result of LONG, which begins on `source` and is hit by a fault while `target` stands by."""
    target.wait()
    cluster.use(prefill, source)
    with cluster.slow(0.2):
        [future] = cluster.begin([partial(streamed, cluster.lb)], source)
        cluster.use(prefill, source, target)
        fault()
        wait_for(lambda: target.metric("generated_tokens_total"))
    return future.result()


@pytest.mark.matrix
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_through_a_role_switch_and_a_drain_a_request_gets_the_drafts_that_it_would_have(servers, tmp_path, drafter):
    workers = Workers(servers, tmp_path, drafter)
    cluster = workers.cluster()
    start = partial(workers.start, launcher=cluster.launcher)
    prefill, first = start("prefill"), start("decode", bootstrap_port=free_port())
    second = start("decode", page_size=4)
    expected = workers.start("serve").wait().generate(LONG)

    def switch():
        assert first.post("/role", {"role": "prefill"}).status_code == 200

    def total(name):
        return first.metric(name) + second.metric(name)

    assert answer(interrupted(cluster, prefill, first, second, switch)) == answer(expected)
    cluster.wait_idle()
    assert [total("moved_in_total"), total("recomputed_tokens_total")] == [1, 0]
    drafts = [total("spec_draft_tokens_total"), total("spec_accepted_tokens_total")]
    assert drafts == [expected["meta_info"][name] for name in COUNTS[1:3]]
    assert acceptance(results(first, second)) == acceptance(results(prefill, second)), "in its new role"
    assert_no_draft_page_is_held(prefill, first, second)

    third = start("decode")
    drain = partial(second.process.send_signal, signal.SIGTERM)
    assert answer(interrupted(cluster, prefill, second, third, drain)) == answer(expected)
    assert second.process.wait(60) == 0
    assert [third.metric(name) for name in ("moved_in_total", "recomputed_tokens_total")] == [1, 0]
    assert third.metric("spec_accepted_tokens_total")


@pytest.mark.matrix
@pytest.mark.parametrize("drafter", DRAFTERS[:2])
@pytest.mark.parametrize("source_drafts", [True, False])
def test_an_answer_fails_over_between_workers_with_and_without_a_drafter(servers, tmp_path, drafter, source_drafts):
    workers = Workers(servers, tmp_path, drafter)
    cluster = workers.cluster()
    start = partial(workers.start, launcher=cluster.launcher)
    prefill, source = start("prefill"), start("decode", drafts=source_drafts)
    target = start("decode", drafts=not source_drafts)
    result = interrupted(cluster, prefill, source, target, source.kill)
    assert cluster.lb.metric("lb_failovers_total") == 1
    assert source_drafts or target.metric("spec_accepted_tokens_total")
    assert answer(result) == answer(cluster.lb.generate(LONG))
