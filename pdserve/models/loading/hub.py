"""Finds a model's or a tokenizer's folder: on disk, or by downloading it from the Hugging Face hub."""

import os
from pathlib import Path

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError, one_line
from pdserve.models.loading.folder import TOKENIZER_FILES, check_supported
from pdserve.models.quantization.config import SIDE_FILES

SMALL_FILES = ["*.json", "*.jinja", *TOKENIZER_FILES]
WEIGHT_FILES = "model*.safetensors"


def locate_served_model(config: WorkerConfig, *, weights: bool = True) -> Path:
    """The folder of a worker's model. --load-format dummy needs no weights."""
    weights = weights and config.load_format != "dummy"
    return locate_model(config.model, config.revision, config.json_model_override_args, weights=weights)


def locate_model(
    model: str, revision: str | None = None, overrides: str | None = None, *, weights: bool = True
) -> Path:
    """The folder that --model names. A hub model's weights are downloaded only once it is known to be supported."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        check_supported(model, folder, overrides)
        return folder.resolve()
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise StartupError(f"--model {model} is not a folder")

    revision = _resolve_commit(model, revision)
    folder = _download(model, revision, ["config.json", *SIDE_FILES], quiet=True)
    check_supported(model, folder, overrides)
    if not weights:
        return _download(model, revision, SMALL_FILES, quiet=True)
    return _download(model, revision, [*SMALL_FILES, WEIGHT_FILES], quiet=any(folder.glob(WEIGHT_FILES)))


def locate_tokenizer(name: str, flag: str = "--tokenizer-path") -> Path:
    """The folder of a tokenizer that is named apart from its model. `flag` is for errors."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise StartupError(f"{flag} {name} is not a folder")
        folder = _download(name, _resolve_commit(name, None), SMALL_FILES, quiet=True)
    if not any((folder / file).exists() for file in TOKENIZER_FILES):
        raise StartupError(f"{flag} {name} has none of {', '.join(TOKENIZER_FILES)}")
    return folder.resolve()


def _show_progress(shown: bool) -> None:
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        (enable_progress_bars if shown else disable_progress_bars)()


def _resolve_commit(model: str, revision: str | None) -> str | None:
    """The commit whose config the hub serves.

    A branch may move between downloads, and a mirror may name a commit that it lacks.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    _show_progress(False)
    try:
        get_hf_file_metadata(hf_hub_url(model, "config.json", revision=revision))  # a download would retry for 23 s
        return Path(hf_hub_download(model, "config.json", revision=revision)).parent.name
    except Exception:  # `_download` then finds it in the cache, or names the cause
        return revision


def _download(model: str, revision: str | None, patterns: list[str], *, quiet: bool) -> Path:
    """The folder in the hub's cache, once it has the top-level files that match these patterns."""
    from huggingface_hub import snapshot_download

    _show_progress(not quiet)
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        named = repr(model) + (f" at the revision {revision}" if revision else "")
        raise StartupError(f"unknown model {named}: there is no such folder, and {_hub_problem(error)}") from error


def _hub_problem(error: Exception) -> str:
    """Why a download failed, as the end of a sentence."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    if isinstance(error, HFValidationError):
        return "that is not a hub name"
    for cause in (error, error.__cause__):
        if isinstance(cause, HfHubHTTPError):
            return f"the hub answered {cause.response.status_code}. Check the name; a gated model needs HF_TOKEN."
    if isinstance(error, LocalEntryNotFoundError):
        return "the hub cannot be reached"
    return f"the download failed: {one_line(error)}"
