"""Proof that two ends share a cluster key, and seals on their later messages. Nothing is encrypted.

The caller sends `prove`, the listener checks it with `admit` and sends the answer, and the caller
checks that with `confirm`. The context holds a fresh nonce from each, so a recording is of no use.
With no key the same steps run on an empty one, and the seals are checksums.
"""

import hashlib
import hmac
import itertools
from collections.abc import Sequence

MOST_KEYS = 2  # the new one and the old, during a rotation
NONCE_BYTES = 16
TAG_BYTES = 16
PROOF_BYTES = MOST_KEYS * TAG_BYTES


class Seal:
    """Tags the messages of one connection. One that is altered, repeated, dropped or out of order does not pass."""

    def __init__(self, sending_key: bytes, receiving_key: bytes) -> None:
        self._sending_key = sending_key
        self._receiving_key = receiving_key
        self._sent = itertools.count()
        self._received = itertools.count()

    def wrap(self, message: bytes) -> bytes:
        """The next outgoing message, with its tag after it."""
        return message + _tag(self._sending_key, next(self._sent), message)

    def unwrap(self, sealed: bytes) -> bytes | None:
        """The next incoming message without its tag, or None if the tag is wrong."""
        message = sealed[:-TAG_BYTES]
        tag = sealed[-TAG_BYTES:]
        return message if hmac.compare_digest(tag, _tag(self._receiving_key, next(self._received), message)) else None


def prove(keys: Sequence[bytes], context: bytes) -> bytes:
    """The caller's proof: one tag over the context for each key that it holds."""
    return b"".join(_derive(key, b"proof", context)[:TAG_BYTES] for key in _padded(keys))


def admit(keys: Sequence[bytes], context: bytes, proof: bytes) -> tuple[bytes, Seal] | None:
    """The answer to send and the listener's seal, if the proof is of one of these keys."""
    for key, start in itertools.product(_padded(keys), range(0, PROOF_BYTES, TAG_BYTES)):
        if hmac.compare_digest(proof[start : start + TAG_BYTES], _derive(key, b"proof", context)[:TAG_BYTES]):
            seal = Seal(_derive(key, b"listener", context), _derive(key, b"caller", context))
            return _derive(key, b"answer", context)[:TAG_BYTES], seal
    return None


def confirm(keys: Sequence[bytes], context: bytes, answer: bytes) -> Seal | None:
    """The caller's seal, if the listener holds one of these keys."""
    for key in _padded(keys):
        if hmac.compare_digest(answer, _derive(key, b"answer", context)[:TAG_BYTES]):
            return Seal(_derive(key, b"caller", context), _derive(key, b"listener", context))
    return None


def _padded(keys: Sequence[bytes]) -> list[bytes]:
    """Exactly MOST_KEYS keys, with repeats, so that every proof has the same length."""
    if len(keys) > MOST_KEYS:
        raise ValueError(f"at most {MOST_KEYS} keys can be in use at once")
    return list(itertools.islice(itertools.cycle(keys or [b""]), MOST_KEYS))


def _derive(key: bytes, purpose: bytes, context: bytes) -> bytes:
    return hmac.digest(key, purpose + b"\0" + context, "sha256")


def _tag(key: bytes, number: int, message: bytes) -> bytes:
    return hashlib.blake2b(message, digest_size=TAG_BYTES, key=key, salt=number.to_bytes(16, "little")).digest()
