"""Signals that arrive while a rank waits for another."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from ranks import FORK
from torch_ranks import in_process_group


def signal_soon(number):
    threading.Timer(0.25, os.kill, (os.getpid(), number)).start()


def reduce_after_a_backlog(tensor):
    dist.all_reduce(tensor, async_op=True)
    dist.barrier()


WAITS = {
    "call": dist.all_reduce,
    "work": lambda tensor: dist.all_reduce(tensor, async_op=True).wait(),
    "future": lambda tensor: dist.all_reduce(tensor, async_op=True).get_future().wait(),
    "backlog": reduce_after_a_backlog,
    "message": lambda tensor: (
        dist.recv(tensor.zero_(), 0) if dist.get_rank() else dist.send(tensor.add_(1), 1)
    ),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_handler_can_start_collectives_while_its_thread_waits(wait):
    in_handler = FORK.Event()

    def body(rank):
        step, saved = torch.ones(4), torch.full((4,), 10.0)

        def save(*_):
            in_handler.set()
            dist.all_reduce(saved)
            dist.all_reduce(saved, async_op=True).wait()

        signal.signal(signal.SIGTERM, save)
        dist.barrier()
        if rank == 0:
            signal_soon(signal.SIGTERM)
            WAITS[wait](step)
        else:
            in_handler.wait()
            WAITS[wait](step)
            save()
        return step[0].item(), saved[0].item()

    assert in_process_group(2, body) == [(2, 40)] * 2


def assert_signal_ends(prepare, handler=signal.default_int_handler, error=KeyboardInterrupt):
    """Rank 1 stays away from the call that prepare() returns for as long as rank 0 waits in it."""
    over = FORK.Barrier(2)

    def body(rank):
        wait = prepare()
        dist.barrier()
        if rank == 0:
            signal.signal(signal.SIGINT, handler)
            signal_soon(signal.SIGINT)
            with pytest.raises(error):
                wait()
            dist.destroy_process_group()
        over.wait()

    in_process_group(2, body)


@pytest.mark.parametrize("wait", ["call", "work", "message"])
def test_a_handler_that_raises_ends_the_wait(wait):
    def stop(*_):
        raise SystemExit

    assert_signal_ends(lambda: lambda: WAITS[wait](torch.ones(1)), stop, SystemExit)


def pending():
    return dist.barrier(async_op=True).get_future()


FUTURES = {
    "collective": lambda: pending().wait(),
    "chained": lambda: pending().then(lambda _: None).wait(),
    "wait_all": lambda: torch.futures.wait_all([pending(), pending()]),
    "message": lambda: dist.irecv(torch.ones(1), 1).get_future().then(lambda _: None).wait(),
}


@pytest.mark.parametrize("future", FUTURES)
def test_ctrl_c_ends_a_futures_wait(future):
    assert_signal_ends(lambda: FUTURES[future])


@pytest.mark.parametrize("hook", ["none", "Python", "built-in"])
def test_ctrl_c_ends_ddps_backward_pass(hook):
    def prepare():
        model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 300), nn.Linear(300, 1)))
        if hook == "Python":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        if hook == "built-in":
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        for _ in range(2):  # the first steps import modules and rebuild the buckets
            model(torch.ones(2)).sum().backward()
        return lambda: model(torch.ones(2)).sum().backward()

    assert_signal_ends(prepare)


def test_backward_does_not_wait_for_a_collective_that_is_not_ddps():
    returned = FORK.Event()

    def body(rank):
        total, futures = torch.ones(1), []
        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(lambda _: futures.append(dist.all_reduce(total, async_op=True).get_future()))
        if rank == 1:
            returned.wait()
        weight.sum().backward()
        returned.set()
        return futures[0].wait()[0].item()

    assert in_process_group(2, body) == [2, 2]
