"""--auto-balance: reads the workers' health, and orders the switches that follow from it."""

import asyncio
import logging
import time

import aiohttp
import msgspec

from router.balance import READ_SECONDS, Balance, Rules
from router.errors import describe, message_of
from router.fleet import Fleet
from router.policy import Role
from router.teams import Model
from router.worker import Worker, differences

log = logging.getLogger(__name__)


async def keep_balanced(fleet: Fleet, rules: Rules) -> None:
    balances: dict[str | None, Balance] = {}
    while not fleet.draining:
        models = fleet.roster.models()
        balances = {name: balances.get(name) or Balance(rules) for name in models}
        said = await asyncio.gather(*(_weigh(fleet, model, balances[name]) for name, model in models.items()))
        fleet.verdicts = dict(zip(models, said, strict=True))
        await asyncio.sleep(READ_SECONDS)


async def _weigh(fleet: Fleet, model: Model, balance: Balance) -> str:
    if fleet.roster.expects(model) or not model.healthy:
        return "waiting for workers"
    if any(differences(model.healthy[0].fingerprint, worker.fingerprint) for worker in model.healthy):
        return "waiting until the workers are of one version"
    workers = list(model.healthy)
    reason, role, chosen = balance.decide([worker.health for worker in workers], time.monotonic())
    if role is None:
        return reason
    problems = await asyncio.gather(*(_switch(fleet, workers[at], role, reason) for at in chosen))
    if (verdict := "; ".join([reason, *filter(None, problems)])) != reason:
        log.warning("%s", verdict)
        balance.pause(time.monotonic())
    return verdict


async def _switch(fleet: Fleet, worker: Worker, role: Role, reason: str) -> str | None:
    """Returns what went wrong."""
    body = msgspec.json.encode({"role": role, "reason": reason})
    try:
        async with asyncio.timeout(fleet.settings.heartbeat_timeout):
            async with fleet.send(worker, {}, "POST", "/role", body) as answer:
                if answer.status != 200:
                    return f"{worker} refuses to switch: {answer.status} {message_of(await answer.read()) or ''}"
    except TimeoutError:
        return f"{worker} does not answer the order to switch"
    except aiohttp.ClientError as error:
        return f"{worker} cannot be told to switch: {describe(error)}"
    fleet.follow(worker, role)
    await fleet.checked([worker])
    return None
