"""Finds the files of speculative decoding's drafter, and checks its config. It loads no torch."""

from functools import partial
from pathlib import Path
from typing import Any

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError
from pdserve.ipc.messages import DraftFiles
from pdserve.models.drafters.configs import check_draft_head
from pdserve.models.loading.config import read_config
from pdserve.models.loading.hub import locate_head, locate_model

FLAG = "--speculative-draft-model-path"


def locate_draft_files(config: WorkerConfig, target_config: dict[str, Any]) -> DraftFiles | None:
    """Where the drafter is, or None if no model proposes this worker's drafts."""
    algorithm = config.speculative_algorithm
    if algorithm in ("auto", "none", "NGRAM"):
        return None
    name = config.speculative_draft_model_path
    if name is None:
        if algorithm != "NEXTN":
            raise StartupError(f"--speculative-algorithm {algorithm} needs a {FLAG}")
        check_draft_head(algorithm, target_config, None)
        return DraftFiles(None)

    path = Path(name).expanduser()
    if not path.is_dir() and (path.exists() or name.startswith(("/", ".", "~"))):
        raise StartupError(f"{FLAG} {name} is not a folder")
    revision = config.speculative_draft_model_revision
    weights = config.load_format != "dummy"
    try:
        if algorithm == "STANDALONE":
            folder = locate_model(name, revision, weights=weights)
            return DraftFiles(str(folder), read_config(folder, context_length=config.context_length))
        check = partial(check_draft_head, algorithm, target_config)
        return DraftFiles(str(locate_head(name, revision, check, weights=weights)))
    except StartupError as error:
        raise StartupError(f"{FLAG}: {error}") from error
