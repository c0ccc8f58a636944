"""Finds the files of speculative decoding's drafter, and reads its config. It loads no torch."""

from pathlib import Path

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError
from pdserve.ipc.messages import DraftFiles
from pdserve.models.loading.config import read_config
from pdserve.models.loading.hub import locate_model

FLAG = "--speculative-draft-model-path"


def locate_draft_files(config: WorkerConfig) -> DraftFiles | None:
    """The drafter's folder and config, or None if no model proposes this worker's drafts."""
    if config.speculative_algorithm in ("none", "NGRAM"):
        return None
    name = config.speculative_draft_model_path
    if name is None:
        raise StartupError(f"--speculative-algorithm {config.speculative_algorithm} needs a {FLAG}")
    if not Path(name).expanduser().is_dir() and (Path(name).exists() or name.startswith(("/", ".", "~"))):
        raise StartupError(f"{FLAG} {name} is not a folder")
    try:
        folder = locate_model(name, config.speculative_draft_model_revision, weights=config.load_format != "dummy")
        return DraftFiles(str(folder), read_config(folder, context_length=config.context_length))
    except StartupError as error:
        raise StartupError(f"{FLAG}: {error}") from error
