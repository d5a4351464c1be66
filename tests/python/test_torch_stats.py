"""Statistics and the straggler, for the binding's groups and reducers and for process groups under DDP."""

import json
import os
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradsync
import gradsync.torch
from ranks import in_group
from torch_ranks import gloo_group, in_process_group

LAYERS = 4


@pytest.fixture(autouse=True)
def one_core():
    """The ranks share one core, because a rank on a busier core than the others really is slower."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    yield
    os.sched_setaffinity(0, cores)


def run_until_named(step, find_straggler, rank, slow_rank):
    """Calls step(seconds). A rank is made late by sleeping, which needs no core.

    On a busy machine the scheduler's delays may hide a tenth of a short step, so the steps grow.
    """
    for doublings in range(1 if slow_rank is None else 6):
        for _ in range(50):
            step(0.02 * 2**doublings * (1.1 if rank == slow_rank else 1))
        if found := find_straggler():
            return found
    return None


@pytest.mark.parametrize("through_reducer", [False, True])
def test_a_group_and_a_reducer_name_the_slow_rank(through_reducer):
    def body(group):
        values = np.ones(1 << 15, np.float32)
        reducer = gradsync.Reducer(group, values.size)

        def step(seconds):
            time.sleep(seconds)
            reducer.sync(values) if through_reducer else group.allreduce(values, "avg")

        return run_until_named(step, (reducer if through_reducer else group).find_straggler, group.rank, 2)

    first, *others = in_group(3, body, transport="tcp", algorithm="ring")
    assert first.rank == 2 and others == [first, first]


@pytest.mark.parametrize("slow_rank", [1, None])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_plain_ddp_names_the_slow_rank_or_nobody(transport, slow_rank, monkeypatch):
    monkeypatch.setenv("GRADSYNC_TRANSPORT", transport)

    def body(rank):
        layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(LAYERS)))
        model = DistributedDataParallel(layers, bucket_cap_mb=0.06)
        torch.set_num_threads(1)

        def step(seconds):
            hooks = [layer.weight.register_hook(lambda _: time.sleep(seconds / LAYERS)) for layer in layers]
            model(torch.ones(1, 128)).sum().backward()
            for hook in hooks:
                hook.remove()

        found = run_until_named(step, gradsync.torch.find_straggler, rank, slow_rank)
        stats = gradsync.torch.stats()
        assert stats.transport == transport and stats.sent_bytes > 25 * LAYERS * 128 * 128 * 4
        assert stats.transfer_seconds > 0 and (stats.wait_seconds > 0 or rank == slow_rank)
        return found

    first, *others = in_process_group(3, body)
    assert (first and first.rank) == slow_rank and others == [first, first]


def test_the_question_takes_its_turn_among_asynchronous_calls_and_needs_a_group_of_ours():
    def body(rank):
        pending = [dist.all_reduce(torch.ones(1 << 18), async_op=True) for _ in range(5)]
        assert gradsync.torch.find_straggler() is None
        assert all(work.is_completed() for work in pending)
        with pytest.raises(gradsync.ArgumentError, match="not gradsync"):
            gradsync.torch.stats(gloo_group())
        alone = dist.new_group([0])
        if rank == 0:
            assert gradsync.torch.find_straggler(alone) is None
        else:
            with pytest.raises(gradsync.ArgumentError, match="not in the process group"):
                gradsync.torch.stats(alone)

    in_process_group(2, body)


def test_a_process_has_one_number_in_the_trace_whatever_its_groups(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSYNC_TRACE_FILE", str(tmp_path / "trace.json"))

    def body(rank):
        dist.all_reduce(torch.ones(5), async_op=True).wait()
        pair = dist.new_group([1, 2])
        if rank > 0:
            dist.all_reduce(torch.ones(7), group=pair)
        dist.barrier()

    in_process_group(3, body)
    events = json.loads((tmp_path / "trace.json").read_text())
    for count, ranks in ((5, [0, 1, 2]), (7, [1, 2])):
        call = f"allreduce({count} x f32, sum)"
        assert sorted(event["pid"] for event in events if event["args"].get("call") == call) == ranks
