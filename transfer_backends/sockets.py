"""What the socket-based backends share: a listener that admits ticket holders, and a link with one writer."""

import contextlib
import queue
import secrets
import socket
import threading
import time
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from transfer_backends.interface import Batch, Inlet, Link, Pieces, TransferError

SECRET_BYTES = 32
CONNECT_SECONDS = 4.0


class Ticket(msgspec.Struct, frozen=True):
    host: str
    port: int
    secret: bytes
    nbytes: int

    @staticmethod
    def parse(raw: bytes) -> "Ticket":
        try:
            return msgspec.msgpack.decode(raw, type=Ticket)
        except msgspec.DecodeError as error:
            raise TransferError(f"malformed ticket: {error}") from error


def read_exactly(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionError("the peer closed the connection")
        data += more
    return data


def hang_up(connection: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Unlike closing, this wakes a thread that is blocked on the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(how)


class SocketInlet(Inlet):
    """Fenced when its connection has been served to the end, or if it closes before one came."""

    def __init__(self, ticket: Ticket, interrupt: Callable[[socket.socket], None], forget: Callable[[], object]):
        self.ticket = msgspec.msgpack.encode(ticket)
        self._interrupt, self._forget = interrupt, forget
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None
        self._fenced: Future[None] = Future()

    def serve(self, connection: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        with self._lock:
            if self._fenced.done():
                return
            self._connection = connection
        try:
            serve(connection)
        finally:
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
                self._interrupt(self._connection)
        return self._fenced


class Gate:
    """Accepts connections. Each must open with an unused ticket's secret, and then gets a thread."""

    def __init__(
        self,
        listener: socket.socket,
        serve: Callable[[socket.socket], None],
        interrupt: Callable[[socket.socket], None],
    ) -> None:
        self._listener, self._serve, self._interrupt = listener, serve, interrupt
        self._inlets: dict[bytes, SocketInlet] = {}
        self._closed = False
        threading.Thread(target=self._accept, name="transfer-gate", daemon=True).start()

    def open(self, host: str, port: int, nbytes: int) -> Inlet:
        secret = secrets.token_bytes(SECRET_BYTES)
        inlet = SocketInlet(Ticket(host, port, secret, nbytes), self._interrupt, lambda: self._inlets.pop(secret, None))
        self._inlets[secret] = inlet
        return inlet

    def close(self) -> None:
        self._closed = True
        hang_up(self._listener)

    def _accept(self) -> None:
        with self._listener:
            while not self._closed:
                try:
                    connection, _ = self._listener.accept()
                except OSError:
                    time.sleep(0.05)  # closed, or out of descriptors for now
                    continue
                threading.Thread(target=self._admit, args=(connection,), name="transfer-inlet", daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        # Whatever goes wrong costs the peer its connection, which is how it learns of it.
        with connection, contextlib.suppress(OSError, TransferError):
            connection.settimeout(CONNECT_SECONDS)
            inlet = self._inlets.pop(read_exactly(connection, SECRET_BYTES), None)
            connection.settimeout(None)
            if inlet is not None:
                inlet.serve(connection, self._serve)


class QueuedLink(Link):
    """Writes batches in order, on a thread of its own. After one failure, every later batch fails."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Pieces, Batch] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        threading.Thread(target=self._work, name="transfer-link", daemon=True).start()

    @abstractmethod
    def _send(self, pieces: Pieces, batch: Batch) -> None:
        """Read the source, and see to it that `batch.landed` completes. If this raises, the batch fails."""

    @abstractmethod
    def _release(self) -> None:
        """Called once, after the last `_send`."""

    def write(self, pieces: Pieces) -> Batch:
        batch = Batch()
        with self._lock:
            if not self._closed:
                self._queue.put((pieces, batch))
                return batch
        batch.landed.set_exception(TransferError("the link is closed"))
        batch.drained.set_result(None)
        return batch

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._queue.put(None)

    def _work(self) -> None:
        while (item := self._queue.get()) is not None:
            pieces, batch = item
            try:
                if self._closed:
                    raise TransferError("the link is closed")
                self._send(pieces, batch)
            except (OSError, TransferError) as error:
                self.close()
                batch.landed.set_exception(TransferError(str(error)))
            batch.drained.set_result(None)
        self._release()
