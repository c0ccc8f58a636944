"""What a container adds."""

import os
import socket

import psutil

from tests.support.cluster import PDSERVE, wait_for
from tests.support.needs import need


def test_a_first_process_heeds_a_sigterm_that_comes_while_it_imports(servers, tiny):
    need(os.geteuid() == 0, "root")
    worker = servers.start("serve", model=tiny, launcher=["unshare", "--pid", "--kill-child", *PDSERVE])

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", worker.flags["port"])) == 0

    wait_for(listens)
    (first,) = psutil.Process(worker.process.pid).children()
    first.terminate()
    assert worker.process.wait(30) == 0
