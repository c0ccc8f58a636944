"""How a link gets in: a listener that admits the holder of a ticket and a cluster key, once.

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

from transfer_backends import keys
from transfer_backends.interface import Inlet, Options, TransferError
from transfer_backends.stream import DamageError, SealedStream, hang_up, read_exactly

NAME_BYTES = 16
LOCAL = "\0pdserve-"
CONNECT_SECONDS = 4.0
MOST_STRANGERS = 256  # connections that have yet to prove themselves; the oldest makes way

Serve = Callable[[SealedStream, str], None]
"""Serves an admitted peer, which was told to reach us at this host. When it returns or raises, the inlet is fenced."""


class GateTicket(msgspec.Struct, frozen=True):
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


def enter(connection: socket.socket, ticket: GateTicket, held: Sequence[bytes]) -> SealedStream:
    """The caller's half of admission. Raises OSError."""
    ours = secrets.token_bytes(keys.NONCE_BYTES)
    context = ticket.secret + read_exactly(connection, keys.NONCE_BYTES) + ours
    connection.sendall(ticket.name + ours + keys.prove(held, context))
    with contextlib.suppress(ConnectionError):
        if seal := keys.confirm(held, context, read_exactly(connection, keys.TAG_BYTES)):
            return SealedStream(connection, seal)
    raise ConnectionError("the ticket is spent, or the two ends share no cluster key")


def dial(ticket: GateTicket, held: Sequence[bytes]) -> SealedStream:
    """Enter over TCP. The connection still has its timeout."""
    try:
        with contextlib.ExitStack() as on_error:
            connection = on_error.enter_context(socket.create_connection((ticket.host, ticket.port), CONNECT_SECONDS))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream = enter(connection, ticket, held)
            on_error.pop_all()
    except (OSError, ValueError, TypeError) as error:
        raise TransferError(f"cannot connect to {ticket.host!r} port {ticket.port}: {error}") from error
    return stream


def dial_locally(ticket: GateTicket, held: Sequence[bytes]) -> SealedStream:
    """Enter a `local_gate`, which proves that it is on this machine. The connection still has its timeout."""
    with contextlib.ExitStack() as on_error:
        try:
            if not ticket.host.startswith(LOCAL):
                raise ValueError("the ticket is not for a process on this machine")
            connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(CONNECT_SECONDS)
            connection.connect(ticket.host)
            stream = enter(connection, ticket, held)
        except ConnectionRefusedError as error:
            raise TransferError("it is on another machine or network namespace") from error
        except (OSError, ValueError) as error:
            raise TransferError(str(error)) from error
        on_error.pop_all()
    return stream


def local_gate(held: Sequence[bytes], serve: Serve) -> tuple[str, "Gate"]:
    """At an abstract Unix socket, and its address. A closed inlet goes on reading what its sender says."""
    listener, address = socket.socket(socket.AF_UNIX), LOCAL + secrets.token_hex(16)
    listener.bind(address)
    listener.listen()
    return address, Gate(listener, held, serve, socket.SHUT_WR)


def listen(options: Options) -> socket.socket:
    try:
        family = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0][0]
        address = (options.host, options.port)
        listener = socket.create_server(address, family=family, dualstack_ipv6=options.host == "::")
    except OSError as error:
        raise TransferError(f"cannot listen on {options.host} port {options.port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


class _GateInlet(Inlet):
    """Fenced when its connection has been served to the end, or if it closes before one came."""

    def __init__(self, terms: GateTicket, serve: Serve, how: int, forget: Callable[[], object]) -> None:
        self.terms, self.ticket = terms, msgspec.msgpack.encode(terms)
        self._serve, self._how, self._forget = serve, how, forget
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
            self._serve(stream, self.terms.host)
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

    def __init__(self, listener: socket.socket, held: Sequence[bytes], serve: Serve, how: int) -> None:
        self._listener, self._keys, self._serve, self._how = listener, held, serve, how
        address = listener.getsockname()
        self._port = address[1] if isinstance(address, tuple) else 0
        self._inlets: dict[bytes, _GateInlet] = {}
        self._strangers: dict[socket.socket, None] = {}
        self._closed = False
        threading.Thread(target=self._accept, name="transfer-gate", daemon=True).start()

    def open(self, host: str, nbytes: int, serve: Serve | None = None) -> Inlet:
        name = secrets.token_bytes(NAME_BYTES)
        ticket = GateTicket(host, self._port, name, secrets.token_bytes(32), nbytes)
        inlet = self._inlets[name] = _GateInlet(
            ticket, serve or self._serve, self._how, lambda: self._inlets.pop(name, None)
        )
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
        with connection, contextlib.suppress(OSError):
            try:
                connection.settimeout(CONNECT_SECONDS)
                connection.sendall(ours := secrets.token_bytes(keys.NONCE_BYTES))
                sizes = (NAME_BYTES, keys.NONCE_BYTES, keys.PROOF_BYTES)
                name, theirs, proof = (read_exactly(connection, size) for size in sizes)
            finally:
                del self._strangers[connection]
            connection.settimeout(None)
            inlet = self._inlets.get(name)
            if inlet and (admitted := keys.admit(self._keys, inlet.terms.secret + ours + theirs, proof)):
                answer, seal = admitted
                inlet.serve(SealedStream(connection, seal), answer)
