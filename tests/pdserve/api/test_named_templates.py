"""The chat templates that --chat-template takes by name."""

import msgspec
import pytest

from pdserve.api.input.bodies import ChatMessage, ToolDefinition
from pdserve.api.input.chat_template.named import NAMED_TEMPLATES
from pdserve.api.input.chat_template.render import render_prompt
from pdserve.api.input.served_model import read_chat_template
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.config import WorkerConfig
from pdserve.errors import RequestError
from pdserve.parsers.output_format import OutputFormat
from tests.support.tiktoken_files import save_tekken

CHAT = [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]
PROMPTS = {  # of that chat, and of its last message alone
    "chatml": (
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
        "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\nV<|im_end|>\n"
        "<|im_start|>assistant\n",
    ),
    "gemma-it": (
        "<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
        "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
        "<start_of_turn>user\nYou are a helpful assistant.\n\nV<end_of_turn>\n<start_of_turn>model\n",
    ),
    "llama-2": ("[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]", "[INST] V [/INST]"),
    "mistral": ("[SYSTEM_PROMPT]\nS\n[/SYSTEM_PROMPT]\n\nU [/INST] A </s><s>[INST] V [/INST]", "[INST] V [/INST]"),
    "vicuna_v1.1": (
        "S USER: U ASSISTANT: A</s>USER: V ASSISTANT:",
        "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
        "detailed, and polite answers to the user's questions. USER: V ASSISTANT:",
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tekken(tmp_path_factory.mktemp("no_template"))


def renderer(folder, name):
    template = read_chat_template(WorkerConfig("colocated", "m", chat_template=name))
    tokenizer, output_format = Tokenizer(folder, template), OutputFormat("auto", "auto", template)

    def render(chat, *, tools=(), continues=False):
        return render_prompt(
            tokenizer,
            output_format,
            msgspec.convert([{"role": role, "content": text} for role, text in chat], list[ChatMessage]),
            tools=msgspec.convert(tools, list[ToolDefinition]),
            variables={},
            add_generation_prompt=not continues,
            continue_final_message=continues,
        )

    return render


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_a_name_gives_the_prompt_of_sglang_and_drops_nothing(folder, name):
    render = renderer(folder, name)
    assert (render(CHAT), render(CHAT[-1:])) == PROMPTS[name]
    before, _ = render([*CHAT[:2], ("assistant", "Once"), CHAT[3]]).split("Once")
    assert render([*CHAT[:2], ("assistant", "Once")], continues=True) == before + "Once"
    unusual = [("system", "one"), ("system", "two"), ("user", "three"), ("tool", "four"), ("system", "five")]
    prompt = render(unusual, tools=[{"function": {"name": "six"}}])
    assert all(word in prompt for word in ("one", "two", "three", "four", "five", "six"))


def test_a_chat_with_a_model_that_has_no_template_says_what_to_do(folder):
    with pytest.raises(RequestError, match=r"^this model has no chat template\. .* --chat-template"):
        renderer(folder, None)(CHAT)
