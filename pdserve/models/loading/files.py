"""Finds a model's files, on disk or on the hub."""

import json
import os
from pathlib import Path
from typing import Any

import xxhash

from pdserve.errors import StartupError, one_line
from pdserve.models.quantization.config import SUPPORTED, QuantConfig, parse_quant_config

FAMILIES = {
    "deepseek_v3": "deepseek",
    "deepseek_v32": "deepseek",
    "falcon_h1": "falcon_h1",
    "gemma3_text": "gemma3",
    "glm_moe_dsa": "deepseek",
    "gpt2": "gpt2",
    "gpt_oss": "gpt_oss",
    "granitemoehybrid": "granite_hybrid",
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "qwen3_moe",
    "nemotron_h": "nemotron_h",
    "qwen2": "llama",
    "qwen3": "llama",
    "qwen3_moe": "qwen3_moe",
    "qwen3_next": "qwen3_next",
}
"""The module in this package that builds each `model_type`."""

WRAPPERS = {
    "gemma3": "gemma3_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "llava": "llama",
    "llava_next": "llama",
    "llava_next_video": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "smolvlm": "llama",
    "vipllava": "llama",
}
"""Multimodal models that pass text through their text model unchanged, each with that model's default type."""

ORIGINAL_LLAVA = {
    "LlavaLlamaForCausalLM": "llama",
    "LlavaMistralForCausalLM": "mistral",
    "LlavaQwenForCausalLM": "qwen2",
}
"""Architectures of LLaVA's own code, each with its text model, whose settings are at the top of the config."""

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
TOKENIZER_TEXT_FILES = (
    *("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
"""The text files that transformers reads for a tokenizer and its chat templates."""
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MODELOPT = "hf_quant_config.json"


def locate_model(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The model's folder. A hub model is fetched, its weights only once its architecture is known to be ours."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        _check_supported(model, folder)
        return folder.resolve()
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise StartupError(f"--model {model} is not a folder")
    revision = _commit(model, revision)
    folder = _fetch(model, revision, ["config.json", MODELOPT], quiet=True)
    _check_supported(model, folder)
    patterns = ["*.json", "*.jinja", *TOKENIZER_FILES, *["model*.safetensors"] * weights]
    return _fetch(model, revision, patterns, quiet=not weights or any(folder.glob("model*.safetensors")))


def locate_tokenizer(name: str, flag: str = "--tokenizer-path") -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise StartupError(f"{flag} {name} is not a folder")
        folder = _fetch(name, _commit(name, None), ["*.json", "*.jinja", *TOKENIZER_FILES], quiet=True)
    if not any((folder / file).exists() for file in TOKENIZER_FILES):
        raise StartupError(f"{flag} {name} has none of {', '.join(TOKENIZER_FILES)}")
    return folder.resolve()


def read_text(path: Path) -> str:
    """A user's text file. It must be UTF-8, and may have a byte-order mark and CRLF line ends."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _not_utf8(path, line, error.object[error.start]) from error
    # UTF-16 without a byte-order mark can pass for UTF-8, with a NUL beside each letter.
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise _not_utf8(path, line, 0)
    return text


def _not_utf8(path: Path, line: int, byte: int) -> StartupError:
    return StartupError(
        f"{path} is not UTF-8 text: line {line} has the byte {byte:#04x}. "
        "If its encoding is another, such as Windows-1252 or UTF-16, save it as UTF-8."
    )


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


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def declared_config(folder: Path) -> dict[str, Any]:
    """config.json as it is written. One of LLaVA's own code is given the `model_type` of its text model."""
    path = folder / "config.json"
    config = read_json(path)
    architectures, model_type = config.get("architectures") or [], config.get("model_type")
    if not isinstance(architectures, list) or not all(isinstance(each, str) for each in architectures):
        raise StartupError(f"architectures in {path} must be a list of names")
    if not isinstance(config.get("text_config") or {}, dict):
        raise StartupError(f"text_config in {path} must be a JSON object")
    if not isinstance(model_type, str) or model_type not in WRAPPERS:
        return config
    if architectures and architectures[0] in ORIGINAL_LLAVA and "num_hidden_layers" in config:
        config.pop("text_config", None)  # any holds only the defaults that transformers added when saving
        return config | {"model_type": ORIGINAL_LLAVA[architectures[0]]}
    if not config.get("text_config"):
        raise StartupError(
            f"{path} has the model_type {model_type}, but no text_config with its text model's settings. "
            f"If they are at its top level, change model_type to that model's, such as {WRAPPERS[model_type]}."
        )
    return config


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        raise StartupError(f"{folder} has neither {WEIGHTS} nor {INDEX}; only safetensors weights are supported")
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise StartupError(f"{folder / INDEX} has no weight_map")
    return [folder / name for name in sorted(set(shards.values()))]


def weight_format(folder: Path) -> QuantConfig | None:
    modelopt = read_json(folder / MODELOPT) if (folder / MODELOPT).exists() else None
    found = parse_quant_config(read_json(folder / "config.json"), modelopt)
    for name, method in (("quantize_config.json", "GPTQ"), ("quant_config.json", "AWQ")):
        if found is None and (folder / name).exists():
            raise StartupError(f"{folder} has a {name}, and {method} weights are not supported; {SUPPORTED}")
    return found


def eos_token_ids(folder: Path) -> set[int]:
    """A wrapped text model's own count only where there are no others, since they are often just its defaults."""
    path, generation = folder / "config.json", folder / "generation_config.json"
    config = read_json(path)
    ids = _end_ids(config, path) | (_end_ids(read_json(generation), generation) if generation.exists() else set())
    return ids or _end_ids(config.get("text_config") or {}, path)


def tokenizer_digest(folder: Path) -> str:
    """Of the first tokenizer file, which holds the vocabulary."""
    for path in (folder / name for name in TOKENIZER_FILES):
        if path.exists():
            is_binary = path.suffix == ".model"
            return xxhash.xxh3_64_hexdigest(path.read_bytes() if is_binary else read_text(path).strip().encode())
    return "none"


def _end_ids(fields: dict[str, Any], path: Path) -> set[int]:
    found = fields.get("eos_token_id")
    ids = found if isinstance(found, list) else [] if found is None else [found]
    if not all(isinstance(token, int) for token in ids):
        raise StartupError(f"eos_token_id in {path} must be a token id or a list of them, not {found!r}")
    return set(ids)


def _check_supported(model: str, folder: Path) -> None:
    config = declared_config(folder)
    family, text = config.get("model_type"), config.get("text_config") or {}
    endings = ["ForCausalLM", "LMHeadModel"]
    if isinstance(family, str) and family in WRAPPERS:
        family = text.get("model_type", WRAPPERS[family])
        endings.append("ForConditionalGeneration")
    if not isinstance(family, str) or family not in FAMILIES:
        raise StartupError(f"{model} has the unsupported architecture {family!r}; supported: {', '.join(FAMILIES)}")
    heads = config.get("architectures") or []
    if heads and not any(head.endswith(tuple(endings)) for head in heads):
        raise StartupError(f"{model} has the unsupported architecture {heads[0]}; only text generation is supported")
    weight_format(folder)


def _show_progress(shown: bool) -> None:
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        (enable_progress_bars if shown else disable_progress_bars)()


def _commit(model: str, revision: str | None) -> str | None:
    """The one whose config is served. A branch may move between fetches, and a mirror may name one that it lacks."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    _show_progress(False)
    try:
        get_hf_file_metadata(hf_hub_url(model, "config.json", revision=revision))  # a download would retry for 23 s
        return Path(hf_hub_download(model, "config.json", revision=revision)).parent.name
    except Exception:  # `_fetch` then finds it in the cache, or names the cause
        return revision


def _fetch(model: str, revision: str | None, patterns: list[str], *, quiet: bool) -> Path:
    from huggingface_hub import snapshot_download

    _show_progress(not quiet)
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        named = repr(model) + (f" at the revision {revision}" if revision else "")
        raise StartupError(f"unknown model {named}: there is no such folder, and {_hub_problem(error)}") from error


def _hub_problem(error: Exception) -> str:
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    if isinstance(error, HFValidationError):
        return "that is not a hub name"
    for cause in (error, error.__cause__):
        if isinstance(cause, HfHubHTTPError):
            return f"the hub answered {cause.response.status_code}. Check the name; a gated model needs HF_TOKEN."
    if isinstance(error, LocalEntryNotFoundError):
        return "the hub cannot be reached"
    return f"the download failed: {one_line(error)}"
