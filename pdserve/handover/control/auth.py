"""Who may call the bootstrap server. A caller fetches a challenge, and proves its key over that and its request."""

import hmac
import secrets

from transfer_backends.keys import admit, prove

SCHEME = "pdserve-key"
CHALLENGE_LIFETIME_SECONDS = 30  # of a challenge, in seconds


def authorization_header(keys: tuple[bytes, ...], challenge: str, method: str, target: str, body: bytes = b"") -> str:
    """The value of the header. `target` is the path with its query."""
    return f"{SCHEME} {challenge} {prove(keys, _context(challenge, method, target, body)).hex()}"


class ChallengeVerifier:
    """Challenges are signed, not stored, so strangers cannot use up its memory."""

    def __init__(self, keys: tuple[bytes, ...]) -> None:
        self._keys, self._secret = keys, secrets.token_bytes(32)
        self._spent: dict[str, float] = {}  # and until when, soonest first

    def challenge(self, now: float) -> str:
        return self._signed(f"{int(now) + CHALLENGE_LIFETIME_SECONDS}.{secrets.token_hex(16)}")

    def admits(self, header: str, method: str, target: str, body: bytes, now: float) -> bool:
        while self._spent and self._spent[oldest := next(iter(self._spent))] < now:
            del self._spent[oldest]
        try:
            scheme, challenge, proof = header.split(" ")
            admitted = (
                scheme == SCHEME
                and hmac.compare_digest(challenge.encode(), self._signed(challenge.rpartition(".")[0]).encode())
                and now < int(challenge.partition(".")[0])
                and challenge not in self._spent
                and admit(self._keys, _context(challenge, method, target, body), bytes.fromhex(proof)) is not None
            )
        except ValueError:
            return False
        if admitted:
            self._spent[challenge] = now + CHALLENGE_LIFETIME_SECONDS
        return admitted

    def _signed(self, text: str) -> str:
        return f"{text}.{hmac.digest(self._secret, text.encode(), 'sha256')[:16].hex()}"


def _context(challenge: str, method: str, target: str, body: bytes) -> bytes:
    return f"http\n{challenge}\n{method}\n{target}\n".encode() + body
