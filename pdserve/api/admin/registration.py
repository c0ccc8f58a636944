"""Registers this worker with the balancer at --lb-url, again and again, so that neither has to start first."""

import asyncio
import logging
import os
from urllib.parse import urlsplit

from pdserve.api.state import ServerState
from pdserve.config import Address
from pdserve.errors import one_line
from pdserve.system.cluster_key import REGISTRATION_VARIABLE, header_value
from pdserve.system.network import advertised_host, local_host_towards
from router.protocol.headers import CLUSTER_KEY_HEADER

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
REPEAT_SECONDS = 2.0  # a restarted balancer has forgotten us
ADVICE = {
    401: ". Give both the same cluster key and --api-key.",
    403: (
        ". Beyond loopback, give both the same cluster key, or the balancer --trust-network. "
        "If --lb-url has another name for a balancer on loopback, give it that in --allowed-hosts."
    ),
}


async def keep_registered(state: ServerState, cluster_keys: tuple[bytes, ...], balancer_url: str) -> None:
    """Posts to the balancer's /register until it is cancelled. Each problem is logged once, when it first appears."""
    import aiohttp  # nothing else in this process needs it, and it takes a quarter of a second

    api_key = state.config.api_key
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    token_from_up = os.environ.get(REGISTRATION_VARIABLE)  # `pdserve up` gives one to the workers that it starts
    if token_from_up or cluster_keys:
        headers[CLUSTER_KEY_HEADER] = token_from_up or header_value(cluster_keys)

    last_problem = ""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5), headers=headers) as client:
        while True:
            try:
                body = await _registration(state, balancer_url, with_pid=bool(token_from_up))
                async with client.post(f"{balancer_url}/register", json=body, allow_redirects=False) as response:
                    problem = "" if response.ok else f"it answered {response.status}{ADVICE.get(response.status, '')}"
            except (aiohttp.ClientError, OSError) as error:
                problem = one_line(error)
            if problem and problem != last_problem:
                log.warning("cannot register with %s yet, and will keep trying: %s", balancer_url, problem)
            last_problem = problem
            await asyncio.sleep(RETRY_SECONDS if problem else REPEAT_SECONDS)


async def _registration(state: ServerState, balancer_url: str, *, with_pid: bool) -> dict[str, str | int | None]:
    """The body for /register: this worker's present role, and where the balancer can reach it."""
    config = state.config
    host = advertised_host(config.host, config.advertise_host)
    if not host:
        host = await asyncio.to_thread(local_host_towards, urlsplit(balancer_url).hostname or "")
    role = state.engine.role
    body: dict[str, str | int | None] = {"mode": role, "registry_url": f"http://{Address(host, config.port)}"}
    if role == "prefill":
        body["bootstrap_port"] = state.bootstrap_port
    if with_pid:
        body["pid"] = os.getpid()
    return body
