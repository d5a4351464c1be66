"""torch.distributed's shrink_group and reconfiguration, with ranks that are killed, stopped or added."""

import copy
import os
import re
import signal
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import SHRINK_ABORT, SHRINK_DEFAULT
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gradsync
from gradsync.torch import lost_ranks
from gradsync.torch._gloo import replace_gloo
from ranks import FORK, Job, die, run_ranks
from torch_ranks import WITHOUT_GLOO, in_process_group, needs

pytestmark = needs(2, 16)


def gathered(value, group=None):
    values = [torch.zeros(1, dtype=torch.int64) for _ in range(dist.get_world_size(group))]
    dist.all_gather(values, torch.tensor([value]), group)
    return [value.item() for value in values]


def start(name, path, rank, size, **options):
    """The store is a file, so that it outlives any rank."""
    if name == "gloo":
        os.environ.update(WITHOUT_GLOO)
        replace_gloo()
    dist.init_process_group(
        name, store=dist.FileStore(str(path / "store")), rank=rank, world_size=size, **options
    )


def batch(step, rank):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(100 * step + rank))


@pytest.mark.parametrize(
    ("name", "deaths"),
    [("gradsync", {3: 2}), ("gloo", {0: 2}), ("gradsync", {1: 2, 2: 2}), ("gloo", {1: 1, 0: 4})],
)
def test_ddp_goes_on_after_ranks_are_killed(name, deaths, tmp_path):
    size, steps = 4, 6
    initial = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    # A rank dies only once all have finished the step before, so that the reference knows which steps count.
    ready = {
        step: FORK.Barrier(size - sum(death < step for death in deaths.values())) for step in deaths.values()
    }

    def body(rank):
        start(name, tmp_path, rank, size)
        network = copy.deepcopy(initial)
        optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
        model, step = DistributedDataParallel(network), 0
        while step < steps:
            if step in ready:
                ready.pop(step).wait()
            if deaths.get(rank) == step:
                die()
            try:
                optimizer.zero_grad()
                model(batch(step, rank)).square().mean().backward()
            except RuntimeError:
                del model
            else:
                optimizer.step()
                step += 1
                continue
            dist.shrink_group(lost_ranks(), shrink_flags=SHRINK_ABORT)
            model = DistributedDataParallel(network)
        assert gathered(rank) == [other for other in range(size) if other not in deaths]
        return torch.nn.utils.parameters_to_vector(network.parameters()).tolist()

    results = run_ranks(size, body, killed=deaths)

    optimizer = torch.optim.SGD(initial.parameters(), 0.1, momentum=0.9)

    def in_one_process(_rank):
        for step in range(steps):
            optimizer.zero_grad()
            inputs = [batch(step, rank) for rank in range(size) if step < deaths.get(rank, steps)]
            initial(torch.cat(inputs)).square().mean().backward()
            optimizer.step()
        return torch.nn.utils.parameters_to_vector(initial.parameters()).tolist()

    (expected,) = run_ranks(1, in_one_process)
    for rank in set(range(size)) - deaths.keys():
        assert results[rank] == pytest.approx(expected, abs=1e-5)


def test_the_manuals_loop_outlives_a_rank():
    page = (Path(__file__).resolve().parents[2] / "docs/shrinking.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]

    def body(rank):
        names = {}
        register_optimizer_step_pre_hook(lambda *_: die() if (rank, names["step"]) == (1, 4) else None)
        torch.manual_seed(rank)
        exec(code, names)
        return names["step"], names["lost"], names["network"].weight.tolist()

    first, _, last = run_ranks(3, body, killed=[1])
    assert first == last and first[:2] == (10, [1])


def test_a_rank_that_is_stopped_can_be_excluded():
    formed = FORK.Barrier(3)

    def body(rank):
        dist.init_process_group("gradsync")
        formed.wait()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(gradsync.TimedOutError) as caught:
            dist.monitored_barrier(timeout=timedelta(seconds=1))
        dist.shrink_group([caught.value.rank], shrink_flags=SHRINK_ABORT)
        return gathered(rank)

    def survivor(rank):
        found = body(rank)
        dist.barrier()
        if rank == 0:
            os.kill(stopped.pid, signal.SIGKILL)
        return found

    with Job(3) as job:
        stopped = job.start(body, 1)
        job.start(survivor, 0), job.start(survivor, 2)
        assert job.results(killed=[1]) == [[0, 2], None, [0, 2]]


@pytest.mark.parametrize("flags", [SHRINK_DEFAULT, SHRINK_ABORT])
def test_excluded_ranks_may_be_alive_idle_and_the_majority(flags, tmp_path):
    over = FORK.Barrier(5)

    def body(rank):
        threads = threading.active_count()
        start("gradsync", tmp_path, rank, 5, timeout=timedelta(seconds=99))
        if rank in (1, 4):
            shrunk = dist.shrink_group([0, 2, 3], shrink_flags=flags)
            assert (dist.get_rank(), gathered(rank)) == (rank // 4, [1, 4])
            assert gathered(rank, dist.new_group()) == [1, 4]
            assert shrunk._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=99)
            dist.destroy_process_group()
            assert threading.active_count() == threads
        over.wait()

    run_ranks(5, body)


def test_shrinking_a_subgroup_leaves_the_default_group_working():
    def body(rank):
        part = dist.new_group([0, 1, 2])
        if rank in (0, 2):
            assert gathered(rank, dist.shrink_group([1], part)) == [0, 2]
        return gathered(rank)

    assert in_process_group(4, body) == [[0, 1, 2, 3]] * 4


@pytest.mark.parametrize("asks", [False, True], ids=["named by the error", "found by consensus"])
def test_a_lost_rank_must_be_excluded_and_others_may_be_too(asks):
    formed, over = FORK.Barrier(4), FORK.Barrier(3)

    def body(rank):
        formed.wait()
        if rank == 3:
            die()
        with pytest.raises(gradsync.PeerError):
            dist.barrier()
        assert not asks or lost_ranks() == lost_ranks() == [3]
        if rank != 1:
            with pytest.raises(gradsync.PeerError, match="rank 3 is lost but not excluded"):
                dist.shrink_group([1])
            dist.shrink_group([1, 3])
            assert gathered(rank) == [0, 2]
        over.wait()

    in_process_group(4, body, killed=[3])


def test_lost_ranks_refuses_a_group_of_another_backend():
    def body(_rank):
        with pytest.raises(gradsync.ArgumentError, match="process group of gradsync"):
            lost_ranks()

    in_process_group(1, body, "gloo")


def reconfigure(path, uuid, rank, members, collect=list, **options):
    """Exchanges handles through the store, as a coordinator such as torchft's lighthouse would."""
    store = dist.FileStore(str(path / "handles"))
    store.set(f"{uuid}/{rank}", dist._get_reconfigure_handle())
    handles = collect(store.get(f"{uuid}/{member}").decode() for member in members)
    dist._reconfigure(uuid, handles, **options).wait()


@pytest.mark.parametrize("name", ["gradsync", "gloo", "Gloo itself"])
def test_reconfiguring_drops_reorders_and_adds_ranks(name, tmp_path):
    formed = FORK.Barrier(3)

    def create(rank):
        if name == "Gloo itself":
            store = dist.FileStore(str(tmp_path / "store"))
            dist.init_process_group("gloo", store=store, rank=rank, world_size=3, enable_reconfigure=True)
        else:
            start(name, tmp_path, rank, 3, enable_reconfigure=True)
        assert dist._supports_reconfigure()
        with pytest.raises(RuntimeError, match="enable_reconfigure=True"):
            dist.all_reduce(torch.ones(1))

    def grow(rank):
        reconfigure(tmp_path, 3, rank, [0, 1, 2])
        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([float(rank)])).backward()
        found = gathered(rank), model.module.weight.grad.item()
        formed.wait()
        dist.destroy_process_group()
        return found

    def body(rank):
        create(rank)
        reconfigure(tmp_path, 1, rank, [0, 1, 2], set)
        assert gathered(rank) == [0, 1, 2]
        formed.wait()
        if rank == 1:
            die()
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.ones(1), async_op=True).wait(timedelta(seconds=2))
        reconfigure(tmp_path, 2, rank, [2, 0])
        assert (dist.get_rank(), dist.get_world_size(), gathered(rank)) == (1 - rank // 2, 2, [2, 0])
        return grow(rank)

    with Job(3) as job:
        job.start(body, 0), job.start(body, 2)
        job.start(body, 1).join()
        job.start(lambda rank: create(rank) or grow(rank), 1)
        assert job.results(killed=[1]) == [([0, 1, 2], 1.0)] * 3


def test_a_reconfiguration_that_fails_leaves_the_group_as_it_was(tmp_path):
    def body(rank):
        start("gradsync", tmp_path, rank, 2, enable_reconfigure=True)
        reconfigure(tmp_path, 1, rank, [0, 1])
        own = dist._get_reconfigure_handle()
        for handles, cause in [([], "own"), ([own, own], "twice"), ([own, "gloo:1"], "not a reconfigure")]:
            with pytest.raises(gradsync.ArgumentError, match=cause):
                dist._reconfigure(2, handles)
        with pytest.raises(gradsync.TimedOutError, match="rank 1"):
            dist._reconfigure(10 + rank, [own, own + "0"], timeout=timedelta(seconds=0.1))
        return gathered(rank)

    assert run_ranks(2, body) == [[0, 1]] * 2


def test_a_plain_group_recovers_by_reconfiguring_but_keeps_its_size(tmp_path):
    def body(rank):
        with pytest.raises(gradsync.MismatchError):
            dist.all_reduce(torch.ones(1 + rank))
        with pytest.raises(gradsync.UnsupportedError, match="enable_reconfigure=True"):
            reconfigure(tmp_path, 1, rank, [rank])
        reconfigure(tmp_path, 2, rank, [0, 1])
        return gathered(rank)

    assert in_process_group(2, body) == [[0, 1]] * 2
