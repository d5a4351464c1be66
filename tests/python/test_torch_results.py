"""What calls return, take and refuse, against Gloo."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel

import gradsync
from ranks import FORK
from torch_ranks import gloo_group, in_process_group, needs

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def values(offset=0, length=2):
    return torch.arange(1.0, 1 + length) + 10 * dist.get_rank() + offset


def blanks(count, length=2):
    return [torch.zeros(length) for _ in range(count)]


def options(kind, **fields):
    made = getattr(torch._C._distributed_c10d, kind + "Options")()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def assert_futures_match_gloos(calls, holder=lambda group: group):
    def body(_rank):
        gloo = gloo_group()
        for name, call in calls(dist.get_world_size()).items():
            ours, theirs = (call(holder(group)).get_future().wait() for group in (dist.group.WORLD, gloo))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=f"{name}: {ours} != {theirs}")

    for size in (1, 2):
        in_process_group(size, body)


def test_futures_hold_what_gloos_do():
    assert_futures_match_gloos(
        lambda size: {
            "all_gather": lambda group: group.allgather([blanks(size)], [values()]),
            "into a tensor": lambda group: group._allgather_base(torch.zeros(2 * size), values()),
            "into rows": lambda group: group._allgather_base(torch.zeros(size, 2), values()[None]),
            "coalesced": lambda group: group.allgather_coalesced(
                [[torch.zeros(2), torch.zeros(3)] for _ in range(size)], [values(), values(5, 3)]
            ),
            "coalesced into tensors": lambda group: group.allgather_into_tensor_coalesced(
                [torch.zeros(2 * size), torch.zeros(3 * size)], [values(), values(5, 3)]
            ),
            "all_reduce_coalesced": lambda group: group.allreduce_coalesced([values(), values(5, 3)]),
            "all_to_all": lambda group: group.alltoall_base(torch.zeros(2), values(), [], []),
            "scatter": lambda group: group.scatter(
                blanks(1), [[values(to) for to in range(size)]] * (group.rank() == 0)
            ),
        }
    )


def test_a_rank_can_pass_several_tensors_as_on_gloo():
    def reduce(op):
        return lambda group: group.allreduce([values(), values(3)], options("Allreduce", reduceOp=op))

    assert_futures_match_gloos(
        lambda size: {
            **{str(op): reduce(op) for op in (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX)},
            "broadcast": lambda group: group.broadcast(
                [values(), values(3)], options("Broadcast", rootRank=size - 1, rootTensor=1)
            ),
            "all_gather": lambda group: group.allgather(
                [blanks(2 * size), blanks(2 * size)], [values(), values(3)]
            ),
        }
    )


@needs(2, 16)
def test_the_backend_itself_takes_gloos_short_forms():
    assert_futures_match_gloos(
        lambda size: {
            "allreduce": lambda backend: backend.allreduce(values()),
            "allreduce with an operation": lambda backend: backend.allreduce([values()], ReduceOp.MAX),
            "broadcast": lambda backend: backend.broadcast(values(), root=size - 1),
            "allgather": lambda backend: backend.allgather(blanks(size), values()),
            "scatter": lambda backend: backend.scatter(
                torch.zeros(2), [values()] * size * (not backend.rank()), 0
            ),
            "barrier": lambda backend: (
                backend._set_default_timeout(timedelta(seconds=50)) or backend.barrier()
            ),
        },
        lambda group: group._get_backend(torch.device("cpu")),
    )


def test_a_synchronous_call_returns_a_finished_work():
    def body(_rank):
        work = dist.group.WORLD.allreduce([values()], options("Allreduce", asyncOp=False))
        assert work.is_completed() and work.wait()
        return work.result()[0].tolist(), work.get_future().wait()[0].tolist()

    assert in_process_group(2, body) == [([12, 14], [12, 14])] * 2


@needs(2, 16)
def test_the_result_future_tells_success_from_a_timeout():
    over = FORK.Barrier(2)

    def body(rank):
        outcomes = [dist.barrier(async_op=True).get_future_result().wait()]
        if rank == 0:
            late = dist.barrier(async_op=True, timeout=timedelta(milliseconds=50))
            outcomes.append(late.get_future_result().wait())
        over.wait()
        return outcomes

    assert in_process_group(2, body) == [[0, 1], [0]]


@needs(2, 14)
def test_the_sequence_number_counts_collectives_and_messages():
    def body(rank):
        dist.barrier()
        dist.recv(values(), 0) if rank else dist.send(values(), 1)
        return dist.group.WORLD._get_sequence_number_for_group()

    assert in_process_group(2, body) == in_process_group(2, body, "gloo") == [2, 2]


def test_a_bad_root_or_operation_is_refused_by_the_call_itself():
    def body(_rank):
        world = dist.group.WORLD
        for root in (-1, 2):
            for call in (
                lambda root: world.broadcast([values()], options("Broadcast", rootRank=root)),
                lambda root: world.reduce([values()], options("Reduce", rootRank=root)),
                lambda root: world.gather([], [values()], options("Gather", rootRank=root)),
                lambda root: world.scatter([values()], [], options("Scatter", rootRank=root)),
            ):
                with pytest.raises(gradsync.ArgumentError, match="invalid root rank"):
                    call(root)
        with pytest.raises(gradsync.ArgumentError, match="unknown reduction 9"):
            dist.all_reduce(values(), ReduceOp(ReduceOp.RedOpType(9)), async_op=True)
        dist.all_reduce(total := values())
        return total.tolist()

    assert in_process_group(2, body) == [[12, 14]] * 2


def test_a_receive_into_a_larger_buffer_fills_its_start():
    def body(rank):
        if rank == 0:
            for length in (3, 0, 2):
                dist.send(values(0, length), 1)
            return None
        buffers = [torch.full((5,), -1.0) for _ in range(3)]
        dist.recv(buffers[0], 0)
        dist.irecv(buffers[1], 0).wait()
        assert dist.recv(buffers[2]) == 0
        return [buffer.tolist() for buffer in buffers]

    expected = [None, [[1, 2, 3, -1, -1], [-1] * 5, [1, 2, -1, -1, -1]]]
    assert in_process_group(2, body) == in_process_group(2, body, "gloo") == expected


@pytest.mark.parametrize("asynchronous", [False, True])
def test_negative_views_receive_their_results(asynchronous):
    def negative(tensor):
        view = (tensor * -1j).conj().imag
        assert view.is_neg()
        return view

    def run(wrap, group):
        how = {"group": group, "async_op": asynchronous}
        results = [wrap(values()) for _ in range(5)] + [wrap(torch.zeros(4))]
        works = [
            dist.all_reduce(results[0], ReduceOp.MAX, **how),
            dist.broadcast(results[1], 1, **how),
            dist.reduce_scatter_tensor(results[2], wrap(values(0, 4)), **how),
            dist.all_to_all_single(results[3], wrap(values()), **how),
            dist.all_gather_into_tensor(results[5], wrap(values()), **how),
            (dist.irecv if dist.get_rank() else dist.isend)(results[4], 1 - dist.get_rank(), group),
        ]
        for work in filter(None, works):
            work.wait()
        return [result.tolist() for result in results]

    def body(_rank):
        gloo = gloo_group()
        assert run(negative, None) == run(torch.clone, gloo)
        dist.all_gather_into_tensor(gathered := torch.zeros(4), negative(values()), gloo)
        assert gathered.tolist() == [1, 2, 11, 12]

    in_process_group(2, body)


def test_join_can_divide_by_the_ranks_that_are_left():
    def gradient(group):
        model = DistributedDataParallel(nn.Linear(2, 1, bias=False), process_group=group)
        with model.join(divide_by_initial_world_size=False):
            for step in range(1 + 2 * dist.get_rank()):
                model.zero_grad()
                model(values(step)).sum().backward()
        return model.module.weight.grad.tolist()

    assert in_process_group(2, lambda _: gradient(None) == gradient(gloo_group())) == [True] * 2


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
def test_ddps_built_in_hooks_give_gloos_gradients(hook):
    def gradients(group):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(2, 300), nn.Linear(300, 1))
        model = DistributedDataParallel(layers, process_group=group, bucket_cap_mb=0.001)
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        for step in range(3):
            model(values(step)).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    def body(_rank):
        torch.testing.assert_close(gradients(None), gradients(gloo_group()), rtol=0, atol=0)

    in_process_group(2, body)
