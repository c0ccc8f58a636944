"""Request bodies. Routers send nulls and fields of their own, so null is the default and the unknown is ignored.

Each field of OpenAI, vLLM or SGLang that would change the answer is here: with its type, or as `Refused`.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from pdserve.api import limits

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Name = Annotated[str, Meta(max_length=1024)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARACTERS)]
Stops = StopString | Annotated[list[StopString], Meta(max_length=limits.MAX_STOPS)]
Biases = Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=limits.MAX_BIASES)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Host = Annotated[str, Meta(pattern=r"^\[?[A-Za-z0-9_.:-]{1,253}\]?$(?!\n)")]
RoomNumber = Annotated[int, Meta(ge=0, le=2**63 - 1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Json = dict[str, Any]
Refused = Annotated[Any, Meta(description="Not supported. Setting it is a 400.")]


class Defaults(Struct, kw_only=True):
    """The fields that a model's generation_config.json can give defaults for."""

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None


class Sampling(Defaults, kw_only=True):
    """The fields that `sampling_params` and the OpenAI routes spell alike."""

    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Biases | None = None
    stop: Stops | None = None
    stop_regex: Stops | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    include_stop_str_in_output: bool | None = None  # vLLM's name for the same
    skip_special_tokens: bool | None = None
    stream_interval: Annotated[int, Meta(ge=1)] | None = None
    json_schema: str | Json | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | Json | None = None
    allowed_token_ids: Refused = None
    bad_words: Refused = None
    beam_width: Refused = None
    logits_processors: Refused = None
    logprob_token_ids: Refused = None
    repetition_detection: Refused = None
    thinking_token_budget: Refused = None
    truncate_prompt_tokens: Refused = None
    use_beam_search: Refused = None
    watermarking: Refused = None


class NativeSampling(Sampling, kw_only=True):
    max_new_tokens: Count | msgspec.UnsetType | None = msgspec.UNSET
    min_new_tokens: Count | None = None
    sampling_seed: int | None = None
    max_tokens: Refused = None  # the OpenAI spellings
    min_tokens: Refused = None
    seed: Refused = None
    watermark: Refused = None


class Bootstrap(Struct, kw_only=True):
    """What a router adds. It is parsed apart, so that the other leg can be told when the rest is invalid."""

    bootstrap_host: Host | list[Host | None] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: RoomNumber | list[RoomNumber | None] | None = None


class Routing(Struct, kw_only=True):
    """The top-level fields that all routes share. They too are parsed apart."""

    rid: Name | list[Name] | None = None
    extra_key: Name | list[Name | None] | None = None
    cache_salt: Name | list[Name | None] | None = None
    data_parallel_rank: Count | None = None
    routed_dp_rank: Count | None = None
    stream: bool | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    require_reasoning: bool | None = None  # the reply to a plain prompt begins inside reasoning
    image_data: Refused = None
    video_data: Refused = None
    audio_data: Refused = None
    input_embeds: Refused = None
    lora_path: Refused = None
    lora_id: Refused = None
    custom_logit_processor: Refused = None
    return_hidden_states: Refused = None
    return_routed_experts: Refused = None
    session_params: Refused = None
    kv_transfer_params: Refused = None
    ec_transfer_params: Refused = None
    max_thinking_tokens: Refused = None
    multi_item_delimiter_indices: Refused = None
    positional_embed_overrides: Refused = None
    prompt_embeds: Refused = None
    return_flat_raw_top_logprobs: Refused = None
    return_flat_raw_output_top_logprobs: Refused = None
    return_indexer_topk: Refused = None
    return_input_ids_in_sglext: Refused = None
    return_output_ids_in_sglext: Refused = None
    return_meta_info: Refused = None
    return_prompt_text: Refused = None
    return_prompt_token_ids: Refused = None
    return_sampling_mask: Refused = None
    return_token_ids: Refused = None
    return_tokens_as_token_ids: Refused = None
    vllm_xargs: Refused = None
    watermark: Refused = None


class GenerateBody(Struct, kw_only=True):
    """Where a field is a list, it has an entry for each prompt."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: NativeSampling | list[NativeSampling] | None = None
    return_logprob: bool | list[bool] | None = None
    return_text_in_logprobs: bool | None = None
    top_logprobs_num: TopLogprobs | list[TopLogprobs] | None = None
    logprob_start_len: int | list[int] | None = None
    token_ids_logprob: list[int | list[int] | None] | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Json | bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: Json | None = None  # where some clients put it
    structures: list[Json] | None = None
    triggers: list[str] | None = None
    at_least_one: bool | None = None
    format: Json | None = None


class OpenAIBody(Sampling, kw_only=True):
    model: str | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    seed: int | None = None
    sampling_seed: int | None = None  # its name in SGLang's router
    best_of: int | None = None
    add_special_tokens: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    prompt_logprobs: Refused = None  # these are vLLM's
    structured_outputs: Refused = None
    guided_json: Refused = None
    guided_regex: Refused = None
    guided_choice: Refused = None
    guided_grammar: Refused = None
    guided_whitespace_pattern: Refused = None

    @property
    def given_seed(self) -> int | None:
        return self.sampling_seed if self.seed is None else self.seed


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    suffix: Refused = None


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class Message(Struct):
    role: Annotated[str, Meta(min_length=1)]
    content: str | list[ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for the same
    refusal: str | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_call_id: str | None = None
    function_call: Refused = None
    audio: Refused = None
    tools: Refused = None


class Function(Struct):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$(?!\n)")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: Refused = None


class ToolDefinition(Struct):
    function: Function
    type: Literal["function"] = "function"
    defer_loading: Refused = None


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[ToolDefinition]


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ReasoningOptions(Struct):
    effort: Name | None = None
    reasoning_effort: Name | None = None
    enabled: bool | None = None
    enable: bool | None = None
    exclude: Refused = None
    max_tokens: Refused = None


class ChatBody(OpenAIBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: Name | None = None
    reasoning: ReasoningOptions | None = None
    separate_reasoning: bool | None = None
    include_reasoning: bool | None = None
    tools: Annotated[list[ToolDefinition], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: Refused = None
    function_call: Refused = None
    audio: Refused = None
    modalities: Refused = None
    moderation: Refused = None
    verbosity: Refused = None
    web_search_options: Refused = None
    chat_template: Refused = None
    documents: Refused = None
    echo: Refused = None
    input_ids: Refused = None
    task: Refused = None


class AbortBody(Struct):
    rid: str | None = None
    abort_all: bool | None = None


class RoleBody(Struct):
    role: Literal["prefill", "decode"]
    reason: Annotated[str, Meta(max_length=300)] = ""


class ProfileBody(Struct):
    output_dir: Annotated[str, Meta(pattern=r"^[^\x00]{0,1024}$")] | None = None
    start_step: Count | None = None
    num_steps: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    activities: list[Literal["CPU", "GPU"]] | None = None
    with_stack: bool | None = None
    record_shapes: bool | None = None
    profile_by_stage: bool | None = None
    merge_profiles: bool | None = None
