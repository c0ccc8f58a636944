"""A workload as the simulated workers and balancer see it."""

import statistics
from collections import defaultdict
from itertools import count

import msgspec

from pdserve.loadgen.workload import BenchRequest, RandomTokens
from pdserve.planner.profile import WorkerProfile
from pdserve.state.layout import CacheGroup, StateLayout
from router.policy.placement import RoutingInput

PAGES_IN_A_PROMPT = 16
LARGEST_PAGE = 512


class SimulatedTraffic:
    def __init__(self, items: list[BenchRequest]) -> None:
        self.items = items
        self._ids: defaultdict[int, int] = defaultdict(count(1).__next__)  # a token for each key
        self.routing_inputs = [RoutingInput({"text": msgspec.Raw(self._text(item))}) for item in items]
        self._usual = statistics.fmean(item.input_tokens for item in items)

    def tokens(self, item: BenchRequest) -> list[int]:
        """Equal wherever the real ones would be."""
        tokens: list[int] = []
        for part in item.parts:
            tokens += [self._ids[part.key]] * part.length if isinstance(part, RandomTokens) else part
        return tokens

    def layout(self, size: WorkerProfile) -> StateLayout:
        """Long prompts get larger pages, in the same memory, since a simulation's time goes by the page."""
        layout, times = size.layout, 1
        most = min(self._usual / PAGES_IN_A_PROMPT, LARGEST_PAGE)
        while 2 * times * layout.page_size <= most and CacheGroup.WINDOW not in layout.cache_groups:
            times *= 2
        full, *rest = layout.pages
        pages = max(1, full // times) if full else 0, *rest
        return msgspec.structs.replace(layout, page_size=layout.page_size * times, pages=pages)

    def _text(self, item: BenchRequest) -> bytes:
        """Four bytes a token, which is what the balancer assumes."""
        return b"".join(
            self._ids[part.key].to_bytes(4) * part.length
            if isinstance(part, RandomTokens)
            else b"".join(token.to_bytes(4) for token in part)
            for part in item.parts
        )
