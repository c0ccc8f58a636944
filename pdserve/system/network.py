"""Listening sockets, and the address at which others reach them."""

import errno
import socket

from pdserve.errors import StartupError

WILDCARDS = ("0.0.0.0", "::")


def listen(host: str, port: int, flag: str) -> socket.socket:
    """A listening socket. Call this early, so that a port in use is reported, by its `flag`, before anything slow."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=host == "::")
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {port} on {host} is already in use. Choose another {flag}.") from error
        raise StartupError(f"cannot listen on --host {host}, {flag} {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def advertised_host(host: str, advertised: str | None) -> str | None:
    """The host at which peers reach a worker. None if it is on every interface, where each connection tells its own."""
    return advertised or (None if host in WILDCARDS else host)


def local_host_towards(host: str) -> str:
    """The address that this machine would send from. Nothing is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
