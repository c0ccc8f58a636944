"""Published weights through separate processes."""

import openai
import pytest
from transformers import AutoTokenizer

from pdserve.models.loading.hub import locate_model
from tests.support.cluster import answer, at_once, body
from tests.support.hybrids import logprobs
from tests.support.models import GPT2, SMOL, Oracle, prompt
from tests.support.needs import cases

SUBJECTS = ("The river", "A library", "My neighbour", "The harbour", "Winter", "An old clock", "The market")
DEEDS = ("never sleeps", "was rebuilt in stone", "keeps its secrets", "draws a crowd", "ran late", "smells of salt")


def prose(tokenizer, length, seed=0):
    picks = prompt(length, seed, vocab=len(SUBJECTS) * len(DEEDS))
    text = " ".join(f"{SUBJECTS[pick % len(SUBJECTS)]} {DEEDS[pick // len(SUBJECTS)]}." for pick in picks)
    return tokenizer.encode(f"{seed}. {text}", verbose=False)[:length]


@pytest.mark.parametrize(
    ("model", "backend", "longest", "crowd_size", "crowd_tokens"),
    [
        (SMOL, "shm", 120, 8, 16),
        pytest.param(SMOL, "shm", 400, 16, 30, marks=pytest.mark.matrix),
        pytest.param(SMOL, "shm", 2000, 16, 150, marks=pytest.mark.matrix),
        pytest.param(GPT2, "tcp", 1016, 16, 100, marks=pytest.mark.matrix),
        pytest.param(SMOL, "tcp", 2000, 16, 150, marks=pytest.mark.matrix),
        pytest.param(GPT2, "shm", 1016, 16, 100, marks=pytest.mark.matrix),
    ],
)
def test_float32_answers_equal_those_of_transformers(servers, model, backend, longest, crowd_size, crowd_tokens):
    tight = {"max_total_tokens": longest + 24, "num_reserved_decode_tokens": crowd_tokens // 10}  # so that it preempts
    cluster = servers.cluster(model, dtype="float32", transfer_backend=backend, **tight)
    oracle, tokenizer = Oracle(locate_model(model)), AutoTokenizer.from_pretrained(locate_model(model))

    def check(prompts, new_tokens):
        results = at_once(cluster.generate, [body(ids, new_tokens) for ids in prompts])
        for ids, result in zip(prompts, results, strict=True):
            assert len(result["output_ids"]) == new_tokens
            oracle.assert_greedy(ids, result["output_ids"], logprobs(result))
        return results

    for length in (1, 15, 16, 17, longest):
        check([prose(tokenizer, length)], 8)
    (repeated,) = check([prose(tokenizer, longest)[:-20]], 8)
    assert repeated["meta_info"]["cached_tokens"] > longest - 40
    check([prose(tokenizer, 1 + 3 * seed, seed) for seed in range(crowd_size)], crowd_tokens)

    assert cluster.decode.metric("preemptions_total") > 0
    assert cluster.decode.metric("prefill_tokens_total") == 0
    assert cluster.decode.metric("transfer_bytes_total") == cluster.prefill.metric("transfer_bytes_total") > 0
    cluster.wait_idle()


@pytest.mark.matrix
@pytest.mark.parametrize("sizes", cases((3, 1), rest=[(1, 3)]), ids=str)
def test_published_weights_pass_between_tensor_sizes(servers, sizes):
    shapes = {"prefill": {"tp_size": sizes[0], "page_size": 32}, "decode": {"tp_size": sizes[1]}}
    cluster = servers.cluster(SMOL, dtype="float32", max_total_tokens=1024, heartbeat_timeout=30, **shapes)
    oracle, tokenizer = Oracle(locate_model(SMOL)), AutoTokenizer.from_pretrained(locate_model(SMOL))
    prompts = [prose(tokenizer, length, length) for length in (1, 33, 200)]
    for ids, result in zip(prompts, at_once(cluster.generate, [body(ids) for ids in prompts]), strict=True):
        oracle.assert_greedy(ids, result["output_ids"], logprobs(result))
    cluster.wait_idle()


@pytest.mark.matrix
def test_with_default_settings_a_busy_cluster_equals_an_idle_colocated_server(servers):
    up, serve = servers.start("up", model=SMOL), servers.start("serve", model=SMOL)
    tokenizer = AutoTokenizer.from_pretrained(locate_model(SMOL))
    bodies = [body(prose(tokenizer, 1 + seed**2 * 2, seed % 3), 16) for seed in range(8)]
    bodies += [body(prose(tokenizer, 600 // seed, 1), 16, temperature=1, sampling_seed=seed) for seed in range(1, 9)]
    up.wait(), serve.wait()
    assert [answer(result) for result in at_once(up.generate, bodies)] == [answer(serve.generate(b)) for b in bodies]

    client = openai.OpenAI(base_url=f"{up.url}/v1", api_key="none")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(model=client.models.list().data[0].id, messages=messages, temperature=0)
    assert "Paris" in reply.choices[0].message.content
    assert (reply.model, reply.choices[0].finish_reason) == (SMOL, "stop")
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert reply.usage.prompt_tokens == len(expected)
