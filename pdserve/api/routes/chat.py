"""`/v1/chat/completions`: renders the chat template, and returns a message with its reasoning and tool calls."""

from collections import defaultdict
from typing import Any

from pdserve.api.input.bodies import ChatBody, ChatMessage, ReasoningOptions, ToolChoice
from pdserve.api.input.chat_template.render import render_prompt
from pdserve.api.input.generate_input import GenerateInput, requested_grammar
from pdserve.api.input.parsing import parse, refuse_unsupported
from pdserve.api.output.choice import Choice
from pdserve.api.routes.base import pre_encoded
from pdserve.api.routes.openai import OpenAIHandler, token_text
from pdserve.errors import RequestError
from pdserve.parsers.deltas import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart
from pdserve.parsers.model_formats import HARMONY
from pdserve.parsers.options import OutputOptions, ToolSpec
from pdserve.parsers.prompt_end import PromptEnd
from pdserve.sampling.params import SampledToken

THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables that templates read


class ChatHandler(OpenAIHandler):
    """One request to `/v1/chat/completions`."""

    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def parse_body(self, raw: bytearray) -> list[GenerateInput]:
        body = parse(raw, ChatBody)
        self._accept(body)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        options = _output_options(body)
        uses_tools = options.tool_choice != "none"
        prompt_end = self._render(body, uses_tools=uses_tools)

        output_format = self.model.output_format
        self._separates_reasoning = output_format.separates_reasoning and body.separate_reasoning is not False
        self._includes_reasoning = body.include_reasoning is not False
        self._choices_with_calls: set[int] = set()
        self._choices_in_think_tags: set[int] = set()
        has_channels = output_format.tool_format == HARMONY  # whose headers are never text
        wants_raw_text = body.separate_reasoning is False and not uses_tools and self._includes_reasoning
        named_template = self.model.named_template
        self._template_stops = named_template.stop if named_template and not body.ignore_eos else ()
        add_special_tokens = named_template is not None if body.add_special_tokens is None else body.add_special_tokens

        input = GenerateInput(
            prompt=prompt_end.text,
            sampling=body,
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            default_max_tokens=self.model.defaults.max_new_tokens,
            min_tokens=body.min_tokens,
            seed=body.given_seed,
            add_special_tokens=add_special_tokens,
            top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
            output_options=options,
            chat_prompt_end=prompt_end,
            parse_output=has_channels or not wants_raw_text,
            template_stops=self._template_stops,
            stops_skip_reasoning=has_channels or self._separates_reasoning,
        )
        return [input]

    def _render(self, body: ChatBody, *, uses_tools: bool) -> PromptEnd:
        """Applies the chat template. Returns the prompt, with what the output's parser must know of how it ends."""
        variables = _template_variables(body)
        continues = bool(body.continue_final_message) and body.messages[-1].role == "assistant"
        if continues and body.add_generation_prompt:
            raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
        prompt = render_prompt(
            self.tokenizer,
            self.model.output_format,
            body.messages,
            tools=body.tools if uses_tools else None,
            variables=variables,
            add_generation_prompt=not continues and body.add_generation_prompt is not False,
            continue_final_message=continues,
        )
        thinking = None  # the prompt's end shows it
        if self.common.require_reasoning:
            thinking = True
        elif any(variables.get(name) is False for name in THINKING_SWITCHES):
            thinking = False
        return PromptEnd(prompt, continued=_message_text(body.messages[-1]) if continues else "", thinking=thinking)

    def _choice_content(self, choice: Choice) -> dict[str, Any]:
        is_streamed = self.common.stream
        message = self._message(choice)
        if "tool_calls" in message:
            self._choices_with_calls.add(choice.index)
        if not is_streamed or not choice.num_sent_tokens:
            message["role"] = "assistant"

        content: dict[str, Any] = {"delta" if is_streamed else "message": message, "logprobs": None}
        if choice.prompt.request.params.top_logprobs is not None:
            content["logprobs"] = {"content": [pre_encoded(self._logprobs(token)) for token in choice.unsent_tokens]}
        # Calls count as complete only if the model ended its turn after them.
        has_calls = choice.index in self._choices_with_calls
        matched = choice.finish_reason.get("matched") if choice.finish_reason else None
        if has_calls and (matched in self.model.eos_token_ids or matched in self._template_stops):
            content["finish_reason"] = "tool_calls"
        return content

    def _message(self, choice: Choice) -> dict[str, Any]:
        """Folds a choice's unsent deltas into a `message`, or into a streamed `delta`."""
        texts: defaultdict[str, list[str]] = defaultdict(list)  # by the message's field
        calls: dict[int, dict[str, Any]] = {}  # those that start in these deltas
        arguments: defaultdict[int, list[str]] = defaultdict(list)
        for delta in choice.unsent_deltas:
            is_reasoning = isinstance(delta, ReasoningDelta)
            if is_reasoning and not self._includes_reasoning:
                continue
            # Reasoning that is not separated stays in the content, between think tags.
            if not self._separates_reasoning and is_reasoning != (choice.index in self._choices_in_think_tags):
                self._choices_in_think_tags ^= {choice.index}
                texts["content"].append("<think>" if is_reasoning else "</think>")
            match delta:
                case ReasoningDelta(text) if self._separates_reasoning:
                    texts["reasoning_content"].append(text)
                case ReasoningDelta(text) | ContentDelta(text):
                    texts["content"].append(text)
                case ToolCallStart(index, name):
                    calls[index] = {"id": self._call_id(choice, index), "type": "function", "function": {"name": name}}
                    arguments[index] = []
                case ArgumentsDelta(index, text):
                    arguments[index].append(text)

        for index, parts in arguments.items():
            call = calls.setdefault(index, {"function": {}})  # it may have started in an earlier event
            call["function"]["arguments"] = "".join(parts)
            if self.common.stream:
                call["index"] = index
        message: dict[str, Any] = {field: "".join(parts) for field, parts in texts.items()}
        if not message.get("content"):
            message["content"] = None if calls else ""
        if calls:
            message["tool_calls"] = list(calls.values())
        return message

    def _call_id(self, choice: Choice, call_index: int) -> str:
        """A tool call's id. It follows from the request, so a worker that resumes the response gives the same."""
        request = choice.prompt.request
        seed = (request.seed + len(request.prompt)) % 2**63  # a chat that keeps one seed needs other ids in each turn
        return self.model.output_format.tool_call_id(seed, choice.index_in_prompt, call_index)

    def _logprobs(self, token: SampledToken) -> dict[str, Any]:
        """A token's entry of `logprobs.content`."""
        entry = self._logprob_entry(token.id, token.logprob)
        entry["top_logprobs"] = [self._logprob_entry(token_id, logprob) for token_id, logprob in token.top_logprobs]
        return entry

    def _logprob_entry(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        token_bytes = self.tokenizer.token_bytes(token_id)
        return {"token": token_text(token_bytes), "logprob": logprob, "bytes": list(token_bytes)}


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
