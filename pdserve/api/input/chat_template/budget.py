"""Bounds the work of rendering a long chat. Some templates look back over all earlier messages for each one.

Work is counted in Python calls, which Jinja makes for every look-up. Unlike a time limit, the count is the same on
every worker, so both legs of a request decide alike.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from pdserve.errors import RequestError

UNCOUNTED_ITEMS = 256  # counting slows a render down, and no template takes long for so few
BASE_CALLS = 6_000_000
CALLS_PER_ITEM = 200


class _OverBudget(BaseException):
    """Not an Exception, which would be taken for the template's own refusal."""


@contextmanager
def render_budget(num_items: int) -> Iterator[None]:
    """Refuses the request if the block works too long for `num_items` messages, tool calls and tools."""
    if num_items <= UNCOUNTED_ITEMS:
        yield
        return
    calls_left = BASE_CALLS + CALLS_PER_ITEM * num_items

    def count_call(frame: FrameType, event: str, argument: object) -> None:
        nonlocal calls_left
        calls_left -= 1
        if calls_left < 0:
            raise _OverBudget

    earlier = sys.gettrace()
    sys.settrace(count_call)  # for this thread alone
    try:
        yield
    except _OverBudget:
        raise RequestError(
            f"the model's chat template takes too long to render {num_items} messages, calls and tools. Send fewer."
        ) from None
    finally:
        sys.settrace(earlier)
