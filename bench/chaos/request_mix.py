"""Seeded requests of every kind."""

import random
from typing import Any, NamedTuple

Json = dict[str, Any]

WORDS = ["river", "bird", "metal", "port", "tree", "été", "雪", "the", "of", "and", "runs", "under", "a", "42", "🙂"]
STOPS = ["e", "Z", "q", "7", "é", "ab", " t", "\n\n", "the end"]
PATTERNS = ["[a-f]{40,160}", r"([0-9]{3}-){12}[0-9]{4}", "(yes|no|été|雪)( (yes|no|été|雪)){20,40}"]
LISTS = 'root ::= item ("," item){20,40}\nitem ::= [a-z] [a-z] | "(" [0-9] ")"'


class ChaosRequest(NamedTuple):
    path: str
    body: Json


def seeded_request(seed: int, number: int, *, long: bool = False) -> ChaosRequest:
    """A `long` answer is one that a fault has time to hit."""
    rng = random.Random(f"{seed} {number}")
    route = rng.choice([_native, _completion, _chat])
    tokens = rng.randint(200, 400) if long else rng.choice([1, 2, 8, 16, 17, 30, 40, 60, 90, 150])
    path, body = route(rng, _sampling(rng, tokens, long), tokens, long)
    body["stream"] = rng.random() < 0.65
    if body["stream"] and route is not _native and rng.random() < 0.8:
        body["stream_options"] = {"include_usage": True}
    if rng.random() < 0.15:
        body["priority"] = rng.randint(-2, 5)
    return ChaosRequest(path, body)


def _sampling(rng: random.Random, tokens: int, long: bool) -> Json:
    settings: Json = {"temperature": rng.choice([0, 0, 0.7, 1, 1.5])}
    if settings["temperature"]:
        settings |= rng.choice([{}, {"top_p": 0.9}, {"top_k": 20}, {"min_p": 0.02}])
        settings |= {"n": rng.randint(2, 3)} if rng.random() < 0.25 else {}
    settings |= rng.choice([{}, {}, {"frequency_penalty": 0.4, "presence_penalty": 0.2}, {"repetition_penalty": 1.2}])
    if long:
        return settings | {"ignore_eos": True}
    endings: list[Json] = [
        {},
        {"ignore_eos": True},
        {"stop": rng.sample(STOPS, 3)},
        {"stop": rng.sample(STOPS, 2), "no_stop_trim": True},
        {"regex": rng.choice(PATTERNS)},
        {"ebnf": LISTS},
        {"json_schema": _schema(rng)},
    ]
    return settings | rng.choices(endings, [3, 3, 2, 1, 1, 1, 1])[0]


def _native(rng: random.Random, settings: Json, tokens: int, long: bool) -> ChaosRequest:
    settings |= {"max_new_tokens": tokens, "sampling_seed": rng.getrandbits(31)}
    settings["stream_interval"] = 8 if long else rng.choice([1, 1, 3])  # each event repeats the answer so far
    body = {"sampling_params": settings, "return_logprob": True}
    if rng.random() < 0.3:
        ids = [[rng.randrange(20, 250) for _ in range(rng.choice([1, 15, 16, 17, 200]))] for _ in range(2)]
        scored: list[Json] = [{}, {"logprob_start_len": 0}, {"top_logprobs_num": 2, "token_ids_logprob": [30]}]
        return ChaosRequest("/generate", body | rng.choice(scored) | {"input_ids": rng.choice([ids, ids[0]])})
    return ChaosRequest("/generate", body | {"text": _prompts(rng), "return_logprob": rng.random() < 0.5})


def _completion(rng: random.Random, settings: Json, tokens: int, long: bool) -> ChaosRequest:
    extras: list[Json] = [{}, {"logprobs": 0}, {"logprobs": 2}, {"echo": True}, {"echo": True, "logprobs": 1}]
    body = {"prompt": _prompts(rng), "max_tokens": tokens, "seed": rng.getrandbits(31)}
    return ChaosRequest("/v1/completions", settings | body | rng.choices(extras, [4, 2, 2, 1, 0.5])[0])


def _chat(rng: random.Random, settings: Json, tokens: int, long: bool) -> ChaosRequest:
    turns = [{"role": "system", "content": _shared_prefix(rng)}, {"role": "user", "content": _words(rng, 8)}]
    body = {"messages": turns[rng.randrange(2) :], "max_tokens": tokens, "seed": rng.getrandbits(31)}
    if rng.random() < 0.4:
        body |= {"logprobs": True, "top_logprobs": rng.randrange(3)}
    if not long and settings.keys().isdisjoint(["regex", "ebnf", "json_schema", "stop"]) and rng.random() < 0.6:
        tools = [{"name": name, "parameters": _schema(rng), "strict": True} for name in ("add", "find")]
        body["tools"] = [{"type": "function", "function": tool} for tool in tools]
        body["tool_choice"] = rng.choice(["required", {"type": "function", "function": {"name": "find"}}])
        body |= {"max_tokens": 160, "parallel_tool_calls": rng.random() < 0.3, "ignore_eos": False}
    return ChaosRequest("/v1/chat/completions", settings | body)


def _schema(rng: random.Random) -> Json:
    fields = {
        "count": {"type": "integer", "minimum": 0, "maximum": rng.choice([9, 99, 999, 9999])},
        "name": {"type": "string", "maxLength": rng.randint(4, 12)},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": rng.randint(1, 4)},
    }
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _prompts(rng: random.Random) -> str | list[str]:
    start = _shared_prefix(rng) if rng.random() < 0.4 else ""
    prompts = [start + _words(rng, rng.choices([1, 6, 30, 220], [2, 4, 4, 1])[0]) for _ in range(2)]
    return prompts if rng.random() < 0.15 else prompts[0]


def _shared_prefix(rng: random.Random) -> str:
    which = rng.randrange(6)
    return _words(random.Random(which), 10 + 15 * which) + "\n"


def _words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))
