"""`/generate`, in SGLang's shapes. Each streamed event repeats all that came before."""

import time
import uuid
from typing import Any

from pdserve.api.admission import Wish
from pdserve.api.bodies import GenerateBody, NativeSampling, parse, refuse, split_prompts
from pdserve.api.exchange import Dialect
from pdserve.api.service import Choice, Service
from pdserve.errors import RequestError

Triple = tuple[float | None, int, str | None]


class Generate(Dialect):
    def __init__(self, service: Service, raw: bytes) -> None:
        body = self._body = parse(raw, GenerateBody)
        refuse(
            token_ids_logprob=body.token_ids_logprob,
            return_hidden_states=body.return_hidden_states,
            input_embeds=body.input_embeds,
            image_data=body.image_data,
            lora_path=body.lora_path,
            custom_logit_processor=body.custom_logit_processor,
        )
        if body.return_logprob and body.logprob_start_len is not None and body.logprob_start_len >= 0:
            raise RequestError("prompt logprobs (logprob_start_len) are not supported")
        given = body.input_ids if body.text is None else body.text
        if given is None or (body.text is not None and body.input_ids is not None):
            raise RequestError("give exactly one of text and input_ids")
        prompts, self._batched = split_prompts(given)
        settings = body.sampling_params or NativeSampling()
        settings = settings if isinstance(settings, list) else [settings] * len(prompts)
        self._ids = body.rid if isinstance(body.rid, list) else [body.rid or uuid.uuid4().hex for _ in prompts]
        if not len(prompts) == len(settings) == len(self._ids):
            raise RequestError("a list of sampling_params or of rid needs one entry for each prompt")
        top = (body.top_logprobs_num or 0) if body.return_logprob else None
        self.stream = bool(body.stream)
        self.wishes = [_wish(prompt, sampling, top) for prompt, sampling in zip(prompts, settings, strict=True)]
        self._tokenizer = service.tokenizer
        self._logprobs: dict[int, tuple[list[Triple], list[list[Triple]]]] = {}

    def whole(self, choices: list[Choice]) -> Any:
        results = [self._result(choice) for choice in choices]
        return results if self._batched or len(choices) > 1 else results[0]

    def event(self, choice: Choice, choices: list[Choice]) -> Any:
        return self._result(choice) | ({"index": choice.index} if self._batched or len(choices) > 1 else {})

    def _result(self, choice: Choice) -> dict[str, Any]:
        meta: dict[str, Any] = {
            "id": self._ids[choice.prompt_index],
            "finish_reason": choice.finish,
            "prompt_tokens": len(choice.request.prompt),
            "completion_tokens": len(choice.tokens),
            "cached_tokens": choice.receipt.cached_tokens,
            "weight_version": "default",
        }
        if self._body.return_logprob:
            chosen, top = self._logprobs.setdefault(choice.index, ([], []))
            for token in choice.tokens[len(chosen) :]:
                chosen.append(self._triple(token.id, token.logprob))
                top.append([self._triple(*other) for other in token.top])
            meta |= {"input_token_logprobs": [], "output_token_logprobs": chosen}
            if self._body.top_logprobs_num:
                meta |= {"input_top_logprobs": [], "output_top_logprobs": top}
        if choice.finish is not None:
            meta |= {"e2e_latency": time.monotonic() - choice.started, "timings": choice.timings()}
        return {"text": choice.text, "output_ids": [token.id for token in choice.tokens], "meta_info": meta}

    def _triple(self, token: int, logprob: float | None) -> Triple:
        text = self._tokenizer.decode([token], skip_special=False) if self._body.return_text_in_logprobs else None
        return logprob, token, text


def _wish(prompt: str | list[int], sampling: NativeSampling, top_logprobs: int | None) -> Wish:
    if sampling.max_tokens is not None or sampling.seed is not None:
        raise RequestError("in sampling_params, max_tokens is spelled max_new_tokens, and seed is sampling_seed")
    limit = sampling.max_new_tokens  # absent means 128 and null means no limit
    chosen, default = (limit, None) if limit is None or isinstance(limit, int) else (None, 128)
    return Wish(prompt, sampling, chosen, default, sampling.min_new_tokens, sampling.sampling_seed, top_logprobs)
