"""The ids that clients get for tool calls.

Some models write an id of their own, such as the 0 in Kimi's `functions.get_weather:0`. Clients cannot be given that:
it may come again in a later turn, and they need ids that are unique in a conversation. But the next prompt must repeat
it, to hit the prefix cache. So it travels at the end of our id, and `written_id` finds it there.
"""

import hashlib
import re
import string

ALPHANUMERIC = string.ascii_letters + string.digits
NUM_LETTERS = 24
NUM_SHORT_LETTERS = 9  # Mistral's templates take no other length

_WITH_WRITTEN_ID = re.compile(f"call_[{ALPHANUMERIC}]{{{NUM_LETTERS}}}_(.+)")


def make_call_id(seed: int, choice: int, index: int, written: str | None, *, short: bool) -> str:
    """It follows from the seed, so a resumed stream has the same. `written` is the model's own id, if any."""
    digest = hashlib.sha256(f"{seed} {choice} {index}".encode()).digest()
    letters = "".join(ALPHANUMERIC[byte % len(ALPHANUMERIC)] for byte in digest[:NUM_LETTERS])
    if written is not None:
        return f"call_{letters}_{written}"
    return letters[:NUM_SHORT_LETTERS] if short else f"call_{letters}"


def written_id(call_id: str) -> str | None:
    """The model's own id in one that `make_call_id` made."""
    found = _WITH_WRITTEN_ID.fullmatch(call_id)
    return found[1] if found else None
