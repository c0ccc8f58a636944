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
FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 2.0
VERSION_EXPIRED = 410  # the pods must be listed again, which is routine


class DiscoveryError(Exception):
    """A mistake in the set-up, which waiting will not cure."""


class _ApiStatus(msgspec.Struct):
    code: int = 0
    message: str = ""


class _ApiServerError(Exception):
    def __init__(self, code: int, body: bytes) -> None:
        try:
            message = msgspec.json.decode(body, type=_ApiStatus).message
        except msgspec.DecodeError:
            message = body[:200].decode(errors="replace")
        super().__init__(f"{code} {' '.join(message.split())}")
        self.code = code


class _PodList(msgspec.Struct):
    metadata: ObjectMeta
    items: list[Pod]


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class KubernetesDiscovery:
    """Lists the pods, follows their changes, and starts again after any trouble."""

    def __init__(self, registry: WorkerRegistry, selector: str, namespace: str | None) -> None:
        self._models = registry.model_index
        self._models.starting = True  # until the first list
        self._pods = PodSync(registry)
        self._selector = selector
        self._namespace = namespace
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._logged_trouble = ""

    async def run(self) -> None:
        """Ends only with a DiscoveryError, and only before it has first listed the pods."""
        while True:
            try:
                async with self._connect() as api:
                    version = await self._list(api)
                    while True:
                        version = await self._watch(api, version)
            except _ApiServerError as error:
                if self._models.starting and error.code in (400, 401):
                    raise DiscoveryError(f"--k8s-selector: the API server answers {error}") from None
                if self._models.starting and error.code == 403:
                    raise DiscoveryError(f"--k8s-selector needs to list and watch pods: {error}") from None
                if error.code != VERSION_EXPIRED:
                    self._log_trouble(str(error))
            except DiscoveryError as error:
                if self._models.starting:
                    raise
                self._log_trouble(str(error))
            except aiohttp.ClientError as error:
                self._log_trouble(describe_client_error(error))
            except (TimeoutError, msgspec.DecodeError) as error:
                self._log_trouble(repr(error))
            await asyncio.sleep(self._retry_seconds * random.uniform(0.5, 1))
            self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)

    def _log_trouble(self, trouble: str) -> None:
        if trouble != self._logged_trouble:
            log.warning("cannot watch pods, so the workers stay as they are: %s", trouble)
        self._logged_trouble = trouble

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[CoreV1Api]:
        """Credentials are read anew, since they may have been rotated."""
        configuration = Configuration()
        path = os.environ.get("KUBECONFIG") or None
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and path is None:
                config.load_incluster_config(configuration)
                self._namespace = self._namespace or OWN_NAMESPACE.read_text().strip()
            else:
                loader = await config.load_kube_config(path, client_configuration=configuration, persist_config=False)
                context = (loader.current_context or {})["context"]
                self._namespace = self._namespace or context.get("namespace", "default")
            client = ApiClient(configuration)
        except (config.ConfigException, OSError, ValueError, TypeError, yaml.YAMLError) as error:
            cause = " ".join(str(error).split())
            raise DiscoveryError(f"--k8s-selector needs a pod's service account, or a kubeconfig: {cause}") from None
        async with client:
            yield CoreV1Api(client)

    @asynccontextmanager
    async def _request_pods(
        self, api: CoreV1Api, read_seconds: float, **query: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Gives the raw response. The library's models take milliseconds a pod, in which no stream would be relayed."""
        assert self._namespace is not None
        # Despite their underscores, these options are part of the client's documented interface.
        query |= {"_preload_content": False, "_request_timeout": (ANSWER_SECONDS, read_seconds)}
        raw = await api.list_namespaced_pod(self._namespace, label_selector=self._selector, **query)
        async with cast(aiohttp.ClientResponse, raw) as response:
            if response.status != 200:
                raise _ApiServerError(response.status, await response.read())
            yield response

    async def _list(self, api: CoreV1Api) -> str:
        """Takes in all the pods, and returns the resource version from which to watch them."""
        async with self._request_pods(api, ANSWER_SECONDS) as response:
            pods = msgspec.json.decode(await response.read(), type=_PodList)
        if self._models.starting:
            log.info("%d pods in the namespace %s match %s", len(pods.items), self._namespace, self._selector)
        self._pods.replace(pods.items)
        self._models.starting = False
        return pods.metadata.resource_version

    async def _watch(self, api: CoreV1Api, version: str) -> str:
        """Takes in changes until the server ends the watch, and returns the resource version at which to go on."""
        query = {"watch": True, "allow_watch_bookmarks": True, "timeout_seconds": WATCH_SECONDS}
        read_seconds = WATCH_SECONDS + ANSWER_SECONDS
        async with self._request_pods(api, read_seconds, resource_version=version, **query) as response:
            if self._logged_trouble:
                log.info("pods are being watched again")
            self._logged_trouble = ""
            async for line in response.content:
                event = msgspec.json.decode(line, type=_WatchEvent)
                if event.type == "ERROR":
                    code = msgspec.json.decode(event.object, type=_ApiStatus).code
                    raise _ApiServerError(code, bytes(event.object))
                pod = msgspec.json.decode(event.object, type=Pod)
                if event.type == "DELETED":
                    self._pods.delete(pod)
                elif event.type != "BOOKMARK":
                    self._pods.update(pod)
                version = pod.metadata.resource_version
                self._retry_seconds = FIRST_RETRY_SECONDS
        await asyncio.sleep(FIRST_RETRY_SECONDS)  # a server that is shutting down ends each watch at once
        return version
