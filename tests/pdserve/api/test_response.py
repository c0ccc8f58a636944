"""How an answer is written, and what it may hold."""

import asyncio
import json
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from pdserve.api.output import memory_budget
from pdserve.api.output.collector import OutputCollector
from pdserve.api.routes.base import json_parts
from pdserve.errors import RequestError
from pdserve.ipc.request import EngineRequest, TokenOutput
from pdserve.sampling.params import SampledToken, SamplingParams


@pytest.mark.parametrize("items", [[], [1], [{"a": [2]}, "b", None]])
def test_json_in_parts_is_the_json_of_the_whole(items):
    assert json.loads(b"".join(json_parts(iter(items)))) == items
    parts = json_parts({"before": 1, "choices": iter(items), "after": items})
    assert json.loads(b"".join(parts)) == {"before": 1, "choices": items, "after": items}


def test_a_client_that_reads_nothing_has_its_request_stopped_once_memory_is_short():
    request = EngineRequest(7, [1], SamplingParams(10**6), 0)
    engine = Mock(submit=lambda *_: nullcontext())
    choice = Mock(finish=None, leg=request, number=0, tokens=[], prompt=SimpleNamespace(request=request))
    run = OutputCollector(SimpleNamespace(engine=engine, prompts={}), [choice], hands_over=False, json_share=0)
    output = TokenOutput(7, 0, SampledToken(5, 0.0, bytes(1 << 20)))
    memory = memory_budget.ResponseMemoryBudget(0)

    async def stall():
        with memory.open() as older, memory.open() as holding:
            older.grow(memory_budget.OWN_BYTES + memory_budget.LEAST_SHARED_BYTES)
            progress = run.outputs(holding)
            run.queue.put_nowait(TokenOutput(7, 0, SampledToken(5)))
            await anext(progress)
            while not engine.cancel.called:
                run.queue.put_nowait(output)
            assert run.queue.qsize() == memory_budget.OWN_BYTES >> 20
            engine.cancel.assert_called_once_with([7])
            with pytest.raises(RequestError, match="memory for large requests") as raised:
                await anext(progress)
            assert raised.value.failure.status == 429

    asyncio.run(stall())
