"""The task of --auto-balance: it reads the workers' health, and tells them of the switches that follow from it."""

import asyncio
import logging
import time

import aiohttp
import msgspec

from router.autobalance.rules import READ_SECONDS, RoleBalancer
from router.errors import describe_client_error, error_message
from router.protocol.health import Role
from router.settings import AutoBalanceSettings
from router.state import RouterState
from router.workers.pairing import ModelWorkers
from router.workers.worker import Worker, fingerprint_differences

log = logging.getLogger(__name__)


async def keep_balanced(state: RouterState, settings: AutoBalanceSettings) -> None:
    """Balances each model apart, until the balancer drains."""
    balancers: dict[str | None, RoleBalancer] = {}
    while not state.draining:
        models = state.registry.model_index.models()
        balancers = {name: balancers.get(name) or RoleBalancer(settings) for name in models}
        reasons = await asyncio.gather(*(_balance(state, model, balancers[name]) for name, model in models.items()))
        state.balance_reasons = dict(zip(models, reasons, strict=True))
        await asyncio.sleep(READ_SECONDS)


async def _balance(state: RouterState, model: ModelWorkers, balancer: RoleBalancer) -> str:
    """Takes one decision for a model and carries it out. Returns its reason, with anything that went wrong."""
    workers = list(model.healthy)
    if not workers or state.registry.model_index.expects_worker(model):
        return "waiting for workers"
    if any(fingerprint_differences(workers[0].fingerprint, worker.fingerprint) for worker in workers):
        return "waiting until the workers are of one version"

    reason, role, chosen = balancer.decide([worker.health for worker in workers], time.monotonic())
    if role is None:
        return reason
    results = await asyncio.gather(*(_switch_role(state, workers[position], role, reason) for position in chosen))
    problems = [problem for problem in results if problem is not None]
    if problems:
        reason = "; ".join([reason, *problems])
        log.warning("%s", reason)
        balancer.note_failed_switch(time.monotonic())
    return reason


async def _switch_role(state: RouterState, worker: Worker, role: Role, reason: str) -> str | None:
    """Tells a worker to take this role. Returns what went wrong, if anything."""
    body = msgspec.json.encode({"role": role, "reason": reason})
    try:
        async with asyncio.timeout(state.settings.heartbeat_timeout):
            async with state.registry.send(worker, {}, "POST", "/role", body) as response:
                if response.status != 200:
                    return f"{worker} refuses to switch: {response.status} {error_message(await response.read())}"
    except TimeoutError:
        return f"{worker} does not answer the order to switch"
    except aiohttp.ClientError as error:
        return f"{worker} cannot be told to switch: {describe_client_error(error)}"
    state.registry.set_role(worker, role)
    await state.registry.wait_until_probed([worker])
    return None
