"""GRADSYNC_REPLACE_GLOO: every way in which a program asks for Gloo gives it our backend."""

import gc
import os
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import _gradsync_startup
import gradsync
from gradsync.torch._backend import RELEASE, communicator_of
from gradsync.torch._gloo import replace_gloo
from ranks import FORK, run_ranks
from torch_ranks import WITHOUT_GLOO, needs

CPU = torch.device("cpu")
VARIABLE = "GRADSYNC_REPLACE_GLOO"


def replaced(size, body):
    def without_gloo(rank):
        os.environ.update(WITHOUT_GLOO)
        replace_gloo()
        return body(rank)

    return run_ranks(size, without_gloo)


def sum_of_ranks(group=None):
    """Also checks that it was the C library that summed them."""
    library = communicator_of(group or dist.group.WORLD).group
    total, calls = torch.tensor([dist.get_rank()]), library.stats().calls
    dist.all_reduce(total, group=group)
    assert library.stats().calls == calls + 1
    return total.item()


def python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE} | variables
    return subprocess.run([sys.executable, "-c", code], env=environment, text=True, capture_output=True)


def test_gloo_itself_cannot_start_in_these_tests():
    def body(_rank):
        os.environ.update(WITHOUT_GLOO)
        with pytest.raises(RuntimeError, match=WITHOUT_GLOO["GLOO_SOCKET_IFNAME"]):
            dist.init_process_group("gloo")

    run_ranks(1, body)


def test_without_the_variable_importing_pytorch_loads_nothing_and_importing_us_changes_nothing():
    done = python("""
import os, sys, torch
assert "_gradsync_startup" in sys.modules and not {"gradsync", "_cffi_backend"} & sys.modules.keys()
before = dict(os.environ)
import gradsync.torch
assert dict(os.environ) == before
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
assert type(backend) is torch._C._distributed_c10d.ProcessGroupGloo is torch.distributed.ProcessGroupGloo
""")
    assert done.returncode == 0 and "gradsync" not in done.stderr, done.stderr


def test_the_entry_point_imports_nothing_while_the_variable_is_off():
    code = "import sys; known = set(sys.modules); import _gradsync_startup as s; s.autoload()\n"
    done = python(code + "print(*set(sys.modules) - known)", **{VARIABLE: "off"})
    assert done.stdout.split() == ["_gradsync_startup"], done.stderr


@pytest.mark.parametrize("first", ["torch.distributed", "gradsync.torch"])
def test_the_variable_alone_replaces_gloo_and_the_log_says_so(first):
    code = f"""
import {first}, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
"""
    done = python(code, **WITHOUT_GLOO, GRADSYNC_LOG="info", **{VARIABLE: "1"})
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(f"{VARIABLE} is on") == 1
    assert done.stderr.count('rank 0 of 1 of a "gloo" group runs on gradsync') == 1


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((value, True) for value in ("1", "on", "TRUE", "Yes", " 1\r", '"on"', "' \"True\" '\r\n")),
        *((value, False) for value in ("", " ", '""', "0", "OFF", "'false'", "no\r")),
        *((value, None) for value in ("2", "gloo", '"1', "'1\"", "o n", "\N{NO-BREAK SPACE}1")),
    ],
)
def test_python_accepts_the_values_that_the_library_accepts(value, expected, monkeypatch):
    monkeypatch.setenv(VARIABLE, value)
    if expected is not None:
        gradsync.Group().close()
        assert _gradsync_startup.setting_flag(VARIABLE) is expected
        return
    with pytest.raises(gradsync.ArgumentError) as in_c:
        gradsync.Group()
    with pytest.raises(ValueError, match=VARIABLE) as in_python:
        _gradsync_startup.autoload()
    assert str(in_python.value) in str(in_c.value)


@pytest.mark.parametrize("name", ["gloo", "GLOO", None, "cpu:gloo", "cpu:gloo,cuda:gloo"])
def test_the_default_group_is_ours_under_gloos_name(name):
    def names(_rank):
        dist.init_process_group(name)
        dist.barrier()  # Rank 0 holds the store, which the other rank may still be reading.
        return dist.get_backend(), dist.get_backend_config()

    def body(rank):
        found = names(rank)
        assert dist.group.WORLD.name() == dist.group.WORLD._get_backend_name() == "gloo"
        assert sum_of_ranks() == 1
        dist.destroy_process_group()
        return found

    assert replaced(2, body) == run_ranks(2, names)


def test_a_helper_group_beside_another_backend_is_ours_and_takes_gloos_options():
    def body(rank):
        dist.init_process_group("gradsync")
        options = dist.ProcessGroupGloo._Options()
        options._threads = 4
        pair = dist.new_group([0, 2], backend=dist.Backend.GLOO, pg_options=options)
        assert rank == 1 or (dist.get_backend(pair), sum_of_ranks(pair)) == ("gloo", 2)

    replaced(3, body)


def test_groups_and_meshes_that_inherit_the_backend_are_ours():
    def body(_rank):
        dist.init_process_group("gloo")
        return sum_of_ranks(dist.new_group()), sum_of_ranks(init_device_mesh("cpu", (3, 1)).get_group(0))

    assert replaced(3, body) == [(3, 3)] * 3


def create_fake(request, _options):
    """Serves CUDA tensors as NCCL would, which cannot be created without a GPU."""
    return torch._C._distributed_c10d.FakeProcessGroup._create_internal(
        request.group_rank, request.group_size
    )


@pytest.mark.parametrize("name", ["cpu:gloo,cuda:other", "cuda:other,cpu:gloo"])
def test_another_backend_keeps_the_gpu(name):
    def body(_rank):
        replace_gloo()
        dist.Backend.register_backend("other", create_fake, extended_api=True, devices=["cuda"])
        if RELEASE >= (2, 14):
            dist.init_process_group(name)
            assert sum_of_ranks() == 1
        else:
            with pytest.warns(UserWarning, match="stays on Gloo"):
                dist.init_process_group(name)
            assert communicator_of(dist.group.WORLD) is None
        dist.all_reduce(torch.ones(1))
        return type(dist.group.WORLD._get_backend(torch.device("cuda"))).__name__

    assert run_ranks(2, body) == ["FakeProcessGroup"] * 2


@pytest.mark.parametrize("level", ["OFF", "DETAIL"])
def test_a_monitored_barrier_names_the_late_rank(level):
    over = FORK.Barrier(3)

    def body(rank):
        dist.set_debug_level(getattr(dist.DebugLevel, level))
        dist.init_process_group("gloo")
        dist.monitored_barrier()
        if rank != 1:
            with pytest.raises(gradsync.TimedOutError, match="rank 1"):
                dist.monitored_barrier(timeout=timedelta(seconds=0.3), wait_all_ranks=True)
        over.wait()

    replaced(3, body)


@pytest.mark.parametrize("level", ["OFF", "DETAIL"])
@pytest.mark.parametrize("name", ["gloo", None, "gradsync"])
def test_ddp_trains_at_any_debug_level_and_leaves_nothing_behind(name, level):
    def body(rank):
        threads, set_up = threading.active_count(), DistributedDataParallel._ddp_init_helper
        dist.set_debug_level(getattr(dist.DebugLevel, level))
        dist.init_process_group(name)
        gc.collect()
        model = DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
        for _ in range(3):
            model(torch.full((2,), 1.0 + rank)).sum().backward()
        assert model.module.weight.grad.tolist() == [[4.5, 4.5]]
        assert sum_of_ranks() == 1
        with pytest.raises(RuntimeError, match=r"(?i)mismatch|but rank \d called"):
            dist.all_reduce(torch.ones(1 + rank))
        del model
        dist.destroy_process_group()
        gc.collect()
        assert threading.active_count() == threads
        assert DistributedDataParallel._ddp_init_helper is set_up

    replaced(2, body)


@needs(2, 14)
def test_the_backend_answers_as_gloos_does():
    def describe(_rank):
        dist.init_process_group("gloo", timeout=timedelta(seconds=77))
        group = dist.new_group([0, 1], timeout=timedelta(seconds=55))
        backend = group._get_backend(CPU)
        before = backend.options._timeout
        backend._set_default_timeout(timedelta(seconds=66))
        dist.barrier()
        return (
            isinstance(backend, dist.ProcessGroupGloo),
            isinstance(backend, dist.distributed_c10d.ProcessGroupGloo),
            isinstance(backend.options, dist.ProcessGroupGloo._Options),
            (backend.name(), backend.options.backend, backend.rank(), backend.size()),
            (before, backend.options._timeout, backend.options.global_ranks_in_group),
        )

    assert replaced(2, describe) == run_ranks(2, describe)


@needs(2, 16)
def test_a_split_group_is_ours_too():
    def body(_rank):
        dist.init_process_group("gloo")
        part = dist.split_group(split_ranks=[[0, 2], [1]])
        found = sum_of_ranks(part), part._get_backend(CPU).name()
        dist.barrier()
        return found

    assert replaced(3, body) == [(2, "gloo"), (1, "gloo"), (2, "gloo")]


@needs(2, 14)
@pytest.mark.parametrize("given", ["nothing", "timeout", "options"])
def test_gloos_class_can_be_constructed_called_and_dropped(given, tmp_path):
    def use(rank, name):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
        options._timeout = timedelta(seconds=44)
        last = {"nothing": (), "timeout": (timedelta(seconds=33),), "options": (options,)}[given]
        backend = dist.ProcessGroupGloo(dist.FileStore(str(tmp_path / name), 2), rank, 2, *last)
        first, second, third, fourth = (torch.tensor([1.0 + rank]) for _ in range(4))
        gathered, at_root = [torch.zeros(1) for _ in range(2)], [torch.zeros(1) for _ in range(2 * rank)]
        backend.allreduce(first).wait()
        backend.allreduce([second], dist.ReduceOp.MAX).wait()
        backend.broadcast(third, root=1).wait()
        backend.allgather(gathered, fourth).wait()
        backend.gather(at_root, fourth, 1).wait()
        backend.barrier().wait()
        return torch.cat([first, second, third, *gathered, *at_root]).tolist(), backend.options._timeout

    def body(rank):
        threads = threading.active_count()
        found = use(rank, "ours")
        assert threading.active_count() == threads
        return found

    assert replaced(2, body) == run_ranks(2, lambda rank: use(rank, "gloo"))


@needs(2, 14)
def test_a_process_group_can_be_assembled_by_hand(tmp_path):
    def body(rank):
        store, gloo = dist.FileStore(str(tmp_path / "store"), 2), dist.ProcessGroup.BackendType.GLOO
        group = dist.ProcessGroup(store, rank, 2)
        group._set_default_backend(gloo)
        group._register_backend(CPU, gloo, dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=60)))
        gc.collect()
        total = torch.tensor([1 + rank])
        group.allreduce([total]).wait()
        model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        model(torch.tensor([float(rank)])).backward()
        return total.item(), model.module.weight.grad.item(), group.name()

    assert replaced(2, body) == [(3, 0.5, "gloo")] * 2


@needs(2, 14)
def test_rpc_starts_on_our_backend():
    def body(rank):
        options = rpc.TensorPipeRpcBackendOptions(_transports=["shm"], _channels=["basic"])
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        total = rpc.rpc_sync(f"worker{1 - rank}", torch.add, (torch.ones(1), rank))
        rpc.shutdown()
        return total.item()

    assert replaced(2, body) == [1, 2]
