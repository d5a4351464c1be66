"""Making, dividing and ending process groups, and what happens when a rank fails."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import gradsync
from gradsync.torch import _communicator
from ranks import FORK, die, forget_launcher, free_port, in_own_network, run_ranks
from torch_ranks import in_process_group, needs


def sum_of_ranks(group=None):
    total = torch.tensor([dist.get_rank()])
    dist.all_reduce(total, group=group)
    return total.item()


@pytest.mark.parametrize("method", ["tcp", "file", "store"])
def test_ranks_rendezvous_with_no_other_setting(method, tmp_path):
    port = free_port()

    def body(rank):
        forget_launcher()
        time.sleep(0.1 * (rank == 0))
        ways = {
            "tcp": lambda: {"init_method": f"tcp://127.0.0.1:{port}"},
            "file": lambda: {"init_method": f"file://{tmp_path}/store"},
            "store": lambda: {"store": dist.FileStore(str(tmp_path / "store"), 3)},
        }
        dist.init_process_group("gradsync", rank=rank, world_size=3, **ways[method]())
        return dist.get_backend(), sum_of_ranks()

    assert run_ranks(3, body) == [("gradsync", 3)] * 3


@pytest.mark.skipif(not shutil.which("ip"), reason="needs iproute2")
def test_ranks_beside_the_store_may_call_it_localhost_while_others_use_its_address():
    wired, new_network = FORK.Barrier(3), 0x40000000

    def ip(*commands):
        subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def body(rank):
        forget_launcher()
        if rank == 2:
            assert ctypes.CDLL(None).unshare(new_network) == 0
            ip(f"link add far type veth peer name near netns {os.getppid()}", "link set lo up")
            ip("address add 10.9.0.2/24 dev far", "link set far up")
        wired.wait()
        if rank == 0:
            ip("address add 10.9.0.1/24 dev near", "link set near up")
        wired.wait()
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        host = "10.9.0.1" if rank == 2 else "localhost"
        dist.init_process_group("gradsync", f"tcp://{host}:29500", timedelta(seconds=30), 3, rank)
        return sum_of_ranks()

    assert in_own_network(lambda: run_ranks(3, body)) == [3] * 3


@pytest.mark.parametrize("ending", ["normal", "peer too late", "exception"])
def test_an_exiting_rank_gives_its_unfinished_collectives_a_grace_period(ending):
    exited = FORK.Event()

    def body(rank):
        dist.barrier()
        values = torch.full((4,), 7 - rank)
        if rank == 0:
            _communicator._EXIT_WAIT_SECONDS = 0.1 if ending == "peer too late" else 1000
            vars(sys).pop("last_value", None)
            if ending == "exception":
                sys.last_value = RuntimeError()
            dist.broadcast(values, 0, async_op=True)
            _communicator._close_all()  # a forked rank runs no exit handlers
            exited.set()
        elif ending == "normal":
            time.sleep(0.3)
            dist.broadcast(values, 0)
            assert values.tolist() == [7] * 4
        else:
            exited.wait()
            with pytest.raises(gradsync.Error, match="exiting"):
                dist.broadcast(values, 0)

    in_process_group(2, body)


def test_a_group_can_be_destroyed_and_made_again_on_a_store_that_keeps_its_old_keys(tmp_path):
    def body(rank):
        store, threads = dist.FileStore(str(tmp_path / "store"), 3), threading.active_count()
        for life in range(6):
            time.sleep(0.05 * (life % 3 == rank))
            dist.init_process_group("gradsync", store=store, rank=rank, world_size=3)
            values = torch.ones(1 << 16)
            dist.all_reduce(values, async_op=True)
            dist.destroy_process_group()
            assert torch.all(values == 3)
        assert threading.active_count() == threads

    run_ranks(3, body)


def test_a_rank_that_never_arrives_is_named(tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        with pytest.raises(gradsync.TimedOutError, match=f"rank {1 - rank}") as caught:
            dist.init_process_group(
                "gradsync",
                store=dist.PrefixStore(str(rank), store),
                rank=rank,
                world_size=2,
                timeout=timedelta(seconds=0.2),
            )
        return caught.value.rank

    assert run_ranks(2, body) == [1, 0]


def test_gloos_interface_is_used_unless_ours_is_set(tmp_path):
    def body(rank):
        def start(name):
            dist.init_process_group("gradsync", f"file://{tmp_path}/{name}", timedelta(seconds=20), 2, rank)

        os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"
        with pytest.raises(gradsync.Error, match="nosuch0"):
            start("first")
        os.environ["GRADSYNC_INTERFACE"] = "lo"
        start("second")
        return sum_of_ranks()

    assert run_ranks(2, body) == [1, 1]


def test_subgroups_overlap_and_are_destroyed_apart():
    def body(rank):
        members = [[0, 1], [1, 2, 3], [3], [0, 1, 2, 3]]
        groups = [dist.new_group(ranks) for ranks in members]
        for ranks, group in zip(members, groups, strict=True):
            if rank in ranks:
                assert sum_of_ranks(group) == sum(ranks)
                dist.broadcast(last := torch.tensor([rank]), ranks[-1], group)
                assert last.item() == ranks[-1]
                dist.destroy_process_group(group)
        if rank % 2:
            assert sum_of_ranks(dist.new_group([1, 3], use_local_synchronization=True)) == 4
        assert sum_of_ranks() == 6

    in_process_group(4, body)


@needs(2, 16)
def test_split_group():
    def body(_rank):
        total = sum_of_ranks(dist.split_group(split_ranks=[[0, 2], [1, 3]]))
        dist.barrier()  # rank 0 holds the store, through which the other half still holds its rendezvous
        return total

    assert in_process_group(4, body) == [2, 4, 2, 4]


def test_a_device_mesh_redistributes_tensors():
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
        assert dist.get_backend(mesh.get_group("rows")) == "gradsync"
        assert sum_of_ranks(mesh.get_group("rows")) == 2 + 2 * (rank % 2)
        whole = torch.arange(35.0).view(5, 7)
        spread = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
        assert torch.equal(spread.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
        assert spread.sum().full_tensor() == whole.sum()

    in_process_group(4, body)


@needs(2, 14)
def test_another_backend_can_serve_the_gpu():
    def body(_rank):
        assert dist.group.WORLD._get_backend(torch.device("cuda")).name() == "gloo"
        assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "gradsync"
        return sum_of_ranks()

    assert in_process_group(2, body, "cpu:gradsync,cuda:gloo") == [1, 1]


@needs(2, 15)
def test_a_group_can_be_bound_to_a_device():
    def body(rank):
        pair = dist.new_group([0, 2])
        dist.barrier()
        return None if rank == 1 else sum_of_ranks(pair)

    assert in_process_group(3, body, device_id=torch.device("cpu", 0)) == [2, None, 2]


SHORT = timedelta(seconds=0.4)
WAYS_TO_TIME_OUT = [
    pytest.param(
        lambda: dist.monitored_barrier(timeout=SHORT, wait_all_ranks=True), id="monitored", marks=needs(2, 14)
    ),
    pytest.param(lambda: dist.barrier(timeout=SHORT), id="barrier", marks=needs(2, 14)),
    pytest.param(lambda: (dist.set_timeout(SHORT), sum_of_ranks()), id="set_timeout", marks=needs(2, 14)),
    pytest.param(lambda: (dist.group.WORLD.set_timeout(SHORT), dist.recv(torch.ones(1), 2)), id="recv"),
]


@pytest.mark.parametrize("wait", WAYS_TO_TIME_OUT)
def test_a_timeout_names_the_late_rank(wait):
    over = FORK.Barrier(3)

    def body(rank):
        dist.barrier()
        if rank != 2:
            with pytest.raises(gradsync.TimedOutError, match="rank 2") as caught:
                wait()
            assert caught.value.rank == 2
        over.wait()

    in_process_group(3, body)


WAYS_TO_GIVE_A_TIMEOUT = {
    "barrier": lambda timeout: dist.barrier(timeout=timeout),
    "monitored": lambda timeout: dist.monitored_barrier(timeout=timeout),
    "set_timeout": lambda timeout: (dist.set_timeout(timeout), dist.barrier()),
    "new_group": lambda timeout: dist.barrier(dist.new_group(timeout=timeout)),
}


@needs(2, 14)
@pytest.mark.parametrize("timeout", [timedelta(0), timedelta(microseconds=300)], ids=str)
@pytest.mark.parametrize("way", WAYS_TO_GIVE_A_TIMEOUT)
def test_a_timeout_under_a_millisecond_expires_at_once(way, timeout):
    over = FORK.Barrier(2)

    def body(rank):
        dist.barrier()
        if rank == 0:
            with pytest.raises(gradsync.TimedOutError, match=r"barrier.*rank 1"):
                WAYS_TO_GIVE_A_TIMEOUT[way](timeout)
        elif way == "new_group":
            dist.new_group()
        over.wait()

    in_process_group(2, body)


@needs(2, 14)
def test_a_timeout_of_centuries_never_expires():
    def wait(timeout):
        dist.barrier(async_op=True).wait(timeout)

    def body(rank):
        for timeout in (timedelta(days=365_000), timedelta.max):
            for call in (wait, *WAYS_TO_GIVE_A_TIMEOUT.values()):
                time.sleep(0.03 * rank)
                call(timeout)
        return sum_of_ranks()

    assert in_process_group(2, body) == [1, 1]


@needs(2, 14)
def test_the_timeout_of_one_call_does_not_persist():
    def body(rank):
        dist.barrier()
        dist.monitored_barrier(timeout=timedelta(seconds=1))
        time.sleep(1.3 * rank)
        return sum_of_ranks()

    assert in_process_group(2, body) == [1, 1]


@pytest.mark.parametrize("given_by", ["keyword", "setting"])
def test_a_groups_own_timeout_applies(given_by):
    over = FORK.Barrier(2)

    def body(rank):
        dist.barrier()
        os.environ["GRADSYNC_TIMEOUT_MS"] = "1500" if given_by == "setting" else "600000"
        group = dist.new_group(timeout=timedelta(seconds=1.5) if given_by == "keyword" else None)
        if rank == 0:
            with pytest.raises(gradsync.TimedOutError, match="rank 1"):
                sum_of_ranks(group)
        over.wait()
        return sum_of_ranks()

    assert in_process_group(2, body) == [1, 1]


def test_a_killed_rank_is_named_by_calls_works_and_futures():
    def body(rank):
        dist.barrier()
        if rank == 1:
            time.sleep(0.2)
            die()
        work = dist.all_reduce(torch.ones(4), async_op=True)
        with pytest.raises(RuntimeError, match="rank 1"):
            work.get_future().wait()
        for call in (work.wait, sum_of_ranks):
            with pytest.raises(gradsync.PeerError) as caught:
                call()
            assert caught.value.rank == 1

    in_process_group(3, body, killed=[1])


@pytest.mark.parametrize("waiting", ["call", "work", "running work", "message"])
def test_ctrl_c_ends_a_wait_and_the_group_can_be_destroyed(waiting):
    over = FORK.Barrier(2)

    def wait_later():
        work = dist.barrier(async_op=True)
        time.sleep(0.05)
        work.wait()

    def body(rank):
        calls = {
            "call": dist.barrier,
            "work": lambda: dist.barrier(async_op=True).wait(),
            "running work": wait_later,
            "message": lambda: dist.recv(torch.ones(1), 1),
        }
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.4, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                calls[waiting]()
            dist.destroy_process_group()
        over.wait()

    in_process_group(2, body)


def test_forked_loader_workers_leave_the_group_alone():
    def body(_rank):
        loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        return [sum_of_ranks() for _ in range(2) for _ in loader]

    assert in_process_group(2, body) == [[1] * 8] * 2
