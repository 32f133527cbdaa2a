"""The worker pool, with a list as its service."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
import torch

from tapetum.errors import UserError
from tapetum.workers.pool import CallFailed, CallTimedOut, ProcessPool


def with_pool(action, make_service=list, size=1, preload=False):
    with closing(ProcessPool("reward", make_service, size, preload)) as pool:
        return asyncio.run(action(pool))


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("preload", [False, True])
def test_a_worker_keeps_its_state_through_an_error_and_is_replaced_after_a_crash(preload):
    async def action(pool):
        await pool.call(None, list.append, 1)
        with pytest.raises(CallFailed, match="ZeroDivisionError"):
            await pool.call(None, lambda _: 1 / 0)
        assert await pool.call(None, list.copy) == [1]
        with pytest.raises(CallFailed, match="its process died"):
            await pool.call(None, lambda _: os._exit(1))
        assert await pool.call(None, list.copy) == []

    with_pool(action, preload=preload)


def test_tensors_larger_than_the_socket_arrive_whole_and_the_worker_goes_on():
    async def action(pool):
        for _ in range(2):
            large, empty = await pool.call(None, lambda _: (torch.arange(2**21), torch.zeros(0)))
            assert torch.equal(large, torch.arange(2**21)) and empty.shape == (0,)
            assert await pool.call(None, list.copy) == []
        with pytest.raises(CallFailed, match="its process died"):
            await pool.call(None, dies_while_sending)

    def dies_while_sending(_):
        sys.modules["__main__"].tensor_bytes = lambda tensor: os._exit(1)
        return torch.zeros(8)

    with_pool(action)


def test_a_timeout_ends_the_worker_and_its_children_and_closing_ends_the_rest():
    def start(_):
        return os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid

    async def action(pool):
        first = await pool.call(None, start)
        with pytest.raises(CallTimedOut):
            await pool.call(0.1, lambda _: time.sleep(600))
        assert all(map(has_ended, first))
        return await pool.call(None, start)

    assert all(map(has_ended, with_pool(action)))


def test_there_are_never_more_workers_than_its_size():
    async def action(pool):
        return await asyncio.gather(*(pool.call(None, lambda _: os.getpid()) for _ in range(20)))

    assert len(set(with_pool(action, size=3))) == 3


def test_a_service_that_cannot_be_made_is_the_users_error():
    with pytest.raises(UserError, match=r"^reward: ZeroDivisionError"):
        with_pool(lambda pool: pool.call(None, bool), lambda: 1 / 0)
