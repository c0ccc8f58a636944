"""`/generate`, in SGLang's shapes. By default, each streamed event repeats all that came before."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from pdserve.api.input.bodies import GenerateBody, GenerateSamplingFields
from pdserve.api.input.limits import MAX_GRAMMARS
from pdserve.api.input.parsing import parse, per_prompt, refuse_unsupported, split_prompts
from pdserve.api.input.validation import GenerateInput, answer_format
from pdserve.api.output.choice import Choice
from pdserve.api.routes.base import RouteHandler
from pdserve.errors import RequestError
from pdserve.grammars.frontend.formats import MAX_GRAMMAR_BYTES
from pdserve.parsers.deltas import OutputOptions
from pdserve.sampling.params import PACKED_LOGPROB, SampledToken, SamplingParams

DEFAULT_TOKENS = 128

Triple = tuple[float | None, int, str | None]


class CumulativeOutput:
    """What a choice's events repeat. Its lists are kept as JSON, so that repeating them is a copy."""

    def __init__(self) -> None:
        self.text = ""
        self._lists: defaultdict[str, bytearray] = defaultdict(bytearray)

    def append(self, name: str, item: object) -> None:
        self._lists[name] += b"," + msgspec.json.encode(item)

    @property
    def size(self) -> int:
        return len(self.text) + sum(map(len, self._lists.values()))

    def __getitem__(self, name: str) -> msgspec.Raw:
        return msgspec.Raw(b"".join([b"[", memoryview(self._lists[name])[1:], b"]"]))


class GenerateHandler(RouteHandler):
    def read(self, raw: bytearray) -> None:
        body = parse(raw, GenerateBody)
        given = body.input_ids if body.text is None else body.text
        if given is None or (body.text is not None and body.input_ids is not None):
            raise RequestError("give exactly one of text and input_ids")
        prompts, self._batched = split_prompts(given)
        count, settings = len(prompts), body.sampling_params or GenerateSamplingFields()
        wanted = _wanted(settings) if isinstance(settings, list) else _wanted([settings])[0]
        columns = (
            per_prompt("sampling_params", settings, count),
            per_prompt("sampling_params", wanted, count),
            per_prompt("return_logprob", body.return_logprob or False, count),
            per_prompt("top_logprobs_num", body.top_logprobs_num or 0, count),
            per_prompt(
                "logprob_start_len", -1 if body.logprob_start_len in (None, []) else body.logprob_start_len, count
            ),
            _logprob_ids(body.token_ids_logprob or [], count),
        )
        self.inputs = [_wish(*row) for row in zip(prompts, *columns, strict=True)]
        self._with_text = body.return_text_in_logprobs
        self.is_cumulative = not self.service.config.incremental_streaming_output
        if self.begun is not None:  # a stream keeps the format in which it began
            self.is_cumulative = self.begun.repeats
        self._records: defaultdict[int, CumulativeOutput] = defaultdict(CumulativeOutput)

    def full_response(self, choices: list[Choice]) -> Any:
        if self._batched or len(choices) > 1:
            return (self._result(choice, merged=False) for choice in choices)
        return self._result(choices[0], merged=not self.headers.is_our_balancer)

    def stream_event(self, choice: Choice, choices: list[Choice]) -> Any:
        result = self._result(choice, merged=False)
        return result | ({"index": choice.index} if self._batched or len(choices) > 1 else {})

    def repeated_bytes(self, choice: Choice) -> int:
        return self._records[choice.index].size if choice.index in self._records else 0

    def _result(self, choice: Choice, *, merged: bool) -> dict[str, Any]:
        """SGLang's routers put the prefill worker's `input_token_logprobs` before the decode worker's, but all of them
        do so only for a single, whole answer: a `merged` one. Elsewhere it is the decode worker that has them."""
        prompt, record, role = choice.prompt, self._records[choice.index], self.headers.role
        params = prompt.request.params
        record.text += choice.text
        for token in choice.unsent_tokens:
            record.append("ids", token.id)
        meta: dict[str, Any] = {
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
        if params.top_logprobs is not None:
            if not choice.num_sent_tokens and (merged or role != "prefill"):
                self._record(record, "input", prompt.prompt_logprobs(), params)
            self._record(record, "output", choice.unsent_tokens, params)
            kinds = ["token", *["top"] * bool(params.top_logprobs), *["token_ids"] * bool(params.logprob_ids)]
            names = [f"{side}_{kind}_logprobs" for kind in kinds for side in ("input", "output")]
            meta |= {name: record[name] for name in names}
            if merged and role == "decode" and not prompt.request.fake_transfer:
                meta["input_token_logprobs"] = []
        if choice.finish_reason is not None:
            meta |= {"e2e_latency": max(0.0, time.time() - prompt.arrival_time), "timings": prompt.timings()}
        if choice.finish_reason is not None or not self.is_cumulative:
            del self._records[choice.index]
        return {"text": record.text, "output_ids": record["ids"], "meta_info": meta}

    def _record(
        self, record: CumulativeOutput, side: str, tokens: Iterable[SampledToken], params: SamplingParams
    ) -> None:
        for token in tokens:
            record.append(f"{side}_token_logprobs", self._triple(token.id, token.logprob))
            if params.top_logprobs:
                record.append(f"{side}_top_logprobs", self._triples(token.packed_top_logprobs))
            if params.logprob_ids:
                record.append(f"{side}_token_ids_logprobs", self._triples(token.packed_requested_logprobs))

    def _triples(self, scores: bytes) -> list[Triple] | None:
        """None for the first of a prompt's tokens, which has no scores."""
        if self._with_text:
            return [self._triple(*pair) for pair in PACKED_LOGPROB.iter_unpack(scores)] or None
        return [(logprob, token, None) for token, logprob in PACKED_LOGPROB.iter_unpack(scores)] or None

    def _triple(self, token: int, logprob: float | None) -> Triple:
        return (
            logprob,
            token,
            self.service.tokenizer.token_bytes(token).decode(errors="replace") if self._with_text else None,
        )


def _wanted(settings: list[GenerateSamplingFields]) -> list[OutputOptions]:
    """Each grammar is read once. One that comes as text is much larger once parsed, so their sum has a limit too."""
    known: dict[bytes, OutputOptions] = {}
    wanted = []
    for each in settings:
        refuse_unsupported(each)
        key = msgspec.json.encode([each.json_schema, each.regex, each.ebnf, each.structural_tag])
        if key not in known:
            if len(known) == MAX_GRAMMARS or (known and sum(map(len, [key, *known])) > MAX_GRAMMAR_BYTES):
                raise RequestError(f"a body has at most {MAX_GRAMMARS} grammars, of {MAX_GRAMMAR_BYTES:,} bytes in all")
            known[key] = OutputOptions(response_format=answer_format(each))
        wanted.append(known[key])
    return wanted


def _logprob_ids(given: list[int | list[int] | None], prompts: int) -> list[list[int]]:
    """One list of ids for all the prompts, or one for each."""
    shared = [item for item in given if isinstance(item, int)]
    if len(shared) == len(given):
        return [shared] * prompts
    return per_prompt("token_ids_logprob", [item or [] for item in given if not isinstance(item, int)], prompts)


def _wish(
    prompt: str | list[int],
    sampling: GenerateSamplingFields,
    wanted: OutputOptions,
    logprobs: bool,
    top: int,
    start: int,
    ids: list[int],
) -> GenerateInput:
    limit = sampling.max_new_tokens  # absent means the default, and null means no limit
    return GenerateInput(
        prompt=prompt,
        sampling=sampling,
        max_tokens=None if limit is msgspec.UNSET else limit,
        default_max_tokens=DEFAULT_TOKENS if limit is msgspec.UNSET else None,
        min_tokens=sampling.min_new_tokens,
        seed=sampling.sampling_seed,
        top_logprobs=top if logprobs else None,
        logprob_ids=ids if logprobs else (),
        prompt_logprobs_start=start if logprobs and start >= 0 else None,
        tool_options=wanted,
    )
