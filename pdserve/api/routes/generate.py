"""`/generate`: SGLang's native route. By default, each streamed event repeats all that came before."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from pdserve.api.input.bodies import GenerateBody, GenerateSamplingFields
from pdserve.api.input.generate_input import GenerateInput, requested_grammar
from pdserve.api.input.limits import MAX_GRAMMARS
from pdserve.api.input.parsing import parse, per_prompt, refuse_unsupported, split_prompts
from pdserve.api.output.choice import Choice
from pdserve.api.routes.base import RouteHandler
from pdserve.errors import RequestError
from pdserve.grammars.frontend.formats import MAX_GRAMMAR_BYTES
from pdserve.parsers.options import OutputOptions
from pdserve.sampling.params import PACKED_LOGPROB, SampledToken, SamplingParams

DEFAULT_MAX_TOKENS = 128

LogprobTriple = tuple[float | None, int, str | None]
"""How SGLang lists a logprob: with its token's id, and its text if that was asked for."""


class CumulativeOutput:
    """The text and lists that a choice's events repeat. Lists are kept as JSON, so that repeating them is a copy."""

    def __init__(self) -> None:
        self.text = ""
        self._lists: defaultdict[str, bytearray] = defaultdict(bytearray)  # each item has a comma before it

    @property
    def num_bytes(self) -> int:
        return len(self.text) + sum(map(len, self._lists.values()))

    def append(self, list_name: str, item: object) -> None:
        self._lists[list_name] += b"," + msgspec.json.encode(item)

    def as_json(self, list_name: str) -> msgspec.Raw:
        return msgspec.Raw(b"".join([b"[", memoryview(self._lists[list_name])[1:], b"]"]))


class GenerateHandler(RouteHandler):
    """One request to `/generate`."""

    def parse_body(self, raw: bytearray) -> list[GenerateInput]:
        body = parse(raw, GenerateBody)
        given = body.input_ids if body.text is None else body.text
        if given is None or (body.text is not None and body.input_ids is not None):
            raise RequestError("give exactly one of text and input_ids")
        prompts, self._is_batch = split_prompts(given)
        self._logprobs_have_text = bool(body.return_text_in_logprobs)
        self._outputs: defaultdict[int, CumulativeOutput] = defaultdict(CumulativeOutput)  # by choice
        if self.resumed is None or self.resumed.is_cumulative is None:
            self.is_cumulative = not self.config.incremental_streaming_output
        else:
            self.is_cumulative = self.resumed.is_cumulative  # a stream keeps the format in which it began
        return _inputs(body, prompts)

    def full_response(self, choices: list[Choice]) -> Any:
        if self._is_batch or len(choices) > 1:
            return (self._result(choice, router_merges=False) for choice in choices)
        return self._result(choices[0], router_merges=not self.headers.is_our_balancer)

    def stream_events(self, choice: Choice, choices: list[Choice]) -> list[Any]:
        result = self._result(choice, router_merges=False)
        if self._is_batch or len(choices) > 1:
            result["index"] = choice.index
        return [result]

    def repeated_bytes(self, choice: Choice) -> int:
        return self._outputs[choice.index].num_bytes if choice.index in self._outputs else 0

    def _result(self, choice: Choice, *, router_merges: bool) -> dict[str, Any]:
        """One choice's `text`, `output_ids` and `meta_info`."""
        prompt = choice.prompt
        output = self._outputs[choice.index]
        output.text += choice.unsent_text
        for token in choice.unsent_tokens:
            output.append("output_ids", token.id)
        meta_info: dict[str, Any] = {
            "id": prompt.rid,
            "finish_reason": choice.finish_reason,
            "prompt_tokens": len(prompt.request.prompt),
            "completion_tokens": len(choice.tokens),
            "reasoning_tokens": choice.num_reasoning_tokens,
            "cached_tokens": prompt.prefill_stats.cached_tokens,
            "num_retractions": choice.num_preemptions,
            "dp_rank": prompt.replica,
            "weight_version": "default",
        }
        if prompt.request.params.top_logprobs is not None:
            meta_info |= self._logprob_fields(choice, output, router_merges=router_merges)
        if choice.finish_reason is not None:
            meta_info["e2e_latency"] = max(0.0, time.time() - prompt.arrival_time)
            meta_info["timings"] = prompt.timings()
            meta_info |= self._speculation_fields([choice])
        if choice.finish_reason is not None or not self.is_cumulative:
            del self._outputs[choice.index]
        return {"text": output.text, "output_ids": output.as_json("output_ids"), "meta_info": meta_info}

    def _logprob_fields(self, choice: Choice, output: CumulativeOutput, *, router_merges: bool) -> dict[str, Any]:
        """The lists of logprobs in `meta_info`, for the prompt ("input") and for the generated tokens ("output").

        SGLang's routers put the prefill worker's `input_token_logprobs` before the decode worker's, but all of them do
        so only for a single, whole response. There, `router_merges`, and the prefill worker lists them. Elsewhere the
        decode worker does.
        """
        request = choice.prompt.request
        params = request.params
        role = self.headers.role_in_request
        if not choice.num_sent_tokens and (router_merges or role != "prefill"):
            self._append_logprobs(output, "input", choice.prompt.prompt_logprobs(), params)
        self._append_logprobs(output, "output", choice.unsent_tokens, params)

        names = ["input_token_logprobs", "output_token_logprobs"]
        if params.top_logprobs:
            names += ["input_top_logprobs", "output_top_logprobs"]
        if params.logprob_ids:
            names += ["input_token_ids_logprobs", "output_token_ids_logprobs"]
        fields: dict[str, Any] = {name: output.as_json(name) for name in names}
        if router_merges and role == "decode" and not request.fake_transfer:
            fields["input_token_logprobs"] = []
        return fields

    def _append_logprobs(
        self, output: CumulativeOutput, side: str, tokens: Iterable[SampledToken], params: SamplingParams
    ) -> None:
        for token in tokens:
            output.append(f"{side}_token_logprobs", self._triple(token.id, token.logprob))
            if params.top_logprobs:
                output.append(f"{side}_top_logprobs", self._triples(token.packed_top_logprobs))
            if params.logprob_ids:
                output.append(f"{side}_token_ids_logprobs", self._triples(token.packed_requested_logprobs))

    def _triples(self, packed: bytes) -> list[LogprobTriple] | None:
        """Unpacks logprobs. It gives None for the first listed token of a prompt, which has none."""
        pairs = PACKED_LOGPROB.iter_unpack(packed)
        if self._logprobs_have_text:
            return [self._triple(token_id, logprob) for token_id, logprob in pairs] or None
        return [(logprob, token_id, None) for token_id, logprob in pairs] or None

    def _triple(self, token_id: int, logprob: float | None) -> LogprobTriple:
        text = self.tokenizer.token_bytes(token_id).decode(errors="replace") if self._logprobs_have_text else None
        return logprob, token_id, text


def _inputs(body: GenerateBody, prompts: list[str | list[int]]) -> list[GenerateInput]:
    """An input for each prompt. Each other field of the body is one value for all the prompts, or a list."""
    count = len(prompts)
    given_sampling = body.sampling_params or GenerateSamplingFields()
    if isinstance(given_sampling, list):
        options = _output_options(given_sampling)
    else:
        options = _output_options([given_sampling]) * count
    given_start = -1 if body.logprob_start_len in (None, []) else body.logprob_start_len
    samplings: list[GenerateSamplingFields] = per_prompt("sampling_params", given_sampling, count)
    wants_logprobs: list[bool] = per_prompt("return_logprob", body.return_logprob or False, count)
    top_logprobs: list[int] = per_prompt("top_logprobs_num", body.top_logprobs_num or 0, count)
    starts: list[int] = per_prompt("logprob_start_len", given_start, count)
    logprob_ids = _logprob_ids(body.token_ids_logprob or [], count)

    inputs = []
    for index, sampling in enumerate(samplings):
        max_tokens = sampling.max_new_tokens  # absent means the default, and null means no limit
        has_logprobs = wants_logprobs[index]
        input = GenerateInput(
            prompt=prompts[index],
            sampling=sampling,
            max_tokens=None if max_tokens is msgspec.UNSET else max_tokens,
            default_max_tokens=DEFAULT_MAX_TOKENS if max_tokens is msgspec.UNSET else None,
            min_tokens=sampling.min_new_tokens,
            seed=sampling.sampling_seed,
            top_logprobs=top_logprobs[index] if has_logprobs else None,
            logprob_ids=logprob_ids[index] if has_logprobs else (),
            prompt_logprobs_start=starts[index] if has_logprobs and starts[index] >= 0 else None,
            output_options=options[index],
        )
        inputs.append(input)
    return inputs


def _output_options(samplings: list[GenerateSamplingFields]) -> list[OutputOptions]:
    """The structured output that each of these asks for. Equal grammars are read once.

    One that comes as text is much larger once parsed, so their total size has a limit too.
    """
    by_grammar: dict[bytes, OutputOptions] = {}
    options = []
    for sampling in samplings:
        refuse_unsupported(sampling)
        key = msgspec.json.encode([sampling.json_schema, sampling.regex, sampling.ebnf, sampling.structural_tag])
        if key not in by_grammar:
            total_bytes = len(key) + sum(map(len, by_grammar))
            if len(by_grammar) == MAX_GRAMMARS or (by_grammar and total_bytes > MAX_GRAMMAR_BYTES):
                raise RequestError(f"a body has at most {MAX_GRAMMARS} grammars, of {MAX_GRAMMAR_BYTES:,} bytes in all")
            by_grammar[key] = OutputOptions(response_format=requested_grammar(sampling))
        options.append(by_grammar[key])
    return options


def _logprob_ids(given: list[int | list[int] | None], num_prompts: int) -> list[list[int]]:
    """Each prompt's `token_ids_logprob`, which is one list of ids for all the prompts, or a list of such lists."""
    shared = [item for item in given if isinstance(item, int)]
    if len(shared) == len(given):
        return [shared] * num_prompts
    return per_prompt("token_ids_logprob", [item or [] for item in given if not isinstance(item, int)], num_prompts)
