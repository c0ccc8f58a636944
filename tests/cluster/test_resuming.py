"""A stream is cut after each of its events, and a worker continues it from the resume log alone."""

import json

import pytest

from tests.support.answers import REQUESTS, start, steady
from tests.support.cluster import at_once, body, http, in_room, wait_for
from tests.support.needs import cases

QUICK_KINDS = ("choices", "stops", "grammar", "native")  # test_failover.py resumes every kind once
OURS = {"x-pdserve-whole": "1", "x-pdserve-token-ids": "1", "x-pdserve-seed": "7"}


@pytest.fixture(scope="module")
def workers(module_servers, tmp_path_factory):
    return [worker.wait() for worker in start(module_servers, tmp_path_factory, "prefill", "decode")]


def post(workers, path, content, resume_log=b"", rooms=iter(range(10**6))):  # noqa: B008
    """To a pair, or to one worker alone. The answer of the one that decodes."""
    headers = OURS | {"x-pdserve-notes": str(len(resume_log))} | ({"x-pdserve-alone": "1"} if len(workers) == 1 else {})
    content = content if len(workers) == 1 else in_room(content, workers[0], next(rooms) << 20)
    raw = resume_log + json.dumps(content | {"stream": True}).encode()
    return at_once(lambda worker: http.post(worker.url + path, content=raw, headers=headers), workers)[-1]


def blocks(response):
    """The resume log's lines and the event, of each block of a stream."""
    assert response.status_code == 200, response.text
    *whole, done, _ = response.content.split(b"\n\n")
    assert done == b"data: [DONE]"
    return [
        (resume_log, json.loads(event)) for resume_log, _, event in (block.rpartition(b"data: ") for block in whole)
    ]


@pytest.mark.parametrize("kind", cases(*QUICK_KINDS, rest=sorted(REQUESTS.keys() - QUICK_KINDS)))
def test_the_rest_of_a_stream_is_the_same_wherever_it_is_cut(workers, kind):
    path, content = REQUESTS[kind]
    first = blocks(post(workers, path, content))
    assert len(first) > 4
    for cut in sorted({*range(1, 6), *range(6, len(first), len(first) // 8 + 1), len(first) - 1, len(first)}):
        successors = [workers, workers[:1], workers[1:]][cut % 3]
        rest = blocks(post(successors, path, content, b"".join(resume_log for resume_log, _ in first[:cut])))
        assert steady([event for _, event in first[:cut] + rest]) == steady([e for _, e in first])
    for worker in workers:
        worker.wait_idle()


def test_a_stream_keeps_its_format_on_a_worker_with_another(workers, servers):
    flags = {name: value for name, value in workers[1].flags.items() if not name.endswith("port")}
    incremental = servers.start("decode", incremental_streaming_output=True, **flags).wait()
    content = body("Hello", 12)
    for begins, continues in (workers[1], incremental), (incremental, workers[1]):
        first = blocks(post([begins], "/generate", content))
        assert len(first[-1][1]["output_ids"]) == (1 if begins is incremental else 12)
        rest = blocks(post([continues], "/generate", content, b"".join(resume_log for resume_log, _ in first[:5])))
        assert steady([event for _, event in first[:5] + rest]) == steady([event for _, event in first])


def test_the_resume_log_of_a_resumed_stream_serves_again(workers):
    path, content = REQUESTS["tools"]
    first, resume_log, events = blocks(post(workers, path, content)), b"", []
    while rest := blocks(post(workers, path, content, resume_log))[:17]:
        resume_log, events = resume_log + b"".join(own for own, _ in rest), events + [event for _, event in rest]
    assert steady(events) == steady([event for _, event in first])


def test_a_resumed_stream_computes_its_tokens_once(workers):
    content = {"input_ids": list(range(100)), "sampling_params": {"max_new_tokens": 60, "ignore_eos": True}}
    resume_log = b"".join(own for own, _ in blocks(post(workers, "/generate", content))[:50])
    prefill, decode = workers
    for worker in workers:
        wait_for(lambda worker=worker: worker.post("/flush_cache", {}).status_code == 200)
    before = prefill.metric("recomputed_tokens_total"), decode.metric("generated_tokens_total")
    assert len(blocks(post(workers, "/generate", content, resume_log))) == 10
    assert prefill.metric("recomputed_tokens_total") - before[0] == 149
    assert decode.metric("generated_tokens_total") - before[1] == 10


BEGUN = b':{"type":"Begun","prompt":0,"rid":"r","created":1,"started":1,"first_token":1,"replica":0,"receipt":{%b}}\n'
ENDED = b':{"type":"Ended","choice":0,"finish":{}}\n'


@pytest.mark.parametrize(
    ("resume_log", "cause"),
    [
        (b"text\n", "malformed"),
        (b":0\n", "malformed"),
        (b":0 5\n", "no prompt that has begun"),
        (BEGUN % b"" + b":9 5\n", "no prompt that has begun"),
        (BEGUN % b"" + b":0 99999\n", "outside the vocabulary"),
        (BEGUN % b"" + b":0 -1\n", "outside the vocabulary"),
        (BEGUN % b"" + b":0 5 AAAA\n", "other logprobs"),
        (BEGUN % b'"scores":"AAAA"', "logprobs are not those"),
        (BEGUN % b"" + b":0 5\n" * 9, "does not fit"),
        pytest.param(BEGUN % b"" + b":0 5\n" * 10**5 + ENDED, "does not fit", id="past the context"),
        pytest.param(BEGUN % b"" + b":0 5\n" * 2**20, "cannot be continued", id="too many"),
        (BEGUN % b"" + b':!move {"type":"Crossing","name":"n","whole":true,"rooms":{}}\n', "bootstrap_room"),
    ],
)
def test_a_resume_log_that_no_worker_wrote_is_refused(workers, resume_log, cause):
    response = post(workers[1:], "/generate", {"text": "a", "sampling_params": {"max_new_tokens": 9}}, resume_log)
    assert (response.status_code in (400, 409, 413), cause in response.text) == (True, True), response.text
    workers[1].wait_idle()


def test_a_worker_with_no_peers_takes_no_migration(colocated):
    resume_log = BEGUN % b"" + b':0 5\n:!copy {"type":"Crossing","name":"n","whole":false,"rooms":{"0":1}}\n'
    response = post(
        [colocated], "/generate", {"text": "a", "bootstrap_host": "127.0.0.1", "bootstrap_room": 1}, resume_log
    )
    assert (response.status_code, "cannot take over" in response.text) == (409, True)
