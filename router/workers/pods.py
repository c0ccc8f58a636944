"""Keeps the registry equal to a set of Kubernetes pods."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from yarl import URL

from router.protocol.health import ROLES, Role
from router.workers.registry import WorkerRegistry
from router.workers.worker import worker_url

log = logging.getLogger(__name__)

ROLE_LABEL = "app.kubernetes.io/component"
PORT_NAME = "http"
DEFAULT_WORKER_PORT = 30000


class _KubernetesObject(msgspec.Struct, rename="camel", frozen=True):
    """The few fields of an API object that are needed here."""


class ObjectMeta(_KubernetesObject, frozen=True):
    name: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}


class _ContainerPort(_KubernetesObject, frozen=True):
    container_port: int
    name: str = ""


class _Container(_KubernetesObject, frozen=True):
    ports: tuple[_ContainerPort, ...] = ()


class _PodSpec(_KubernetesObject, frozen=True):
    containers: tuple[_Container, ...] | None = None


class _PodStatus(_KubernetesObject, frozen=True):
    phase: str = ""
    ip: str = msgspec.field(name="podIP", default="")


class Pod(_KubernetesObject, frozen=True):
    metadata: ObjectMeta
    spec: _PodSpec = _PodSpec()
    status: _PodStatus = _PodStatus()

    @property
    def url(self) -> str | None:
        """Its worker's URL while it runs. Readiness does not count, since the balancer's own checks are quicker."""
        if not self.status.ip or self.metadata.deletion_timestamp or self.status.phase in ("Succeeded", "Failed"):
            return None
        ports = (port for container in self.spec.containers or () for port in container.ports)
        number = next((port.container_port for port in ports if port.name == PORT_NAME), DEFAULT_WORKER_PORT)
        return worker_url(str(URL.build(scheme="http", host=self.status.ip, port=number)))


class _PodWorker(NamedTuple):
    pod_name: str
    url: str
    role: Role


class PodSync:
    """Adds a worker for each pod that it is told of, and removes it when the pod goes."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._pods: dict[str, _PodWorker | None] = {}  # by name; None for a pod that is no worker, or not yet
        self._added_urls: set[str] = set()

    def replace(self, pods: Iterable[Pod]) -> None:
        self._pods = {pod.metadata.name: self._worker_in(pod) for pod in pods}
        self._sync()

    def update(self, pod: Pod) -> None:
        self._pods[pod.metadata.name] = self._worker_in(pod)
        self._sync()

    def delete(self, pod: Pod) -> None:
        self._pods.pop(pod.metadata.name, None)
        self._sync()

    def _worker_in(self, pod: Pod) -> _PodWorker | None:
        name = pod.metadata.name
        role = pod.metadata.labels.get(ROLE_LABEL)
        if role in ROLES:
            url = pod.url
            return _PodWorker(name, url, role) if url else None
        if name not in self._pods:
            log.warning("the pod %s is passed over: its label %s is neither prefill nor decode", name, ROLE_LABEL)
        return None

    def _sync(self) -> None:
        """It goes by URL, since a new pod may have its address before the old one is seen to have gone."""
        registry = self._registry
        wanted = {pod.url: pod for pod in self._pods.values() if pod is not None}
        for url in self._added_urls - wanted.keys():
            if url in registry.workers:
                registry.remove(registry.workers[url])
        for url, pod in wanted.items():
            worker = registry.workers.get(url)
            if worker is None or worker.given_role != pod.role:
                worker = registry.add(pod.role, url)
            worker.labels["pod"] = pod.pod_name
            worker.vouched_for = True
        self._added_urls = set(wanted)
