"""Finds the form that a chat template wants, by rendering small sample conversations in each form."""

import functools
from dataclasses import replace
from itertools import product

from pdserve.api.templates import forms
from pdserve.api.templates.forms import OTHER_ROLE, Content, Form, Reasoning
from pdserve.api.templates.turns import Call, Conversation, Tool, Turn, json_text
from pdserve.api.tokenizer import Tokenizer
from pdserve.errors import RequestError

# A sample is shown if the prompt has these words. They are digits, which no template alters.
WORD, SECOND_WORD, ARGUMENT = "7301948265", "8412059376", "9523160487"
KEY = "sample_key"
CALL_ID = "a1b2c3d4e"  # Mistral's templates take no other length

TOOL = Tool(
    "look_up",
    "Looks a word up.",
    {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}, "required": ["word"]},
)
USER = Turn(0, "user", ("Question",))
ANSWER = Turn(0, "assistant", ("Answer",))
CALL = Turn(0, "assistant", calls=(Call(CALL_ID, TOOL.name, {KEY: ARGUMENT}, json_text({KEY: ARGUMENT})),))
RESULT = Turn(0, "tool", ("Result",), name=TOOL.name, tool_call_id=CALL_ID)

# What a prompt has when a template printed a list of parts or the arguments in a form that it did not expect.
MISPRINTS = ("'type': 'text'", '"type": "text"', f"'{KEY}':", f'\\"{KEY}\\"')
THINKING_ON = {"enable_thinking": True, "thinking": True}


@functools.lru_cache(maxsize=16)
def find_form(tokenizer: Tokenizer, *, with_tools: bool, prefer_text_arguments: bool) -> Form:
    """A model may have another template for requests with tools, so those are probed apart."""
    probe = _Probe(tokenizer, [TOOL] if with_tools else [])
    form = Form(arguments_as_text=prefer_text_arguments, null_beside_calls=prefer_text_arguments)
    # Each step's samples use only what the steps before it have settled.
    form = probe.content(form, [], USER, [])
    form = probe.content(form, [], Turn(0, "system"), [USER])
    form = probe.content(form, [USER], ANSWER, [USER])
    form = probe.content(form, [USER], Turn(0, OTHER_ROLE), [USER])
    form = probe.calls(form)
    form = probe.content(form, [USER, CALL], RESULT, [])
    form = probe.reasoning(form)
    return replace(
        form,
        text_joins_reasoning=probe.text_joins_reasoning(form),
        shows_system=probe.shows_system(form),
        shows_second_call=probe.shows_second_call(form),
        text_precedes_calls=probe.text_precedes_calls(form),
    )


class _Probe:
    def __init__(self, tokenizer: Tokenizer, tools: list[Tool]) -> None:
        self._tokenizer = tokenizer
        self._tools = tools

    def content(self, form: Form, before: list[Turn], turn: Turn, after: list[Turn]) -> Form:
        """Settles the content of `turn`'s role."""
        sample = [*before, replace(turn, parts=(WORD, SECOND_WORD)), *after]
        for content in Content:
            candidate = replace(form, content=form.content | {turn.role: content})
            prompt = self._prompt(candidate, sample)
            if WORD in prompt and SECOND_WORD in prompt:
                return candidate
        return form

    def calls(self, form: Form) -> Form:
        """Settles the arguments of a call, and the content beside it. Where several forms work, `form`'s stays."""
        preferred = (form.arguments_as_text, not form.arguments_as_text)
        for as_text, null in product(preferred, preferred):
            candidate = replace(form, arguments_as_text=as_text, null_beside_calls=null)
            prompt = self._prompt(candidate, [USER, CALL])
            if ARGUMENT in prompt and not (null and "None" in prompt):
                return candidate
        if self._prompt(form, [USER, ANSWER]):
            return replace(form, null_beside_calls=False, shows_calls=False)
        return form  # the template refuses every sample, perhaps for want of a variable that clients give it

    def reasoning(self, form: Form) -> Form:
        """Templates show reasoning in some turns only, and some only while thinking is switched on."""
        for reasoning in Reasoning:
            candidate = replace(form, reasoning=reasoning)
            answer, call = replace(ANSWER, reasoning=WORD), replace(CALL, reasoning=WORD)
            samples = [[USER, ANSWER, USER, answer], [USER, answer, USER], [USER, call, RESULT]]
            if reasoning is Reasoning.INLINE:
                # DeepSeek's templates strip it from answers, and print it beside calls only by oversight.
                samples = [[forms.inline_reasoning(turn) for turn in sample] for sample in samples[:2]]
            for sample, thinking in product(samples, (False, True)):
                if WORD in self._prompt(candidate, sample, thinking=thinking):
                    return candidate
        return form  # the template strips reasoning from every answer

    def text_joins_reasoning(self, form: Form) -> bool:
        if form.reasoning is Reasoning.INLINE:
            return False
        sample = [USER, replace(CALL, parts=(WORD,), reasoning="Reasoning"), RESULT]
        joined = replace(form, text_joins_reasoning=True)
        return not self._prompt(form, sample) and WORD in self._prompt(joined, sample)

    def shows_system(self, form: Form) -> bool:
        system = Turn(0, "system", (WORD,))
        samples = ([system, USER], [system, USER, ANSWER], [system, USER, ANSWER, USER])
        return all(WORD in self._prompt(form, sample) for sample in samples)

    def shows_second_call(self, form: Form) -> bool:
        second = Call(CALL_ID[::-1], TOOL.name, {KEY: WORD}, json_text({KEY: WORD}))
        prompt = self._prompt(form, [USER, replace(CALL, calls=(*CALL.calls, second))])
        return ARGUMENT in prompt and WORD in prompt

    def text_precedes_calls(self, form: Form) -> bool:
        beside = self._prompt(form, [USER, replace(CALL, parts=(WORD,)), RESULT])
        before = self._prompt(form, [USER, replace(ANSWER, parts=(WORD,)), CALL, RESULT, ANSWER, USER])
        return not (WORD in beside and ARGUMENT in beside) and WORD in before and ARGUMENT in before

    def _prompt(self, form: Form, turns: list[Turn], *, thinking: bool = False) -> str:
        """The sample's prompt, or "" if the template refuses or misprints it."""
        variables = THINKING_ON if thinking else {}
        sample = Conversation(turns, self._tools, variables, add_generation_prompt=turns[-1].role != "assistant")
        try:
            prompt = forms.render(self._tokenizer, form, sample)
        except RequestError:
            return ""
        return "" if any(misprint in prompt for misprint in MISPRINTS) else prompt
