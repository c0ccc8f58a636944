"""Loaded by Schemathesis. Few of the bodies that it draws would get past admission, so two in three are mended."""

import itertools
import json
import os
import random
from pathlib import Path

import schemathesis

PROMPTS = {
    "/generate": {"text": "Once upon a time"},
    "/v1/completions": {"prompt": ["Once", "upon a time"]},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/responses": {"input": "Hello"},
}
HARMLESS = {  # any single value that the document allows for these is served
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("n", "sampling_seed", "stop", "ignore_eos", "no_stop_trim", "skip_special_tokens", "echo", "logprobs"),
    *("stream", "stream_interval", "stream_options", "rid", "extra_key", "cache_salt"),
    *("return_logprob", "return_text_in_logprobs", "top_logprobs_num"),
}
turns, chance = itertools.cycle([0, 1, None]), random.Random(1)


def mended(drawn, base, risks):
    """The harmless fields and `risks` of the others, so that no earlier refusal hides what those do."""
    drawn = drawn if isinstance(drawn, dict) else {}
    kept = [name for name, value in drawn.items() if name in HARMLESS and not isinstance(value, list)]
    others = [name for name, value in drawn.items() if name not in kept and value is not None]
    return base | {name: drawn[name] for name in kept + chance.sample(others, min(risks, len(others)))}


@schemathesis.hook
def before_call(context, case, kwargs):
    if case.path in PROMPTS and isinstance(case.body, dict) and (risks := next(turns)) is not None:
        sampling = mended(case.body.get("sampling_params"), {"max_new_tokens": 4}, risks)
        lengths = {"/generate": {"sampling_params": sampling}, "/v1/responses": {"max_output_tokens": 4}}
        length = lengths.get(case.path, {"max_tokens": 4})
        case.body = mended(case.body, PROMPTS[case.path] | length, risks)
        if case.path in ("/v1/messages", "/v1/responses") and not risks:
            case.body |= {"n": None, "rid": None}


@schemathesis.hook
def after_call(context, case, response):
    """A stream that fails has begun with a 200, and counts as the 500 that it would otherwise be."""
    status = (
        500 if b'data: {"error"' in response.content or b"event: error\n" in response.content else response.status_code
    )
    with Path(os.environ["ANSWERS"]).open("a") as answers:
        print(json.dumps([case.path, status]), file=answers)
