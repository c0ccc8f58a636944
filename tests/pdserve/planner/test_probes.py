"""A profile's timings, where the client was too busy to see each token arrive."""

import asyncio
from types import SimpleNamespace

import pytest

from pdserve.errors import StartupError
from pdserve.loadgen.results import RequestTiming
from pdserve.planner.probes import TimingProbe, _Prober


def timed(gap_of):
    async def run(items, _):
        gaps = [gap_of(items[0].output_tokens)] * (items[0].output_tokens - 1)
        return SimpleNamespace(requests=[RequestTiming(0.0, first_token=0.5, gaps=gaps) for _ in items])

    client = SimpleNamespace(run=run, target=SimpleNamespace(url="http://worker"))
    return asyncio.run(_Prober(client, client, SimpleNamespace(context_length=4096)).time(TimingProbe(2, 16)))


def test_an_answer_that_was_read_at_once_is_asked_for_again_at_greater_length():
    assert timed(lambda tokens: 0.002 * (tokens > 20)) == pytest.approx(0.002)


def test_a_worker_whose_tokens_never_come_apart_is_named():
    with pytest.raises(StartupError, match="http://worker never ran 2 requests at a steady pace"):
        timed(lambda _: 0.0)
