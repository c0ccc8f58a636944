"""A TCP proxy on loopback that can hold, corrupt or cut what passes through it."""

import contextlib
import socket
import threading

LARGE_READ = 2000
IN_STATE = -1000
"""A place in a large read that is in its last layer's state. The very last byte may be of a probe that follows."""


class TcpProxy:
    HOST = "127.0.0.2"

    def __init__(self, port):
        """Forwards HOST:port to 127.0.0.1:port."""
        self.port, self._listener = port, socket.create_server((self.HOST, port))
        self._connections = []
        self.flowing = threading.Event()
        self.flowing.set()
        self.holding = threading.Event()
        self.flips = 0  # how many more large reads get a byte flipped
        self.flip_at = IN_STATE  # which byte
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        self.flowing.set()

    def hold(self):
        self.holding.clear()
        self.flowing.clear()

    def cut(self):
        while self._connections:
            with contextlib.suppress(OSError):
                self._connections.pop().shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self.port))
                self._connections += [near, far]
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target, forward):
        with source, contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 20)):
                if forward and len(data) > 64 and not self.flowing.is_set():  # probes and greetings pass
                    self.holding.set()
                    self.flowing.wait()
                if forward and self.flips and len(data) > LARGE_READ:
                    self.flips -= 1
                    data[self.flip_at] ^= 0x40
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
