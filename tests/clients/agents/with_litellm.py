"""Tool loops with LiteLLM, which has no loop of its own, and prompts that are too long."""

import json
from functools import partial

import litellm
from task import KEY, MAX_TOKENS, MODEL, QUESTION, URL, get_temperature

litellm.disable_hf_tokenizer_download = True
litellm.suppress_debug_info = True

BASE_URLS = {"openai": f"{URL}/v1", "hosted_vllm": f"{URL}/v1", "anthropic": URL}
FUNCTION = {
    "name": "get_temperature",
    "description": get_temperature.__doc__,
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def settings(provider, stream):
    server = {"model": f"{provider}/{MODEL}", "api_base": BASE_URLS[provider], "api_key": KEY, "max_retries": 0}
    return server | {"temperature": 0, "stream": stream}


def complete(provider, stream, messages, **options):
    answer = litellm.completion(messages=messages, max_tokens=MAX_TOKENS, **settings(provider, stream), **options)
    if stream:
        answer = litellm.stream_chunk_builder(list(answer))
    return answer.choices[0].message


def respond(stream, items, **options):
    answer = litellm.responses(input=items, max_output_tokens=MAX_TOKENS, **settings("openai", stream), **options)
    return list(answer)[-1].response if stream else answer


def completion_loop(provider, *, stream):
    ask = partial(complete, provider, stream, tools=[{"type": "function", "function": FUNCTION}])
    messages = [{"role": "user", "content": QUESTION}]
    calling = ask(messages, tool_choice={"type": "function", "function": {"name": FUNCTION["name"]}})
    (call,) = calling.tool_calls
    result = get_temperature(**json.loads(call.function.arguments))
    return ask([*messages, calling, {"role": "tool", "tool_call_id": call.id, "content": result}]).content


def responses_loop(*, stream):
    ask = partial(respond, stream, tools=[{"type": "function", **FUNCTION}])
    calling = ask(QUESTION, tool_choice={"type": "function", "name": FUNCTION["name"]})
    (call,) = calling.output
    result = get_temperature(**json.loads(call.arguments))
    output = {"type": "function_call_output", "call_id": call.call_id, "output": result}
    return ask([output], previous_response_id=calling.id).output_text


def overflow(ask, *, stream):
    """The errors' classes for a prompt that is just too long, and for one that is refused before it is counted."""
    errors = []
    for prompt in ("1" * 8200, "word " * 50000):
        try:
            ask(stream, [{"role": "user", "content": prompt}])
        except litellm.BadRequestError as error:
            errors.append(type(error).__name__)
    return errors


WAYS = {provider: partial(completion_loop, provider) for provider in BASE_URLS} | {"responses": responses_loop}
ASKS = {provider: partial(complete, provider) for provider in BASE_URLS} | {"responses": respond}
WAYS |= {f"{name} overflow": partial(overflow, ask) for name, ask in ASKS.items()}
