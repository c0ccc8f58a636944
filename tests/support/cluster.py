"""Real pdserve processes on loopback, and the requests that tests send them."""

import contextlib
import itertools
import json
import re
import signal
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.support import fork_server

PDSERVE = fork_server.PDSERVE
PORT_BLOCKS = range(20000, 32500, 250)  # below the ports that the kernel hands out by itself
LONGEST_PAUSE = 0.15  # seconds between two polls
DEFAULT = object()  # as the value of a flag, it leaves the flag out

http = httpx.Client(
    timeout=300, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0, max_connections=None)
)
_rooms = itertools.count(10**9)


def _claim_ports():
    """A block of ports that no other test process uses. Holding a socket on its first port is the claim."""
    claim = socket.socket()
    for first in PORT_BLOCKS:
        with contextlib.suppress(OSError):
            claim.bind(("127.0.0.1", first))
            return claim, range(first + 1, first + PORT_BLOCKS.step)
    raise AssertionError(f"{len(PORT_BLOCKS)} other test processes hold all the ports")


_claim, _own_ports = _claim_ports()
_ports = itertools.cycle(_own_ports)


def free_port():
    for port in itertools.islice(_ports, len(_own_ports)):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError(f"all the ports of {_own_ports} are in use")


def wait_for(condition, seconds=60, pause=0.02):
    """Polls until `condition` is true, and returns its result. A long wait polls less often, to spare the cores."""
    started = time.monotonic()
    while True:
        with contextlib.suppress(httpx.TransportError):
            if result := condition():
                return result
        waited = time.monotonic() - started
        assert waited < seconds, f"still false after {seconds} s"
        time.sleep(max(pause, min(waited / 10, LONGEST_PAUSE)))


def body(prompt, new_tokens=8, *, stream=False, **sampling):
    settings = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True} | sampling
    key = "text" if isinstance(prompt, str) else "input_ids"
    return {key: prompt, "sampling_params": settings, "return_logprob": True, "stream": stream}


def answer(result):
    """All of a result that must not depend on how it was served."""
    meta = result["meta_info"]
    return result["text"], result["output_ids"], meta["output_token_logprobs"], meta["finish_reason"]


def events(response):
    for line in response.iter_lines():
        if line:
            assert line.startswith("data: ")
            yield "[DONE]" if line == "data: [DONE]" else json.loads(line[6:])


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def in_background(function, *arguments, **keywords):
    threads = ThreadPoolExecutor(1)
    future = threads.submit(function, *arguments, **keywords)
    threads.shutdown(wait=False)
    return future


def run_pdserve(*words, env=None, timeout=300):
    """Runs a command to its end, and captures its text. `env` adds to the environment."""
    command = [*with_variables(**env or {}), *map(str, words)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = fork_server.popen(command, stdout=stdout, stderr=stderr)
        try:
            code = process.wait(timeout)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, code, stdout.read(), stderr.read())


class Server:
    """A worker or a balancer. Keyword arguments are its flags, and `launcher` is what stands before its command."""

    def __init__(self, command, *words, launcher=PDSERVE, cwd=None, **flags):
        self.flags = {"port": free_port()} | ({"bootstrap_port": free_port()} if command == "prefill" else {}) | flags
        host = self.flags.get("host", "127.0.0.1")
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.flags['port']}"
        # Many tests need answers that last, and a random model's run into loops, which drafts would end in a few steps.
        if command in ("prefill", "decode", "serve") and not any("--speculative" in str(word) for word in words):
            self.flags.setdefault("speculative_algorithm", "none")
        given = {name: value for name, value in self.flags.items() if value is not DEFAULT}
        spelled = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in given.items()]
        self.role, self._command, self._cwd = command, [*launcher, command, *map(str, words), *spelled], cwd
        self._ready = "/readiness" if command in ("lb", "up") else "/health"
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.start()

    def start(self):
        self.process = fork_server.popen(self._command, stdout=self._log, stderr=self._log, cwd=self._cwd)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def wait(self):
        def ready():
            assert self.process.poll() is None, self.log
            return self.get(self._ready).status_code == 200

        wait_for(ready, 180, 0.05)
        return self

    def processes(self):
        """The main process first. A worker's engine comes next."""
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    @contextlib.contextmanager
    def frozen(self, *, engine_only=False):
        members = self.processes()[engine_only:]
        for member in members:
            member.suspend()
        try:
            yield
        finally:
            for member in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.resume()

    def kill(self, number=signal.SIGKILL):
        """Signal the main process alone, and wait for all of its descendants to go too."""
        members = []
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                members = self.processes()
        self.process.send_signal(number)
        code = self.process.wait(30)
        wait_for(lambda: not any(map(_alive, members)), 10)
        return code

    @property
    def headers(self):
        return {"authorization": f"Bearer {self.flags['api_key']}"} if "api_key" in self.flags else {}

    def get(self, path, **keywords):
        return http.get(self.url + path, **{"headers": self.headers} | keywords)

    def post(self, path, content):
        return http.post(
            self.url + path, headers=self.headers, **{"content" if isinstance(content, bytes) else "json": content}
        )

    def stream(self, path, content):
        return http.stream("POST", self.url + path, headers=self.headers, json=content)

    def generate(self, content):
        response = self.post("/generate", content)
        assert response.status_code == 200, response.text
        return response.json()

    def metric(self, name):
        """The last sample of a metric. Tests poll this, and parsing all the others would cost more than the request."""
        values = re.findall(rf"^pdserve_{name}(?:{{.*}})? (\S+)$", self.get("/metrics").text, re.MULTILINE)
        assert values, f"there is no metric {name}"
        return float(values[-1])

    def wait_idle(self):
        def loads():
            return [count for row in self.get("/get_load").json() for name, count in row.items() if name != "dp_rank"]

        wait_for(lambda: set(loads()) == {0}, 20)


def _alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Servers(contextlib.ExitStack):
    """Starts servers and kills them at the end. None may have logged a traceback."""

    def start(self, command, *words, **flags):
        server = Server(command, *words, **flags)
        self.callback(self._end, server)
        return server

    def cluster(self, model, prefill=None, decode=None, *, ready=True, **flags):
        flags = {"model": model, "threads": 1} | flags
        workers = self.start("prefill", **flags | (prefill or {})), self.start("decode", **flags | (decode or {}))
        return Cluster(self, *workers, ready=ready)

    @staticmethod
    def _end(server):
        server.kill()
        print(server.log)
        assert "Traceback" not in server.log


class Cluster:
    """A prefill worker and a decode worker behind a balancer."""

    def __init__(self, servers, prefill, decode, *, ready=True):
        self.prefill, self.decode = prefill, decode
        key = {name: value for name, value in decode.flags.items() if name == "api_key"}
        # Strict, or a hand-over that fails would be hidden by a worker that does it all.
        self.lb = servers.start("lb", "--prefill", prefill.url, "--decode", decode.url, strict_roles=True, **key)
        self.generate = self.lb.generate
        for server in (prefill, decode, self.lb) if ready else (prefill, decode):
            server.wait()

    def wait_idle(self):
        self.prefill.wait_idle()
        self.decode.wait_idle()

    def recover(self):
        """Restart any worker that has died, at the same address, and wait until all are ready and idle."""
        for worker in (self.prefill, self.decode):
            if worker.process.poll() is not None:
                worker.start()
        for server in (self.prefill, self.decode, self.lb):
            server.wait()
        self.wait_idle()


def with_variables(**variables):
    """A launcher that adds these variables to the environment."""
    return ["env", *(f"{name}={value}" for name, value in variables.items()), *PDSERVE]


def leaving_client(server, content):
    """A connection that has sent a request. Closing it is a client that goes away."""
    connection, raw = socket.create_connection(("127.0.0.1", server.flags["port"])), json.dumps(content).encode()
    connection.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(raw), raw))
    return connection


def both_legs(content, prefill, decode):
    """The decode worker's response, with no balancer."""
    request = in_room(content, prefill, next(_rooms))
    return at_once(lambda worker: worker.post("/generate", request), [prefill, decode])[1]


def in_room(content, prefill, room):
    """A body as a router would send it to both workers."""
    host, port = prefill.flags.get("host", "127.0.0.1"), prefill.flags["bootstrap_port"]
    return content | {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": room}
