"""The gate: a backend's listener, which admits one connection for each ticket, if the caller also has a cluster key.

The ticket's secret never crosses this connection, and someone who overheard the ticket still lacks the key.
"""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Annotated

import msgspec

from transfer_backends.interface import Inlet, Options, TransferError
from transfer_backends.sockets import keys
from transfer_backends.sockets.stream import DamageError, SealedStream, hang_up, read_exactly

NAME_BYTES = 16
LOCAL = "\0pdserve-"
CONNECT_SECONDS = 4.0
MOST_STRANGERS = 256  # connections that have yet to prove a ticket; beyond this the oldest is closed

Serve = Callable[[SealedStream, str], None]
"""Serves an admitted peer, which was told to reach us at this host. When it returns or raises, the inlet is fenced."""


class GateTicket(msgspec.Struct, frozen=True):
    """What an inlet's ticket holds: where its gate is, the inlet's name and secret, and the size of its region."""

    host: str
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)]
    name: bytes
    secret: bytes
    nbytes: Annotated[int, msgspec.Meta(gt=0, lt=2**62)]

    @staticmethod
    def parse(raw: bytes) -> "GateTicket":
        try:
            return msgspec.msgpack.decode(raw, type=GateTicket)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise TransferError(f"malformed ticket: {error}") from error


def enter(connection: socket.socket, ticket: GateTicket, cluster_keys: Sequence[bytes]) -> SealedStream:
    """Prove a ticket and a cluster key on a new connection to a gate. Raises OSError if that is refused."""
    our_nonce = secrets.token_bytes(keys.NONCE_BYTES)
    context = ticket.secret + read_exactly(connection, keys.NONCE_BYTES) + our_nonce
    connection.sendall(ticket.name + our_nonce + keys.prove(cluster_keys, context))
    with contextlib.suppress(ConnectionError):
        if seal := keys.confirm(cluster_keys, context, read_exactly(connection, keys.TAG_BYTES)):
            return SealedStream(connection, seal)
    raise ConnectionError("the ticket is spent, or the two ends share no cluster key")


def dial(ticket: GateTicket, cluster_keys: Sequence[bytes]) -> SealedStream:
    """Connect to a gate over TCP, and enter it. The connection still has its timeout."""
    try:
        with contextlib.ExitStack() as on_error:
            connection = on_error.enter_context(socket.create_connection((ticket.host, ticket.port), CONNECT_SECONDS))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream = enter(connection, ticket, cluster_keys)
            on_error.pop_all()
    except (OSError, ValueError, TypeError) as error:
        raise TransferError(f"cannot connect to {ticket.host!r} port {ticket.port}: {error}") from error
    return stream


def dial_locally(ticket: GateTicket, cluster_keys: Sequence[bytes]) -> SealedStream:
    """Enter a `local_gate`, which only a process on this machine can. The connection still has its timeout."""
    with contextlib.ExitStack() as on_error:
        try:
            if not ticket.host.startswith(LOCAL):
                raise ValueError("the ticket is not for a process on this machine")
            connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(CONNECT_SECONDS)
            connection.connect(ticket.host)
            stream = enter(connection, ticket, cluster_keys)
        except ConnectionRefusedError as error:
            raise TransferError("it is on another machine or network namespace") from error
        except (OSError, ValueError) as error:
            raise TransferError(str(error)) from error
        on_error.pop_all()
    return stream


def local_gate(cluster_keys: Sequence[bytes], serve: Serve) -> tuple[str, "Gate"]:
    """A new gate at an abstract Unix socket, and its address. A closed inlet goes on reading from its sender."""
    listener = socket.socket(socket.AF_UNIX)
    address = LOCAL + secrets.token_hex(16)
    listener.bind(address)
    listener.listen()
    return address, Gate(listener, cluster_keys, serve, socket.SHUT_WR)


def listen(options: Options) -> socket.socket:
    """A TCP listener for a gate, at the host and port of the options."""
    try:
        family = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0][0]
        address = (options.host, options.port)
        listener = socket.create_server(address, family=family, dualstack_ipv6=options.host == "::")
    except OSError as error:
        raise TransferError(f"cannot listen on {options.host} port {options.port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


class _GateInlet(Inlet):
    """An inlet that is fenced once its connection has been served to the end, or if it closes before one came."""

    def __init__(self, issued: GateTicket, serve: Serve, how: int, forget: Callable[[], object]) -> None:
        self.issued = issued
        self.ticket = msgspec.msgpack.encode(issued)
        self._serve = serve
        self._how = how
        self._forget = forget  # takes it out of its gate, so that no further caller finds it
        self._lock = threading.RLock()  # the fence's callbacks run under it
        self._connection: socket.socket | None = None
        self._fenced: Future[None] = Future()

    def serve(self, stream: SealedStream, answer: bytes) -> None:
        with self._lock:
            if self._fenced.done() or self._connection is not None:
                return
            self._connection = stream.connection
        self._forget()
        try:
            stream.connection.sendall(answer)
            self._serve(stream, self.issued.host)
        except (OSError, TransferError) as error:  # it costs the peer its connection, which is how it learns of it
            self.damaged = isinstance(error, DamageError)
        with self._lock:
            self._fenced.set_result(None)

    def close(self) -> Future[None]:
        self._forget()
        with self._lock:
            if self._fenced.done():
                pass
            elif self._connection is None:
                self._fenced.set_result(None)
            else:
                hang_up(self._connection, self._how)
        return self._fenced


class Gate:
    """Accepts connections, each on a thread. Closing an inlet shuts its connection down in the direction `how`."""

    def __init__(self, listener: socket.socket, cluster_keys: Sequence[bytes], serve: Serve, how: int) -> None:
        self._listener = listener
        self._keys = cluster_keys
        self._serve = serve
        self._how = how
        address = listener.getsockname()
        self._port = address[1] if isinstance(address, tuple) else 0
        self._inlets: dict[bytes, _GateInlet] = {}
        self._strangers: dict[socket.socket, None] = {}
        self._closed = False
        threading.Thread(target=self._accept, name="transfer-gate", daemon=True).start()

    def open(self, host: str, nbytes: int, serve: Serve | None = None) -> Inlet:
        """A new inlet, whose ticket names this gate as `host` and a region of `nbytes`."""
        name = secrets.token_bytes(NAME_BYTES)
        ticket = GateTicket(host, self._port, name, secrets.token_bytes(32), nbytes)
        inlet = _GateInlet(ticket, serve or self._serve, self._how, lambda: self._inlets.pop(name, None))
        self._inlets[name] = inlet
        return inlet

    def close(self) -> None:
        self._closed = True
        hang_up(self._listener)

    def _accept(self) -> None:
        with self._listener:
            while not self._closed:
                try:
                    connection, _ = self._listener.accept()
                    self._strangers[connection] = None
                    for oldest in list(self._strangers)[:-MOST_STRANGERS]:
                        hang_up(oldest)
                    threading.Thread(target=self._admit, args=(connection,), name="transfer-inlet", daemon=True).start()
                except (OSError, RuntimeError):
                    time.sleep(0.05)  # closed, or out of descriptors or threads for now

    def _admit(self, connection: socket.socket) -> None:
        """Challenge a new connection, and have its inlet serve it if it proves the ticket and a key."""
        with connection, contextlib.suppress(OSError):
            try:
                connection.settimeout(CONNECT_SECONDS)
                our_nonce = secrets.token_bytes(keys.NONCE_BYTES)
                connection.sendall(our_nonce)
                sizes = (NAME_BYTES, keys.NONCE_BYTES, keys.PROOF_BYTES)
                name, their_nonce, proof = (read_exactly(connection, size) for size in sizes)
            finally:
                del self._strangers[connection]
            connection.settimeout(None)
            inlet = self._inlets.get(name)
            if inlet and (admitted := keys.admit(self._keys, inlet.issued.secret + our_nonce + their_nonce, proof)):
                answer, seal = admitted
                inlet.serve(SealedStream(connection, seal), answer)
