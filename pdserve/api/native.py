"""`/generate`, in SGLang's shapes. By default, each streamed event repeats all that came before."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from pdserve.api.admission import Wish, answer_format
from pdserve.api.bodies import GenerateBody, NativeSampling
from pdserve.api.choice import Choice
from pdserve.api.dialect import Dialect
from pdserve.api.limits import MAX_GRAMMARS
from pdserve.api.parsing import for_each, parse, refuse_unsupported, split_prompts
from pdserve.errors import RequestError
from pdserve.grammars.formats import MAX_GRAMMAR_BYTES
from pdserve.replies.pieces import Wanted
from pdserve.sampling.params import SCORE, SamplingParams, Token

DEFAULT_TOKENS = 128

Triple = tuple[float | None, int, str | None]


class Record:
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


class Generate(Dialect):
    def read(self, raw: bytearray) -> None:
        body = parse(raw, GenerateBody)
        given = body.input_ids if body.text is None else body.text
        if given is None or (body.text is not None and body.input_ids is not None):
            raise RequestError("give exactly one of text and input_ids")
        prompts, self._batched = split_prompts(given)
        count, settings = len(prompts), body.sampling_params or NativeSampling()
        wanted = _wanted(settings) if isinstance(settings, list) else _wanted([settings])[0]
        columns = (
            for_each("sampling_params", settings, count),
            for_each("sampling_params", wanted, count),
            for_each("return_logprob", body.return_logprob or False, count),
            for_each("top_logprobs_num", body.top_logprobs_num or 0, count),
            for_each(
                "logprob_start_len", -1 if body.logprob_start_len in (None, []) else body.logprob_start_len, count
            ),
            _logprob_ids(body.token_ids_logprob or [], count),
        )
        self.wishes = [_wish(*row) for row in zip(prompts, *columns, strict=True)]
        self._with_text = body.return_text_in_logprobs
        self.repeats = not self.service.config.incremental_streaming_output
        if self.begun is not None:  # a stream keeps the format in which it began
            self.repeats = self.begun.repeats
        self._records: defaultdict[int, Record] = defaultdict(Record)

    def whole(self, choices: list[Choice]) -> Any:
        if self._batched or len(choices) > 1:
            return (self._result(choice, merged=False) for choice in choices)
        return self._result(choices[0], merged=not self.caller.ours)

    def event(self, choice: Choice, choices: list[Choice]) -> Any:
        result = self._result(choice, merged=False)
        return result | ({"index": choice.index} if self._batched or len(choices) > 1 else {})

    def repeated_bytes(self, choice: Choice) -> int:
        return self._records[choice.index].size if choice.index in self._records else 0

    def _result(self, choice: Choice, *, merged: bool) -> dict[str, Any]:
        """SGLang's routers put the prefill worker's `input_token_logprobs` before the decode worker's, but all of them
        do so only for a single, whole answer: a `merged` one. Elsewhere it is the decode worker that has them."""
        prompt, record, role = choice.prompt, self._records[choice.index], self.caller.role
        params = prompt.request.params
        record.text += choice.text
        for token in choice.news:
            record.append("ids", token.id)
        meta: dict[str, Any] = {
            "id": prompt.rid,
            "finish_reason": choice.finish,
            "prompt_tokens": len(prompt.request.prompt),
            "completion_tokens": len(choice.tokens),
            "reasoning_tokens": choice.reasoning_tokens,
            "cached_tokens": prompt.receipt.cached_tokens,
            "num_retractions": choice.preemptions,
            "dp_rank": prompt.replica,
            "weight_version": "default",
        }
        if params.top_logprobs is not None:
            if not choice.told and (merged or role != "prefill"):
                self._record(record, "input", prompt.scored(), params)
            self._record(record, "output", choice.news, params)
            kinds = ["token", *["top"] * bool(params.top_logprobs), *["token_ids"] * bool(params.logprob_ids)]
            names = [f"{side}_{kind}_logprobs" for kind in kinds for side in ("input", "output")]
            meta |= {name: record[name] for name in names}
            if merged and role == "decode" and not prompt.request.blank:
                meta["input_token_logprobs"] = []
        if choice.finish is not None:
            meta |= {"e2e_latency": max(0.0, time.time() - prompt.started), "timings": prompt.timings()}
        if choice.finish is not None or not self.repeats:
            del self._records[choice.index]
        return {"text": record.text, "output_ids": record["ids"], "meta_info": meta}

    def _record(self, record: Record, side: str, tokens: Iterable[Token], params: SamplingParams) -> None:
        for token in tokens:
            record.append(f"{side}_token_logprobs", self._triple(token.id, token.logprob))
            if params.top_logprobs:
                record.append(f"{side}_top_logprobs", self._triples(token.top_scores))
            if params.logprob_ids:
                record.append(f"{side}_token_ids_logprobs", self._triples(token.asked_scores))

    def _triples(self, scores: bytes) -> list[Triple] | None:
        """None for the first of a prompt's tokens, which has no scores."""
        if self._with_text:
            return [self._triple(*pair) for pair in SCORE.iter_unpack(scores)] or None
        return [(logprob, token, None) for token, logprob in SCORE.iter_unpack(scores)] or None

    def _triple(self, token: int, logprob: float | None) -> Triple:
        return logprob, token, self.service.tokenizer.piece(token).decode(errors="replace") if self._with_text else None


def _wanted(settings: list[NativeSampling]) -> list[Wanted]:
    """Each grammar is read once. One that comes as text is much larger once parsed, so their sum has a limit too."""
    known: dict[bytes, Wanted] = {}
    wanted = []
    for each in settings:
        refuse_unsupported(each)
        key = msgspec.json.encode([each.json_schema, each.regex, each.ebnf, each.structural_tag])
        if key not in known:
            if len(known) == MAX_GRAMMARS or (known and sum(map(len, [key, *known])) > MAX_GRAMMAR_BYTES):
                raise RequestError(f"a body has at most {MAX_GRAMMARS} grammars, of {MAX_GRAMMAR_BYTES:,} bytes in all")
            known[key] = Wanted(answer=answer_format(each))
        wanted.append(known[key])
    return wanted


def _logprob_ids(given: list[int | list[int] | None], prompts: int) -> list[list[int]]:
    """One list of ids for all the prompts, or one for each."""
    shared = [item for item in given if isinstance(item, int)]
    if len(shared) == len(given):
        return [shared] * prompts
    return for_each("token_ids_logprob", [item or [] for item in given if not isinstance(item, int)], prompts)


def _wish(
    prompt: str | list[int],
    sampling: NativeSampling,
    wanted: Wanted,
    logprobs: bool,
    top: int,
    start: int,
    ids: list[int],
) -> Wish:
    limit = sampling.max_new_tokens  # absent means the default, and null means no limit
    return Wish(
        prompt=prompt,
        sampling=sampling,
        max_tokens=None if limit is msgspec.UNSET else limit,
        default_tokens=DEFAULT_TOKENS if limit is msgspec.UNSET else None,
        min_tokens=sampling.min_new_tokens,
        seed=sampling.sampling_seed,
        top_logprobs=top if logprobs else None,
        logprob_ids=ids if logprobs else (),
        listed_from=start if logprobs and start >= 0 else None,
        wanted=wanted,
    )
