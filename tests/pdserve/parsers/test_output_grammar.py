"""Whatever a plan's grammar allows, its parser makes into what the request asked for."""

import asyncio
import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest

from pdserve.grammars.backends import open_backend
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend import formats
from pdserve.grammars.sandbox.compiler import GrammarCompiler
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.parsers.model_formats import deepseek_marker
from pdserve.parsers.options import OutputOptions, ToolSpec
from pdserve.parsers.output_format import OutputFormat
from pdserve.parsers.prompt_end import PromptEnd
from tests.support import markers
from tests.support.models import END
from tests.support.needs import cases
from tests.support.parsers import ParsedOutput, read


def holding(item):
    """Schemas of this kind all use one name in $defs."""
    properties = {"a": {"$ref": "#/$defs/item"}}
    return {"properties": properties, "required": ["a"], "additionalProperties": False, "$defs": {"item": item}}


TOOLS = (
    ToolSpec("get", holding({"type": "string"}), strict=True),
    ToolSpec("get_time", holding({"type": "array", "items": {"type": "boolean"}}), strict=False),
    ToolSpec("ping", None, strict=True),
)
ANSWER = {"type": "object"} | holding({"enum": ["<think>", "<tool_call>", "<|end|>", 7]})
WALKS = 4  # of each grammar
PATTERN = "[ \n]?[a-z]{2} "
OPTIONS = [
    OutputOptions(TOOLS, "required"),
    OutputOptions(TOOLS[1:2], "required", parallel_tool_calls=False),
    OutputOptions(TOOLS, "auto"),
    OutputOptions(TOOLS, "auto", parallel_tool_calls=False),
    OutputOptions(TOOLS, "auto", response_format=formats.json_schema(ANSWER)),
    OutputOptions(TOOLS, "auto", response_format=formats.regex(PATTERN)),
    OutputOptions(response_format=formats.json_schema(ANSWER)),
    OutputOptions(response_format=formats.regex(PATTERN)),
]
OUTPUT_FORMATS = {
    "hermes": OutputFormat("hermes", "qwen3", None),
    "llama3": OutputFormat("llama3", "qwen3", None),
    "mistral-array": OutputFormat("mistral", "mistral", None),
    "mistral": OutputFormat("mistral", "mistral", markers.template("mistral")),
    "deepseekv3": OutputFormat("deepseekv3", "deepseek-r1", None),
    "deepseekv31": OutputFormat("deepseekv31", "deepseek-v3", None),
    "gpt-oss": OutputFormat("gpt-oss", "auto", None),
    "plain": OutputFormat("auto", "qwen3", None),
}
PROMPTS = {
    "mistral": ["", "[THINK]", "[/THINK]"],
    "gpt-oss": ["<|start|>assistant", "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"],
}
# What a random choice of bytes would never write, or not often enough to finish.
PHRASES = [*markers.MARKERS, *'"}]' * 6, *"{[,:\\\n <", '{"name": "get", "parameters": ', '<tool_call>\n{"name": "']


class Model:
    def __init__(self, backend, tokenizer, runner):
        self.tokenizer, self.runner = tokenizer, runner
        vocabulary = Vocabulary.from_tokenizer(tokenizer, markers.VOCAB, {END})
        self.compiler = GrammarCompiler(backend, vocabulary, any_whitespace=True)
        self.backend = open_backend(backend, vocabulary)
        self.phrases = [tokenizer.encode(phrase) for phrase in PHRASES]
        # A marker may also be spelled out, in text that is free.
        self.phrases += [
            [*map(vocabulary.token_bytes.index, (bytes([b]) for b in m.encode()))] for m in markers.MARKERS
        ]

    def load(self, plan):
        return self.backend.load(self.runner.run(self.compiler.compile(plan.grammar_spec)).source)

    def walk(self, start, rng, favourites):
        matcher, tokens, phrase = start.copy(), [], []
        phrases = self.phrases + 4 * [self.tokenizer.encode(marker) for marker in sorted(favourites)]
        while len(tokens) < 600:
            mask = int.from_bytes(matcher.next_token_mask(), "little")
            if mask >> END & 1 and (mask == 1 << END or rng.random() < 0.03):
                return self.tokenizer.decode(tokens)
            if not phrase or not mask >> phrase[0] & 1:
                fitting = [phrase for phrase in phrases if mask >> phrase[0] & 1]
                if not fitting or rng.random() < 0.3:
                    fitting = [[token] for token in range(markers.VOCAB) if mask >> token & 1 and token != END]
                phrase = list(rng.choice(fitting))
            tokens.append(phrase.pop(0))
            matcher.accept_token(tokens[-1])
        return None

    def allows(self, plan, *parts):
        """Each part is tokenized alone."""
        matcher = self.load(plan)
        try:
            for token in (token for part in parts for token in self.tokenizer.encode(part)):
                matcher.accept_token(token)
        except GrammarError:
            return False
        return bool(int.from_bytes(matcher.next_token_mask(), "little") >> END & 1)


EXTRAS = ["xgrammar", "xgrammar-text", "outlines"]


@pytest.fixture(scope="module", params=cases("llguidance", "llguidance-text", rest=EXTRAS))
def model(request, tmp_path_factory):
    """With "-text", the markers are ordinary tokens."""
    backend, _, text = request.param.partition("-")
    with asyncio.Runner() as runner:
        model = Model(backend, markers.save_tokenizer(tmp_path_factory.mktemp("markers"), special=not text), runner)
        yield model
        model.compiler.close()


def check(output, options):
    tools = {tool.name: tool for tool in options.tools}
    assert options.parallel_tool_calls or len(output.calls) <= 1
    for name, text in output.calls:
        arguments, tool = json.loads(text), tools[name]
        assert isinstance(arguments, dict)
        if tool.strict or options.tool_choice == "required":
            jsonschema.validate(arguments, tool.parameters or {"const": {}})
    if options.tool_choice == "required" or (options.response_format and output.calls):
        assert output.calls and not output.content
    elif options.keeps_whitespace:
        assert re.fullmatch(PATTERN, output.content)
    elif options.response_format:
        jsonschema.validate(json.loads(output.content), ANSWER)


USUAL = ("hermes", "gpt-oss")


@pytest.mark.parametrize("name", cases(*USUAL, rest=[name for name in OUTPUT_FORMATS if name not in USUAL]))
def test_every_finished_output_is_what_was_asked_for(model, name):
    output_format, rng, called = OUTPUT_FORMATS[name], random.Random(name), set()
    for options in OPTIONS:
        if options.tool_choice == "auto" and output_format.tool_format is None:
            continue
        for prompt in PROMPTS.get(output_format.reasoning_format, ["", "<think>\n", "</think>"]):
            plan = output_format.plan(PromptEnd(prompt), options)
            if plan.grammar_spec is None:
                continue
            start = model.load(plan)
            for text in filter(None, (model.walk(start, rng, plan.markers) for _ in range(WALKS))):
                output = read(plan, text)
                try:
                    check(output, options)
                except Exception as error:
                    error.add_note(f"{prompt!r} then {text!r} was read as {output}")
                    raise
                called |= {options.tool_choice} if output.calls else set()
    assert called == ({"required", "auto"} if output_format.tool_format else {"required"})


CALLS, CALL, SEP = deepseek_marker("tool calls begin"), deepseek_marker("tool call begin"), deepseek_marker("tool sep")
END_CALL, END_CALLS = deepseek_marker("tool call end"), deepseek_marker("tool calls end")
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "get", "arguments": @}\n</tool_call>'),
        ("llama3", '<think>Hm.</think><|python_tag|>{"name": "get", "parameters": @}'),
        ("llama3", '<think>Hm.</think>{"name": "get", "parameters": @}'),
        ("mistral-array", '[THINK]Hm.[/THINK][TOOL_CALLS] [{"name": "get", "arguments": @}]'),
        ("mistral", "[THINK]Hm.[/THINK][TOOL_CALLS]get[ARGS]@"),
        ("deepseekv3", f"<think>\nHm.\n</think>\n{CALLS}{CALL}function{SEP}get\n```json\n@\n```{END_CALL}{END_CALLS}"),
        ("deepseekv31", f"<think>Hm.</think>{CALLS}{CALL}get{SEP}@{END_CALL}{END_CALLS}"),
        ("gpt-oss", f"{ANALYSIS}<|channel|>commentary to=functions.get <|constrain|>json<|message|>@"),
        ("gpt-oss", f"{ANALYSIS} to=functions.get<|channel|>commentary json<|message|>@"),
    ],
)
def test_a_call_in_the_models_own_spelling_is_allowed_if_it_fits_the_schema(model, name, text):
    for options in OutputOptions(TOOLS, "auto"), OutputOptions(TOOLS, "required"):
        plan, good = OUTPUT_FORMATS[name].plan(PromptEnd(""), options), text.replace("@", '{"a": "b"}')
        assert model.allows(plan, good) and read(plan, good) == ParsedOutput("Hm.", "", [("get", '{"a": "b"}')])
        assert not model.allows(plan, text.replace("@", '{"a": 1}'))
        loose = model.allows(plan, text.replace("@", '{"a": 1}').replace("get", "get_time"))
        assert loose == (options.tool_choice == "auto")


def test_text_is_free_under_auto_and_impossible_under_required(model):
    auto = OutputOptions(TOOLS, "auto")
    for name, text in ("llama3", '{"name": "Ada"}'), ("gpt-oss", "<|channel|>final<|message|>Hi"), ("hermes", "1 < 2"):
        assert model.allows(OUTPUT_FORMATS[name].plan(PromptEnd(""), auto), text)
        assert not model.allows(OUTPUT_FORMATS[name].plan(PromptEnd(""), replace(auto, tool_choice="required")), text)


CALL_IN_REASONING = {
    "hermes": '<tool_call>\n{"name": "get", "arguments": @}\n</tool_call>',
    "llama3": '<|python_tag|>{"name": "get", "parameters": @}',
    "mistral": "[TOOL_CALLS]get[ARGS]@",
    "deepseekv31": f"{CALLS}{CALL}get{SEP}@{END_CALL}{END_CALLS}",
}


@pytest.mark.parametrize("name", cases("hermes", "mistral", rest=["llama3", "deepseekv31"]))
@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[2], OPTIONS[4]], ids=["required", "auto", "auto or answer"])
def test_an_output_may_end_after_a_valid_call_inside_its_reasoning(model, name, options):
    begin, end = ("[THINK]", "[/THINK]") if name == "mistral" else ("<think>", "</think>")
    call = CALL_IN_REASONING[name]
    for prompt, lead in ("", begin), (begin, ""):
        plan = OUTPUT_FORMATS[name].plan(PromptEnd(prompt), options)
        for ending in "", "\n", f"\n{end}", f"{end}\n\n":
            good = f"{lead}Hm.\n{call}{ending}".replace("@", '{"a": "b"}')
            assert model.allows(plan, good)
            output = read(plan, good)
            assert (output.reasoning, output.content, [name for name, _ in output.calls]) == ("Hm.", "", ["get"])
        assert not model.allows(plan, f"{lead}Hm.\n{call}".replace("@", '{"a": 1}'))


@pytest.mark.parametrize(
    "text",
    [
        'Use text.split("</think>") here.',
        "Models write <think> first, and </tool_call> last.",
        "Wrap calls in <tool_call> and </tool_call>, as in `<tool_call></tool_call>` or <tool_call>",
        '<think>The form is <tool_call>\n{"name": <name>}\n</tool_call></think>No call.',
    ],
)
def test_markers_may_be_mentioned_beside_tools(model, text):
    plan = OUTPUT_FORMATS["hermes"].plan(PromptEnd(""), OutputOptions(TOOLS, "auto"))
    spelled_out = re.findall(r"(?s)^<think>|</think>(?=No)|.", text)
    assert model.allows(plan, *spelled_out)
    output = read(plan, text)
    assert (f"<think>{output.reasoning}</think>" if output.reasoning else "") + output.content == text
