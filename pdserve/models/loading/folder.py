"""Reads the small files in a model's folder, without torch or transformers."""

from pathlib import Path
from typing import Any

import xxhash

from pdserve.errors import StartupError
from pdserve.models.loading.model_impl import check_family
from pdserve.models.loading.overrides import apply_overrides
from pdserve.models.quantization.config import SIDE_FILES, find_declarations, parse_quant_config
from pdserve.models.quantization.schemes import QuantConfig
from pdserve.models.registry import FLAT_WRAPPERS, ORIGINAL_LLAVA, WRAPPERS
from pdserve.system.text_files import read_json, read_text

TIKTOKEN = "tiktoken.model"
TEKKEN = "tekken.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", TEKKEN, TIKTOKEN)
KIMI_TOKENIZER_CODE = ("tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer")
TOKENIZER_TEXT_FILES = (
    *("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
"""The text files that transformers reads for a tokenizer and its chat templates."""
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLED_WEIGHTS = "pytorch_model.bin"  # which only an EAGLE-3 head may have in their place


def check_supported(model: str, folder: Path, overrides: str | None = None) -> str:
    """Refuses a model whose family, architecture or quantization is not supported, and else returns its family.

    `model` is its name, for errors.
    """
    config = declared_config(folder, overrides)
    family = config.get("model_type")
    text_config = config.get("text_config") or {}
    endings = ["ForCausalLM", "LMHeadModel"]
    if isinstance(family, str) and family in WRAPPERS:
        family = text_config.get("model_type", family)
        family = WRAPPERS.get(str(family), family)  # a text_config may repeat its wrapper's type
        endings.append("ForConditionalGeneration")
    check_family(model, family)
    architectures = config.get("architectures") or []
    if architectures and not any(name.endswith(tuple(endings)) for name in architectures):
        raise StartupError(
            f"{model} has the unsupported architecture {architectures[0]}; only text generation is supported"
        )
    read_quant_config(folder)
    return str(family)


def written_config(folder: Path, overrides: str | None = None) -> dict[str, Any]:
    """config.json, with the changes of --json-model-override-args."""
    return apply_overrides(read_json(folder / "config.json"), overrides)


def declared_config(folder: Path, overrides: str | None = None) -> dict[str, Any]:
    """The written config, with its form checked. One of LLaVA's own code gets the `model_type` of its text model."""
    path = folder / "config.json"
    config = written_config(folder, overrides)
    architectures = config.get("architectures") or []
    model_type = config.get("model_type")
    if not isinstance(architectures, list) or not all(isinstance(each, str) for each in architectures):
        raise StartupError(f"architectures in {path} must be a list of names")
    if not isinstance(config.get("text_config") or {}, dict):
        raise StartupError(f"text_config in {path} must be a JSON object")
    if backbone := named_backbone(config):
        raise StartupError(f"{path} names the backbone {backbone!r}, which transformers would fetch. Remove it.")
    if not isinstance(model_type, str) or model_type not in WRAPPERS:
        return config
    if architectures and architectures[0] in ORIGINAL_LLAVA and "num_hidden_layers" in config:
        config.pop("text_config", None)  # any holds only the defaults that transformers added when saving
        return config | {"model_type": ORIGINAL_LLAVA[architectures[0]]}
    if not config.get("text_config") and model_type not in FLAT_WRAPPERS:
        raise StartupError(
            f"{path} has the model_type {model_type}, but no text_config with its text model's settings. "
            f"If they are at its top level, change model_type to that model's, such as {WRAPPERS[model_type]}."
        )
    return config


def named_backbone(config: dict[str, Any]) -> str | None:
    """A repository that a config or one inside it names as its `backbone`. Parsing it would ask the hub for that."""
    if isinstance(config.get("backbone"), str):
        return str(config["backbone"])
    inner = (named_backbone(each) for each in config.values() if isinstance(each, dict))
    return next(filter(None, inner), None)


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that hold the model's weights."""
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        raise StartupError(f"{folder} has neither {WEIGHTS} nor {INDEX}; only safetensors weights are supported")
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise StartupError(f"{folder / INDEX} has no weight_map")
    return [folder / name for name in sorted(set(shards.values()))]


def read_quant_config(folder: Path) -> QuantConfig | None:
    """How the weights are quantized, if they are. It refuses a format that is not supported."""
    return parse_quant_config(quant_settings(folder))


def quant_settings(folder: Path) -> list[dict[str, Any]]:
    """Each `quantization_config` of a model, unchecked. Of several, the last is that of the last quantizer to run."""
    side_files = {name: read_json(folder / name) for name in SIDE_FILES if (folder / name).exists()}
    return find_declarations(read_json(folder / "config.json"), side_files)


def eos_token_ids(folder: Path, overrides: str | None = None) -> set[int]:
    """The ids that end an answer, from config.json and generation_config.json.

    A wrapped text model's own count only where there are no others, since they are often just its defaults.
    """
    path = folder / "config.json"
    generation = folder / "generation_config.json"
    config = written_config(folder, overrides)
    ids = _eos_ids_in(config, path)
    if generation.exists():
        ids |= _eos_ids_in(read_json(generation), generation)
    return ids or _eos_ids_in(config.get("text_config") or {}, path)


def _eos_ids_in(fields: dict[str, Any], path: Path) -> set[int]:
    found = fields.get("eos_token_id")
    if found is None:
        return set()
    ids = found if isinstance(found, list) else [found]
    if not all(isinstance(token, int) for token in ids):
        raise StartupError(f"eos_token_id in {path} must be a token id or a list of them, not {found!r}")
    return set(ids)


def vocabulary_file(folder: Path) -> Path | None:
    """The file that the tokenizer is read from. Kimi's own comes before any that was converted from it."""
    if (folder / TIKTOKEN).exists() and is_kimi_tokenizer(tokenizer_config(folder)):
        return folder / TIKTOKEN
    return next((folder / name for name in TOKENIZER_FILES if (folder / name).exists()), None)


def tokenizer_config(folder: Path) -> dict[str, Any]:
    """The fields of tokenizer_config.json, which a tokenizer need not have."""
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.exists() else {}


def is_kimi_tokenizer(config: dict[str, Any]) -> bool:
    """Whether a tokenizer_config.json names Kimi's code, which is never run."""
    if code := config.get("auto_map"):
        return any(name in str(code) for name in KIMI_TOKENIZER_CODE)
    return config.get("tokenizer_class") == "TikTokenTokenizer"


def tokenizer_digest(folder: Path) -> str:
    """A hash of the file that holds the vocabulary."""
    path = vocabulary_file(folder)
    if path is None:
        return "none"
    is_binary = path.name == "tokenizer.model"
    return xxhash.xxh3_64_hexdigest(path.read_bytes() if is_binary else read_text(path).strip().encode())


def copy_tokenizer(folder: Path, target: Path) -> None:
    """Fills `target` with `folder`'s tokenizer, for transformers, which takes no byte-order mark.

    Other files are linked and not read, so a licence in another encoding does no harm.
    """
    for pattern in TOKENIZER_TEXT_FILES:
        for path in folder.glob(pattern):
            copy = target / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(read_text(path), encoding="utf-8")
    for path in folder.iterdir():
        if not (target / path.name).exists():
            (target / path.name).symlink_to(path.absolute())
