"""Tells a load balancer about this worker, again and again, so that neither has to start first."""

import asyncio
import logging
import os
from urllib.parse import urlsplit

import aiohttp

from pdserve.api.input.processor import ServerState
from pdserve.errors import one_line
from pdserve.ipc.request import Address
from pdserve.system.cluster_key import HEADER, REGISTRATION_VARIABLE, header_value
from pdserve.system.network import advertised_host, local_host_towards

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


async def keep_registered(worker: ServerState, keys: tuple[bytes, ...], balancer: str) -> None:
    config, said = worker.config, None
    headers = {"authorization": f"Bearer {config.api_key}"} if config.api_key else {}
    token_from_up = os.environ.get(REGISTRATION_VARIABLE)
    if token_from_up or keys:
        headers[HEADER] = token_from_up or header_value(keys)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5), headers=headers) as client:
        while True:
            try:
                host = advertised_host(config.host, config.advertise_host)
                host = host or await asyncio.to_thread(local_host_towards, urlsplit(balancer).hostname or "")
                body = {"mode": worker.engine.role, "registry_url": f"http://{Address(host, config.port)}"}
                extra = {"bootstrap_port": worker.bootstrap_port} if worker.engine.role == "prefill" else {}
                extra |= {"pid": os.getpid()} if token_from_up else {}
                async with client.post(f"{balancer}/register", json=body | extra, allow_redirects=False) as response:
                    problem = "" if response.ok else f"it answered {response.status}"
                    problem += ADVICE.get(response.status, "")
            except (aiohttp.ClientError, OSError) as error:
                problem = one_line(error)
            if problem and problem != said:
                log.warning("cannot register with %s yet, and will keep trying: %s", balancer, problem)
            said = problem
            await asyncio.sleep(RETRY_SECONDS if problem else REPEAT_SECONDS)
