"""Watches the pods that a selector matches. While the API server is out of reach, the workers stay as they were."""

import asyncio
import logging
import os
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, cast

import aiohttp
import msgspec
import yaml
from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration, CoreV1Api

from router.errors import describe_client_error
from router.workers.pods import ObjectMeta, Pod, PodSync
from router.workers.registry import WorkerRegistry

log = logging.getLogger(__name__)

OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
WATCH_SECONDS = 30  # after which the server ends a watch, so that a connection which has died in silence is noticed
ANSWER_SECONDS = 10
RETRY_SECONDS = (0.1, 2.0)  # the first wait, and the longest
EXPIRED = 410


class DiscoveryError(Exception):
    """A mistake in the set-up, which waiting will not cure."""


class _ApiServerError(Exception):
    def __init__(self, code: int, body: bytes) -> None:
        try:
            message = msgspec.json.decode(body, type=_ApiStatus).message
        except msgspec.DecodeError:
            message = body[:200].decode(errors="replace")
        super().__init__(f"{code} {' '.join(message.split())}")
        self.code = code


class _ApiStatus(msgspec.Struct):
    code: int = 0
    message: str = ""


class _PodList(msgspec.Struct):
    metadata: ObjectMeta
    items: list[Pod]


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class KubernetesDiscovery:
    def __init__(self, fleet: WorkerRegistry, selector: str, namespace: str | None) -> None:
        self._roster, self._pods, self._selector, self._namespace = (
            fleet.model_index,
            PodSync(fleet),
            selector,
            namespace,
        )
        self._roster.starting = True
        self._wait, self._trouble = RETRY_SECONDS[0], ""

    async def run(self) -> None:
        """Ends only with a DiscoveryError, and only before it has first listed the pods."""
        while True:
            try:
                async with self._connect() as api:
                    version = await self._list(api)
                    while True:
                        version = await self._watch(api, version)
            except _ApiServerError as error:
                if self._roster.starting and error.code in (400, 401):
                    raise DiscoveryError(f"--k8s-selector: the API server answers {error}") from None
                if self._roster.starting and error.code == 403:
                    raise DiscoveryError(f"--k8s-selector needs to list and watch pods: {error}") from None
                if error.code != EXPIRED:
                    self._report(str(error))
            except DiscoveryError as error:
                if self._roster.starting:
                    raise
                self._report(str(error))
            except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
                self._report(describe_client_error(error) if isinstance(error, aiohttp.ClientError) else repr(error))
            await asyncio.sleep(self._wait * random.uniform(0.5, 1))
            self._wait = min(2 * self._wait, RETRY_SECONDS[1])

    def _report(self, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning("cannot watch pods, so the workers stay as they are: %s", trouble)
        self._trouble = trouble

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[CoreV1Api]:
        """Credentials are read anew, since they may have been rotated."""
        settings, path = Configuration(), os.environ.get("KUBECONFIG") or None
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and path is None:
                config.load_incluster_config(settings)
                self._namespace = self._namespace or OWN_NAMESPACE.read_text().strip()
            else:
                loader = await config.load_kube_config(path, client_configuration=settings, persist_config=False)
                context = (loader.current_context or {})["context"]
                self._namespace = self._namespace or context.get("namespace", "default")
            client = ApiClient(settings)
        except (config.ConfigException, OSError, ValueError, TypeError, yaml.YAMLError) as error:
            cause = " ".join(str(error).split())
            raise DiscoveryError(f"--k8s-selector needs a pod's service account, or a kubeconfig: {cause}") from None
        async with client:
            yield CoreV1Api(client)

    @asynccontextmanager
    async def _ask(self, api: CoreV1Api, seconds: float, **query: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """The library's own models take milliseconds for each pod, during which no stream would be relayed."""
        assert self._namespace is not None
        query |= {"label_selector": self._selector, "_request_timeout": (ANSWER_SECONDS, seconds)}
        raw = await api.list_namespaced_pod(self._namespace, _preload_content=False, **query)
        async with cast(aiohttp.ClientResponse, raw) as response:
            if response.status != 200:
                raise _ApiServerError(response.status, await response.read())
            yield response

    async def _list(self, api: CoreV1Api) -> str:
        async with self._ask(api, ANSWER_SECONDS) as response:
            listed = msgspec.json.decode(await response.read(), type=_PodList)
        if self._roster.starting:
            log.info("%d pods in the namespace %s match %s", len(listed.items), self._namespace, self._selector)
        self._pods.replace(listed.items)
        self._roster.starting = False
        return listed.metadata.resource_version

    async def _watch(self, api: CoreV1Api, version: str) -> str:
        """Returns the version at which to go on."""
        query = {"watch": True, "allow_watch_bookmarks": True, "timeout_seconds": WATCH_SECONDS}
        async with self._ask(api, WATCH_SECONDS + ANSWER_SECONDS, resource_version=version, **query) as response:
            if self._trouble:
                log.info("pods are being watched again")
            self._trouble = ""
            async for line in response.content:
                event = msgspec.json.decode(line, type=_WatchEvent)
                if event.type == "ERROR":
                    raise _ApiServerError(msgspec.json.decode(event.object, type=_ApiStatus).code, bytes(event.object))
                pod = msgspec.json.decode(event.object, type=Pod)
                if event.type != "BOOKMARK":
                    (self._pods.delete if event.type == "DELETED" else self._pods.update)(pod)
                version, self._wait = pod.metadata.resource_version, RETRY_SECONDS[0]
        await asyncio.sleep(RETRY_SECONDS[0])  # a server that is shutting down ends each watch at once
        return version
