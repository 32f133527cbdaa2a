"""The process that forks a pool's workers, and the loop that each of them runs."""

import ctypes
import io
import os
import pickle
import signal
import socket
import sys
from asyncio import CancelledError
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from tapetum.errors import UserError
from tapetum.utils.user_code import describe_error

HEADER = 8  # bytes that give a message's length
USER_ERRORS = (Exception, SystemExit, CancelledError)  # code that a model wrote often calls exit()


def tensor_bytes(tensor: Any) -> Any:
    """A view of a contiguous tensor. Each of torch's own views would give up the interpreter twice."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


class _ReplyWriter(pickle.Pickler):
    """Writes only a tensor's shape. Its bytes follow the message, to be read straight into pinned memory."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ != "Tensor":
            return NotImplemented
        self.tensors.append(value.contiguous())
        return type(value), (tuple(value.shape), value.dtype)


def _receive(connection: socket.socket) -> Any:
    size = int.from_bytes(connection.recv(HEADER, socket.MSG_WAITALL))
    message = b""
    while len(message) < size and (more := connection.recv(size - len(message), socket.MSG_WAITALL)):
        message += more
    if not size or len(message) < size:
        raise EOFError
    return message


def _answer(connection: socket.socket, action: Callable[[], Any]) -> None:
    """Sends whether it worked, with its result or its error."""
    try:
        (writer := _ReplyWriter(file := io.BytesIO())).dump((True, action()))
    except USER_ERRORS as error:
        said = str(error) if isinstance(error, UserError) else describe_error(error)
        (writer := _ReplyWriter(file := io.BytesIO())).dump((False, said))
    connection.sendall(file.tell().to_bytes(HEADER) + file.getvalue())
    for tensor in writer.tensors:
        connection.sendall(tensor_bytes(tensor))


def _work(connection: socket.socket, make_service: Callable[[], Any]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a service that hangs is still closed
    service = None

    def load() -> None:
        nonlocal service
        service = make_service()

    def call(message: bytes) -> Any:
        function, arguments = pickle.loads(message)
        return function(service, *arguments)

    _answer(connection, os.getpid)
    _answer(connection, load)
    try:
        while True:
            _answer(connection, partial(call, _receive(connection)))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        getattr(service, "close", lambda: None)()


def serve(control: socket.socket) -> None:
    """Forks a worker for each socket that it is sent."""
    sys.path[:], make_service, preload = pickle.loads(_receive(control))
    service = cache(lambda: pickle.loads(make_service)())
    if preload:
        with suppress(*USER_ERRORS):  # each worker then meets the error again, and reports it
            service()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for them
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            connection.set_inheritable(False)
            if not os.fork():
                try:
                    control.close()
                    _work(connection, service)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the trainer has gone
        serve(socket.socket(fileno=int(sys.argv[1])))
