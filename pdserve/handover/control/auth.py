"""Who may call the bootstrap server. A caller fetches a challenge, and proves its key over that and its request."""

import hmac
import secrets

from transfer_backends.sockets.keys import admit, prove

SCHEME = "pdserve-key"
CHALLENGE_LIFETIME_SECONDS = 30


def authorization_header(keys: tuple[bytes, ...], challenge: str, method: str, target: str, body: bytes = b"") -> str:
    """The value of the Authorization header for one request. `target` is its path with its query."""
    proof = prove(keys, _proof_context(challenge, method, target, body))
    return f"{SCHEME} {challenge} {proof.hex()}"


class ChallengeVerifier:
    """Issues challenges, and accepts each once, with a proof of a cluster key.

    A challenge is "expiry.nonce.signature". It is signed and not stored, so strangers cannot use up the memory.
    """

    def __init__(self, keys: tuple[bytes, ...]) -> None:
        self._keys = keys
        self._signing_secret = secrets.token_bytes(32)
        self._spent: dict[str, float] = {}  # the challenges that have been used, and until when to remember them

    def challenge(self, now: float) -> str:
        """A fresh challenge."""
        return self._signed(f"{int(now) + CHALLENGE_LIFETIME_SECONDS}.{secrets.token_hex(16)}")

    def admits(self, header: str, method: str, target: str, body: bytes, now: float) -> bool:
        """Whether an Authorization header proves a key for this very request. If so, its challenge is spent."""
        self._forget_expired(now)
        try:
            scheme, challenge, proof = header.split(" ")
            if scheme != SCHEME or not self._is_usable(challenge, now):
                return False
            if admit(self._keys, _proof_context(challenge, method, target, body), bytes.fromhex(proof)) is None:
                return False
        except ValueError:  # it is malformed
            return False
        self._spent[challenge] = now + CHALLENGE_LIFETIME_SECONDS
        return True

    def _is_usable(self, challenge: str, now: float) -> bool:
        """Whether this object has issued a challenge, and it has neither expired nor been spent."""
        unsigned = challenge.rpartition(".")[0]
        if not hmac.compare_digest(challenge.encode(), self._signed(unsigned).encode()):
            return False
        expiry = int(challenge.partition(".")[0])
        return now < expiry and challenge not in self._spent

    def _forget_expired(self, now: float) -> None:
        while self._spent:
            oldest = next(iter(self._spent))
            if self._spent[oldest] >= now:
                break
            del self._spent[oldest]

    def _signed(self, text: str) -> str:
        signature = hmac.digest(self._signing_secret, text.encode(), "sha256")[:16]
        return f"{text}.{signature.hex()}"


def _proof_context(challenge: str, method: str, target: str, body: bytes) -> bytes:
    return f"http\n{challenge}\n{method}\n{target}\n".encode() + body
