"""Turns a chat into a prompt and its settings. The Messages and Responses APIs are translated to a chat first."""

from typing import Any

from pdserve.api.input.bodies import ChatBody, ChatMessage, CommonFields, ReasoningOptions, ToolChoice
from pdserve.api.input.chat_template.render import render_prompt
from pdserve.api.input.generate_input import GenerateInput, requested_grammar
from pdserve.api.input.parsing import refuse_unsupported
from pdserve.api.input.served_model import ServedModel
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.errors import RequestError
from pdserve.parsers.model_formats import HARMONY
from pdserve.parsers.options import OutputOptions, ToolSpec
from pdserve.parsers.prompt_end import PromptEnd

THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables that templates read


def chat_input(body: ChatBody, common: CommonFields, model: ServedModel, tokenizer: Tokenizer) -> GenerateInput:
    """Renders the chat template, and says how the answer is to be constrained and parsed."""
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true")
    options = _output_options(body)
    uses_tools = options.tool_choice != "none"
    prompt_end = _render(body, common, model, tokenizer, uses_tools=uses_tools)

    output_format = model.output_format
    separates_reasoning = output_format.separates_reasoning and body.separate_reasoning is not False
    has_channels = output_format.tool_format == HARMONY  # whose headers are never text
    wants_raw_text = body.separate_reasoning is False and not uses_tools and body.include_reasoning is not False
    named_template = model.named_template
    return GenerateInput(
        prompt=prompt_end.text,
        sampling=body,
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        default_max_tokens=model.defaults.max_new_tokens,
        min_tokens=body.min_tokens,
        seed=body.given_seed,
        add_special_tokens=named_template is not None if body.add_special_tokens is None else body.add_special_tokens,
        top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        output_options=options,
        chat_prompt_end=prompt_end,
        parse_output=has_channels or not wants_raw_text,
        template_stops=named_template.stop if named_template and not body.ignore_eos else (),
        stops_skip_reasoning=has_channels or separates_reasoning,
    )


def _render(
    body: ChatBody, common: CommonFields, model: ServedModel, tokenizer: Tokenizer, *, uses_tools: bool
) -> PromptEnd:
    """Applies the chat template. Returns the prompt, with what the output's parser must know of how it ends."""
    variables = _template_variables(body)
    continues = bool(body.continue_final_message) and body.messages[-1].role == "assistant"
    if continues and body.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
    prompt = render_prompt(
        tokenizer,
        model.output_format,
        body.messages,
        tools=body.tools if uses_tools else None,
        variables=variables,
        add_generation_prompt=not continues and body.add_generation_prompt is not False,
        continue_final_message=continues,
    )
    thinking = None  # the prompt's end shows it
    if common.require_reasoning:
        thinking = True
    elif any(variables.get(name) is False for name in THINKING_SWITCHES):
        thinking = False
    return PromptEnd(prompt, continued=_message_text(body.messages[-1]) if continues else "", thinking=thinking)


def _template_variables(body: ChatBody) -> dict[str, Any]:
    """The variables that the request sets for the chat template.

    As in SGLang and vLLM, an effort also switches reasoning on or off. `chat_template_kwargs` have the last word.
    """
    reasoning = body.reasoning or ReasoningOptions()
    refuse_unsupported(reasoning)
    effort = reasoning.effort or reasoning.reasoning_effort or body.reasoning_effort
    enabled = reasoning.enable if reasoning.enabled is None else reasoning.enabled
    given = body.chat_template_kwargs or {}
    variables: dict[str, Any] = {}
    if effort:
        variables["reasoning_effort"] = effort
        if enabled is None:
            enabled = effort != "none"
    if enabled is not None and given.keys().isdisjoint(THINKING_SWITCHES):
        variables |= dict.fromkeys(THINKING_SWITCHES, enabled)
    return variables | given


def _message_text(message: ChatMessage) -> str:
    if isinstance(message.content, list):
        return "\n".join(part.text for part in message.content if part.text)
    return message.content or ""


def _output_options(body: ChatBody) -> OutputOptions:
    """The tools that the model may call, whether it must, and the format of its answer."""
    functions = [tool.function for tool in body.tools or ()]
    for definition in (*(body.tools or ()), *functions):
        refuse_unsupported(definition)
    tools = {each.name: ToolSpec(each.name, each.parameters, bool(each.strict)) for each in functions}
    if len(tools) < len(functions):
        raise RequestError("two tools have the same name")

    # Each form of tool_choice comes down to a mode, and the names of the tools that it allows.
    tool_choice = body.tool_choice or "auto"
    allows_parallel = body.parallel_tool_calls is not False
    if not isinstance(tool_choice, ToolChoice):
        mode = tool_choice
        names = list(tools)
    elif tool_choice.type == "allowed_tools" and tool_choice.allowed_tools is not None:
        mode = tool_choice.allowed_tools.mode
        names = [tool.function.name for tool in tool_choice.allowed_tools.tools]
    elif tool_choice.type == "function" and tool_choice.function is not None:
        mode = "required"
        names = [tool_choice.function.name]
        allows_parallel = False
    else:
        raise RequestError(f"a tool_choice of the type {tool_choice.type} needs the field {tool_choice.type}")

    for name in names:
        if name not in tools:
            raise RequestError(f"tool_choice names {name}, which is not among the tools")
    if mode == "required" and not names:
        raise RequestError("tool_choice requires a call, and there are no tools")
    allowed_tools = tuple(tools[name] for name in dict.fromkeys(names))
    grammar = requested_grammar(body, body.response_format)
    return OutputOptions(allowed_tools, mode if names else "none", allows_parallel, grammar)
