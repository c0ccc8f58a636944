"""Reads the cluster key, or the two of a rotation, and says how HTTP callers show it."""

import hmac
import logging
import os
import re
from pathlib import Path

from pdserve.errors import StartupError

log = logging.getLogger(__name__)

CLUSTER_KEY_VARIABLE = "PDSERVE_CLUSTER_KEY"
REGISTRATION_VARIABLE = "PDSERVE_REGISTRATION_TOKEN"  # internal: lets the workers of `up` register without a key
HEADER = "x-pdserve-key"
MAX_KEYS = 2
MAX_FILE_BYTES = 4096
MIN_SAFE_LENGTH = 16


def read_keys(file: str | None) -> tuple[bytes, ...]:
    """From the file if one is named, else from the environment. Errors never quote a key."""
    if file is not None:
        origin, text = f"--cluster-key-file {file}", _read(Path(file))
    elif CLUSTER_KEY_VARIABLE in os.environ:
        origin, text = CLUSTER_KEY_VARIABLE, os.environ[CLUSTER_KEY_VARIABLE]
    else:
        return ()
    # As in an environment file, there may be comments, quotes and the variable's name.
    text = re.sub(rf"(?<!\S)#[^\r\n]*|(export\s+)?{CLUSTER_KEY_VARIABLE}\s*=", "", text.replace("\ufeff", ""))
    keys = list(dict.fromkeys(filter(None, (key.strip().strip("'\"") for key in re.split(r"[,\r\n]", text)))))
    if not keys:
        raise StartupError(f"{origin} holds no key. Make one with `openssl rand -hex 32`.")
    if len(keys) > MAX_KEYS:
        raise StartupError(f"{origin} holds {len(keys)} keys, between commas or lines. Give one, or two in a rotation.")
    if not all(key.isprintable() and " " not in key for key in keys):
        raise StartupError(f"a key in {origin} is not one word of plain text. Make one with `openssl rand -hex 32`.")
    if min(map(len, keys)) < MIN_SAFE_LENGTH:
        log.warning("a cluster key of under %d characters can be guessed from one overheard handshake", MIN_SAFE_LENGTH)
    return tuple(key.encode() for key in keys)


def header_value(keys: tuple[bytes, ...]) -> str:
    """The value of `HEADER`. Whoever overhears it still cannot pair with a worker."""
    return ",".join(hmac.digest(key, b"admin", "sha256").hex() for key in keys)


def accepted_tokens(keys: tuple[bytes, ...]) -> tuple[str, ...]:
    """What admits to the routes that act on a cluster."""
    return (*(key.decode() for key in keys), *filter(None, header_value(keys).split(",")))


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StartupError(f"cannot read --cluster-key-file {path}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise StartupError(f"--cluster-key-file {path} is over {MAX_FILE_BYTES} bytes, so it is not a key")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise StartupError(
            f"--cluster-key-file {path} is not UTF-8 text. If its encoding is another, such as UTF-16, save it as "
            "UTF-8. Make a key with `openssl rand -hex 32`."
        ) from error
