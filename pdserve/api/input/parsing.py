"""From bytes to the bodies of bodies.py, and from their fields to one value for each prompt."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct

from pdserve.api.input import limits
from pdserve.api.input.bodies import BootstrapFields, Unsupported
from pdserve.errors import RequestError

Body = TypeVar("Body", bound=Struct)
Item = TypeVar("Item")


def parse(raw: bytes | bytearray, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(memoryview(raw)[3 * raw.startswith(b"\xef\xbb\xbf") :], type=kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"invalid request: {error}") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error


_UnparsedBootstrap = msgspec.defstruct(
    "Bootstrap", [(name, msgspec.Raw, msgspec.Raw(b"null")) for name in BootstrapFields.__struct_fields__]
)


def parse_bootstrap(raw: bytearray) -> BootstrapFields:
    """It takes little memory even from a body that is beyond the limits."""
    fields = msgspec.json.encode(parse(raw, _UnparsedBootstrap))
    if len(fields) > limits.MAX_SEQUENCES * 512:
        raise RequestError("the bootstrap fields are longer than any batch needs")
    return parse(fields, BootstrapFields)


def split_prompts(given: str | Sequence[str | int | list[int]]) -> tuple[list[str | list[int]], bool]:
    """A body's prompts, and whether they came as a batch."""
    if isinstance(given, str):
        return [given], False
    ids = [item for item in given if isinstance(item, int)]
    if len(ids) == len(given):
        return [ids], False
    if ids:
        raise RequestError("a prompt list must not mix token ids with strings or lists")
    if len(given) > limits.MAX_SEQUENCES:
        raise RequestError(f"a batch must not have more than {limits.MAX_SEQUENCES} prompts")
    return [item for item in given if not isinstance(item, int)], True


def per_prompt(name: str, field: Item | list[Item], prompts: int) -> list[Item]:
    if not isinstance(field, list):
        return [field] * prompts
    if len(field) != prompts:
        raise RequestError(f"a list of {name} needs one entry for each prompt")
    return field


WAYS_OUT = {
    "max_tokens": "in sampling_params it is spelled max_new_tokens",
    "min_tokens": "in sampling_params it is spelled min_new_tokens",
    "seed": "in sampling_params it is spelled sampling_seed",
    "prompt_logprobs": "use echo with logprobs",
    "functions": "use tools",
    "function_call": "use tool_choice and tool_calls",
    "allowed_token_ids": "use logit_bias or regex",
    "bad_words": "use logit_bias",
    "logprob_token_ids": "use token_ids_logprob on /generate",
    "truncate_prompt_tokens": "send a shorter prompt",
    "return_token_ids": "/generate returns output_ids",
    "input_ids": "send token ids to /v1/completions or /generate",
    "chat_template": "start the workers with --chat-template",
    "documents": "put them in a message",
    "modalities": 'the only one is "text"',
    **dict.fromkeys(
        ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        "use response_format, regex or ebnf",
    ),
}
HARMLESS_VALUES: dict[str, tuple[object, ...]] = {  # which ask for what happens anyway
    "beam_width": (1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "thinking_token_budget": (-1,),
    "verbosity": ("medium",),
}


def refuse_unsupported(body: Struct) -> None:
    """Ignoring one of these would give an answer to another question."""
    for name in _refused(body.__class__):
        value = getattr(body, name)
        if value is not None and _asks_for_something(name, value):
            raise RequestError(f"{name} is not supported" + (f": {WAYS_OUT[name]}" if name in WAYS_OUT else ""))


def _asks_for_something(name: str, value: object) -> bool:
    """Routers fill in fields that the client left out, with null, false or an empty value."""
    if name == "web_search_options":  # an empty object turns the search on
        return True
    if value in HARMLESS_VALUES.get(name, ()):
        return False
    return any(item or type(item) is int for item in (value if isinstance(value, list) else [value]))


@functools.cache
def _refused(kind: type[Struct]) -> list[str]:
    return [field.name for field in msgspec.structs.fields(kind) if field.type is Unsupported]
