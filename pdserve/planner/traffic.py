"""A workload as the simulated workers and balancer see it."""

import statistics
from collections import defaultdict
from itertools import count

import msgspec
from msgspec.structs import replace

from pdserve.loadgen.workload import BenchRequest, RandomTokens
from pdserve.planner.profile import WorkerProfile
from pdserve.state.layout import CacheGroup, StateLayout
from router.policy.placement import RoutingInput
from router.policy.prompt_hash import BYTES_PER_TOKEN

MIN_PAGES_PER_PROMPT = 16
MAX_PAGE_SIZE = 512


class SimulatedTraffic:
    """The prompts of a workload, as tokens for the workers and as routing inputs for the balancer.

    A run of random tokens becomes one token, repeated. So two prompts are equal wherever the real ones would be.
    """

    def __init__(self, items: list[BenchRequest]) -> None:
        self.items = items
        self._token_by_key: defaultdict[int, int] = defaultdict(count(1).__next__)
        self.routing_inputs = [RoutingInput({"text": msgspec.Raw(self._text(item))}) for item in items]
        self._mean_prompt_tokens = statistics.fmean(item.input_tokens for item in items)

    def tokens(self, item: BenchRequest) -> list[int]:
        tokens: list[int] = []
        for part in item.parts:
            tokens += [self._token_by_key[part.key]] * part.length if isinstance(part, RandomTokens) else part
        return tokens

    def layout(self, size: WorkerProfile) -> StateLayout:
        """A worker's layout, with larger pages in the same memory if prompts are long: simulating costs by the page."""
        layout = size.layout
        max_page_size = min(self._mean_prompt_tokens / MIN_PAGES_PER_PROMPT, MAX_PAGE_SIZE)
        factor = 1
        while 2 * factor * layout.page_size <= max_page_size and CacheGroup.WINDOW not in layout.cache_groups:
            factor *= 2
        num_full_pages, *other_groups = layout.pages
        if num_full_pages:
            num_full_pages = max(1, num_full_pages // factor)
        return replace(layout, page_size=layout.page_size * factor, pages=(num_full_pages, *other_groups))

    def _text(self, item: BenchRequest) -> bytes:
        """The prompt with as many bytes to a token as the balancer assumes."""
        return b"".join(
            self._token_by_key[part.key].to_bytes(BYTES_PER_TOKEN) * part.length
            if isinstance(part, RandomTokens)
            else b"".join(token.to_bytes(BYTES_PER_TOKEN) for token in part)
            for part in item.parts
        )
