import asyncio

import pytest

from pdserve.api.failover import migration
from tests.router.scripted import synchronous


async def story(*requests):
    """Each request is its tokens, and the turns of the event loop that its copy takes."""
    limiter, events = migration.MigrationLimiter(), []

    async def migrate(name, tokens, turns):
        async with limiter.join_wave(tokens) as wait_for_wave:
            events.append(f"copy {name}")
            for _ in range(turns):
                await asyncio.sleep(0)
            events.append(f"copied {name}")
            await wait_for_wave()
            events.append(f"pause {name}")
            for _ in range(turns):
                await asyncio.sleep(0)
            events.append(f"gone {name}")

    await asyncio.wait_for(asyncio.gather(*(migrate(name, *sizes) for name, sizes in enumerate(requests))), 20)
    return events


@synchronous
async def test_no_request_is_paused_while_the_pages_of_another_are_copied():
    events, copying, paused, most = await story(*((10, turns) for turns in (1, 30, 9, 1, 20))), 0, 0, 0
    for verb, _ in map(str.split, events):
        copying += (verb == "copy") - (verb == "copied")
        paused += (verb == "pause") - (verb == "gone")
        most = max(most, copying)
        assert not (copying and paused), events
    assert most == migration.MAX_WAVE_REQUESTS


@synchronous
async def test_a_long_request_migrates_alone():
    events = await story((10, 3), (migration.MAX_WAVE_TOKENS + 1, 3), (10, 3))
    assert [event.split()[1] for event in events] == [*"000011112222"]


@pytest.mark.parametrize("fails", [False, True])
@synchronous
async def test_a_copy_that_hangs_or_fails_does_not_keep_its_wave(monkeypatch, fails):
    monkeypatch.setattr(migration, "STRAGGLER_SECONDS", 60 if fails else 0.01)
    limiter = migration.MigrationLimiter()
    async with limiter.join_wave(1) as wait_for_wave:
        async with limiter.join_wave(1):
            waiting = asyncio.create_task(wait_for_wave())
            await asyncio.sleep(0)
            assert not waiting.done()
            if not fails:
                await asyncio.wait_for(waiting, 20)
        await asyncio.wait_for(waiting, 20)
