"""What clients and operators see of speculative decoding: the same answers, and how many drafts were accepted."""

import json
import signal
from functools import partial

import pytest

from tests.support.answers import REQUESTS, result, start
from tests.support.cluster import DEFAULT, at_once, body, events, run_pdserve, wait_for
from tests.support.failover import FailoverCluster

SPECULATIVE = {"speculative_algorithm": "NGRAM", "speculative_num_steps": 4, "disable_adaptive_speculation": True}
ONLY_A = {"logit_bias": {"64": 100}}
REPETITIVE = body("a" * 20, 41, **ONLY_A)  # every draft is right


def seeded(content):
    if "sampling_params" in content:
        return content | {"sampling_params": content["sampling_params"] | {"sampling_seed": 7}}
    return content | {"seed": 7}


@pytest.fixture(scope="module")
def cluster(module_servers, tmp_path_factory):
    cluster = FailoverCluster(module_servers, tmp_path_factory.mktemp("faults"))
    start_workers = partial(start, module_servers, tmp_path_factory, launcher=cluster.launcher)
    cluster.prefill, cluster.plain = start_workers("prefill", "decode", speculative_algorithm="none")
    (cluster.drafting,) = start_workers("decode", **SPECULATIVE)
    return cluster


def answers(cluster, decode, requests):
    cluster.use(cluster.prefill, decode)
    return at_once(lambda request: result(cluster.lb, *request), requests)


def test_drafts_change_no_answer_and_no_usage(cluster):
    requests = [(path, seeded(content)) for path, content in REQUESTS.values()]
    for length in range(6, 11):  # a stop string that ends at each place among a step's tokens
        rules = {"stop": "a" * length, "no_stop_trim": length % 2 == 0} | ONLY_A
        requests.append(("/generate", body("a" * 20, 40, stream_interval=3, **rules)))
        requests.append(("/v1/completions", {"prompt": "a" * 20, "max_tokens": 40, "temperature": 0} | rules))
    usage = {"stream_options": {"include_usage": True}}
    requests += [(path, content | {"stream": True} | usage) for path, content in requests]

    accepted = cluster.drafting.wait().metric("spec_accepted_tokens_total")
    with_drafts = answers(cluster, cluster.drafting, requests)
    assert with_drafts == answers(cluster, cluster.plain, requests)
    stopped = with_drafts[len(REQUESTS)]
    assert (stopped["text"], stopped["meta_info"]["completion_tokens"]) == ("aaaaaa", 6)
    assert cluster.drafting.metric("spec_accepted_tokens_total") > accepted + 100


def test_answers_say_how_many_drafts_were_accepted(cluster):
    cluster.use(cluster.prefill, cluster.drafting)
    expected = {"spec_verify_ct": 9, "spec_accept_length": 41 / 9, "spec_accept_rate": 1.0}
    expected |= {"spec_num_proposed_drafts": 32, "spec_num_correct_drafts": 32}
    expected |= {"spec_correct_drafts_histogram": [1, 0, 0, 0, 8]}
    with cluster.lb.stream("/generate", REPETITIVE | {"stream": True}) as response:
        *stream, _ = events(response)
    assert [len(event["output_ids"]) for event in stream] == list(range(1, 42)), "an event for each token"
    assert expected.items() <= stream[-1]["meta_info"].items()
    completion = {"prompt": "a" * 20, "max_tokens": 41, "temperature": 0} | ONLY_A
    assert expected.items() <= cluster.lb.post("/v1/completions", completion).json()["timings"].items()

    cluster.use(cluster.prefill, cluster.plain)
    assert not expected.keys() & cluster.lb.generate(REPETITIVE)["meta_info"].keys()


def test_operators_see_the_accept_length(cluster, tmp_path):
    cluster.use(cluster.prefill, cluster.drafting)
    assert "speculative decoding by NGRAM: a chain of up to 4 drafts" in cluster.drafting.log
    words = ["--base-url", cluster.lb.url, "--num-prompts", 2, "--random-input-len", 20, "--random-output-len", 40]
    words += ["--extra-request-body", json.dumps(ONLY_A), "--output-file", tmp_path / "run.json"]
    done = run_pdserve("bench", "--dataset-name", "random-ids", "--random-range-ratio", 1, *words)
    assert "accept length was" in done.stdout, done.stderr
    assert 2 < json.loads((tmp_path / "run.json").read_text())["runs"][0]["summary"]["accept_length"] < 5

    info = cluster.lb.get("/server_info").json()
    assert 1 < info["internal_states"][0]["avg_spec_accept_length"] < 5
    assert [info[role][0]["speculative_num_draft_tokens"] for role in ("prefill", "decode")] == [None, 5]
    wait_for(lambda: cluster.lb.generate(REPETITIVE) and cluster.drafting.metric("spec_accept_rate") == 1)
    wait_for(lambda: cluster.lb.get("/status").json()["workers"][1]["spec_accept_length"])
    assert "Accept length" in run_pdserve("status", cluster.lb.url).stdout


@pytest.mark.matrix
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize(("source", "target"), [("drafting", "plain"), ("plain", "drafting")])
def test_a_stream_moves_between_workers_with_and_without_drafts(cluster, source, target, number):
    source, target = vars(cluster)[source], vars(cluster)[target]
    requests = [("/generate", body("a" * 20, 600, stream=stream, **ONLY_A)) for stream in (True, False)]
    undisturbed = answers(cluster, target, requests)
    generated = target.metric("generated_tokens_total")
    cluster.use(cluster.prefill, source)
    with cluster.slow(0.25):
        futures = cluster.begin([partial(result, cluster.lb, *request) for request in requests], source)
        cluster.use(cluster.prefill, source, target)
        source.process.send_signal(number)
        source.process.wait(60)
    assert [future.result() for future in futures] == undisturbed
    assert target.metric("generated_tokens_total") > generated


@pytest.mark.matrix
def test_up_gives_sglangs_flags_to_the_workers_of_both_roles(servers, tiny):
    words = ["--speculative-algo", "standalone", "--speculative-draft-model", tiny, "--speculative-eagle-topk", 4]
    words += ["--speculative-num-steps", 3, "--speculative-num-draft-tokens", 32, "--disable-adaptive-speculation"]
    up = servers.start("up", *words, model=tiny, threads=1).wait()
    assert up.generate(body("hi", 9))["meta_info"]["spec_correct_drafts_histogram"] == [1, 0, 0, 2]
    assert up.log.count("speculative decoding by STANDALONE: a chain of up to 3 drafts") == 2
    assert up.log.count("have no effect") == up.log.count("is drafted, and no tree") == 1


def test_default_flags_draft_from_a_requests_own_text(servers, tiny):
    worker = servers.start("serve", model=tiny, threads=1, speculative_algorithm=DEFAULT).wait()
    assert worker.get("/server_info").json()["speculative_algorithm"] == "NGRAM"
    assert worker.generate(REPETITIVE)["meta_info"]["spec_accept_length"] > 1
