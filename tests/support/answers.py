"""Requests of every kind that has state beside its tokens, and what must not depend on who answers them."""

from tests.support import markers
from tests.support.cluster import events
from tests.support.models import END
from tests.support.schemas import BOOLEAN, record, whole

HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = dict.fromkeys(map(str, range(64, 70)), 30)  # a to f
THINK_END = str(markers.VOCAB - len(markers.MARKERS) + markers.MARKERS.index("</think>"))
USAGE = {"stream_options": {"include_usage": True}}
SCHEMA = record(a=whole(), b={"type": "array", "items": BOOLEAN, "minItems": 3, "maxItems": 5})
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA, "strict": True}}]
SAMPLED = {"temperature": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "ignore_eos": True}
CHAT = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 150} | USAGE
SCORED = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [3], "logprob_start_len": 1}

REQUESTS = {
    "greedy": ("/v1/completions", {"prompt": "Once", "temperature": 0, "max_tokens": 40, "ignore_eos": True} | USAGE),
    "choices": (
        "/v1/chat/completions",
        CHAT | SAMPLED | {"n": 3, "max_tokens": 24, "logprobs": True, "top_logprobs": 2},
    ),
    "echo": ("/v1/completions", SAMPLED | {"prompt": ["été", "b" * 40], "n": 2, "echo": True, "logprobs": 1} | USAGE),
    "stops": (
        "/v1/completions",
        {"prompt": "a", "n": 4, "temperature": 5, "logit_bias": LETTERS, "stop": ["abc", "fe"], "max_tokens": 60},
    ),
    "grammar": ("/v1/chat/completions", CHAT | {"n": 2, "json_schema": SCHEMA, "min_tokens": 3}),
    "tools": (
        "/v1/chat/completions",
        CHAT
        | {"tools": TOOLS, "tool_choice": "required", "n": 2, "temperature": 5, "parallel_tool_calls": False}
        | {"chat_template_kwargs": {"enable_thinking": True}, "separate_reasoning": False}
        | {"logit_bias": dict.fromkeys([*LETTERS, THINK_END, str(END)], 100)},
    ),
    "reasoning": (
        "/v1/chat/completions",
        CHAT
        | {"chat_template_kwargs": {"enable_thinking": True}, "regex": "[0-9]{9}", "n": 2, "temperature": 5}
        | {"logit_bias": dict.fromkeys([*LETTERS, THINK_END], 100)},
    ),
    "native": (
        "/generate",
        SCORED | {"text": ["ab", "cdé"], "sampling_params": SAMPLED | {"max_new_tokens": 30, "stream_interval": 3}},
    ),
}
VARYING = {"timings", "e2e_latency", "num_retractions", "dp_rank"}
VARYING |= {"spec_verify_ct", "spec_accept_length", "spec_accept_rate", "spec_correct_drafts_histogram"}
VARYING |= {"spec_num_proposed_drafts", "spec_num_correct_drafts"}
PER_ANSWER = {"id", "created", "cached_tokens"}  # the same within an answer, and not between two


def start(servers, tmp_path_factory, *roles, **flags):
    """A worker for each role, on a model that can answer all of REQUESTS."""
    model = tmp_path_factory.getbasetemp() / "answers"
    if not model.exists():
        markers.save_tiny(model)
    usual = {"model": model, "threads": 1, "reasoning_parser": "qwen3", "max_total_tokens": 40000}
    return [servers.start(role, **usual | flags) for role in roles]


def result(server, path, content):
    """What `steady` leaves of the answer to a request that must succeed."""
    if not content.get("stream"):
        response = server.post(path, content)
        assert response.status_code == 200, response.text
        return list(map(steady, found)) if isinstance(found := response.json(), list) else steady(found)
    with server.stream(path, content) as response:
        *stream, done = events(response)
    assert done == "[DONE]" and "error" not in stream[-1], stream[-1]
    answer = {}
    for event in steady(stream):
        if "meta_info" in event:  # it repeats all before it
            answer[event.get("index")] = event
        else:
            choices = {choice["index"]: choice for choice in event["choices"]}
            answer = _joined(answer, choices | {"usage": event.get("usage")})
    return answer


def _joined(old, new):
    """Where one event ends and the next begins is not part of an answer."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: _joined(old.get(name), new.get(name)) for name in old | new}
    if isinstance(old, list) and new and isinstance(new[0], dict) and "function" in new[0]:
        return list(_joined(*({call["index"]: call for call in calls} for calls in (old, new))).values())
    if isinstance(old, str | list) and new is not None:
        return old + new
    return new if old is None else old


def steady(answer):
    """A whole answer, or the events of each choice, less what varies between answers. Within one, it must not."""
    first_seen = {}

    def clean(value, choice):
        if not isinstance(value, dict):
            return [clean(item, choice) for item in value] if isinstance(value, list) else value
        per_answer = set() if "function" in value else PER_ANSWER & value.keys()
        for name in per_answer:
            assert first_seen.setdefault((name, choice), value[name]) == value[name], f"{name} changes in mid-stream"
        return {name: clean(item, choice) for name, item in value.items() if name not in VARYING | per_answer}

    def index(event):
        return event.get("index", next((choice["index"] for choice in event.get("choices", ())), -1))

    if not isinstance(answer, list):
        return clean(answer, None)
    return [clean(event, event.get("index")) for event in sorted(answer, key=index)]
