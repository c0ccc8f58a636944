"""Request bodies. Routers send nulls and fields of their own, so null is the default and the unknown is ignored."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from pdserve.errors import RequestError

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 128

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(max_length=1000)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Host = Annotated[str, Meta(pattern=r"^\[?[A-Za-z0-9_.:-]{1,253}\]?\Z")]
RoomNumber = Annotated[int, Meta(ge=0, le=2**63 - 1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class Sampling(Struct, kw_only=True):
    """The fields that `sampling_params` and the OpenAI routes spell alike."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    # Refused when set:
    json_schema: Any = None
    regex: Any = None
    ebnf: Any = None
    structural_tag: Any = None
    stop_regex: Any = None


class NativeSampling(Sampling, kw_only=True):
    max_new_tokens: Count | msgspec.UnsetType | None = msgspec.UNSET
    min_new_tokens: Count | None = None
    sampling_seed: int | None = None
    max_tokens: Any = None  # the OpenAI spellings, which are refused here
    seed: Any = None


class Bootstrap(Struct, kw_only=True):
    """What a router adds. It is parsed apart, so that the other leg can be told when the rest is invalid."""

    bootstrap_host: Host | list[Host | None] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: RoomNumber | list[RoomNumber | None] | None = None


class GenerateBody(Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: NativeSampling | list[NativeSampling] | None = None
    rid: str | list[str] | None = None
    stream: bool | None = None
    return_logprob: bool | None = None
    return_text_in_logprobs: bool | None = None
    top_logprobs_num: TopLogprobs | None = None
    logprob_start_len: int | None = None
    # Refused when set:
    token_ids_logprob: Any = None
    return_hidden_states: Any = None
    input_embeds: Any = None
    image_data: Any = None
    lora_path: Any = None
    custom_logit_processor: Any = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class OpenAIBody(Sampling, kw_only=True):
    model: str | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # Refused when set:
    response_format: dict[str, Any] | None = None
    lora_path: Any = None
    prompt_logprobs: Any = None
    structured_outputs: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: TopLogprobs | None = None
    best_of: int | None = None
    echo: bool | None = None
    suffix: str | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None


class Message(Struct):
    role: Annotated[str, Meta(min_length=1)]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: Any = None


class ChatBody(OpenAIBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=16384)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: Any = None
    functions: Any = None


Body = TypeVar("Body", bound=Struct)


def parse(raw: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"invalid request: {error}") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error


def split_prompts(given: str | Sequence[str | int | list[int]]) -> tuple[list[str | list[int]], bool]:
    """A body's prompts, and whether they came as a batch."""
    if isinstance(given, str):
        return [given], False
    ids = [item for item in given if isinstance(item, int)]
    if len(ids) == len(given):
        return [ids], False
    if ids:
        raise RequestError("a prompt list must not mix token ids with strings or lists")
    return [item for item in given if not isinstance(item, int)], True


def refuse(**features: object) -> None:
    """Ignoring one of these would give an answer to another question."""
    for name, value in features.items():
        if value:
            raise RequestError(f"{name} is not supported")
