"""Finds a model's or a tokenizer's folder: on disk, or by downloading it from the Hugging Face hub.

When the hub fails to list a repository, its client returns whatever part of it is in the cache, and no error. So the
files are listed here first, and the cache is used in place of the hub only if it has what the model needs.
"""

import contextlib
import glob
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError, one_line
from pdserve.models.loading.folder import (
    INDEX,
    PICKLED_WEIGHTS,
    TEKKEN,
    TIKTOKEN,
    TOKENIZER_FILES,
    WEIGHTS,
    check_supported,
    vocabulary_file,
    weight_files,
)
from pdserve.models.quantization.config import SIDE_FILES
from pdserve.models.registry import FAMILIES

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

log = logging.getLogger(__name__)

TOKENIZER_PATTERNS = (
    *("tokenizer.json", TIKTOKEN, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
SPARE_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", TEKKEN, "chat_template.json")
"""Files that are seldom read where there is a tokenizer.json, so that a cache may then lack them."""
NOT_CACHED = "it is not in the cache"
RETRY_SECONDS = 15  # a failure after this long is the last. The client's own retries count toward it.
MAX_RETRY_AFTER_SECONDS = 30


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
    return _from_hub(model, revision, partial(_fetch_model, overrides=overrides, weights=weights))


def locate_head(name: str, revision: str | None, check: Callable[[Path], object], *, weights: bool = True) -> Path:
    """The folder of a draft head. Its weights are downloaded only once `check` has not refused its config."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        check(folder)
        return folder.resolve()
    return _from_hub(name, revision, partial(_fetch_head, check=check, weights=weights))


def locate_tokenizer(name: str, flag: str = "--tokenizer-path") -> Path:
    """The folder of a tokenizer that is named apart from its model. `flag` is for errors."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise StartupError(f"{flag} {name} is not a folder")
        folder = _from_hub(name, None, _fetch_tokenizer)
    if vocabulary_file(folder) is None:
        raise StartupError(f"{flag} {name} has none of {', '.join(TOKENIZER_FILES)}")
    return folder.resolve()


class _MissingFilesError(Exception):
    """The client returned a folder that lacks some of the files that it was asked for."""


class _Snapshot:
    """A repository's files at one commit. Without a `listing` of them, only the cache is read."""

    def __init__(self, name: str, revision: str | None, listing: list[str] | None = None) -> None:
        self.name = name
        self._revision = revision
        self._listing = listing

    @classmethod
    def on_hub(cls, name: str, revision: str | None) -> "_Snapshot":
        """That of the commit whose config the hub serves.

        A branch may move between downloads, and a mirror may name a commit that it lacks.
        """
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, list_repo_files
        from huggingface_hub.errors import EntryNotFoundError

        _show_progress(False)
        with contextlib.suppress(EntryNotFoundError):  # a tokenizer's repository needs no config.json
            get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision))  # a download would retry for 23 s
            revision = Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
        return cls(name, revision, list_repo_files(name, revision=revision))

    def fetch(self, patterns: Collection[str], *, essential: Collection[str] = (), quiet: bool = True) -> Path:
        """The folder in the cache, once it has the files that match. From the cache, it must have the `essential`."""
        from huggingface_hub import snapshot_download

        _show_progress(not quiet)
        patterns = ["config.json", *patterns]
        offline = self._listing is None
        folder = Path(
            snapshot_download(self.name, revision=self._revision, allow_patterns=patterns, local_files_only=offline)
        )
        if self._listing is not None:
            essential = [name for name in self._listing if any(fnmatchcase(name, each) for each in patterns)]
        if missing := [name for name in essential if not (folder / name).exists()]:
            raise _MissingFilesError(f"the cache lacks {missing[0]}")
        return folder

    def has(self, name: str, folder: Path) -> bool:
        """Whether it has a file. `folder` is its own in the cache."""
        return (folder / name).exists() if self._listing is None else name in self._listing

    def fetch_spare(self, patterns: Collection[str]) -> None:
        """Fetches files that can be done without, unless only the cache is read."""
        if self._listing is not None:
            self.fetch(patterns)


def _fetch_model(snapshot: _Snapshot, overrides: str | None, weights: bool) -> Path:
    folder = snapshot.fetch(SIDE_FILES, essential=["config.json"])
    family = check_supported(snapshot.name, folder, overrides)
    snapshot.fetch(["generation_config.json"])
    _fetch_tokenizer(snapshot)
    if not weights:
        return folder
    if family not in FAMILIES and not any((folder / name).exists() for name in (WEIGHTS, INDEX)):
        _check_transformers_layers(snapshot.name, folder, overrides)
    return _fetch_safetensors(snapshot, folder)


def _fetch_head(snapshot: _Snapshot, check: Callable[[Path], object], weights: bool) -> Path:
    folder = snapshot.fetch(SIDE_FILES, essential=["config.json"])
    check(folder)
    if not weights:
        return folder
    if snapshot.has(PICKLED_WEIGHTS, folder) and not (snapshot.has(WEIGHTS, folder) or snapshot.has(INDEX, folder)):
        return snapshot.fetch([PICKLED_WEIGHTS], quiet=(folder / PICKLED_WEIGHTS).exists())
    return _fetch_safetensors(snapshot, folder)


def _fetch_safetensors(snapshot: _Snapshot, folder: Path) -> Path:
    if not (folder / WEIGHTS).exists():
        snapshot.fetch([INDEX])
    if not (folder / INDEX).exists() or (folder / WEIGHTS).exists():
        return snapshot.fetch([WEIGHTS], essential=[WEIGHTS], quiet=(folder / WEIGHTS).exists())
    shards = weight_files(folder)
    names = [os.path.relpath(shard, folder) for shard in shards]
    # A repository may have one file of weights beside an index that is out of date.
    patterns = [WEIGHTS, *map(glob.escape, names)]
    return snapshot.fetch(patterns, essential=names, quiet=all(shard.exists() for shard in shards))


def _check_transformers_layers(model: str, folder: Path, overrides: str | None) -> None:
    """Refuses a model that transformers' layers cannot serve, as far as that shows without its weights."""
    command = [sys.executable, "-P", "-m", "pdserve.models.generic", str(folder), overrides or ""]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise StartupError(done.stdout.strip() or f"checking {model} failed with the status {done.returncode}")


def _fetch_tokenizer(snapshot: _Snapshot) -> Path:
    folder = snapshot.fetch(TOKENIZER_PATTERNS)
    if (folder / "tokenizer.json").exists():
        snapshot.fetch_spare(SPARE_TOKENIZER_FILES)
    else:
        snapshot.fetch(SPARE_TOKENIZER_FILES)
    return folder


def _from_hub(name: str, revision: str | None, fetch: Callable[[_Snapshot], Path]) -> Path:
    """Fetches from the hub, or else from the cache. A hub that is busy is asked again."""
    deadline = time.monotonic() + RETRY_SECONDS
    pause = 1
    while True:
        try:
            return fetch(_Snapshot.on_hub(name, revision))
        except StartupError:
            raise
        except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
            failure = error
        cached = _from_cache(name, revision, fetch, failure)
        if isinstance(cached, Path):
            return cached
        if not _is_passing(failure) or time.monotonic() >= deadline:
            raise StartupError(_describe(name, revision, failure, cached)) from failure
        seconds = max(pause, _retry_after(failure))
        log.warning("fetching %s again in %g s, since %s", name, seconds, _hub_problem(failure))
        time.sleep(seconds)
        pause *= 2


def _from_cache(name: str, revision: str | None, fetch: Callable[[_Snapshot], Path], failure: Exception) -> Path | str:
    """The folder in the cache, if that can stand in for the hub after this failure. Or else what it lacks."""
    from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RevisionNotFoundError

    if isinstance(failure, HFValidationError | RevisionNotFoundError):
        return ""
    try:
        folder = fetch(_Snapshot(name, revision))
    except _MissingFilesError as error:
        return str(error)
    except LocalEntryNotFoundError as error:  # one of its subclasses names the files that a snapshot lacks
        return NOT_CACHED if type(error) is LocalEntryNotFoundError else one_line(error)
    if _is_passing(failure) and vocabulary_file(folder) is None:
        return "the cache lacks its tokenizer"
    log.info("taking %s from the cache, since %s", name, _hub_problem(failure))
    return folder


def _show_progress(shown: bool) -> None:
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        (enable_progress_bars if shown else disable_progress_bars)()


def _http_error(error: Exception) -> "HfHubHTTPError | None":
    """The hub's answer, if that is why the client failed."""
    from huggingface_hub.errors import HfHubHTTPError

    return next((cause for cause in (error, error.__cause__) if isinstance(cause, HfHubHTTPError)), None)


def _is_passing(error: Exception) -> bool:
    """Whether the hub is there, but limits its rate or has a fault."""
    answer = _http_error(error)
    if answer is None:
        return isinstance(error, _MissingFilesError)
    return answer.response.status_code in (408, 429) or answer.response.status_code >= 500


def _retry_after(error: Exception) -> int:
    """The seconds that the hub asks a client to wait."""
    answer = _http_error(error)
    seconds = "" if answer is None else answer.response.headers.get("Retry-After", "")
    return min(int(seconds), MAX_RETRY_AFTER_SECONDS) if seconds.isdecimal() else 0


def _hub_problem(error: Exception) -> str:
    from huggingface_hub import is_offline_mode

    if is_offline_mode():
        return "HF_HUB_OFFLINE is set"
    if answer := _http_error(error):
        return f"the hub answered {answer.response.status_code}"
    if isinstance(error, _MissingFilesError):
        return "the hub did not send all of its files"
    if isinstance(error, OSError) and error.errno is not None:
        return f"the download failed ({one_line(error)})"
    return f"the hub cannot be reached ({one_line(error)})"


def _describe(name: str, revision: str | None, error: Exception, cache_problem: str) -> str:
    """The error for a repository that could be had neither from the hub nor from the cache."""
    from huggingface_hub.errors import HFValidationError, RevisionNotFoundError

    named = repr(name) + (f" at the revision {revision}" if revision else "")
    unknown = f"unknown model {named}: there is no such folder, and"
    if isinstance(error, HFValidationError):
        return f"{unknown} that is not a hub name"
    if isinstance(error, RevisionNotFoundError):
        return f"{name} has no branch, tag or commit {revision or 'main'!r} on the hub. Check --revision."
    problem = _hub_problem(error)
    if _is_passing(error):
        return f"cannot fetch {named}: {problem}, and {cache_problem}. Try again later."
    if _http_error(error):
        advice = "Check the name and --revision" if revision else "Check the name"
        return f"{unknown} {problem}. {advice}; a gated model needs HF_TOKEN."
    if cache_problem == NOT_CACHED:
        return f"{unknown} {problem}"
    return f"cannot fetch {named}: {problem}, and {cache_problem}"
