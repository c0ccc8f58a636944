"""`python main.py MODULE` runs the `WAYS` of a module beside this file, and prints their outcomes as JSON.

It runs in the agents' own environment, which has neither pdserve nor pytest.
"""

import importlib
import json
import sys
import traceback

from task import cities

_other_hosts = []


def _keep_to_loopback(event, arguments):
    """The environment turns off what these libraries fetch or report. This stops whatever a new version adds."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        _other_hosts.append(str(host))
        raise PermissionError(f"{host} is not loopback")


def _outcome(way, stream):
    cities.clear()
    try:
        return {"answer": way(stream=stream), "cities": list(cities)}
    except Exception:  # which fails only the test of this way
        return {"error": traceback.format_exc()}


sys.addaudithook(_keep_to_loopback)  # before the libraries are imported
ways = importlib.import_module(sys.argv[1]).WAYS
outcomes = {name: [_outcome(way, stream) for stream in (False, True)] for name, way in ways.items()}
print(json.dumps({"outcomes": outcomes, "other_hosts": _other_hosts}))
