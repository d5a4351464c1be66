"""Runs a test's body in several real processes. They are forked, so PyTorch is imported only once."""

import atexit
import contextlib
import ctypes
import faulthandler
import fcntl
import multiprocessing
import os
import signal
import socket
import struct
import sys
import time
import traceback
from multiprocessing.connection import wait

import pytest

import gradsync

FORK = multiprocessing.get_context("fork")
LIMIT_SECONDS = 120

_LIBC = ctypes.CDLL(None)
_SET_SIGNAL_ON_PARENTS_DEATH, _NEW_USERS, _NEW_NETWORK = 1, 0x10000000, 0x40000000


def free_port():
    """The port stays bound, so that nothing else is given it. A listener with SO_REUSEADDR can share it."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    atexit.register(holder.close)
    return holder.getsockname()[1]


def forget_launcher():
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        os.environ.pop(name, None)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _rank_main(body, rank, size, port, results):
    _LIBC.prctl(_SET_SIGNAL_ON_PARENTS_DEATH, signal.SIGKILL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # pytest-timeout's handler would count as the program's own
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    faulthandler.dump_traceback_later(LIMIT_SECONDS - 5, file=sys.__stderr__)
    try:
        results.send((True, body(rank)))
    except BaseException:
        results.send((False, traceback.format_exc()))


class Job:
    """Ranks that a test starts one by one. None outlives the `with` block."""

    def __init__(self, size):
        self.size, self.port, self._processes, self._running = size, free_port(), [], {}

    def start(self, body, rank):
        receiver, sender = FORK.Pipe(duplex=False)
        process = FORK.Process(target=_rank_main, args=(body, rank, self.size, self.port, sender))
        process.start()
        sender.close()
        self._processes.append(process)
        self._running[receiver] = rank, process
        return process

    def results(self, killed=(), seconds=LIMIT_SECONDS):
        """What each rank returned; None for those that were to be killed."""
        results, deadline = [None] * self.size, time.monotonic() + seconds
        while self._running:
            ready = wait(list(self._running), deadline - time.monotonic())
            assert ready, f"ranks {[rank for rank, _ in self._running.values()]} hang"
            for receiver in ready:
                rank, process = self._running.pop(receiver)
                try:
                    passed, results[rank] = receiver.recv()
                except EOFError:
                    process.join()
                    assert rank in killed, f"rank {rank} ended with status {process.exitcode}"
                    assert process.exitcode == -signal.SIGKILL
                    continue
                if not passed:
                    pytest.fail(f"rank {rank}: {results[rank]}{self._other_failures()}", pytrace=False)
        return results

    def _other_failures(self):
        """The first rank to report is often only the victim of another."""
        time.sleep(0.3)
        reports = ""
        for receiver, (rank, _) in self._running.items():
            with contextlib.suppress(EOFError):
                if receiver.poll() and not (outcome := receiver.recv())[0]:
                    reports += f"\nrank {rank}: {outcome[1]}"
        return reports

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()


def run_ranks(size, body, killed=()):
    """Calls body(rank) in each of `size` processes, with a launcher's variables set."""
    with Job(size) as job:
        for rank in range(size):
            job.start(body, rank)
        return job.results(killed)


def in_group(size, body, killed=(), **config):
    """Calls body(group) in each of `size` processes."""

    def with_group(_rank):
        with gradsync.Group(**config) as group:
            return body(group)

    return run_ranks(size, with_group, killed)


def in_own_network(body, seconds=LIMIT_SECONDS):
    """Calls body() in a process with a loopback of its own, for tests that cannot choose all their ports."""
    set_interface_flags, up = 0x8914, 1

    def isolated(_rank):
        forget_launcher()
        faulthandler.cancel_dump_traceback_later()  # a process with threads cannot enter a user namespace
        if _LIBC.unshare(_NEW_NETWORK) and _LIBC.unshare(_NEW_USERS | _NEW_NETWORK):
            return None
        with socket.socket() as control:
            fcntl.ioctl(control, set_interface_flags, struct.pack("16sH22x", b"lo", up))
        return [body()]

    with Job(1) as job:
        job.start(isolated, 0)
        (outcome,) = job.results(seconds=seconds)
    return outcome[0] if outcome else pytest.skip("network namespaces are not allowed here")
