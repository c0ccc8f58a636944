"""The JSON bodies of the routes, as msgspec structs that validate each field's type and range.

Those of the Messages and Responses APIs are in `messages_api.py` and `responses_api.py`.

Routers send nulls and fields of their own, so null stands for the default, and an unknown field is ignored.

Each field of OpenAI, vLLM or SGLang that would change the answer is here: with its type, or as `Unsupported`.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from pdserve.api.input import limits

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Name = Annotated[str, Meta(max_length=1024)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARACTERS)]
StopStrings = StopString | Annotated[list[StopString], Meta(max_length=limits.MAX_STOPS)]
Biases = Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=limits.MAX_BIASES)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Host = Annotated[str, Meta(pattern=r"^\[?[A-Za-z0-9_.:-]{1,253}\]?$(?!\n)")]
RoomNumber = Annotated[int, Meta(ge=0, le=2**63 - 1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
ToolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$(?!\n)")]
Json = dict[str, Any]
Unsupported = Annotated[Any, Meta(description="Not supported. Setting it is a 400.")]


class SamplingDefaults(Struct, kw_only=True):
    """The sampling parameters that a model's generation_config.json can give defaults for."""

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None  # 0 keeps only the likeliest token
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None


class SamplingFields(SamplingDefaults, kw_only=True):
    """The sampling parameters that all routes spell alike. A new one goes here, and is passed on in `sampling.py`."""

    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Biases | None = None
    stop: StopStrings | None = None
    stop_regex: StopStrings | None = None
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
    allowed_token_ids: Unsupported = None
    bad_words: Unsupported = None
    beam_width: Unsupported = None
    logits_processors: Unsupported = None
    logprob_token_ids: Unsupported = None
    repetition_detection: Unsupported = None
    thinking_token_budget: Unsupported = None
    truncate_prompt_tokens: Unsupported = None
    use_beam_search: Unsupported = None
    watermarking: Unsupported = None


class GenerateSamplingFields(SamplingFields, kw_only=True):
    """The `sampling_params` of `/generate`."""

    max_new_tokens: Count | msgspec.UnsetType | None = msgspec.UNSET
    min_new_tokens: Count | None = None
    sampling_seed: int | None = None
    max_tokens: Unsupported = None  # the OpenAI spellings
    min_tokens: Unsupported = None
    seed: Unsupported = None
    watermark: Unsupported = None


class BootstrapFields(Struct, kw_only=True):
    """The hand-over's room, which a router adds. It is parsed apart, to tell the other leg if the rest is invalid."""

    bootstrap_host: Host | list[Host | None] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: RoomNumber | list[RoomNumber | None] | None = None


class CommonFields(Struct, kw_only=True):
    """The top-level fields that all generation routes share. They are parsed apart from each route's own body."""

    rid: Name | list[Name] | None = None
    extra_key: Name | list[Name | None] | None = None
    cache_salt: Name | list[Name | None] | None = None
    data_parallel_rank: Count | None = None
    routed_dp_rank: Count | None = None
    stream: bool | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    require_reasoning: bool | None = None  # the reply to a plain prompt begins inside reasoning
    image_data: Unsupported = None
    video_data: Unsupported = None
    audio_data: Unsupported = None
    input_embeds: Unsupported = None
    lora_path: Unsupported = None
    lora_id: Unsupported = None
    custom_logit_processor: Unsupported = None
    return_hidden_states: Unsupported = None
    return_routed_experts: Unsupported = None
    session_params: Unsupported = None
    kv_transfer_params: Unsupported = None
    ec_transfer_params: Unsupported = None
    max_thinking_tokens: Unsupported = None
    multi_item_delimiter_indices: Unsupported = None
    positional_embed_overrides: Unsupported = None
    prompt_embeds: Unsupported = None
    return_flat_raw_top_logprobs: Unsupported = None
    return_flat_raw_output_top_logprobs: Unsupported = None
    return_indexer_topk: Unsupported = None
    return_input_ids_in_sglext: Unsupported = None
    return_output_ids_in_sglext: Unsupported = None
    return_meta_info: Unsupported = None
    return_prompt_text: Unsupported = None
    return_prompt_token_ids: Unsupported = None
    return_sampling_mask: Unsupported = None
    return_token_ids: Unsupported = None
    return_tokens_as_token_ids: Unsupported = None
    vllm_xargs: Unsupported = None
    watermark: Unsupported = None


class GenerateBody(Struct, kw_only=True):
    """The body of `/generate`. Where a field is a list, it has an entry for each prompt."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: GenerateSamplingFields | list[GenerateSamplingFields] | None = None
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


class TopLevelSamplingFields(SamplingFields, kw_only=True):
    """The fields of every route that has its sampling parameters at the top level: all but `/generate`."""

    model: str | None = None
    min_tokens: Count | None = None
    seed: int | None = None
    sampling_seed: int | None = None  # its name in SGLang's router
    best_of: int | None = None
    add_special_tokens: bool | None = None
    prompt_logprobs: Unsupported = None  # these are vLLM's
    structured_outputs: Unsupported = None
    guided_json: Unsupported = None
    guided_regex: Unsupported = None
    guided_choice: Unsupported = None
    guided_grammar: Unsupported = None
    guided_whitespace_pattern: Unsupported = None


class OpenAIBody(TopLevelSamplingFields, kw_only=True):
    """The fields that the completions and chat routes share."""

    max_tokens: Count | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    @property
    def given_seed(self) -> int | None:
        return self.sampling_seed if self.seed is None else self.seed


class CompletionBody(OpenAIBody, kw_only=True):
    """The body of `/v1/completions`."""

    prompt: str | list[str | int | list[int]]
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    suffix: Unsupported = None


class ThinkingChunk(Struct):
    text: str


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | list[ThinkingChunk] | None = None  # a list in Mistral's API


class CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct):
    role: Annotated[str, Meta(min_length=1)]
    content: str | list[ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for the same
    refusal: str | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_call_id: str | None = None
    function_call: Unsupported = None
    audio: Unsupported = None
    tools: Unsupported = None


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: Unsupported = None


class ToolDefinition(Struct):
    function: Function
    type: Literal["function"] = "function"
    defer_loading: Unsupported = None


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
    exclude: Unsupported = None
    max_tokens: Unsupported = None


class ChatBody(OpenAIBody, kw_only=True):
    """The body of `/v1/chat/completions`."""

    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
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
    functions: Unsupported = None
    function_call: Unsupported = None
    audio: Unsupported = None
    modalities: Unsupported = None
    moderation: Unsupported = None
    verbosity: Unsupported = None
    web_search_options: Unsupported = None
    chat_template: Unsupported = None
    documents: Unsupported = None
    echo: Unsupported = None
    input_ids: Unsupported = None
    task: Unsupported = None


class TokenizeBody(Struct, kw_only=True):
    """The body of `/tokenize`. With `messages` in place of a `prompt`, it is read as a `ChatBody`."""

    prompt: str | Annotated[list[str], Meta(max_length=limits.MAX_SEQUENCES)] | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Struct, kw_only=True):
    """The body of `/detokenize`."""

    tokens: list[int | list[int]]
    skip_special_tokens: bool | None = None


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
