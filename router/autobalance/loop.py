"""--auto-balance: reads the workers' health, and orders the switches that follow from it."""

import asyncio
import logging
import time

import aiohttp
import msgspec

from router.autobalance.rules import READ_SECONDS, AutoBalanceSettings, RoleBalancer
from router.errors import describe_client_error, error_message
from router.policy.policies import Role
from router.workers.pairing import ModelWorkers
from router.workers.registry import WorkerRegistry
from router.workers.worker import Worker, fingerprint_differences

log = logging.getLogger(__name__)


async def keep_balanced(fleet: WorkerRegistry, rules: AutoBalanceSettings) -> None:
    balances: dict[str | None, RoleBalancer] = {}
    while not fleet.draining:
        models = fleet.model_index.models()
        balances = {name: balances.get(name) or RoleBalancer(rules) for name in models}
        said = await asyncio.gather(*(_weigh(fleet, model, balances[name]) for name, model in models.items()))
        fleet.balance_reasons = dict(zip(models, said, strict=True))
        await asyncio.sleep(READ_SECONDS)


async def _weigh(fleet: WorkerRegistry, model: ModelWorkers, balance: RoleBalancer) -> str:
    if fleet.model_index.expects(model) or not model.healthy:
        return "waiting for workers"
    if any(fingerprint_differences(model.healthy[0].fingerprint, worker.fingerprint) for worker in model.healthy):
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


async def _switch(fleet: WorkerRegistry, worker: Worker, role: Role, reason: str) -> str | None:
    """Returns what went wrong."""
    body = msgspec.json.encode({"role": role, "reason": reason})
    try:
        async with asyncio.timeout(fleet.settings.heartbeat_timeout):
            async with fleet.send(worker, {}, "POST", "/role", body) as answer:
                if answer.status != 200:
                    return f"{worker} refuses to switch: {answer.status} {error_message(await answer.read()) or ''}"
    except TimeoutError:
        return f"{worker} does not answer the order to switch"
    except aiohttp.ClientError as error:
        return f"{worker} cannot be told to switch: {describe_client_error(error)}"
    fleet.set_role(worker, role)
    await fleet.wait_until_probed([worker])
    return None
