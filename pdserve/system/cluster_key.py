"""Reads the cluster key, or the two of a rotation, and derives what HTTP callers send to prove that they have it."""

import hmac
import logging
import os
import re
from pathlib import Path

from pdserve.errors import StartupError

log = logging.getLogger(__name__)

CLUSTER_KEY_VARIABLE = "PDSERVE_CLUSTER_KEY"
REGISTRATION_VARIABLE = "PDSERVE_REGISTRATION_TOKEN"  # internal: lets the workers of `up` register without a key
MAX_KEYS = 2  # the new and the old one of a rotation
MAX_FILE_BYTES = 4096
MIN_SAFE_LENGTH = 16


def read_keys(file: str | None) -> tuple[bytes, ...]:
    """The keys in the file if one is named, else those in the environment, if any. Errors never quote a key."""
    if file is not None:
        origin = f"--cluster-key-file {file}"
        text = _read_key_file(Path(file))
    elif CLUSTER_KEY_VARIABLE in os.environ:
        origin = CLUSTER_KEY_VARIABLE  # often a file's contents too, by way of a Kubernetes secret
        text = os.fsencode(os.environ[CLUSTER_KEY_VARIABLE]).decode("utf-8-sig", "surrogateescape")
    else:
        return ()
    # As in an environment file, there may be comments, quotes and the variable's name.
    text = re.sub(rf"(?<!\S)#[^\r\n]*|(export\s+)?{CLUSTER_KEY_VARIABLE}\s*=", "", text)
    entries = (entry.strip().strip("'\"") for entry in re.split(r"[,\r\n]", text))
    keys = list(dict.fromkeys(filter(None, entries)))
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
    """The key header's value: an HMAC for each key. Whoever overhears it still cannot pair with a worker."""
    return ",".join(hmac.digest(key, b"admin", "sha256").hex() for key in keys)


def accepted_tokens(keys: tuple[bytes, ...]) -> tuple[str, ...]:
    """The tokens that the admin routes accept: each key itself, and its part of `header_value`."""
    return (*(key.decode() for key in keys), *filter(None, header_value(keys).split(",")))


def _read_key_file(path: Path) -> str:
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
