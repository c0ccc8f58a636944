"""The chat templates that --chat-template takes by name. They give the prompts of SGLang's of the same names."""

import json
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class NamedTemplate:
    """A chat format in which each message stands between two fixed texts. The tokenizer adds any BOS."""

    system: tuple[str, str]
    user: tuple[str, str]
    assistant: tuple[str, str]
    generation_prompt: str
    default_system: str = ""
    system_opens_user_turn: bool = False  # a first user message then needs no opening of its own
    start_without_system: str | None = None  # None: an empty system message is written like any other
    stop: tuple[str, ...] = ()  # these end an answer, since the model's end-of-text token may be another

    @property
    def jinja(self) -> str:
        """Its Jinja source. Other roles and later system messages are left out, for `rewrites.py` to move."""
        start = _between(self.system, "system")
        if self.start_without_system is not None:
            start += f" if system else {json.dumps(self.start_without_system)}"
        first_user = ("", self.user[1]) if self.system_opens_user_turn else self.user
        return "".join(
            [
                '{% set has_system = messages[0].role == "system" %}',
                f"{{% set system = messages[0].content if has_system else {json.dumps(self.default_system)} %}}",
                f"{{{{ {start} }}}}",
                '{% for message in messages if message.role in ("user", "assistant") %}',
                f'{{% if message.role == "assistant" %}}{{{{ {_between(self.assistant)} }}}}',
                f"{{% elif loop.first %}}{{{{ {_between(first_user)} }}}}",
                f"{{% else %}}{{{{ {_between(self.user)} }}}}{{% endif %}}",
                "{% endfor %}",
                f"{{% if add_generation_prompt %}}{{{{ {json.dumps(self.generation_prompt)} }}}}{{% endif %}}",
            ]
        )


def _between(texts: tuple[str, str], variable: str = "message.content") -> str:
    before, after = map(json.dumps, texts)
    return f"{before} + {variable} + {after}"


_HELPFUL = "You are a helpful assistant."
_LLAMA_2 = NamedTemplate(
    system=("[INST] <<SYS>>\n", "\n<</SYS>>\n\n"),
    user=("[INST] ", " "),
    assistant=("[/INST] ", " </s><s>"),
    generation_prompt="[/INST]",
    system_opens_user_turn=True,
    start_without_system="[INST] ",
    stop=("[INST]", "[/INST]", "<<SYS>>", "<</SYS>>"),
)

NAMED_TEMPLATES = {
    "chatml": NamedTemplate(
        system=("<|im_start|>system\n", "<|im_end|>\n"),
        user=("<|im_start|>user\n", "<|im_end|>\n"),
        assistant=("<|im_start|>assistant\n", "<|im_end|>\n"),
        generation_prompt="<|im_start|>assistant\n",
        default_system=_HELPFUL,
        stop=("<|endoftext|>", "<|im_end|>"),
    ),
    "gemma-it": NamedTemplate(
        system=("<start_of_turn>user\n", "\n\n"),
        user=("<start_of_turn>user\n", "<end_of_turn>\n"),
        assistant=("<start_of_turn>model\n", "<end_of_turn>\n"),
        generation_prompt="<start_of_turn>model\n",
        default_system=_HELPFUL,
        system_opens_user_turn=True,
        stop=("<end_of_turn>",),
    ),
    "llama-2": _LLAMA_2,
    "mistral": replace(
        _LLAMA_2,
        system=("[SYSTEM_PROMPT]\n", "\n[/SYSTEM_PROMPT]\n\n"),
        stop=("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    ),
    "vicuna_v1.1": NamedTemplate(
        system=("", " "),
        user=("USER: ", " "),
        assistant=("ASSISTANT: ", "</s>"),
        generation_prompt="ASSISTANT:",
        default_system="A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions.",
    ),
}
