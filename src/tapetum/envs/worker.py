"""The process that loads the user's environment and tools, and forks a copy of itself for each episode under way.

`python -m tapetum.envs.worker FD`
"""

import asyncio
import faulthandler
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from tapetum.envs.observations import Nonsense
from tapetum.envs.session import USER_ERRORS, Session, Toolkit
from tapetum.utils.channel import Channel
from tapetum.utils.user_code import describe_error


def _play(channel: Channel, toolkit: Toolkit, timeout: float) -> None:
    """Answers each call with whether it worked, and its result or its error."""
    session = Session(toolkit, asyncio.Runner())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that one that hangs is still closed
    with open(os.devnull, "w") as nowhere:
        try:
            while True:
                method, arguments = pickle.loads(channel.receive())
                # Ends a hang by itself if the trainer is no longer there to kill it.
                faulthandler.dump_traceback_later(timeout + 10, file=nowhere, exit=True)
                try:
                    owner = toolkit if method == "describe_methods" else session
                    answer = pickle.dumps((True, getattr(owner, method)(*arguments)))
                except USER_ERRORS as error:
                    answer = pickle.dumps((False, str(error) if isinstance(error, Nonsense) else describe_error(error)))
                faulthandler.cancel_dump_traceback_later()
                channel.send(answer)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            faulthandler.dump_traceback_later(timeout, file=nowhere, exit=True)
            session.close()


def serve(connection: Connection) -> None:
    sys.path[:], setup, timeout = connection.recv()
    try:
        toolkit = Toolkit(pickle.loads(setup))
    except (Exception, SystemExit) as error:
        connection.send(describe_error(error))
        return
    connection.send(list(toolkit.schemas.values()))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for them
    while True:
        descriptor = recv_handle(connection)
        if pid := os.fork():
            os.close(descriptor)
            connection.send(pid)
            continue
        try:
            os.setsid()  # so that it can be killed with whatever it starts
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            connection.close()
            os.set_inheritable(descriptor, False)
            _play(Channel(socket.socket(fileno=descriptor)), toolkit, timeout)
        finally:
            os._exit(0)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the trainer has gone
        serve(Connection(int(sys.argv[1])))
