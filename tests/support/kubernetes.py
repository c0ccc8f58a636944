"""A real Kubernetes control plane: etcd, the API server and the controllers, on a network of its own."""

import contextlib
import json
import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import yaml

from tests.support.backends import private_network
from tests.support.cluster import wait_for
from tests.support.needs import need

DEPLOY = Path(__file__).parents[2] / "deploy/k8s"
CHART = DEPLOY / "pdserve"
NET, GATEWAY, PORT = "10.88.0", "10.88.0.1", 6443
CONTROLLERS = "deployment,replicaset,statefulset,garbagecollector,serviceaccount,root-ca-cert-publisher,disruption"
ADMIN = "admin-token"


def tool(name):
    found = shutil.which(name, path=f"{sys.prefix}/kubernetes/bin{os.pathsep}{os.environ['PATH']}")
    need(found, f"{name}, which `make test` installs if there is micromamba")
    return found


def run(name, *words, given=None, check=True, **variables):
    command = [tool(name), *map(str, words)]
    done = subprocess.run(command, input=given, capture_output=True, text=True, env=os.environ | variables)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


@contextlib.contextmanager
def control_plane(folder):
    with private_network() as private, contextlib.ExitStack() as stack:
        need(private, "root and iproute2")
        for line in ("link add name pods type bridge", f"addr add {GATEWAY}/24 dev pods", "link set pods up"):
            run("ip", *line.split())
        yield ControlPlane(folder, stack)


class ControlPlane:
    def __init__(self, folder, stack):
        self.folder, self._stack, self.url = folder, stack, f"https://{GATEWAY}:{PORT}"
        self.certificate, self.key, self.kubeconfig = folder / "tls.crt", folder / "tls.key", folder / "kubeconfig"
        subject = ["-subj", "/CN=kubernetes", "-addext", f"subjectAltName=IP:{GATEWAY}"]
        files = ["-keyout", self.key, "-out", self.certificate]
        run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files)
        (folder / "tokens").write_text(f"{ADMIN},admin,admin,system:masters\n")
        self.write_kubeconfig(self.kubeconfig, ADMIN)
        trusting, headers = ssl.create_default_context(cafile=self.certificate), {"authorization": f"Bearer {ADMIN}"}
        self.api = stack.enter_context(
            httpx.Client(base_url=self.url, verify=trusting, headers=headers, trust_env=False, timeout=30)
        )
        self._start("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
        self.start_server()
        flags = [f"--kubeconfig={self.kubeconfig}", f"--root-ca-file={self.certificate}", "--secure-port=0"]
        self._start("kube-controller-manager", *flags, "--leader-elect=false", f"--controllers={CONTROLLERS}")

    def write_kubeconfig(self, path, token, namespace="default"):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        parts = {"cluster": cluster, "user": {"token": token}, "context": context}
        content = {f"{kind}s": [{"name": "test", kind: part}] for kind, part in parts.items()}
        path.write_text(yaml.dump({"apiVersion": "v1", "kind": "Config", "current-context": "test"} | content))
        path.chmod(0o600)

    def start_server(self, port=PORT):
        self.server = self._start(
            "kube-apiserver",
            *(f"--bind-address={GATEWAY}", f"--advertise-address={GATEWAY}", f"--secure-port={port}"),
            *("--etcd-servers=http://127.0.0.1:2379", "--endpoint-reconciler-type=none", "--authorization-mode=RBAC"),
            *(f"--tls-cert-file={self.certificate}", f"--tls-private-key-file={self.key}"),
            *(f"--service-account-key-file={self.key}", f"--service-account-signing-key-file={self.key}"),
            *("--service-account-issuer=kubernetes", f"--token-auth-file={self.folder}/tokens"),
            "--service-cluster-ip-range=10.89.0.0/24",
        )
        wait_for(lambda: self.api.get(f"https://{GATEWAY}:{port}/readyz").status_code == 200, 120)

    def kill_server(self):
        self.server.kill()
        self.server.wait()

    def _start(self, name, *flags):
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen([tool(name), *flags], stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def namespace(self, name, security="restricted"):
        """Its pods must meet that level of the Pod Security Standards."""
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": security}}
        self.api.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()
        space = Namespace(self, name)
        wait_for(lambda: space.call("GET", "serviceaccounts/default").status_code == 200)
        return space


class Namespace:
    def __init__(self, plane, name):
        self.plane, self.name = plane, name

    def call(self, method, path, content=None, group="api/v1"):
        headers = {"content-type": "application/merge-patch+json"} if method == "PATCH" else {}
        return self.plane.api.request(method, f"/{group}/namespaces/{self.name}/{path}", json=content, headers=headers)

    def must(self, method, path, content=None, group="api/v1"):
        response = self.call(method, path, content, group)
        assert response.is_success, response.text
        return response.json()

    def items(self, kind, group="api/v1"):
        return self.must("GET", kind, group=group)["items"]

    def helm(self, *words, values=None, check=True):
        words = [*words, *(["--values=-"] if values else []), f"--namespace={self.name}"]
        return run("helm", *words, given=json.dumps(values), check=check, KUBECONFIG=str(self.plane.kubeconfig))

    def token(self, account):
        return self.must("POST", f"serviceaccounts/{account}/token", {"spec": {}})["status"]["token"]
