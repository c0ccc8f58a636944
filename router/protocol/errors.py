"""The errors of a worker that the balancer acts on. It passes any other on to the client."""

import re

INVALID = 400  # the request's own fault, unless its message is one of those below
INCOMPATIBLE = 409  # these two workers cannot pair, but others may
OVERLOADED = 429
TRANSFER_FAILED = 502  # the hand-over failed: the link is cut, or either worker is dying
UNAVAILABLE = 503
DEADLINE_EXCEEDED = 504

RETRIED_STATUSES = (INCOMPATIBLE, OVERLOADED, TRANSFER_FAILED, UNAVAILABLE)

# A request that is too large for one worker may fit another. Such a refusal shares its status with other causes, so
# the balancer knows it by how its message ends. Each function below words one, and the pattern after it reads it.


def never_fits(prompt_tokens: int, new_tokens: int, role: str, limit_name: str, limit: int) -> str:
    """The end of an `INVALID` message, for a prompt and answer that exceed the "context length" or the "pool"."""
    return (
        f"a prompt of {prompt_tokens} and an answer of {new_tokens} tokens can never fit "
        f"the {role} worker's {limit_name} of {limit}"
    )


NEVER_FITS = re.compile(
    r"a prompt of (\d{1,20}) and an answer of (\d{1,20}) tokens can never fit the [a-z' ]+ of \d{1,20}$"
)


def text_over_context(num_characters: int, context_length: int) -> str:
    """An `INVALID` message, for a text that is too long to be worth tokenizing."""
    return f"the prompt of {num_characters} characters is too long for the context of {context_length} tokens"


def ids_over_context(context_length: int) -> str:
    """An `INVALID` message, for a list of token ids that is too long to be worth parsing."""
    return f"the prompt is too long: a list of numbers is longer than the context of {context_length}"


OVER_CONTEXT = re.compile(r"(?:is longer than|is too long for) the context of (\d{1,20})(?: tokens)?$")


def answer_does_not_fit(role: str) -> str:
    """An `INCOMPATIBLE` message, for a resumed answer that has already outgrown this worker."""
    return f"the answer so far does not fit this {role} worker"


ANSWER_DOES_NOT_FIT = re.compile(r"the answer so far does not fit this (prefill|decode) worker$")


def exceeded_context(status: int, message: str) -> int | None:
    """The limit in tokens, if this is the error of a request that is too long. A client can then shorten it."""
    if status != INVALID:
        return None
    if NEVER_FITS.search(message):
        return int(message.rpartition(" ")[2])
    match = OVER_CONTEXT.search(message)
    return int(match[1]) if match else None
