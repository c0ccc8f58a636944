"""Keeps the fleet equal to a set of Kubernetes pods."""

import logging
from collections.abc import Iterable

import msgspec
from yarl import URL

from router.policy.policies import Role
from router.workers.registry import ROLES, WorkerRegistry
from router.workers.worker import worker_url

log = logging.getLogger(__name__)

ROLE_LABEL = "app.kubernetes.io/component"
PORT_NAME, USUAL_PORT = "http", 30000


class _KubernetesObject(msgspec.Struct, rename="camel", frozen=True):
    pass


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
        """Readiness does not count, since the balancer's own checks are quicker."""
        if not self.status.ip or self.metadata.deletion_timestamp or self.status.phase in ("Succeeded", "Failed"):
            return None
        named = (p.container_port for c in self.spec.containers or () for p in c.ports if p.name == PORT_NAME)
        return worker_url(str(URL.build(scheme="http", host=self.status.ip, port=next(named, USUAL_PORT))))


class PodSync:
    def __init__(self, fleet: WorkerRegistry) -> None:
        self._fleet = fleet
        self._pods: dict[str, tuple[str, Role] | None] = {}  # by name
        self._added: set[str] = set()

    def replace(self, pods: Iterable[Pod]) -> None:
        self._pods = {pod.metadata.name: self._member(pod) for pod in pods}
        self._apply()

    def update(self, pod: Pod) -> None:
        self._pods[pod.metadata.name] = self._member(pod)
        self._apply()

    def delete(self, pod: Pod) -> None:
        self._pods.pop(pod.metadata.name, None)
        self._apply()

    def _member(self, pod: Pod) -> tuple[str, Role] | None:
        name, role = pod.metadata.name, pod.metadata.labels.get(ROLE_LABEL)
        if role in ROLES:
            return (url, role) if (url := pod.url) else None
        if name not in self._pods:
            log.warning("the pod %s is passed over: its label %s is neither prefill nor decode", name, ROLE_LABEL)
        return None

    def _apply(self) -> None:
        """A new pod may have its address before the old one is seen to have gone."""
        wanted = {member[0]: (member[1], name) for name, member in self._pods.items() if member}
        for url in self._added - wanted.keys():
            if worker := self._fleet.workers.get(url):
                self._fleet.remove(worker)
        for url, (role, name) in wanted.items():
            worker = self._fleet.workers.get(url)
            if worker is None or worker.given_role != role:
                worker = self._fleet.add(role, url)
            worker.labels["pod"], worker.vouched_for = name, True
        self._added = set(wanted)
