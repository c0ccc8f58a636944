"""Two machines, as network namespaces with a cable between them."""

import contextlib
import os
import subprocess

from tests.support.backends import private_network
from tests.support.needs import need

NEAR, FAR = "10.77.0.1", "10.77.0.2"


@contextlib.contextmanager
def two_hosts():
    """Puts this thread on the near one, and yields the words that run a command on the far one."""
    name = f"pdserve-{os.getpid()}"
    with private_network() as private:
        need(private, "root and iproute2")
        script = [f"netns add {name}", f"link add eth0 type veth peer eth0 netns {name}", f"-n {name} link set lo up"]
        for host, address in (("", NEAR), (f"-n {name}", FAR)):
            script += [f"{host} addr add {address}/24 dev eth0", f"{host} link set eth0 up"]
        try:
            for line in script:
                subprocess.run(["ip", *line.split()], check=True)
            yield ["ip", "netns", "exec", name]
        finally:
            subprocess.run(["ip", "netns", "delete", name], check=False)
