"""The ways in which a process can end without destroying its groups."""

import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import gradsync
import torch_ranks  # noqa: F401  Registers the backend.
from gradsync.torch import _communicator
from ranks import FORK, Job, run_ranks

HANDLER_OLDER_THAN_THE_IMPORT = """
import atexit

@atexit.register
def finish():
    dist.all_reduce(total := torch.ones(1), async_op=True).wait()
    group.barrier()
    dist.destroy_process_group()
    print("finished with", total.item())

import torch, torch.distributed as dist, gradsync.torch
dist.init_process_group("gradsync", store=dist.HashStore(), rank=0, world_size=1)
group = gradsync.Group(rank=0, world_size=1)
"""


def test_groups_outlive_every_exit_handler():
    done = subprocess.run(
        [sys.executable, "-c", HANDLER_OLDER_THAN_THE_IMPORT], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "finished with 1.0\n"), done.stderr


def after_rank_2_has_ended(last_words, then, tmp_path, backend="gradsync"):
    ended = FORK.Event()

    def body(rank):
        dist.init_process_group(backend, f"file://{tmp_path}/store", rank=rank, world_size=3)
        dist.barrier()
        if rank == 2:
            return last_words()
        ended.wait()
        return then(rank)

    with Job(3) as job:
        processes = [job.start(body, rank) for rank in range(3)]
        processes[2].join()
        ended.set()
        return job.results()[:2]


def exchange(rank):
    time.sleep(0.2)  # for the news of a death to spread
    value = torch.tensor([7 * (rank == 0)])
    dist.send(value, 1) if rank == 0 else dist.recv(value, 0)
    return value.item()


@pytest.mark.parametrize("backend", ["gloo", "gradsync"])
def test_a_forked_worker_that_returns_leaves_the_others_working(backend, tmp_path):
    assert after_rank_2_has_ended(lambda: None, exchange, tmp_path, backend) == [7, 7]


def test_a_collective_with_a_worker_that_has_returned_names_it(tmp_path):
    def meet(_rank):
        with pytest.raises(gradsync.PeerError) as caught:
            dist.barrier()
        return caught.value.rank

    assert after_rank_2_has_ended(lambda: None, meet, tmp_path) == [2, 2]


def test_a_forked_workers_threads_keep_the_group_after_it_has_returned(tmp_path):
    def send_later():
        threading.main_thread().join()
        dist.send(torch.tensor([7]), 0)

    def body(rank):
        dist.init_process_group("gradsync", f"file://{tmp_path}/store", rank=rank, world_size=2)
        if rank == 1:
            return threading.Thread(target=send_later).start()
        dist.recv(value := torch.tensor([0]), 1)
        return value.item()

    assert run_ranks(2, body) == [7, None]


@pytest.mark.parametrize("ending", ["return", "destroy"])
def test_a_send_that_was_never_waited_for_arrives(ending, tmp_path):
    sent = FORK.Event()

    def body(rank):
        vars(sys).pop("last_value", None)
        dist.init_process_group("gradsync", f"file://{tmp_path}/store", rank=rank, world_size=2)
        if rank == 1:
            for tag in range(5):
                dist.isend(torch.full((2, 3), tag).t(), 0, tag=tag)
            sent.set()
            return dist.destroy_process_group() if ending == "destroy" else None
        sent.wait()
        time.sleep(0.3)
        received = torch.zeros(5, 6, dtype=torch.int64)
        for tag in range(5):
            dist.recv(received[tag], 1, tag=tag)
        return received.sum(1).tolist()

    assert run_ranks(2, body)[0] == [0, 6, 12, 18, 24]


def test_a_send_that_nobody_receives_does_not_keep_a_group_from_being_destroyed(tmp_path):
    def body(rank):
        _communicator._EXIT_WAIT_SECONDS = 0.1
        dist.init_process_group("gradsync", f"file://{tmp_path}/store", rank=rank, world_size=2)
        work = dist.isend(torch.ones(1), 1 - rank)
        dist.destroy_process_group()
        with pytest.raises(gradsync.Error):
            work.wait()

    run_ranks(2, body)
