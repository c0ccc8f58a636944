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
    chance = random.Random(f"{seed} {number}")
    route = chance.choice([_native, _completion, _chat])
    tokens = chance.randint(200, 400) if long else chance.choice([1, 2, 8, 16, 17, 30, 40, 60, 90, 150])
    path, body = route(chance, _sampling(chance, tokens, long), tokens, long)
    body["stream"] = chance.random() < 0.65
    if body["stream"] and route is not _native and chance.random() < 0.8:
        body["stream_options"] = {"include_usage": True}
    if chance.random() < 0.15:
        body["priority"] = chance.randint(-2, 5)
    return ChaosRequest(path, body)


def _sampling(chance: random.Random, tokens: int, long: bool) -> Json:
    settings: Json = {"temperature": chance.choice([0, 0, 0.7, 1, 1.5])}
    if settings["temperature"]:
        settings |= chance.choice([{}, {"top_p": 0.9}, {"top_k": 20}, {"min_p": 0.02}])
        settings |= {"n": chance.randint(2, 3)} if chance.random() < 0.25 else {}
    settings |= chance.choice(
        [{}, {}, {"frequency_penalty": 0.4, "presence_penalty": 0.2}, {"repetition_penalty": 1.2}]
    )
    if long:
        return settings | {"ignore_eos": True}
    endings: list[Json] = [
        {},
        {"ignore_eos": True},
        {"stop": chance.sample(STOPS, 3)},
        {"stop": chance.sample(STOPS, 2), "no_stop_trim": True},
        {"regex": chance.choice(PATTERNS)},
        {"ebnf": LISTS},
        {"json_schema": _schema(chance)},
    ]
    return settings | chance.choices(endings, [3, 3, 2, 1, 1, 1, 1])[0]


def _native(chance: random.Random, settings: Json, tokens: int, long: bool) -> ChaosRequest:
    settings |= {"max_new_tokens": tokens, "sampling_seed": chance.getrandbits(31)}
    settings["stream_interval"] = 8 if long else chance.choice([1, 1, 3])  # each event repeats the answer so far
    body = {"sampling_params": settings, "return_logprob": True}
    if chance.random() < 0.3:
        ids = [[chance.randrange(20, 250) for _ in range(chance.choice([1, 15, 16, 17, 200]))] for _ in range(2)]
        scored: list[Json] = [{}, {"logprob_start_len": 0}, {"top_logprobs_num": 2, "token_ids_logprob": [30]}]
        return ChaosRequest("/generate", body | chance.choice(scored) | {"input_ids": chance.choice([ids, ids[0]])})
    return ChaosRequest("/generate", body | {"text": _prompts(chance), "return_logprob": chance.random() < 0.5})


def _completion(chance: random.Random, settings: Json, tokens: int, long: bool) -> ChaosRequest:
    extras: list[Json] = [{}, {"logprobs": 0}, {"logprobs": 2}, {"echo": True}, {"echo": True, "logprobs": 1}]
    body = {"prompt": _prompts(chance), "max_tokens": tokens, "seed": chance.getrandbits(31)}
    return ChaosRequest("/v1/completions", settings | body | chance.choices(extras, [4, 2, 2, 1, 0.5])[0])


def _chat(chance: random.Random, settings: Json, tokens: int, long: bool) -> ChaosRequest:
    turns = [{"role": "system", "content": _shared(chance)}, {"role": "user", "content": _words(chance, 8)}]
    body = {"messages": turns[chance.randrange(2) :], "max_tokens": tokens, "seed": chance.getrandbits(31)}
    if chance.random() < 0.4:
        body |= {"logprobs": True, "top_logprobs": chance.randrange(3)}
    if not long and settings.keys().isdisjoint(["regex", "ebnf", "json_schema", "stop"]) and chance.random() < 0.6:
        tools = [{"name": name, "parameters": _schema(chance), "strict": True} for name in ("add", "find")]
        body["tools"] = [{"type": "function", "function": tool} for tool in tools]
        body["tool_choice"] = chance.choice(["required", {"type": "function", "function": {"name": "find"}}])
        body |= {"max_tokens": 160, "parallel_tool_calls": chance.random() < 0.3, "ignore_eos": False}
    return ChaosRequest("/v1/chat/completions", settings | body)


def _schema(chance: random.Random) -> Json:
    fields = {
        "count": {"type": "integer", "minimum": 0, "maximum": chance.choice([9, 99, 999, 9999])},
        "name": {"type": "string", "maxLength": chance.randint(4, 12)},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": chance.randint(1, 4)},
    }
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _prompts(chance: random.Random) -> str | list[str]:
    start = _shared(chance) if chance.random() < 0.4 else ""
    prompts = [start + _words(chance, chance.choices([1, 6, 30, 220], [2, 4, 4, 1])[0]) for _ in range(2)]
    return prompts if chance.random() < 0.15 else prompts[0]


def _shared(chance: random.Random) -> str:
    which = chance.randrange(6)
    return _words(random.Random(which), 10 + 15 * which) + "\n"


def _words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(WORDS, k=count))
