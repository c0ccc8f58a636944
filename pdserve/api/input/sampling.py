"""Validates a request's sampling parameters, and splits them into the engine's and the detokenizer's.

`make_sampling_params` builds what the engine's sampler applies to logits. `make_text_rules` builds what this process
applies to text, such as stop strings.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import regex

from pdserve.api.input.bodies import StopStrings
from pdserve.api.input.generate_input import GenerateInput
from pdserve.api.input.limits import MAX_LOGPROB_IDS, MAX_STOP_REGEX_SECONDS, MAX_STOP_REGEX_SIZE
from pdserve.config import Role
from pdserve.errors import RequestError, one_line
from pdserve.grammars.frontend.regex_syntax import expanded_size
from pdserve.ipc.messages import EngineInfo
from pdserve.parsers.output_format import OutputPlan
from pdserve.sampling.params import SamplingParams
from router.protocol.errors import never_fits

GREEDY_BELOW = 1e-6  # a temperature
# Verbose mode and POSIX classes: the `regex` library reads them otherwise than `expanded_size` does.
UNMEASURABLE_SYNTAX = re.compile(r"\(\?[a-zA-Z]*x|\[:[^\]]+:\]")

StopPatterns = dict[str, regex.Pattern[str]]
"""Compiled `stop_regex` patterns, by their source."""


def make_sampling_params(
    input: GenerateInput, prompt_length: int, engine_info: EngineInfo, role: Role, eos_token_ids: set[int]
) -> SamplingParams:
    """The engine's sampling parameters for one prompt, with a default in place of each null."""
    fields = input.sampling
    temperature = 1.0 if fields.temperature is None else fields.temperature
    is_greedy = temperature < GREEDY_BELOW or fields.top_k == 1 or fields.top_p == 0
    stop_token_ids = {*(fields.stop_token_ids or ()), *eos_token_ids}

    max_new_tokens = _max_new_tokens(input, prompt_length, engine_info, role)
    prompt_logprobs_from = None if input.prompt_logprobs_start is None else input.prompt_logprobs_start + 1
    if prompt_logprobs_from is not None and prompt_logprobs_from < prompt_length:
        max_new_tokens = max(1, max_new_tokens)  # the prompt's logprobs come with a first token
    if role == "prefill":
        max_new_tokens = min(1, max_new_tokens)

    return SamplingParams(
        max_new_tokens=max_new_tokens,
        min_new_tokens=input.min_tokens or 0,
        num_choices=fields.n or 1,
        temperature=0.0 if is_greedy else temperature,
        top_k=max(0, fields.top_k or 0),
        top_p=fields.top_p or 1.0,
        min_p=fields.min_p or 0.0,
        frequency_penalty=fields.frequency_penalty or 0.0,
        presence_penalty=fields.presence_penalty or 0.0,
        repetition_penalty=fields.repetition_penalty or 1.0,
        logit_bias=tuple(sorted((fields.logit_bias or {}).items())),
        stop_token_ids=tuple(sorted(token for token in stop_token_ids if 0 <= token < engine_info.vocab_size)),
        top_logprobs=None if input.top_logprobs is None else min(input.top_logprobs, engine_info.vocab_size),
        logprob_ids=tuple(input.logprob_ids),
        prompt_logprobs_from=prompt_logprobs_from,
    )


def check_token_ids(input: GenerateInput, prompt: list[int], vocab_size: int) -> None:
    """Refuses an empty prompt, and any token id or position that the engine would index out of bounds."""
    if not prompt:
        raise RequestError("the prompt is empty")
    id_lists = {
        "the prompt": prompt,
        "stop_token_ids": input.sampling.stop_token_ids,
        "logit_bias": input.sampling.logit_bias,
        "token_ids_logprob": input.logprob_ids,
    }
    for name, ids in id_lists.items():
        if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(f"token id {wrong} in {name} is outside the vocabulary of {vocab_size} tokens")
    if len(input.logprob_ids) > MAX_LOGPROB_IDS:
        raise RequestError(f"token_ids_logprob must not have more than {MAX_LOGPROB_IDS} ids")
    start = input.prompt_logprobs_start
    if start is not None and start > len(prompt):
        raise RequestError(f"logprob_start_len is {start}, and the prompt has only {len(prompt)} tokens")


def _max_new_tokens(input: GenerateInput, prompt_length: int, engine_info: EngineInfo, role: Role) -> int:
    """The output length. One that can never fit is refused, but one that the client left open is cut to fit."""
    min_tokens = input.min_tokens or 0
    required = max(1, min_tokens) if input.max_tokens is None else input.max_tokens
    if min_tokens > required:
        raise RequestError(f"the minimum of {min_tokens} new tokens is above the maximum of {required}")

    generated_here = min(1, required) if role == "prefill" else required
    for limit, name in ((engine_info.context_length, "context length"), (engine_info.max_request_tokens, "pool")):
        if prompt_length + generated_here > limit:
            cause = "the prompt is too long" if prompt_length >= limit else "max_tokens or max_new_tokens is too large"
            raise RequestError(f"{cause}: {never_fits(prompt_length, required, role, name, limit)}")
    if input.max_tokens is not None:
        return required
    available = min(engine_info.context_length, engine_info.max_request_tokens) - prompt_length
    return max(required, min(input.default_max_tokens or available, available))


@dataclass(frozen=True)
class TextRules:
    """How a choice's tokens become its text: where it stops, and which special tokens it shows."""

    stop: tuple[str, ...] = ()
    patterns: tuple[regex.Pattern[str], ...] = ()  # of `stop_regex`
    keep_stop: bool = False  # the stop string or stop token is part of the text
    skip_special: bool = True
    under_grammar: bool = False  # the client's, so any special token before the end is one that it spelled out
    markers: tuple[str, ...] = ()  # of reasoning and tool calls. The special tokens in them are never skipped.
    continues_prompt: bool = True  # otherwise the text is decoded by itself, as a chat message is


def make_text_rules(input: GenerateInput, plan: OutputPlan, patterns: StopPatterns) -> TextRules:
    """The detokenizer's settings for one prompt."""
    fields = input.sampling
    chat = input.chat_prompt_end
    # Under a grammar, the text is all that the grammar saw, with any first space and special tokens.
    return TextRules(
        stop=_as_tuple(fields.stop) + input.template_stops,
        patterns=tuple(patterns[source] for source in _as_tuple(fields.stop_regex)),
        keep_stop=bool(fields.no_stop_trim or fields.include_stop_str_in_output),
        skip_special=fields.skip_special_tokens is not False,
        under_grammar=input.output_options.response_format is not None,
        markers=() if chat is None else plan.markers,
        continues_prompt=chat is None or bool(chat.continued) or input.output_options.keeps_whitespace,
    )


def stop_regex_sources(inputs: list[GenerateInput]) -> Iterator[str]:
    for input in inputs:
        yield from _as_tuple(input.sampling.stop_regex)


def compile_stop_patterns(sources: Iterable[str]) -> StopPatterns:
    """Compiles all the `stop_regex` of one body. Each is measured first, since compiling writes its repeats out."""
    patterns: StopPatterns = {}
    total_size = 0
    for source in dict.fromkeys(sources):
        try:
            if UNMEASURABLE_SYNTAX.search(source):
                raise re.error("verbose mode and POSIX classes are not supported")
            total_size += len(source) + expanded_size(source)
            if total_size > MAX_STOP_REGEX_SIZE:
                raise RequestError(
                    f"with its repeats written out, a body's stop_regex is over {MAX_STOP_REGEX_SIZE} characters"
                )
            patterns[source] = _compile(source)
            if patterns[source].match("", timeout=MAX_STOP_REGEX_SECONDS):
                raise RequestError(f"the stop_regex {source!r} matches the empty text")
        except (re.error, regex.error, ValueError, OverflowError, RecursionError, MemoryError, TimeoutError) as error:
            raise RequestError(f"the stop_regex {source!r} is invalid: {one_line(error)}") from error
    return patterns


@lru_cache(32)
def _compile(source: str) -> regex.Pattern[str]:
    return regex.compile(source, cache_pattern=False)


def _as_tuple(stops: StopStrings | None) -> tuple[str, ...]:
    """The non-empty strings of a field that may be one string, a list or null."""
    if isinstance(stops, str):
        stops = [stops]
    return tuple(filter(None, stops or ()))
