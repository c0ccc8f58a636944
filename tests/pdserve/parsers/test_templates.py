"""Reasoning comes apart under any chat template that has it. PDSERVE_TEST_TEMPLATES names a folder of further ones."""

import os
import re
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from pdserve.parsers.model_formats import HARMONY, REASONING_FORMATS
from pdserve.parsers.options import OutputOptions
from pdserve.parsers.output_format import OutputFormat
from pdserve.parsers.prompt_end import PromptEnd
from tests.support.parsers import ParsedOutput, read

TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
TEMPLATES = {"no reasoning": TURNS} | {
    name: TURNS + f"{{% if enable_thinking %}}{thinking.begin}\n{{% endif %}}"
    for name, thinking in REASONING_FORMATS.items()
    if name in ("qwen3", "mistral", "apertus", "apriel", "cohere", "gemma4", "kimi", "seed_oss")
}
if folder := os.environ.get("PDSERVE_TEST_TEMPLATES"):
    TEMPLATES |= {path.stem: path.read_text(encoding="utf-8") for path in sorted(Path(folder).glob("*.jinja"))}
SIGNS_OF_REASONING = re.compile(r"(?i)[<\[◁][^\s<>]*(think|thought|inner_prefix)[^\s<>]*[>\]▷]|reasoning steps|channel")
MENTIONS = "Split at </think> or [/THINK], after <think> and before </tool_call> <think>"


def render(template, words, switch):
    switches = {} if switch is None else {"enable_thinking": switch, "thinking": switch}
    variables = {"add_generation_prompt": True, "bos_token": "", "eos_token": "", "tools": [], **switches}
    variables |= {"functions": "", "datetime": ""}
    return render_jinja_template([[{"role": "user", "content": words}]], chat_template=template, **variables)[0][0]


@pytest.mark.parametrize("name", TEMPLATES)
def test_reasoning_is_found_and_markers_in_a_users_words_or_an_answer_are_text(name):
    template = TEMPLATES[name]
    output_format = OutputFormat("auto", "auto", template)
    assert (output_format.reasoning_format is not None) == bool(SIGNS_OF_REASONING.search(template))
    for switch in None, True, False:
        prompt = render(template, MENTIONS, switch)
        plan = output_format.plan(PromptEnd(prompt), OutputOptions())
        if output_format.reasoning_format is None:
            lead = ""
        elif output_format.reasoning_format == HARMONY:
            lead = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"
        else:
            thinking, generation_prompt = (
                REASONING_FORMATS[output_format.reasoning_format],
                render(template, "@", switch).split("@")[-1],
            )
            lead = "" if thinking.begin in generation_prompt else thinking.begin
            lead = "" if thinking.end in generation_prompt else f"{lead}\nHm.\n{thinking.end}\n"
        assert read(plan, lead + MENTIONS) == ParsedOutput("Hm." if lead else "", MENTIONS), switch


def test_none_leaves_reasoning_in_the_content():
    plan = OutputFormat("auto", "none", TEMPLATES["qwen3"]).plan(PromptEnd("<think>"), OutputOptions())
    assert read(plan, "Hm.</think>Paris") == ParsedOutput(content="Hm.</think>Paris")
