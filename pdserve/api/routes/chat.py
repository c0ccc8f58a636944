"""`/v1/chat/completions`: returns a message with its reasoning and tool calls."""

from collections import defaultdict
from typing import Any

from pdserve.api.input.bodies import ChatBody
from pdserve.api.input.chat import chat_input
from pdserve.api.input.generate_input import GenerateInput
from pdserve.api.input.parsing import parse
from pdserve.api.output.assistant_turn import model_ended_turn, tool_call_id
from pdserve.api.output.choice import Choice
from pdserve.api.routes.base import pre_encoded
from pdserve.api.routes.openai import OpenAIHandler, token_text
from pdserve.parsers.deltas import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart
from pdserve.sampling.params import SampledToken


class ChatHandler(OpenAIHandler):
    """One request to `/v1/chat/completions`."""

    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def parse_body(self, raw: bytearray) -> list[GenerateInput]:
        body = parse(raw, ChatBody)
        self._accept(body)
        self._separates_reasoning = (
            self.model.output_format.separates_reasoning and body.separate_reasoning is not False
        )
        self._includes_reasoning = body.include_reasoning is not False
        self._choices_with_calls: set[int] = set()
        self._choices_in_think_tags: set[int] = set()
        return [chat_input(body, self.common, self.model, self.tokenizer)]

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
        if choice.index in self._choices_with_calls and model_ended_turn(choice, self.model):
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
                    call_id = tool_call_id(choice, delta, self.model)
                    calls[index] = {"id": call_id, "type": "function", "function": {"name": name}}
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

    def _logprobs(self, token: SampledToken) -> dict[str, Any]:
        """A token's entry of `logprobs.content`."""
        entry = self._logprob_entry(token.id, token.logprob)
        entry["top_logprobs"] = [self._logprob_entry(token_id, logprob) for token_id, logprob in token.top_logprobs]
        return entry

    def _logprob_entry(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        token_bytes = self.tokenizer.token_bytes(token_id)
        return {"token": token_text(token_bytes), "logprob": logprob, "bytes": list(token_bytes)}
