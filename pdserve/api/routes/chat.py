"""`/v1/chat/completions`."""

from collections import defaultdict
from typing import Any

from pdserve.api.input.bodies import ChatBody, ChatMessage, ReasoningOptions, ToolChoice
from pdserve.api.input.chat_template import render
from pdserve.api.input.parsing import parse, refuse_unsupported
from pdserve.api.input.validation import GenerateInput, answer_format
from pdserve.api.output.choice import Choice
from pdserve.api.routes.base import encoded
from pdserve.api.routes.openai import OpenAIHandler, spell
from pdserve.errors import RequestError
from pdserve.parsers.deltas import ArgumentsDelta, ContentDelta, OutputOptions, ReasoningDelta, ToolCallStart, ToolSpec
from pdserve.parsers.model_formats import HARMONY
from pdserve.parsers.prompt_end import PromptEnd

THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables that templates read


class ChatHandler(OpenAIHandler):
    prefix, whole_object, event_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def read(self, raw: bytearray) -> None:
        self._begin(body := parse(raw, ChatBody))
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        model, wanted = self.service.model, _wanted(body)
        variables = _template_variables(body)
        continues = bool(body.continue_final_message) and body.messages[-1].role == "assistant"
        if continues and body.add_generation_prompt:
            raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
        prompt = render.render(
            self.service.tokenizer,
            model.style,
            body.messages,
            tools=body.tools if wanted.tool_choice != "none" else None,
            variables=variables,
            add_generation_prompt=not continues and body.add_generation_prompt is not False,
            continue_final_message=continues,
        )
        self._separates = model.style.separates_reasoning and body.separate_reasoning is not False
        self._includes_reasoning = body.include_reasoning is not False
        switched_off = any(variables.get(name) is False for name in THINKING_SWITCHES)
        continued = _words(body.messages[-1]) if continues else ""
        self._calling, self._thinking = set[int](), set[int]()  # choices
        in_channels = model.style.tool_format == HARMONY  # whose headers are never text
        reads_pieces = (
            body.separate_reasoning is not False or wanted.tool_choice != "none" or not self._includes_reasoning
        )
        wish = GenerateInput(
            prompt=prompt,
            sampling=body,
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            default_max_tokens=model.defaults.max_new_tokens,
            min_tokens=body.min_tokens,
            seed=body.given_seed,
            top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
            tool_options=wanted,
            add_special_tokens=bool(body.add_special_tokens),
            chat_prompt_end=PromptEnd(
                prompt,
                continued=continued,
                thinking=self.common.require_reasoning or (False if switched_off else None),
            ),
            parse_output=in_channels or reads_pieces,
            stops_skip_reasoning=in_channels or self._separates,
        )
        self.inputs = [wish]

    def _content(self, choice: Choice) -> dict[str, Any]:
        message, stream = self._message(choice), self.common.stream
        if "tool_calls" in message:
            self._calling.add(choice.index)
        if not stream or not choice.num_sent_tokens:
            message["role"] = "assistant"
        content: dict[str, Any] = {"delta" if stream else "message": message, "logprobs": None}
        if choice.prompt.request.params.top_logprobs is not None:
            entries = (
                self._entry(token.id, token.logprob)
                | {"top_logprobs": [self._entry(*top) for top in token.top_logprobs]}
                for token in choice.unsent_tokens
            )
            content["logprobs"] = {"content": list(map(encoded, entries))}
        if (
            choice.index in self._calling
            and (choice.finish_reason or {}).get("matched") in self.service.model.eos_token_ids
        ):
            content["finish_reason"] = "tool_calls"
        return content

    def _message(self, choice: Choice) -> dict[str, Any]:
        texts: defaultdict[str, list[str]] = defaultdict(list)
        arguments: defaultdict[int, list[str]] = defaultdict(list)
        calls: defaultdict[int, dict[str, Any]] = defaultdict(lambda: {"function": {}})
        for piece in choice.pieces:
            if isinstance(piece, ReasoningDelta) and not self._includes_reasoning:
                continue
            if not self._separates and isinstance(piece, ReasoningDelta) != (choice.index in self._thinking):
                self._thinking ^= {choice.index}
                texts["content"].append("<think>" if isinstance(piece, ReasoningDelta) else "</think>")
            match piece:
                case ReasoningDelta(text) if self._separates:
                    texts["reasoning_content"].append(text)
                case ReasoningDelta(text) | ContentDelta(text):
                    texts["content"].append(text)
                case ToolCallStart(index, name):
                    identity = self.service.model.style.tool_call_id(
                        self._call_seed(choice), choice.index_in_prompt, index
                    )
                    calls[index], arguments[index] = (
                        {"id": identity, "type": "function", "function": {"name": name}},
                        [],
                    )
                case ArgumentsDelta(index, text):
                    arguments[index].append(text)
        for index, parts in arguments.items():
            calls[index]["function"]["arguments"] = "".join(parts)
            calls[index] |= {"index": index} if self.common.stream else {}
        message: dict[str, Any] = {name: "".join(parts) for name, parts in texts.items()}
        message["content"] = message.get("content") or (None if calls else "")
        return message | ({"tool_calls": list(calls.values())} if calls else {})

    def _call_seed(self, choice: Choice) -> int:
        """A conversation that keeps one seed still needs other ids in each turn."""
        return (choice.prompt.request.seed + len(choice.prompt.request.prompt)) % 2**63

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        piece = self.service.tokenizer.token_bytes(token)
        return {"token": spell(piece), "logprob": logprob, "bytes": list(piece)}


def _template_variables(body: ChatBody) -> dict[str, Any]:
    """As in SGLang and vLLM, an effort also switches reasoning on or off. `chat_template_kwargs` have the last word."""
    options = body.reasoning or ReasoningOptions()
    refuse_unsupported(options)
    effort = options.effort or options.reasoning_effort or body.reasoning_effort
    enabled = options.enable if options.enabled is None else options.enabled
    given = body.chat_template_kwargs or {}
    variables: dict[str, Any] = {}
    if effort:
        variables["reasoning_effort"] = effort
        enabled = effort != "none" if enabled is None else enabled
    if enabled is not None and given.keys().isdisjoint(THINKING_SWITCHES):
        variables |= dict.fromkeys(THINKING_SWITCHES, enabled)
    return variables | given


def _words(message: ChatMessage) -> str:
    if isinstance(message.content, list):
        return "\n".join(part.text for part in message.content if part.text)
    return message.content or ""


def _wanted(body: ChatBody) -> OutputOptions:
    functions = [tool.function for tool in body.tools or ()]
    for definition in (*(body.tools or ()), *functions):
        refuse_unsupported(definition)
    tools = {each.name: ToolSpec(each.name, each.parameters, bool(each.strict)) for each in functions}
    if len(tools) < len(functions):
        raise RequestError("two tools have the same name")
    given, parallel, names = body.tool_choice or "auto", body.parallel_tool_calls is not False, list(tools)
    if not isinstance(given, ToolChoice):
        choice = given
    elif given.type == "allowed_tools" and given.allowed_tools is not None:
        choice, names = given.allowed_tools.mode, [tool.function.name for tool in given.allowed_tools.tools]
    elif given.type == "function" and given.function is not None:
        choice, names, parallel = "required", [given.function.name], False
    else:
        raise RequestError(f"a tool_choice of the type {given.type} needs the field {given.type}")
    for name in names:
        if name not in tools:
            raise RequestError(f"tool_choice names {name}, which is not among the tools")
    if choice == "required" and not names:
        raise RequestError("tool_choice requires a call, and there are no tools")
    answer = answer_format(body, body.response_format)
    return OutputOptions(
        tuple(tools[name] for name in dict.fromkeys(names)), choice if names else "none", parallel, answer
    )
