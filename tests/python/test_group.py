"""Forming groups, their failures, and how the binding behaves around a wait."""

import gc
import os
import pickle
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import gradsync
from gradsync._request import poll
from ranks import FORK, die, in_group, run_ranks


def test_without_a_launcher_the_group_is_of_one():
    with gradsync.Group() as group:
        assert (group.rank, group.world_size, group.local_rank, group.local_size) == (0, 1, 0, 1)


def test_keywords_reach_the_library_and_show_in_the_statistics():
    def body(group):
        group.allreduce(np.ones(1000))
        stats = group.stats()
        assert (stats.transport, stats.algorithm, stats.calls) == ("tcp", "ring", 1)
        assert stats.sent_bytes >= 8000

    in_group(3, body, transport="tcp", algorithm="ring", checksum=True, timeout=60)


def test_bad_settings_are_refused_by_name():
    with pytest.raises(gradsync.ArgumentError, match="unknown transport 'tpc': expected auto, shm, tcp, mpi"):
        gradsync.Group(transport="tpc")
    with pytest.raises(TypeError, match="timeout_ms"):
        gradsync.Group(timeout_ms=5)
    with pytest.raises(ValueError, match="both rank and world_size"):
        gradsync.Group(rank=1)
    with pytest.raises(ValueError, match="chunk_bytes=-1"):
        gradsync.Group(chunk_bytes=-1)


def test_ranks_rendezvous_through_a_mapping():
    with FORK.Manager() as manager:
        store = manager.dict()

        def body(rank):
            del os.environ["MASTER_PORT"]
            values = np.ones(1)
            gradsync.Group(rank=1 - rank, world_size=2, store=store).allreduce(values)
            return values[0]

        assert run_ranks(2, body) == [2, 2]
        assert len(store) > 0


def test_what_a_store_raises_comes_out_unchanged():
    class Broken(dict):
        def __setitem__(self, key, value):
            raise ConnectionError("the store is down")

    with pytest.raises(ConnectionError, match="the store is down"):
        gradsync.Group(rank=0, world_size=2, store=Broken(), master_addr="127.0.0.1", timeout=10)


def test_split_and_duplicate_give_working_groups():
    def body(group):
        part = group.split(None if group.rank == 1 else 0, key=-group.rank)
        copy, values = group.duplicate(algorithm="tree"), np.array([group.rank])
        if part is not None:
            part.broadcast(values)
        copy.allreduce(values)
        return part and (part.rank, part.launch_ranks), int(values[0])

    assert in_group(3, body) == [((1, [2, 0]), 5), (None, 5), ((0, [2, 0]), 5)]


def test_errors_carry_the_rank_that_died_and_survive_pickling():
    def body(group):
        group.barrier()
        if group.rank == 1:
            die()
        with pytest.raises(gradsync.PeerError) as caught:
            group.allreduce(np.ones(4))
        with pytest.raises(gradsync.PeerError):
            group.check()
        return pickle.loads(pickle.dumps(caught.value)).rank

    assert in_group(3, body, killed=[1]) == [1, None, 1]


def test_a_timeout_carries_the_late_rank():
    over = FORK.Barrier(3)

    def body(group):
        if group.rank != 2:
            group.set_timeout(0.3)
            with pytest.raises(gradsync.TimedOutError) as caught:
                group.barrier()
            assert caught.value.rank == 2
        over.wait()

    in_group(3, body)


def test_ranks_that_disagree_all_get_an_error():
    def body(group):
        with pytest.raises(gradsync.MismatchError, match=r"(?s)(?=.*1000)(?=.*1001)"):
            group.allreduce(np.ones(1000 + group.rank))

    in_group(2, body)


def test_other_threads_run_during_a_wait_and_can_abort_it():
    over = FORK.Barrier(2)

    def body(group):
        def intrude():
            time.sleep(0.3)
            with pytest.raises(gradsync.StateError, match="still in progress"):
                group.barrier()
            group.abort("enough")

        if group.rank == 0:
            threading.Thread(target=intrude).start()
            with pytest.raises(gradsync.AbortedError, match="enough"):
                group.barrier()
        over.wait()

    in_group(2, body)


@pytest.mark.parametrize("waiting", ["collective", "request", "message", "creation"])
def test_ctrl_c_ends_a_wait(waiting):
    over = FORK.Barrier(2)

    def body(rank):
        group = None if waiting == "creation" else gradsync.Group()
        calls = {
            "collective": lambda: group.barrier(),
            "request": lambda: group.nonblocking.barrier().wait(),
            "message": lambda: group.recv(np.zeros(1)),
            "creation": gradsync.Group,
        }
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                calls[waiting]()
        over.wait()

    run_ranks(2, body)


def test_a_signal_handler_that_returns_leaves_the_wait_alone_even_if_it_closes_the_group():
    handled = FORK.Event()

    def body(group):
        if group.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: (group.close(), handled.set()))
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        else:
            handled.wait()
        values = np.ones(2)
        group.allreduce(values)
        return values[0]

    assert in_group(2, body) == [2, 2]


def test_a_closed_group_refuses_calls_but_its_arrays_live_on():
    with gradsync.Group() as group:
        shared = group.alloc((3, 5), np.int16)[1]
    gc.collect()
    with pytest.raises(gradsync.StateError, match="closed"):
        group.barrier()
    shared += 2
    assert shared.tolist() == [2] * 5


def test_groups_and_arrays_leave_nothing_behind():
    def resources():
        segments = Path("/proc/self/maps").read_text().count("memfd")
        return segments, *(len(list(Path("/proc/self", kind).iterdir())) for kind in ("fd", "task"))

    def body(_rank):
        def cycle():
            with gradsync.Group() as group:
                group.nonblocking.allreduce(group.alloc(1 << 16)).wait()
                gradsync.Reducer(group, 100).sync(np.ones(100))

        cycle()
        before = resources()
        for _ in range(5):
            cycle()
        assert poll(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)), 5)

    run_ranks(2, body)
