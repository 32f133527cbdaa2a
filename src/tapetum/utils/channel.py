"""Messages to another process. multiprocessing's pipes would take the interpreter's lock for every 64 kB."""

import select
import socket
from typing import Any

_HEADER = 8
_BUFFER = 2**21  # so that an image goes in one piece, and its two ends do not wake each other in turn


class Channel:
    """Raises `EOFError` or `OSError` once the other end has gone."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self.socket = end

    def send(self, message: bytes) -> None:
        self.socket.sendall(len(message).to_bytes(_HEADER) + message)

    def poll(self, seconds: float) -> bool:
        """Whether a message began within that time."""
        waiter = select.poll()
        waiter.register(self.socket, select.POLLIN)
        return bool(waiter.poll(min(1000 * seconds, 2**31 - 1)))

    def receive(self) -> bytearray:
        self.fill(header := bytearray(_HEADER))
        self.fill(message := bytearray(int.from_bytes(header)))
        return message

    def fill(self, buffer: Any) -> None:
        rest = memoryview(buffer)
        while rest:
            if not (count := self.socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]

    def __del__(self) -> None:
        self.socket.close()
