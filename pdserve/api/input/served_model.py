"""`ServedModel`: what the HTTP process needs to know of the model, from the flags and the model's files."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from pdserve.api.input.bodies import SamplingDefaults
from pdserve.api.input.chat_template.named import NAMED_TEMPLATES, NamedTemplate
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.config import WorkerConfig
from pdserve.errors import StartupError, one_line
from pdserve.grammars import backends
from pdserve.models.loading.folder import eos_token_ids, written_config
from pdserve.parsers.output_format import OutputFormat, check_parser_flags
from pdserve.system import tracing
from pdserve.system.text_files import read_json, read_text

GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers adds it to Jinja, for training
BLANK_ENDS = re.compile(r"\A\s+(?=\{[%#])|(?<=[%#]\})\s+\Z")  # around its outer tags, which would join every prompt


class GenerationConfig(SamplingDefaults, kw_only=True):
    """The fields of generation_config.json that give defaults to OpenAI requests."""

    do_sample: bool | None = None
    max_new_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


@dataclass(frozen=True)
class ServedModel:
    """The model that this worker serves."""

    name: str
    config: dict[str, Any]  # config.json, as it is written, with any overrides
    eos_token_ids: set[int]
    defaults: GenerationConfig
    output_format: OutputFormat  # how it writes reasoning and tool calls
    named_template: NamedTemplate | None  # if --chat-template is a name
    fingerprint: dict[str, str]  # what this process adds to the engine's


def check_flags(config: WorkerConfig) -> None:
    """Checks the flags that only this process reads. It is quick, so that no model loads in vain."""
    read_chat_template(config)
    check_parser_flags(config.tool_call_parser, config.reasoning_parser)
    backends.check_backend(config.grammar_backend)
    tracing.check_otel_installed(config.otlp_endpoint)


def read_chat_template(config: WorkerConfig) -> str | None:
    """The template that --chat-template names, with its syntax checked."""
    if config.chat_template is None:
        return None
    if config.chat_template in NAMED_TEMPLATES:
        return NAMED_TEMPLATES[config.chat_template].jinja
    import jinja2
    from jinja2.ext import loopcontrols

    path = Path(config.chat_template).expanduser()
    if not path.is_file():
        raise StartupError(f"--chat-template {path} is not a file, nor one of {', '.join(NAMED_TEMPLATES)}")
    try:
        text = read_json(path).get("chat_template") if path.suffix.lower() == ".json" else read_text(path)
        if not isinstance(text, str) or not ("{{" in text or "{%" in text):
            raise StartupError(f"--chat-template {path} holds no Jinja template")
        jinja2.Environment(extensions=[loopcontrols]).parse(GENERATION_TAG.sub("", text))
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"--chat-template {path} has an error on line {error.lineno}: {error.message}") from error
    return BLANK_ENDS.sub("", text)


def describe_model(config: WorkerConfig, folder: Path, tokenizer: Tokenizer) -> ServedModel:
    """Reads the model's defaults and end-of-text tokens from its folder, and builds its fingerprint."""
    eos_ids = eos_token_ids(folder, config.json_model_override_args) | tokenizer.eos_token_ids
    defaults = GenerationConfig()
    if config.sampling_defaults == "model":
        defaults = _read_generation_config(folder / "generation_config.json")
    output_format = OutputFormat(config.tool_call_parser, config.reasoning_parser, tokenizer.chat_template)
    given_defaults = {name: value for name, value in msgspec.structs.asdict(defaults).items() if value is not None}
    given_defaults.pop("do_sample", None)  # it is in the temperature by now
    # The fingerprint has whatever changes a response, so that only a worker that would have begun it alike resumes it.
    fingerprint = {
        "chat template": _digest(tokenizer.chat_templates),
        "tokenizer settings": _digest(tokenizer.settings()),
        "tokens around a prompt": f"{tokenizer.added_before} and {tokenizer.added_after}",
        "end-of-text tokens": str(sorted(eos_ids)),
        "sampling defaults": msgspec.json.encode(given_defaults).decode(),
        "--tool-call-parser": output_format.describe_tool_calls(),
        "--reasoning-parser": output_format.describe_reasoning(),
        "--grammar-backend": config.grammar_backend,
        "--constrained-json-disable-any-whitespace": str(config.constrained_json_disable_any_whitespace),
    }
    named_template = NAMED_TEMPLATES.get(config.chat_template or "")
    if named_template is not None:
        fingerprint["chat template"] += f" ({config.chat_template})"  # which brings stop strings, and the BOS
    name = config.served_model_name or config.model
    written = written_config(folder, config.json_model_override_args)
    return ServedModel(name, written, eos_ids, defaults, output_format, named_template, fingerprint)


def _digest(value: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(value), digest_size=8).hexdigest()


def _read_generation_config(path: Path) -> GenerationConfig:
    try:
        defaults = msgspec.convert(read_json(path) if path.exists() else {}, GenerationConfig, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path}: {one_line(error)}. Mend it, or pass --sampling-defaults openai.") from error
    return msgspec.structs.replace(defaults, temperature=0.0) if defaults.do_sample is False else defaults
