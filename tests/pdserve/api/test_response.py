"""How a response is written, and the memory that it may hold."""

import asyncio
import json
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from pdserve.api.output.collector import MIN_SHARED_BYTES, PRIVATE_BYTES, OutputCollector, ResponseMemoryBudget
from pdserve.api.routes.response import json_parts
from pdserve.errors import RequestError
from pdserve.ipc.request import EngineRequest, TokenOutput
from pdserve.sampling.params import SampledToken, SamplingParams


@pytest.mark.parametrize("items", [[], [1], [{"a": [2]}, "b", None]])
def test_json_in_parts_is_the_json_of_the_whole(items):
    assert json.loads(b"".join(json_parts(iter(items)))) == items
    parts = json_parts({"before": 1, "choices": iter(items), "after": items})
    assert json.loads(b"".join(parts)) == {"before": 1, "choices": items, "after": items}


def test_large_responses_share_a_budget_and_the_oldest_and_the_small_always_go_on():
    budget = ResponseMemoryBudget(0)
    with budget.open() as oldest, budget.open() as small:
        assert oldest.grow(PRIVATE_BYTES + MIN_SHARED_BYTES // 2)
        for _ in range(2):  # what a response held is free again once it has ended
            with budget.open() as later:
                assert later.grow(PRIVATE_BYTES + MIN_SHARED_BYTES)
                assert not later.grow(1)
        assert oldest.grow(MIN_SHARED_BYTES)
        assert small.grow(PRIVATE_BYTES)


def test_a_client_that_reads_nothing_has_its_request_stopped_once_memory_is_short():
    request = EngineRequest(7, [1], SamplingParams(10**6), 0)
    engine = Mock(submit=lambda *_, **__: nullcontext())
    prompt = SimpleNamespace(request=request)
    choice = Mock(finish_reason=None, engine_request=request, index_in_prompt=0, tokens=[], prompt=prompt)
    collector = OutputCollector(engine, [choice], {}, hands_over=False, json_share=0)
    large_output = TokenOutput(7, 0, SampledToken(5, 0.0, bytes(1 << 20)))
    budget = ResponseMemoryBudget(0)

    async def stall():
        with budget.open() as oldest, budget.open() as older, budget.open() as memory:
            oldest.grow(PRIVATE_BYTES + 1)  # it is not counted, so it takes a second to spend the budget
            older.grow(PRIVATE_BYTES + MIN_SHARED_BYTES)
            updates = collector.run(memory)
            collector.queue.put_nowait(TokenOutput(7, 0, SampledToken(5)))
            await anext(updates)
            num_unread = 0
            while not engine.cancel.called:
                collector.queue.put_nowait(large_output)
                num_unread += 1
            assert num_unread == PRIVATE_BYTES >> 20
            engine.cancel.assert_called_once_with([7])
            with pytest.raises(RequestError, match="memory for large requests") as raised:
                await anext(updates)
            assert raised.value.failure.status == 429

    asyncio.run(stall())
