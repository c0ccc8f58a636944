"""Workers behind a balancer, whose steps can be slowed so that a fault lands in the middle of an answer."""

import contextlib
from urllib.parse import quote

from tests.support.backends import injection
from tests.support.cluster import http, in_background, wait_for, with_variables


class FailoverCluster:
    """A balancer whose workers a test chooses. `launcher` starts workers that heed the fault switches in `folder`."""

    def __init__(self, servers, folder, *words):
        self.folder, self.lb, self.workers = folder, servers.start("lb", *words), []
        self.launcher = with_variables(FAULTS=folder, **injection(folder))

    def use(self, *workers):
        """The balancer gets these alone. Any that has ended is started again at its address."""
        for worker in workers:
            if worker.process.poll() is not None:
                worker.start()
        wait_for(lambda: self.lb.get("/liveness").status_code == 200)
        for worker in set(self.workers) - set(workers):
            http.delete(f"{self.lb.url}/workers/{quote(worker.url, safe='')}")
        for worker in workers:
            self.lb.post("/register", {"mode": worker.wait().role, "registry_url": worker.url})
        self.workers = workers
        wait_for(lambda: self.healthy() == {worker.url for worker in workers})

    def healthy(self):
        return {entry["url"] for entry in self.lb.get("/workers").json()["workers"] if entry["is_healthy"]}

    @contextlib.contextmanager
    def slow(self, seconds=0.1):
        (self.folder / "slow").write_text(str(seconds))
        try:
            yield
        finally:
            (self.folder / "slow").unlink()

    def begin(self, calls, decode):
        """Futures of these calls, once all of them have run on `decode` for a few steps."""
        futures = [in_background(call) for call in calls]
        wait_for(lambda: decode.metric("requests") >= len(calls) and not decode.metric("waiting_requests"))
        for _ in range(2):
            before = decode.metric("generated_tokens_total")
            wait_for(lambda before=before: decode.metric("generated_tokens_total") > before)
        return futures

    def total(self, name):
        return sum(worker.metric(name) for worker in self.workers if worker.process.poll() is None)

    def wait_idle(self):
        for worker in self.workers:
            if worker.process.poll() is None:
                worker.wait_idle()
