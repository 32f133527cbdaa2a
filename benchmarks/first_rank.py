"""What the first rank does for the others, with equal work a rank: `python -m benchmarks.first_rank [RANKS ...]`.

The ranks are CPU processes, on Linux. Rewards and images are in workers, as they are on a cluster.
"""

import os
import socket
import struct
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from benchmarks.measure import configure
from benchmarks.run import prepare_model
from benchmarks.workloads import CPU, write_rows
from tapetum.launch import rpc, worker
from tapetum.launch.run import open_trainer
from tapetum.workers.pool import Machines

PROMPTS_A_RANK, STEPS = 4, 6
_BYTES_ACKED = 120  # its place in Linux's struct tcp_info


def sent_by_socket():
    sent = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # it has been closed since, or is not TCP's
            if Path(f"/proc/self/fd/{descriptor}").is_socket():
                with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED + 8)
                (sent[descriptor],) = struct.unpack_from("Q", info, _BYTES_ACKED)
    return sent


def note_sockets_for_work(descriptors):
    """Requests and samples have process groups of their own. On GPUs, all the rest goes over NCCL."""
    make_group = rpc.patient_group

    def patient_group():
        before = sent_by_socket()
        group = make_group()
        descriptors.update(sent_by_socket().keys() - before.keys())
        return group

    rpc.patient_group = worker.patient_group = patient_group


def measure(ranks, folder, for_work):
    workload = replace(CPU["tiny"], prompts=PROMPTS_A_RANK * ranks, steps=STEPS, keys={"parallel.processes": ranks})
    write_rows(workload, rows := folder / f"{ranks}.parquet")
    config = configure(workload, prepare_model(workload, folder), str(rows), str(folder / f"run-{ranks}"))
    with ExitStack() as cleanup:
        for_work.clear()
        trainer = open_trainer(config, cleanup, machines=Machines(nodes=2))
        other = next(child for child in psutil.Process().children(True) if "tapetum.launch.rank" in child.cmdline())

        def counters():
            sent = sent_by_socket()
            work = sum(sent[descriptor] for descriptor in for_work)
            relays = [thread for thread in threading.enumerate() if thread.name.startswith("tapetum-rank")]
            relaying = sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in relays)
            megabytes = work / 1e6, (sum(sent.values()) - work) / 1e6
            return *megabytes, time.process_time(), relaying, sum(other.cpu_times()[:2])

        steps = []
        for _ in range(STEPS):
            before = counters()
            trainer.train_step()
            steps.append([now - then for now, then in zip(counters(), before, strict=True)])
    return [median(values) for values in zip(*steps[2:], strict=True)]  # the workers are up by then


def main(sizes):
    note_sockets_for_work(for_work := set())
    print("| Ranks | MB of work sent | MB of weights and gradients | CPU seconds | Relaying | Another rank's |")
    print("|-" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for ranks in sizes:
            print("", ranks, *(f"{value:.2f}" for value in measure(ranks, Path(scratch), for_work)), "", sep=" | ")


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [2, 4, 8])
