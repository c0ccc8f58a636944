"""An agent's conversation of 20 turns, in which each turn must compute only its new tokens and at most a page."""

import itertools
import json
from dataclasses import dataclass

import pytest
from safetensors.torch import load_file, save_file

from tests.support import markers, models
from tests.support.cluster import Servers, wait_for
from tests.support.families import CASES
from tests.support.needs import cases

PAGE = 8
NUM_TURNS = 20
ANSWER_TOKENS = 19
LETTERS = slice(64, 90)  # a to z
SYSTEM = "Be brief."
TOOL = {"name": "look", "description": "Looks."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
EMPTY_REASONING = 2  # the tokens that end the prompt if thinking is off, and that the template drops from a past turn


@dataclass
class Reply:
    text: str
    prompt_tokens: int
    cached_tokens: int


class ChatAgent:
    """Spells a conversation for one route."""

    path = "/v1/chat/completions"

    def __init__(self):
        self.history = []

    def say(self, role, text):
        self.history.append({"role": role, "content": text})

    def call(self, text, call_id, arguments, output):
        call = {"id": call_id, "type": "function", "function": {"name": "look", "arguments": json.dumps(arguments)}}
        self.history.append({"role": "assistant", "content": text, "tool_calls": [call]})
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": output})

    def body(self, thinking):
        return {
            "messages": [{"role": "system", "content": SYSTEM}, *self.history],
            "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
            "max_tokens": ANSWER_TOKENS,
            **({} if thinking else {"reasoning_effort": "none"}),
        }

    def read(self, answer):
        usage = answer["usage"]
        text = answer["choices"][0]["message"]["content"]
        return Reply(text, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])


class MessagesAgent(ChatAgent):
    path = "/v1/messages"

    def call(self, text, call_id, arguments, output):
        call = {"type": "tool_use", "id": call_id, "name": "look", "input": arguments}
        self.say("assistant", [{"type": "text", "text": text}, call])
        self.say("user", [{"type": "tool_result", "tool_use_id": call_id, "content": output}])

    def body(self, thinking):
        return {
            "system": SYSTEM,
            "messages": self.history,
            "tools": [TOOL | {"input_schema": SCHEMA}],
            "max_tokens": ANSWER_TOKENS,
            **({} if thinking else {"thinking": {"type": "disabled"}}),
        }

    def read(self, answer):
        cached = answer["usage"]["cache_read_input_tokens"]
        return Reply(answer["content"][0]["text"], answer["usage"]["input_tokens"] + cached, cached)


class ResponsesAgent(ChatAgent):
    path = "/v1/responses"

    def call(self, text, call_id, arguments, output):
        call = {"type": "function_call", "call_id": call_id, "name": "look", "arguments": json.dumps(arguments)}
        self.say("assistant", text)
        self.history += [call, {"type": "function_call_output", "call_id": call_id, "output": output}]

    def body(self, thinking):
        return {
            "instructions": SYSTEM,
            "input": self.history,
            "tools": [{"type": "function", **TOOL, "parameters": SCHEMA}],
            "max_output_tokens": ANSWER_TOKENS,
            **({} if thinking else {"reasoning": {"effort": "none"}}),
        }

    def read(self, answer):
        usage = answer["usage"]
        text = answer["output"][0]["content"][0]["text"]
        return Reply(text, usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"])


class StoringAgent(ResponsesAgent):
    """It sends only what is new, with the id of the last response."""

    def __init__(self):
        super().__init__()
        self.previous = None

    def say(self, role, text):
        if role != "assistant":  # the server has that
            super().say(role, text)

    def body(self, thinking):
        return super().body(thinking) | {"previous_response_id": self.previous}

    def read(self, answer):
        self.previous = answer["id"]
        self.history = []
        return super().read(answer)


AGENTS = {"chat": ChatAgent, "messages": MessagesAgent, "responses": ResponsesAgent, "stored": StoringAgent}
ROUTES = cases("chat", rest=["messages", "responses", "stored"])


@pytest.fixture(
    scope="module", params=cases("granitemoehybrid", rest=["llama", "gemma3_text", "mistral", "qwen3_next"])
)
def model(request, tmp_path_factory):
    """It writes only letters, so its answers are tokenized again as it wrote them."""
    family, changes = CASES[request.param]
    changes = changes | {"vocab_size": markers.VOCAB, "max_position_embeddings": 8192, "tie_word_embeddings": False}
    folder = models.save_tiny(tmp_path_factory.mktemp("agent"), family, **changes)
    markers.save_tokenizer(folder)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][: LETTERS.start] = 0
    weights["lm_head.weight"][LETTERS.stop :] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def flags(model):
    return {"model": model, "threads": 1, "page_size": PAGE, "max_total_tokens": 16384}


@pytest.fixture(scope="module")
def alone(flags):
    with Servers() as servers:
        yield servers.start("serve", **flags).wait()


@pytest.fixture(scope="module")
def balancer(flags):
    with Servers() as servers:
        workers = [servers.start(role, **flags) for role in ("prefill", "prefill", "decode")]
        addresses = [word for worker in workers for word in (f"--{worker.role}", worker.wait().url)]
        balancer = servers.start("lb", *addresses, strict_roles=True).wait()
        wait_for(lambda: [worker["is_healthy"] for worker in balancer.get("/workers").json()["workers"]] == [True] * 3)
        yield balancer


def converse(server, route, thinking):
    """The replies of two agents that take turns, and that have the same tools and system prompt."""
    agents = [AGENTS[route](), AGENTS[route]()]
    replies = [[], []]
    for number, agent in enumerate(agents):
        agent.say("user", f"{number}: {route}, {thinking}. Where is it warm today?")
    for turn in range(NUM_TURNS):
        for number in (0, 1) if turn % 2 else (1, 0):  # so that workers that merely take turns get the wrong one
            agent = agents[number]
            response = server.post(agent.path, agent.body(thinking) | {"model": "any", "temperature": 0})
            assert response.status_code == 200, response.text
            reply = agent.read(response.json())
            assert len(reply.text) == ANSWER_TOKENS
            replies[number].append(reply)
            if turn % 4 == 3:
                agent.say("assistant", reply.text)
                agent.say("user", "And there?")
            else:
                agent.call(reply.text, f"call_{turn}", {"city": "Zürich"}, "w" * turn)
    return replies


def recomputed(replies, num_unchanged):
    """For each turn after the first, how many of the tokens that it shares with the turn before it were computed."""
    return [
        before.prompt_tokens + num_unchanged - reply.cached_tokens
        for conversation in replies
        for before, reply in itertools.pairwise(conversation)
    ]


@pytest.mark.parametrize("route", ROUTES)
def test_one_worker_has_the_last_prompt_and_its_answer(alone, route):
    assert max(recomputed(converse(alone, route, thinking=True), ANSWER_TOKENS)) <= PAGE


@pytest.mark.parametrize("route", ROUTES)
def test_the_balancer_finds_the_prefill_worker_that_has_the_last_prompt(balancer, route):
    assert max(recomputed(converse(balancer, route, thinking=False), -EMPTY_REASONING)) <= PAGE
