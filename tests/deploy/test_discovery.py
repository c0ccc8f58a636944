"""`pdserve lb --k8s-selector` against a real API server. The pods are only records, and mocks answer for them."""

import asyncio
import contextlib
import http.server
import itertools
import json
import threading

import aiohttp
import pytest

from router.settings import RouterSettings
from router.workers import kubernetes
from router.workers.registry import WorkerRegistry
from tests.router.scripted import synchronous
from tests.support.cluster import body, run_pdserve, wait_for, with_variables
from tests.support.kubernetes import GATEWAY

RBAC = "apis/rbac.authorization.k8s.io/v1"
SELECTOR = "app=test"
_spaces = itertools.count()


class Mock(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        content = json.dumps({"port": self.server.server_port}).encode()
        self.send_response(200)
        self.send_header("content-length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def space(plane):
    space = plane.namespace(f"discovery-{next(_spaces)}", "privileged")
    rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]
    binding = {"roleRef": {"kind": "Role", "name": "lb"}, "subjects": [{"kind": "ServiceAccount", "name": "lb"}]}
    for kind, content in (("roles", {"rules": rules}), ("rolebindings", binding)):
        space.must("POST", kind, {"metadata": {"name": "lb"}} | content, RBAC)
    return space


@pytest.fixture
def pod(space):
    def create(name, role, ip=GATEWAY, port=None, app="test"):
        if port is None:
            stack.enter_context(mock := http.server.ThreadingHTTPServer((ip, 0), Mock))
            threading.Thread(target=mock.serve_forever, args=[0.01]).start()
            stack.callback(mock.shutdown)
            port = mock.server_port
        ports = [{"name": "other", "containerPort": 9}, {"name": "http", "containerPort": port}]
        spec = {"nodeName": "node", "containers": [{"name": "worker", "image": "none", "ports": ports}]}
        labels = {"app": app, "app.kubernetes.io/component": role}
        space.must("POST", "pods", {"metadata": {"name": name, "labels": labels}, "spec": spec})
        space.must("PATCH", f"pods/{name}/status", {"status": {"phase": "Running", "podIP": ip}})
        return port

    with contextlib.ExitStack() as stack:
        yield create


def new_account(space, path):
    """Tokens of an earlier one of that name are void."""
    space.call("DELETE", "serviceaccounts/lb")
    space.must("POST", "serviceaccounts", {"metadata": {"name": "lb"}})
    space.plane.write_kubeconfig(path, space.token("lb"), space.name)
    return path


def balancer(servers, kubeconfig):
    return servers.start(
        "lb", k8s_selector=SELECTOR, policy="round_robin", launcher=with_variables(KUBECONFIG=kubeconfig)
    )


def until_listed(lb, *names):
    def listed():
        return sorted((w["metadata"]["pod"], w["is_healthy"]) for w in lb.get("/workers").json()["workers"])

    wait_for(lambda: listed() == [(name, True) for name in sorted(names)])


def decoders(lb):
    return {lb.generate(body([1]))["port"] for _ in range(6)}


def test_a_pod_that_is_terminating_or_has_ended_gets_no_new_request(space, pod, servers, tmp_path):
    pod("p", "prefill"), pod("foreign", "decode", app="other"), pod("sidekick", "cache")
    staying, lb = pod("staying", "decode"), balancer(servers, new_account(space, tmp_path / "config"))
    until_listed(lb, "p", "staying")
    others = {pod(name, "decode") for name in ("leaving", "evicted", "relabelled")}
    until_listed(lb, "p", "staying", "leaving", "evicted", "relabelled")
    assert decoders(lb) == {staying, *others}

    assert space.must("DELETE", "pods/leaving")["metadata"]["deletionGracePeriodSeconds"]
    space.must("PATCH", "pods/evicted/status", {"status": {"phase": "Failed"}})
    space.must("PATCH", "pods/relabelled", {"metadata": {"labels": {"app": "other"}}})
    until_listed(lb, "p", "staying")
    assert decoders(lb) == {staying}
    assert lb.log.count("the pod sidekick is passed over") == 1


@pytest.mark.matrix
def test_a_pod_that_vanished_while_the_server_restarted_and_the_token_changed_gets_no_request(
    space, pod, servers, tmp_path
):
    _, staying, vanishing = pod("p", "prefill"), pod("staying", "decode"), pod("vanishing", "decode")
    lb = balancer(servers, new_account(space, tmp_path / "config"))
    until_listed(lb, "p", "staying", "vanishing")
    space.plane.kill_server()
    wait_for(lambda: "cannot watch pods" in lb.log)
    assert decoders(lb) == {staying, vanishing}
    with lb.frozen():
        space.plane.start_server()
        space.must("DELETE", "pods/vanishing", {"gracePeriodSeconds": 0})
        rotated, new = new_account(space, tmp_path / "rotated"), pod("new", "decode")
    wait_for(lambda: "401" in lb.log.rpartition("cannot watch pods")[2])
    rotated.replace(tmp_path / "config")
    until_listed(lb, "p", "staying", "new")
    assert decoders(lb) == {staying, new}


@synchronous
async def test_watches_that_end_or_expire_miss_nothing(space, pod, tmp_path, monkeypatch):
    async def until(workers):
        async with asyncio.timeout(30):
            while {w.url: (w.role, w.labels["pod"]) for w in registry.workers.values()} != workers:
                await asyncio.sleep(0.02)

    async def watch(self, api, version):
        versions.append(version)
        if len(versions) == 1:
            pod("first", "decode", "fd00::1", 7)
        return await usual(self, api, "1" if len(versions) == 1 else version)  # long since gone from the server

    monkeypatch.setenv("KUBECONFIG", str(new_account(space, tmp_path / "config")))
    usual, versions = kubernetes.KubernetesDiscovery._watch, []
    monkeypatch.setattr(kubernetes.KubernetesDiscovery, "_watch", watch)
    monkeypatch.setattr(kubernetes, "WATCH_SECONDS", 1)
    async with aiohttp.ClientSession() as client:
        registry = WorkerRegistry(client, RouterSettings(9, 9))
        watching = asyncio.create_task(kubernetes.KubernetesDiscovery(registry, SELECTOR, None).run())
        await until({"http://[fd00::1]:7": ("decode", "first")})
        while len(versions) < 3 and not watching.done():
            await asyncio.sleep(0.02)
        pod("successor", "prefill", "fd00::1", 7)
        space.must("DELETE", "pods/first", {"gracePeriodSeconds": 0})
        await until({"http://[fd00::1]:7": ("prefill", "successor")})
        watching.cancel()
        registry.close()
        await asyncio.wait([watching])


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        (["--k8s-selector=a in b"], None, "unable to parse requirement"),
        (["--k8s-selector=a", "--k8s-namespace=default"], None, "needs to list and watch pods: 403"),
        (["--k8s-selector=a"], "{", "a pod's service account, or a kubeconfig"),
    ],
)
def test_a_mistake_in_the_set_up_ends_the_balancer_with_its_cause(space, tmp_path, flags, config, cause):
    path = new_account(space, tmp_path / "config")
    path.write_text(config or path.read_text())
    done = run_pdserve("lb", "--port=0", *flags, env={"KUBECONFIG": path}, timeout=60)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: --k8s-selector") and cause in done.stderr
    assert "Traceback" not in done.stderr
