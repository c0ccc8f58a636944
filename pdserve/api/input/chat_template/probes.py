"""Finds the format that a chat template wants, by rendering small sample conversations in each format."""

import functools
from dataclasses import replace
from itertools import product

from pdserve.api.input.chat_template import formats
from pdserve.api.input.chat_template.conversation import ChatTurn, Conversation, PastToolCall, TemplateTool, json_text
from pdserve.api.input.chat_template.formats import (
    OTHER_ROLE,
    CallIds,
    ContentFormat,
    ReasoningPlacement,
    TemplateFormat,
    TemplateRules,
)
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.errors import RequestError

# A sample is shown if the prompt has these words. They are digits, which no template alters.
WORD, SECOND_WORD, ARGUMENT = "7301948265", "8412059376", "9523160487"
KEY = "sample_key"
CALL_ID = "a1b2c3d4e"  # Mistral's templates take no other length

TOOL = TemplateTool(
    "look_up",
    "Looks a word up.",
    {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}, "required": ["word"]},
)
SYSTEM = ChatTurn(0, "system", ("Instructions",))
USER = ChatTurn(0, "user", ("Question",))
ANSWER = ChatTurn(0, "assistant", ("Answer",))
CALL = ChatTurn(0, "assistant", calls=(PastToolCall(CALL_ID, TOOL.name, {KEY: ARGUMENT}, json_text({KEY: ARGUMENT})),))
RESULT = ChatTurn(0, "tool", ("Result",), name=TOOL.name, tool_call_id=CALL_ID)

# What a prompt has when a template printed a list of parts or the arguments in a format that it did not expect.
MISPRINTS = ("'type': 'text'", '"type": "text"', f"'{KEY}':", f'\\"{KEY}\\"')
THINKING_ON = {"enable_thinking": True, "thinking": True}


@functools.lru_cache(maxsize=16)
def detect_format(tokenizer: Tokenizer, *, with_tools: bool, prefer_text_arguments: bool) -> TemplateFormat:
    """Probes the chat template, once. A model may have another for requests with tools, so those are probed apart."""
    probe = _TemplateProbe(tokenizer, [TOOL] if with_tools else [])
    format = TemplateFormat(arguments_as_text=prefer_text_arguments, null_beside_calls=prefer_text_arguments)
    # Each step's samples use only what the steps before it have settled.
    format = probe.content(format, [], USER, [])
    format = probe.content(format, [], ChatTurn(0, "system"), [USER])
    format = probe.content(format, [USER], ANSWER, [USER])
    format = probe.content(format, [USER], ChatTurn(0, OTHER_ROLE), [USER])
    format = probe.calls(format)
    format = probe.content(format, [USER, CALL], RESULT, [])
    format = probe.reasoning(format)
    return replace(
        format,
        text_joins_reasoning=probe.text_joins_reasoning(format),
        shows_system=probe.shows_system(format),
        shows_second_call=probe.shows_second_call(format),
        text_precedes_calls=probe.text_precedes_calls(format),
        system_goes_last=probe.system_goes_last(format),
        question_changes_history=probe.question_changes_history(format),
        rules=probe.rules(format),
    )


class _TemplateProbe:
    """Each method renders samples, to settle one property of the format."""

    def __init__(self, tokenizer: Tokenizer, tools: list[TemplateTool]) -> None:
        self._tokenizer = tokenizer
        self._tools = tools

    def content(
        self, format: TemplateFormat, before: list[ChatTurn], turn: ChatTurn, after: list[ChatTurn]
    ) -> TemplateFormat:
        """Settles the content of `turn`'s role."""
        sample = [*before, replace(turn, parts=(WORD, SECOND_WORD)), *after]
        for content in ContentFormat:
            candidate = replace(format, content=format.content | {turn.role: content})
            prompt = self._prompt(candidate, sample)
            if WORD in prompt and SECOND_WORD in prompt:
                return candidate
        return format

    def calls(self, format: TemplateFormat) -> TemplateFormat:
        """Settles the arguments of a call, and the content beside it. Where several formats work, `format`'s stays."""
        preferred = (format.arguments_as_text, not format.arguments_as_text)
        for as_text, null in product(preferred, preferred):
            candidate = replace(format, arguments_as_text=as_text, null_beside_calls=null)
            prompt = self._prompt(candidate, [USER, CALL])
            if ARGUMENT in prompt and not (null and "None" in prompt):
                return candidate
        if self._prompt(format, [USER, ANSWER]):
            return replace(format, null_beside_calls=False, shows_calls=False)
        return format  # the template refuses every sample, perhaps for want of a variable that clients give it

    def reasoning(self, format: TemplateFormat) -> TemplateFormat:
        """Templates show reasoning in some turns only, and some only while thinking is switched on."""
        for reasoning in ReasoningPlacement:
            candidate = replace(format, reasoning=reasoning)
            answer, call = replace(ANSWER, reasoning=WORD), replace(CALL, reasoning=WORD)
            samples = [[USER, ANSWER, USER, answer], [USER, answer, USER], [USER, call, RESULT]]
            if reasoning is ReasoningPlacement.INLINE:
                # DeepSeek's templates strip it from answers, and print it beside calls only by oversight.
                samples = [[formats.inline_reasoning(turn) for turn in sample] for sample in samples[:2]]
            for sample, thinking in product(samples, (False, True)):
                if WORD in self._prompt(candidate, sample, thinking=thinking):
                    return candidate
        return format  # the template strips reasoning from every answer

    def text_joins_reasoning(self, format: TemplateFormat) -> bool:
        if format.reasoning is ReasoningPlacement.INLINE:
            return False
        sample = [USER, replace(CALL, parts=(WORD,), reasoning="Reasoning"), RESULT]
        joined = replace(format, text_joins_reasoning=True)
        return not self._prompt(format, sample) and WORD in self._prompt(joined, sample)

    def shows_system(self, format: TemplateFormat) -> bool:
        system = ChatTurn(0, "system", (WORD,))
        samples = ([system, USER], [system, USER, ANSWER], [system, USER, ANSWER, USER])
        return all(WORD in self._prompt(format, sample) for sample in samples)

    def shows_second_call(self, format: TemplateFormat) -> bool:
        second = PastToolCall(CALL_ID[::-1], TOOL.name, {KEY: WORD}, json_text({KEY: WORD}))
        prompt = self._prompt(format, [USER, replace(CALL, calls=(*CALL.calls, second))])
        return ARGUMENT in prompt and WORD in prompt

    def text_precedes_calls(self, format: TemplateFormat) -> bool:
        """The samples have an earlier step, since DeepSeek-V3's template shows text only beside its first call."""
        start = [USER, replace(CALL, calls=(PastToolCall(CALL_ID[::-1], TOOL.name, {}, "{}"),))]
        start.append(replace(RESULT, tool_call_id=CALL_ID[::-1]))
        beside = self._prompt(format, [*start, replace(CALL, parts=(WORD,)), RESULT])
        before = self._prompt(format, [*start, replace(ANSWER, parts=(WORD,)), CALL, RESULT, ANSWER, USER])
        return not (WORD in beside and ARGUMENT in beside) and WORD in before and ARGUMENT in before

    def system_goes_last(self, format: TemplateFormat) -> bool:
        system, answer = replace(SYSTEM, parts=(WORD,)), replace(ANSWER, parts=(SECOND_WORD,))
        return WORD in self._prompt(format, [system, USER, answer, USER]).partition(SECOND_WORD)[2]

    def question_changes_history(self, format: TemplateFormat) -> bool:
        step = [USER, replace(CALL, reasoning="Reasoning"), replace(RESULT, parts=(WORD,))]
        history = self._prompt(format, step, thinking=True).partition(WORD)[0]
        return not self._prompt(format, [*step, replace(USER, parts=("Another",))], thinking=True).startswith(history)

    def rules(self, format: TemplateFormat) -> TemplateRules:
        """Each sample breaks one rule. It counts only if the template takes a like sample that keeps the rule."""

        def refuses(*turns: ChatTurn) -> bool:
            return not self._prompt(format, list(turns))

        if refuses(USER, ANSWER, USER):
            return TemplateRules()
        rules = TemplateRules(
            no_system=refuses(SYSTEM, USER),
            no_later_system=refuses(USER, ANSWER, SYSTEM, USER) or refuses(SYSTEM, SYSTEM, USER),
            no_results=refuses(USER, CALL, RESULT, ANSWER, USER),
            no_empty_answer=refuses(USER, replace(ANSWER, parts=()), USER),
            needs_question=WORD not in self._prompt(format, [replace(SYSTEM, parts=(WORD,))]),
            roles_alternate=refuses(USER, USER) or refuses(USER, ANSWER, ANSWER, USER),
        )
        if rules.no_results:
            return rules
        named = self._prompt(format, [USER, CALL, replace(RESULT, name=WORD)])
        unnamed = self._prompt(format, [USER, CALL, replace(RESULT, name=None)])
        return replace(
            rules,
            one_call_a_turn=format.shows_calls and not self.shows_second_call(format),
            results_have_names=not unnamed or unnamed == named.replace(WORD, "") != named,
            call_ids=self._call_ids(format),
        )

    def _call_ids(self, format: TemplateFormat) -> CallIds:
        call = replace(CALL.calls[0], id=f"call_{WORD}", name=SECOND_WORD)
        prompt = self._prompt(format, [USER, replace(CALL, calls=(call,))])
        if not prompt and self._prompt(format, [USER, CALL]):
            return CallIds.SHORT
        return CallIds.NAMED if WORD in prompt and SECOND_WORD not in prompt else CallIds.ANY

    def _prompt(self, format: TemplateFormat, turns: list[ChatTurn], *, thinking: bool = False) -> str:
        """The sample's prompt, or "" if the template refuses or misprints it."""
        variables = THINKING_ON if thinking else {}
        sample = Conversation(turns, self._tools, variables, add_generation_prompt=turns[-1].role != "assistant")
        try:
            prompt = formats.render(self._tokenizer, format, sample)
        except RequestError:
            return ""
        return "" if any(misprint in prompt for misprint in MISPRINTS) else prompt
