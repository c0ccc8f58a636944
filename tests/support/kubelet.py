"""Plays the kubelet. A pod is its rendered command, run as its user, with its own network and mounts and no image."""

import base64
import contextlib
import itertools
import os
import re
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx

from tests.support.cluster import http
from tests.support.kubernetes import GATEWAY, NET, PORT, run

SHADOWED = ("/run", "/mnt", "/var/cache")  # so that mount points can be made without touching this machine's
_numbers = itertools.count(2)


class Pod:
    def __init__(self, kubelet, pod):
        self._kubelet, self._space, self.metadata, self.spec = kubelet, kubelet.space, pod["metadata"], pod["spec"]
        (self.container,), number = self.spec["containers"], next(_numbers)
        self.name, self.ip, self.network = self.metadata["name"], f"{NET}.{number}", f"pdserve-{os.getpid()}-{number}"
        self.component = self.metadata["labels"]["app.kubernetes.io/component"]
        self.folder = kubelet.folder / str(number)
        self.folder.mkdir()
        self.ready, self.deleted, self.signalled, self.gone, self._status = False, None, False, False, None
        run("ip", "netns", "add", self.network)
        script = [f"link add pod{number} master pods up type veth peer eth0 netns {self.network}"]
        inside = (f"addr add {self.ip}/24 dev eth0", "link set eth0 up", "link set lo up")
        for line in [*script, *(f"-n {self.network} {each}" for each in inside)]:
            run("ip", *line.split())
        self._start()

    @property
    def url(self):
        return f"http://{self.ip}:{self.container['ports'][0]['containerPort']}"

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def _start(self):
        variables = {"KUBERNETES_SERVICE_HOST": GATEWAY, "KUBERNETES_SERVICE_PORT": str(PORT)}

        def expand(text):
            return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)

        for entry in self.container.get("env", []):
            variables[entry["name"]] = expand(entry["value"]) if "value" in entry else self._value(entry["valueFrom"])
        words = [expand(word) for word in self.container["command"] + self.container["args"]]
        user = self.spec["securityContext"]
        # The one capability lets it read a checkout in somebody's home.
        drop = f"setpriv --reuid={user['runAsUser']} --regid={user['runAsGroup']} --clear-groups"
        drop += " --inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
        script = " && ".join([*self._mounts(), f'exec {drop} "$@"'])
        image = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": "/home/pdserve"}
        image |= {"PYTHONPATH": str(Path(__file__).parents[2]), "USER": "pdserve"}
        with (self.folder / "log").open("a") as log:
            command = ["ip", "netns", "exec", self.network, "sh", "-c", script, "sh", *words]
            self.process = subprocess.Popen(command, env=image | variables, stdout=log, stderr=log, cwd="/")

    def _value(self, source):
        if key := source.get("secretKeyRef"):
            return base64.b64decode(self._space.must("GET", f"secrets/{key['name']}")["data"][key["key"]]).decode()
        labels = {f"metadata.labels['{name}']": value for name, value in self.metadata["labels"].items()}
        return (labels | {"status.podIP": self.ip})[source["fieldRef"]["fieldPath"]]

    def _mounts(self):
        yield from (f"mount -t tmpfs none {path}" for path in SHADOWED)
        yield f"mount --bind {shlex.quote(str(self._kubelet.hosts))} /etc/hosts"
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", [])}
        for mount in self.container.get("volumeMounts", []):
            if (path := mount["mountPath"]) != "/tmp":  # the checkout may be there
                source = shlex.quote(str(self._volume(volumes[mount["name"]])))
                yield f"mkdir -p {path} && mount --bind {'-r' * mount.get('readOnly', False)} {source} {path}"

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self._kubelet.claims[claim["claimName"]]
        (folder := self.folder / volume["name"]).mkdir(exist_ok=True)
        folder.chmod(0o777)
        if "projected" in volume:
            (folder / "token").write_text(self._space.token(self.spec["serviceAccountName"]))
            (folder / "ca.crt").write_text(self._space.plane.certificate.read_text())
            (folder / "namespace").write_text(self._space.name)
        return folder

    def sync(self, pod):
        code, path = self.process.poll(), f"pods/{self.name}"
        if pod["metadata"].get("deletionTimestamp"):
            self.deleted = self.deleted or time.monotonic()
            pause = self.container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
            if code is not None:
                self._space.call("DELETE", path, {"gracePeriodSeconds": 0})
                self.gone = True
            elif not self.signalled and time.monotonic() - self.deleted >= pause:
                self.process.terminate()
                self.signalled = True
            return
        if code is not None and self.spec["restartPolicy"] == "Always":
            self._kubelet.restarts.append(self)
            self._start()
        elif code is None:
            self.ready = self._passes("readinessProbe") and (self.ready or self._passes("livenessProbe"))
        phase = "Running" if self.process.poll() is None else "Failed" if self.process.poll() else "Succeeded"
        if self._status != (phase, self.ready):
            self._status, now = (phase, self.ready), time.strftime("%FT%TZ", time.gmtime())
            condition = {"type": "Ready", "status": str(self.ready), "lastTransitionTime": now}
            status = {"phase": phase, "podIP": self.ip, "podIPs": [{"ip": self.ip}], "conditions": [condition]}
            self._space.call("PATCH", f"{path}/status", {"status": status})

    def _passes(self, name):
        if (probe := self.container.get(name)) is None:
            return True
        (port,) = (
            port["containerPort"] for port in self.container["ports"] if port["name"] == probe["httpGet"]["port"]
        )
        with contextlib.suppress(httpx.TransportError):
            return http.get(f"http://{self.ip}:{port}{probe['httpGet']['path']}", timeout=10).is_success
        return False

    def destroy(self):
        self.process.kill()
        self.process.wait()
        run("ip", "netns", "delete", self.network)


class Kubelet(contextlib.ExitStack):
    def __init__(self, space, folder, claims):
        super().__init__()
        self.space, self.folder, self.claims, self.hosts = space, folder, claims, folder / "hosts"
        self.pods, self.restarts, self._ending = {}, [], threading.Event()
        self.hosts.write_text("127.0.0.1 localhost\n")
        self.callback(self._end)
        self.thread = threading.Thread(target=self._work)
        self.thread.start()

    def serving(self, component):
        """As a Service has them."""
        return [p for p in list(self.pods.values()) if p.component == component and p.ready and not p.deleted]

    def _work(self):
        while not self._ending.wait(0.3):
            for pod in self.space.items("pods"):
                if (uid := pod["metadata"]["uid"]) not in self.pods:
                    if not pod["spec"].get("nodeName"):  # a pod without a node would be deleted with no grace
                        binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": "node"}}
                        self.space.call("POST", f"pods/{pod['metadata']['name']}/binding", binding)
                        continue
                    self.pods[uid] = Pod(self, pod)
                self.pods[uid].sync(pod)
            self._publish_names()

    def _publish_names(self):
        lines = ["127.0.0.1 localhost"]
        living = [pod for pod in self.pods.values() if not pod.deleted]
        lines += [f"{p.ip} {p.spec['hostname']}.{p.spec['subdomain']}" for p in living if p.spec.get("subdomain")]
        for service in self.space.items("services"):
            selector = service["spec"]["selector"].items()
            ready = [pod for pod in living if pod.ready and selector <= pod.metadata["labels"].items()]
            lines += [f"{pod.ip} {service['metadata']['name']}" for pod in ready]
        if (text := "\n".join([*lines, ""])) != self.hosts.read_text():
            self.hosts.write_text(text)

    def _end(self):
        self._ending.set()
        self.thread.join()
        for pod in self.pods.values():
            pod.destroy()
            print(f"--- {pod.name}\n{pod.log}")
        assert not [pod.name for pod in self.pods.values() if "Traceback" in pod.log]
