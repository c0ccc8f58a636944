"""Decodes a request's JSON into the structs of `bodies.py`, and refuses what is too large or not supported."""

import codecs
import functools
from collections.abc import Sequence
from typing import TypeVar, cast

import msgspec
import numpy as np
from msgspec import Struct

from pdserve.api.input.bodies import BootstrapFields, Unsupported
from pdserve.api.input.limits import MAX_COMPOUNDS, MAX_DEPTH, MAX_SEQUENCES, MAX_VALUES
from pdserve.errors import RequestError
from router.protocol.errors import ids_over_context
from router.protocol.surrogates import replace_lone_surrogates

Body = TypeVar("Body")
Item = TypeVar("Item")

MAX_BOOTSTRAP_BYTES = MAX_SEQUENCES * 512
SCAN_SLICE_BYTES = 1 << 16
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = np.array([1 if byte in b"[{" else -1 if byte in b"]}" else 0 for byte in range(256)], np.int32)

ALTERNATIVES = {  # what the error for an unsupported field suggests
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
    "background": "stream the response, or wait for it",
    "conversation": "use previous_response_id",
    "response_format": "on this route it is text.format",
    "mcp_servers": "offer their tools in tools, and run them in the client",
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


def parse(raw: bytes | bytearray, body_type: type[Body]) -> Body:
    """Decodes and validates a JSON body. Any fault in it is a 400."""
    try:
        return _decode_repairing(raw, body_type)
    except msgspec.ValidationError as error:
        raise RequestError(f"invalid request: {error}") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error


def _decode_repairing(raw: bytes | bytearray, body_type: type[Body]) -> Body:
    """Only a body that does not decode is searched for lone surrogates."""
    start = len(codecs.BOM_UTF8) if raw.startswith(codecs.BOM_UTF8) else 0
    try:
        return msgspec.json.decode(memoryview(raw)[start:], type=body_type)
    except msgspec.DecodeError:
        repaired = replace_lone_surrogates(bytes(raw))
        if repaired is None:
            raise
    if isinstance(raw, bytearray):  # a request's body is parsed several times, and is repaired only once
        raw[:] = repaired
    return msgspec.json.decode(memoryview(repaired)[start:], type=body_type)


_UnparsedBootstrap = msgspec.defstruct(
    "UnparsedBootstrap", [(name, msgspec.Raw, msgspec.Raw(b"null")) for name in BootstrapFields.__struct_fields__]
)


def parse_bootstrap(raw: bytearray) -> BootstrapFields:
    """A body's bootstrap fields alone. This takes little memory, even from a body that is beyond the limits."""
    fields = msgspec.json.encode(parse(raw, _UnparsedBootstrap))
    if len(fields) > MAX_BOOTSTRAP_BYTES:
        raise RequestError("the bootstrap fields are longer than any batch needs")
    return parse(fields, BootstrapFields)


def check_json_size(raw: bytes | bytearray, context_length: int) -> None:
    """Refuses JSON that would take much time or memory to parse, at the cost of little of either.

    It scans the body in slices and looks only at its punctuation, from which it counts the depth, the values, and the
    length of each list of numbers.
    """
    if len(raw) <= MAX_SEQUENCES and raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return
    depth = 0
    num_quotes = 0
    num_values = 0
    num_compounds = 0
    open_run = 0  # commas in a row, at the end of the last slice
    open_escape = b""
    for start in range(0, len(raw), SCAN_SLICE_BYTES):
        # Drop escaped backslashes and quotes, and all that is no punctuation. An escape may span two slices.
        part = (open_escape + raw[start : start + SCAN_SLICE_BYTES]).replace(b"\\\\", b"")
        open_escape = b"\\" if part.endswith(b"\\") else b""
        marks = np.frombuffer(part.replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION), np.uint8)

        # Keep the marks that follow an even number of quotes: those outside strings, and a quote for each string.
        is_quote = marks == ord('"')
        marks = marks[(num_quotes + is_quote.cumsum()) % 2 == 0]
        num_quotes += int(is_quote.sum())
        if not len(marks):
            continue

        depths = depth + _DEPTH_CHANGES[marks].cumsum()
        depth = int(depths[-1])
        if depths.max() > MAX_DEPTH:
            raise RequestError(f"the body's JSON is nested more than {MAX_DEPTH} levels deep")

        # Only numbers lie between commas that follow each other, so a run of commas is a list such as `input_ids`.
        non_commas = np.flatnonzero(marks != ord(","))
        runs = np.diff(non_commas, prepend=-1 - open_run, append=len(marks)) - 1
        open_run = int(runs[-1])
        if runs.max() >= max(context_length, MAX_SEQUENCES):
            raise RequestError(ids_over_context(context_length))

        num_values += len(marks) - len(non_commas)
        num_compounds += int((_DEPTH_CHANGES[marks[non_commas]] >= 0).sum())
        if num_values > MAX_VALUES or num_compounds > MAX_COMPOUNDS:
            raise RequestError(
                f"the body has over {MAX_VALUES} values, or over {MAX_COMPOUNDS} lists, objects and strings", 413
            )


def split_prompts(given: str | Sequence[str | int | list[int]]) -> tuple[list[str | list[int]], bool]:
    """A body's prompts, each as text or token ids, and whether they came as a batch."""
    if isinstance(given, str):
        return [given], False
    token_ids = [item for item in given if isinstance(item, int)]
    if len(token_ids) == len(given):
        return [token_ids], False
    if token_ids:
        raise RequestError("a prompt list must not mix token ids with strings or lists")
    if len(given) > MAX_SEQUENCES:
        raise RequestError(f"a batch must not have more than {MAX_SEQUENCES} prompts")
    return [item for item in given if not isinstance(item, int)], True


def per_prompt(name: str, value: Item | Sequence[Item], num_prompts: int) -> list[Item]:
    """A value for each prompt, from a field that is either one value for all of them or a list."""
    if not isinstance(value, list):
        return [cast(Item, value)] * num_prompts
    if len(value) != num_prompts:
        raise RequestError(f"a list of {name} needs one entry for each prompt")
    return value


def refuse_unsupported(body: Struct) -> None:
    """Refuses a body that sets an `Unsupported` field. To ignore it would give an answer to another question."""
    for name in _unsupported_fields(body.__class__):
        value = getattr(body, name)
        if value is not None and _asks_for_something(name, value):
            advice = f": {ALTERNATIVES[name]}" if name in ALTERNATIVES else ""
            raise RequestError(f"{name} is not supported{advice}")


def _asks_for_something(name: str, value: object) -> bool:
    """Whether a field was really set. Routers fill in those that the client left out, with false or an empty value."""
    if name == "web_search_options":  # an empty object turns the search on
        return True
    if value in HARMLESS_VALUES.get(name, ()):
        return False
    items = value if isinstance(value, list) else [value]
    return any(item or type(item) is int for item in items)


@functools.cache
def _unsupported_fields(body_type: type[Struct]) -> list[str]:
    return [field.name for field in msgspec.structs.fields(body_type) if field.type is Unsupported]
