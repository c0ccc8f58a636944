"""Grammars across the hand-over."""

import json
import re

import jsonschema
import pytest

from tests.support.calls import XML_TEMPLATE
from tests.support.cluster import answer, at_once, body
from tests.support.gpu import TRITON
from tests.support.models import END, prompt, save_tiny
from tests.support.needs import cases
from tests.support.schemas import BOOLEAN, SCHEMAS, array, record, text, whole

PAIR = json.dumps(record(n=whole(), flags=array(BOOLEAN, 2, 2)))


@pytest.fixture(scope="module")
def cluster(module_servers, tiny):
    small = {"max_total_tokens": 512, "num_reserved_decode_tokens": 1, "page_size": 4}
    return module_servers.cluster(tiny, decode=small)


def sampled(text, seed, new_tokens=300, **grammar):
    return body(text, new_tokens, temperature=1, sampling_seed=seed, **grammar) | {"return_logprob": False}


def assert_all_validate(cluster, text, count=200):
    schemas = [SCHEMAS[seed % len(SCHEMAS)] for seed in range(count)]
    bodies = [sampled(text, seed, json_schema=json.dumps(schema)) for seed, schema in enumerate(schemas)]
    results = at_once(cluster.generate, bodies)
    finished = [
        pair for pair in zip(results, schemas, strict=True) if pair[0]["meta_info"]["finish_reason"]["type"] == "stop"
    ]
    for result, schema in finished:
        jsonschema.validate(json.loads(result["text"]), schema, format_checker=jsonschema.FormatChecker())
    print(f"{len(finished)} of {count} finished")
    assert len(finished) > 0.9 * count
    cluster.wait_idle()
    return bodies, results


@pytest.mark.parametrize("count", cases(50, rest=[200]))
def test_sampled_answers_validate_and_equal_the_colocated_servers_despite_preemption(cluster, colocated, count):
    bodies, results = assert_all_validate(cluster, "JSON:", count)
    assert [result["output_ids"] for result in at_once(colocated.generate, bodies)] == [
        r["output_ids"] for r in results
    ]
    assert max(result["meta_info"]["num_retractions"] for result in results) > 0


@pytest.mark.matrix
@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
def test_200_sampled_answers_of_a_real_model_validate(servers, smol, backend):
    assert_all_validate(servers.cluster(smol, grammar_backend=backend), "Answer in JSON.\n")


@pytest.mark.matrix
@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
def test_a_real_model_that_never_learnt_an_xml_format_makes_valid_calls_in_it(servers, smol, tmp_path, backend):
    (tmp_path / "xml.jinja").write_text(XML_TEMPLATE)
    cluster = servers.cluster(smol, grammar_backend=backend, chat_template=tmp_path / "xml.jinja")
    parameters = record(
        city=text(20, 2),
        code={"type": "string", "pattern": "^(?!XX)[A-Z]{2}$"},
        days=whole(1, 7),
        units=array({"enum": ["celsius", "km/h"]}, 2, 1) | {"uniqueItems": True},
        place=record(name=text(8), coastal=BOOLEAN),
        notes=array(text(5), 1) | {"contains": {}},  # which cannot be enforced
    )

    def ask(seed, **function):
        return cluster.lb.post(
            "/v1/chat/completions",
            {
                "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
                "tools": [{"type": "function", "function": {"name": "weather", "parameters": parameters, **function}}],
                "tool_choice": "required",
                "parallel_tool_calls": False,
                "max_tokens": 400,
                "temperature": 1,
                "seed": seed,
            },
        )

    enforced = parameters | {"properties": parameters["properties"] | {"notes": array(text(5), 1)}}
    for response in at_once(ask, range(4)):
        (choice,) = response.json()["choices"]
        (call,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "weather")
        jsonschema.validate(json.loads(call["function"]["arguments"]), enforced)
    refusal = ask(0, strict=True)
    assert refusal.status_code == 400
    assert "contains at #/properties/notes of the tool 'weather'" in refusal.json()["error"]["message"]


def test_the_first_token_of_each_choice_is_constrained_and_counts(cluster, colocated):
    request = body("x", 9, regex="(ab|cd|ef)", n=12, temperature=50, sampling_seed=1)
    results = cluster.generate(request)
    assert {result["text"] for result in results} == {"ab", "cd", "ef"}
    assert list(map(answer, results)) == list(map(answer, colocated.generate(request)))


def test_a_minimum_length_holds_as_far_as_the_grammar_goes(cluster):
    eager = {"logit_bias": {END: 100}, "min_new_tokens": 3}
    assert [cluster.generate(body("x", 9, regex=regex, **eager))["text"] for regex in ("a*", "a?")] == ["aaa", "a"]


def test_each_prompt_of_a_batch_has_its_own_grammar(cluster):
    settings = [{"regex": "one"}, {"max_new_tokens": 1}, {"ebnf": 'root ::= "two"'}, {"regex": "one"}]
    results = cluster.generate({"text": list("abcd"), "sampling_params": settings})
    assert [results[at]["text"] for at in (0, 2, 3)] == ["one", "two", "one"]


SPECULATION = cases(
    {"speculative_algorithm": "NGRAM"},
    rest=[
        {"speculative_algorithm": "STANDALONE"},
        {"speculative_algorithm": "NGRAM", "grammar_backend": "xgrammar", "pp_size": 2},
        {"speculative_algorithm": "NGRAM", "grammar_backend": "outlines"},
    ],
)


@pytest.mark.parametrize("flags", SPECULATION, ids=lambda flags: " ".join(map(str, flags.values())))
def test_speculation_changes_no_constrained_answer_or_tool_call(servers, tiny, colocated, flags):
    if flags["speculative_algorithm"] == "STANDALONE":
        flags = flags | {"speculative_draft_model_path": tiny}
    cluster = servers.cluster(tiny, **flags)
    plain = colocated
    if "grammar_backend" in flags:
        plain = servers.start("serve", model=tiny, threads=1, grammar_backend=flags["grammar_backend"]).wait()

    settings = [{"json_schema": json.dumps(schema)} for schema in SCHEMAS[17:23]]
    settings += [{"regex": "(yes|no), since [a-z]{3,9}\\."}, {"regex": "a*", "min_new_tokens": 9}]
    bodies = [body("x", 100, temperature=1, sampling_seed=2, n=2, **each) for each in settings]
    results, expected = (
        [choice for choices in at_once(server.generate, bodies) for choice in choices] for server in (cluster, plain)
    )
    assert list(map(answer, results)) == list(map(answer, expected))
    assert sum(result["meta_info"]["spec_num_correct_drafts"] for result in results) > 0

    tool = {"type": "function", "function": {"name": "pair", "parameters": json.loads(PAIR), "strict": True}}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "tool_choice": tool, "seed": 1}
    chat |= {"max_tokens": 300, "logprobs": True}
    called, expected = (
        server.post("/v1/chat/completions", chat).json()["choices"][0] for server in (cluster.lb, plain)
    )
    assert called["logprobs"] == expected["logprobs"]
    assert called["message"]["tool_calls"][0]["function"] == expected["message"]["tool_calls"][0]["function"]
    cluster.wait_idle()


@pytest.mark.parametrize(
    "grammar",
    [
        {"regex": "("},
        {"ebnf": "root ::= missing"},
        {"json_schema": "{"},
        {"json_schema": '{"$ref": "#/nowhere"}'},
        {"structural_tag": '{"format": {"type": "unheard_of"}}'},
        {"regex": "a" * (2 << 20)},
    ],
    ids=lambda grammar: str(grammar)[:30],
)
def test_an_invalid_grammar_is_a_400_even_for_a_stream(cluster, grammar):
    response = cluster.lb.post("/generate", body("x", stream=True, **grammar))
    assert (response.status_code, len(response.json()["message"]) < 500) == (400, True)
    cluster.wait_idle()


SHAPES = cases(
    {"grammar_backend": "xgrammar", "pp_size": 2},
    rest=[{"tp_size": 2}, {"dp_size": 2}, TRITON | {"max_running_requests": 4}],
)


@pytest.mark.matrix
@pytest.mark.parametrize("flags", SHAPES, ids=lambda flags: " ".join(flags))
def test_the_whitespace_switch_holds_on_each_backend_and_shape(servers, tmp_path, flags):
    model = save_tiny(tmp_path, "llama", tokenizer=True, num_hidden_layers=2, num_attention_heads=2)
    cluster = servers.cluster(model, constrained_json_disable_any_whitespace=True, heartbeat_timeout=30, **flags)
    bodies = [sampled(prompt(5), 1, json_schema=PAIR, n=2), sampled([prompt(4)], 2, 20)]
    guided, _ = at_once(cluster.generate, bodies)
    for result in guided:
        assert re.fullmatch(r'\{"n": \d+, "flags": \[(true|false), (true|false)\]\}', result["text"])
