"""Asks for an answer, and reduces it to what must not depend on who gave it."""

from collections.abc import Iterator
from typing import Any

import aiohttp
import msgspec

from bench.chaos.request_mix import ChaosRequest

VARYING = {"timings", "e2e_latency", "num_retractions", "dp_rank"}
VARYING |= {"spec_verify_ct", "spec_accept_length", "spec_accept_rate", "spec_correct_drafts_histogram"}
VARYING |= {"spec_num_proposed_drafts", "spec_num_correct_drafts"}
PER_ANSWER = {"id", "created", "cached_tokens"}  # the same all through an answer, and not between two
TEXTS = {"text", "content", "reasoning_content", "arguments"}
REPEATED = {"id", "object", "created", "model", "index"}


class BadAnswerError(Exception):
    pass


async def fetch_answer(client: aiohttp.ClientSession, url: str, request: ChaosRequest) -> Any:
    """How a stream groups its tokens into events is left out, since that depends on its reader and on timing."""
    try:
        async with client.post(url + request.path, json=request.body) as response:
            raw = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BadAnswerError(repr(error)) from error
    if response.status != 200:
        raise BadAnswerError(f"{response.status} {raw[:500]!r}")
    try:
        if request.body["stream"]:
            return merge_stream(raw, request.path == "/generate")
        whole = msgspec.json.decode(raw)
    except msgspec.DecodeError as error:
        raise BadAnswerError(f"{error}: {raw[:500]!r}") from error
    return [_without_varying(part, {}) for part in whole] if isinstance(whole, list) else _without_varying(whole, {})


def differences(got: Any, wanted: Any, at: str = "") -> Iterator[str]:
    if isinstance(got, dict) and isinstance(wanted, dict) and got.keys() == wanted.keys():
        for name in got:
            yield from differences(got[name], wanted[name], f"{at}.{name}")
    elif isinstance(got, list) and isinstance(wanted, list):
        for index, pair in enumerate(zip(got, wanted, strict=False)):
            yield from differences(pair[0], pair[1], f"{at}[{index}]")
        if len(got) != len(wanted):
            yield f"{at} has {len(got)} items, not {len(wanted)}"
    elif got != wanted:
        yield f"{at} is {got!r:.300}, not {wanted!r:.300}"


def merge_stream(raw: bytes, native: bool) -> dict[str, Any]:
    blocks = raw.removesuffix(b"\n\n").split(b"\n\n")
    if blocks.pop() != b"data: [DONE]" or not all(block.startswith(b"data: ") for block in blocks):
        raise BadAnswerError(f"not a whole stream of plain events: {raw[-500:]!r}")
    events = [msgspec.json.decode(block.removeprefix(b"data: ")) for block in blocks]
    for error in (event["error"] for event in events if "error" in event):
        raise BadAnswerError(f"after {len(events) - 1} events: {error}")
    seen: dict[int | None, dict[str, Any]] = {}  # /generate has an id for each choice, the others one for the stream
    answer: dict[str, Any] = {}
    for event in events:
        (_replace_choice if native else _append_delta)(
            answer, _without_varying(event, seen.setdefault(event.get("index"), {}))
        )
    return answer


def _replace_choice(answer: dict[str, Any], event: dict[str, Any]) -> None:
    """An event of /generate holds its choice so far."""
    if (last := answer.get(choice := str(event.get("index")))) is not None:
        ids = last["output_ids"]
        extends = event["text"].startswith(last["text"]) and event["output_ids"][:-1][: len(ids)] == ids
        if last["meta_info"]["finish_reason"] or not extends:
            raise BadAnswerError(f"an event does not go on from the last: {event!r:.500} after {last!r:.500}")
    answer[choice] = event


def _append_delta(answer: dict[str, Any], delta: dict[str, Any], *, call: bool = False) -> None:
    """What should come once, such as a role, a finish reason or the usage, is listed as often as it came."""
    for name, value in delta.items():
        if value in (None, "", [], {}):
            continue
        if name in ("choices", "tool_calls"):
            for item in value:
                _append_delta(answer.setdefault(f"{name}[{item['index']}]", {}), item, call=name == "tool_calls")
        elif isinstance(value, dict):
            _append_delta(answer.setdefault(name, {}), value)
        elif isinstance(value, str) and name in TEXTS:
            answer[name] = answer.get(name, "") + value
        elif not (name in REPEATED and answer.get(name) == [value]) or (call and name == "id"):
            answer.setdefault(name, []).extend(value if isinstance(value, list) else [value])


def _without_varying(value: dict[str, Any], seen: dict[str, Any]) -> dict[str, Any]:
    """Takes out, in place, what may vary."""
    for name in VARYING & value.keys():
        del value[name]
    for name in PER_ANSWER & value.keys():
        now, value[name] = value[name], "any"
        if "function" not in value and seen.setdefault(name, now) != now:
            raise BadAnswerError(f"{name} changes in mid-stream, from {seen[name]!r} to {now!r}")
    for name, item in value.items():
        if "logprobs" not in name:
            for inner in item if isinstance(item, list) else [item]:
                if isinstance(inner, dict):
                    _without_varying(inner, seen)
    return value
