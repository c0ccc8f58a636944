"""`/v1/chat/completions`."""

from collections import defaultdict
from typing import Any

from pdserve.api import conversation
from pdserve.api.admission import Wish, answer_format
from pdserve.api.bodies import ChatBody, Message, ReasoningOptions, ToolChoice
from pdserve.api.choice import Choice
from pdserve.api.dialect import encoded
from pdserve.api.openai import OpenAIDialect, spell
from pdserve.api.parsing import parse, refuse_unsupported
from pdserve.errors import RequestError
from pdserve.replies.dialects import HARMONY
from pdserve.replies.opening import PromptEnd
from pdserve.replies.pieces import Arguments, Call, Content, Reasoning, Tool, Wanted

THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables that templates read


class Chat(OpenAIDialect):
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
        prompt = conversation.render(
            self.service.tokenizer,
            model.style,
            body.messages,
            tools=body.tools if wanted.choice != "none" else None,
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
        reads_pieces = body.separate_reasoning is not False or wanted.choice != "none" or not self._includes_reasoning
        wish = Wish(
            prompt=prompt,
            sampling=body,
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            default_tokens=model.defaults.max_new_tokens,
            min_tokens=body.min_tokens,
            seed=body.given_seed,
            top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
            wanted=wanted,
            add_special_tokens=bool(body.add_special_tokens),
            chat=PromptEnd(
                prompt,
                continued=continued,
                thinking=self.routing.require_reasoning or (False if switched_off else None),
            ),
            in_pieces=in_channels or reads_pieces,
            stops_skip_reasoning=in_channels or self._separates,
        )
        self.wishes = [wish]

    def _content(self, choice: Choice) -> dict[str, Any]:
        message, stream = self._message(choice), self.routing.stream
        if "tool_calls" in message:
            self._calling.add(choice.index)
        if not stream or not choice.told:
            message["role"] = "assistant"
        content: dict[str, Any] = {"delta" if stream else "message": message, "logprobs": None}
        if choice.prompt.request.params.top_logprobs is not None:
            entries = (
                self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*top) for top in token.top]}
                for token in choice.news
            )
            content["logprobs"] = {"content": list(map(encoded, entries))}
        if choice.index in self._calling and (choice.finish or {}).get("matched") in self.service.model.end_of_text:
            content["finish_reason"] = "tool_calls"
        return content

    def _message(self, choice: Choice) -> dict[str, Any]:
        texts: defaultdict[str, list[str]] = defaultdict(list)
        arguments: defaultdict[int, list[str]] = defaultdict(list)
        calls: defaultdict[int, dict[str, Any]] = defaultdict(lambda: {"function": {}})
        for piece in choice.pieces:
            if isinstance(piece, Reasoning) and not self._includes_reasoning:
                continue
            if not self._separates and isinstance(piece, Reasoning) != (choice.index in self._thinking):
                self._thinking ^= {choice.index}
                texts["content"].append("<think>" if isinstance(piece, Reasoning) else "</think>")
            match piece:
                case Reasoning(text) if self._separates:
                    texts["reasoning_content"].append(text)
                case Reasoning(text) | Content(text):
                    texts["content"].append(text)
                case Call(index, name):
                    identity = self.service.model.style.call_id(self._call_seed(choice), choice.number, index)
                    calls[index], arguments[index] = (
                        {"id": identity, "type": "function", "function": {"name": name}},
                        [],
                    )
                case Arguments(index, text):
                    arguments[index].append(text)
        for index, parts in arguments.items():
            calls[index]["function"]["arguments"] = "".join(parts)
            calls[index] |= {"index": index} if self.routing.stream else {}
        message: dict[str, Any] = {name: "".join(parts) for name, parts in texts.items()}
        message["content"] = message.get("content") or (None if calls else "")
        return message | ({"tool_calls": list(calls.values())} if calls else {})

    def _call_seed(self, choice: Choice) -> int:
        """A conversation that keeps one seed still needs other ids in each turn."""
        return (choice.prompt.request.seed + len(choice.prompt.request.prompt)) % 2**63

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        piece = self.service.tokenizer.piece(token)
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


def _words(message: Message) -> str:
    if isinstance(message.content, list):
        return "\n".join(part.text for part in message.content if part.text)
    return message.content or ""


def _wanted(body: ChatBody) -> Wanted:
    functions = [tool.function for tool in body.tools or ()]
    for definition in (*(body.tools or ()), *functions):
        refuse_unsupported(definition)
    tools = {each.name: Tool(each.name, each.parameters, bool(each.strict)) for each in functions}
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
    return Wanted(tuple(tools[name] for name in dict.fromkeys(names)), choice if names else "none", parallel, answer)
