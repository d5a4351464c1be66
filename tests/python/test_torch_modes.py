"""The calling thread's modes change no result, whichever thread runs the call."""

import contextlib
from functools import partial

import pytest
import torch
import torch.distributed as dist

from ranks import FORK
from torch_ranks import gloo_group, in_process_group

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Sparse invariant")

MODES = {
    "autocast": partial(torch.autocast, "cpu"),
    "inference": torch.inference_mode,
    "no_grad": torch.no_grad,
    "default device": partial(torch.device, "meta"),
}


def make_calls(group, made_in, called_in, wait):
    def tensor(offset=0):
        return (torch.arange(6.0, device="cpu").view(2, 3) + dist.get_rank() + offset).half().t()

    with made_in():
        single, part, pair, gathered = tensor(), tensor(), [tensor(1), tensor(2)], [tensor(), tensor()]
        if group is not None:
            part = part.contiguous()  # Gloo goes wrong on others
        inputs = [tensor(3).contiguous(), tensor(4).contiguous()]
        with torch.device("cpu"):
            sparse = tensor().float().to_sparse()
    how = {"group": group, "async_op": wait is not None}
    with called_in():
        works = [
            dist.all_reduce(single, **how),
            dist.all_reduce(sparse, **how),
            dist.reduce_scatter(part, inputs, **how),
            dist.all_gather(gathered, inputs[0], **how),
            dist.all_reduce_coalesced(pair, **how),
        ]
        for work in filter(None, works):
            wait(work)
    return [single, sparse.to_dense(), part, *gathered, *pair]


def by_future(work):
    (work.get_future() if isinstance(work, dist.Work) else work).wait()


@pytest.mark.parametrize("mode", MODES)
def test_collectives_give_gloos_results_in_any_mode(mode):
    def body(_rank):
        plain = contextlib.nullcontext
        expected = make_calls(gloo_group(), plain, plain, None)
        for made_in, called_in in [(plain, MODES[mode]), (MODES[mode], MODES[mode])]:
            for wait in (None, lambda work: work.wait(), by_future):
                torch.testing.assert_close(make_calls(None, made_in, called_in, wait), expected)

    in_process_group(2, body)


@pytest.mark.parametrize("mode", MODES)
def test_a_callback_does_not_run_in_the_mode_of_the_thread_that_waits(mode):
    attached = FORK.Barrier(2)

    def compute(_future):
        product = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
        return product.dtype, product.requires_grad, product.is_inference(), product.device.type

    def body(rank):
        seen = []
        for wait in (dist.barrier, lambda: dist.barrier(async_op=True).wait()) * 5:
            if rank == 1:
                attached.wait()
            chained = dist.barrier(async_op=True).get_future().then(compute)
            if rank == 0:
                attached.wait()
            with MODES[mode]() if rank == 0 else contextlib.nullcontext():
                wait()
            seen.append(chained.wait())
        return set(seen)

    assert in_process_group(2, body) == [{(torch.float32, True, False, "cpu")}] * 2


@pytest.mark.parametrize("backend", ["gloo", "gradsync"])
def test_a_tensor_that_backward_has_saved_can_be_broadcast_whatever_its_layout(backend):
    def body(_rank):
        weight, saved = torch.ones(3, 2, requires_grad=True), torch.full((2, 3), 2.0).t()
        loss = (weight * saved).sum()
        dist.broadcast(saved, 0)
        loss.backward()
        return weight.grad.sum().item()

    assert in_process_group(2, body, backend) == [12, 12]
