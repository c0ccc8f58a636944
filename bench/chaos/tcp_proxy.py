"""A proxy on loopback in front of one port, through which a link can be cut or fall silent."""

import asyncio
import contextlib
import socket
import struct

PROXY_HOST, SERVER_HOST = "127.0.0.2", "127.0.0.1"


class FaultyProxy:
    """Forwards NEAR:port to FAR:port."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.cut_at: int | None = None  # a read of this many bytes is lost, and all connections with it
        self._server: asyncio.Server | None = None
        self._writers: set[asyncio.StreamWriter] = set()

    async def open(self) -> None:
        self._server = self._server or await asyncio.start_server(self._serve, PROXY_HOST, self.port, backlog=1024)

    def close(self) -> None:
        """New connections are refused, as they are by the port of a process that has ended."""
        if self._server is not None:
            self._server.close()
            self._server = None

    def cut(self) -> None:
        for writer in self._writers:
            _reset(writer)

    async def _serve(self, reader: asyncio.StreamReader, near: asyncio.StreamWriter) -> None:
        writers = {near}
        try:
            far_reader, far = await asyncio.open_connection(SERVER_HOST, self.port)
            writers.add(far)
            self._writers |= writers
            await asyncio.gather(self._pump(reader, far), self._pump(far_reader, near))
        except OSError:
            _reset(near)
        except asyncio.CancelledError:
            pass  # the run is over, and Python 3.11 would log it
        finally:
            self._writers -= writers
            for writer in writers:
                writer.close()

    async def _pump(self, source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while data := await source.read(1 << 16):
                await self.flowing.wait()
                if self.cut_at is not None and len(data) >= self.cut_at:
                    self.cut_at = None
                    self.cut()
                if target.is_closing():
                    return
                target.write(data)
                await target.drain()
        await self.flowing.wait()
        target.close()


def _reset(writer: asyncio.StreamWriter) -> None:
    if not writer.is_closing():
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.transport.abort()
