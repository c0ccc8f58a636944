"""Loads a folder's tokenizer and chat templates as an object of transformers, without running any of its code."""

import codecs
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pdserve.errors import StartupError, one_line
from pdserve.models.loading.folder import (
    TEKKEN,
    TIKTOKEN,
    TOKENIZER_TEXT_FILES,
    copy_tokenizer,
    named_backbone,
    tokenizer_config,
)
from pdserve.models.loading.tiktoken_formats import convert_tokenizer
from pdserve.system.text_files import read_json, read_text


def load_hf_tokenizer(vocabulary_path: Path) -> Any:
    """The tokenizer that has its vocabulary in this file, and its other files beside it."""
    folder = vocabulary_path.parent
    if vocabulary_path.name in (TIKTOKEN, TEKKEN):
        return _load_converted(vocabulary_path)
    return _load_with_transformers(folder)


def processor_template(folder: Path) -> str | None:
    """The template in chat_template.json, where some multimodal models keep their only one."""
    path = folder / "chat_template.json"
    template = read_json(path).get("chat_template") if path.exists() else None
    if not isinstance(template, str | None):
        raise StartupError(f"chat_template in {path} must be a Jinja template")
    return template


def _load_converted(path: Path) -> Any:
    from transformers import PreTrainedTokenizerFast

    converted = convert_tokenizer(path)
    template_path = path.with_name("chat_template.jinja")
    template = tokenizer_config(path.parent).get("chat_template")
    if template_path.exists():
        template = read_text(template_path)
    return PreTrainedTokenizerFast(tokenizer_object=converted.backend, chat_template=template, **converted.roles)


def _load_with_transformers(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    text_files = [path for pattern in TOKENIZER_TEXT_FILES for path in folder.glob(pattern)]
    for path in text_files:
        read_text(path)  # refuses a file that is not UTF-8 by its name, which transformers would not give
    with ExitStack() as cleanup:
        source = folder
        if any(map(_has_byte_order_mark, text_files)):  # transformers rejects one, so it reads a copy without
            source = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            copy_tokenizer(folder, source)
        try:
            return AutoTokenizer.from_pretrained(
                source,
                config=None if _has_known_config(source) else PreTrainedConfig(),
                trust_remote_code=False,
                mistral_format=False,  # or else an installed mistral-common takes over, which has no Jinja template
                model_max_length=sys.maxsize,  # the context length is checked elsewhere
            )
        except Exception as error:  # the tokenizers library raises plain Exception
            for path in text_files:
                if path.suffix == ".json":
                    read_json(path)  # likewise refuses one that is not JSON
            raise StartupError(f"cannot load the tokenizer in {folder}: {one_line(error)}") from error


def _has_known_config(folder: Path) -> bool:
    """Whether transformers can read config.json without the hub. It fails on Kimi K2's, whose `model_type` it lacks."""
    from transformers import CONFIG_MAPPING

    path = folder / "config.json"
    config = read_json(path) if path.exists() else {}
    return str(config.get("model_type")) in CONFIG_MAPPING and not named_backbone(config)


def _has_byte_order_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
