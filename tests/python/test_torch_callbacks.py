"""Collectives that futures' callbacks start. All tensors have one size, so only their sums show a mix-up."""

import dataclasses
import random
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.futures import Future, collect_all

import gradsync
from gradsync._request import poll
from ranks import FORK
from torch_ranks import gloo_group, in_process_group


class Sums:
    """Tensors of distinct values, and the works that sum them."""

    def __init__(self, count):
        self.tensors = [torch.full((4,), 3.0**power, dtype=torch.float64) for power in range(count)]

    def start(self, index, group=None):
        return dist.all_reduce(self.tensors[index], group=group, async_op=True)

    def callback(self, index, group=None):
        return lambda _: dist.all_reduce(self.tensors[index], group=group)

    def check(self):
        assert [tensor[0].item() for tensor in self.tensors] == [2 * 3**p for p in range(len(self.tensors))]


def with_futures_done_on_one_rank(body):
    """Calls body(sums, futures), where rank 0 finds the futures pending and rank 1 finds them done."""
    attached = FORK.Barrier(2)

    def run(rank):
        sums = Sums(3)
        if rank == 1:
            attached.wait()
        futures = [sums.start(index).get_future() for index in range(3)]
        if rank == 1:
            torch.futures.wait_all(futures)
        check = body(futures)
        if rank == 0:
            assert not futures[0].done()
            attached.wait()
        dist.barrier()
        sums.check()
        check()

    in_process_group(2, run)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (0, 2, 0)])
@pytest.mark.parametrize("attach", ["then", "add_done_callback"])
def test_callbacks_run_their_collectives_in_the_order_of_attaching(order, attach):
    def body(futures):
        sums = Sums(4)
        for index, which in enumerate(order):
            getattr(futures[which], attach)(lambda _, index=index: sums.start(index))
        sums.start(3)
        return sums.check

    with_futures_done_on_one_rank(body)


def test_a_chain_can_grow_after_any_number_of_later_calls():
    def body(futures):
        sums = Sums(6)
        chains = [
            future.then(lambda _, index=index: sums.start(index)) for index, future in enumerate(futures)
        ]
        sums.start(3)
        for _ in range(100):
            dist.barrier(async_op=True)
        chains[1].then(lambda _: sums.start(4))
        chains[0].then(lambda _: sums.start(5))
        return sums.check

    with_futures_done_on_one_rank(body)


def test_a_callback_can_wait_for_later_futures_or_be_attached_to_several():
    def body(futures):
        sums = Sums(4)
        futures[0].then(lambda _: (futures[2].wait(), sums.start(0)))
        together = collect_all(futures[:2])
        sums.start(1)
        together.then(lambda _: sums.start(2))
        sums.start(3)
        return sums.check

    with_futures_done_on_one_rank(body)


def test_random_programs_pair_their_tensors_whatever_the_timing():
    def body(rank):
        pauses = random.Random(rank)
        for seed in range(150):
            program, sums, futures = random.Random(seed), Sums(12), []
            for index in range(12):
                time.sleep(pauses.choice([0, 0, 0, 0.0003]))
                callback = program.choice(
                    [sums.callback(index), lambda _, i=index, s=sums: s.start(i).get_future().wait()]
                )
                if futures and program.random() < 0.6:
                    futures.append(program.choice(futures).then(callback))
                else:
                    futures.append(sums.start(index).get_future())
            torch.futures.wait_all(futures)
            sums.check()

    in_process_group(2, body)


def test_a_callback_without_collectives_waits_for_no_later_call():
    def body(rank):
        sums = Sums(2)
        if rank == 0:
            first, second = sums.start(0), sums.start(1)
            first.get_future().then(lambda _: dist.send(torch.ones(1), 1))
            second.wait()
        else:
            time.sleep(0.1)
            sums.start(0).wait()
            dist.recv(torch.ones(1), 0)
            sums.start(1).wait()
        sums.check()

    in_process_group(2, body)


def test_callbacks_of_one_group_can_use_another():
    def body(rank):
        other, sums = dist.new_group(), Sums(4)
        time.sleep(0.1 * rank)
        futures = [sums.start(index).get_future() for index in range(2)]
        if rank == 1:
            torch.futures.wait_all(futures)
        torch.futures.wait_all([futures[1 - index].then(sums.callback(2 + index, other)) for index in (0, 1)])
        sums.check()

    in_process_group(2, body)


@pytest.mark.parametrize("cause", ["message", "another group"])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_out_of_order_callback_fails_the_group(cause, asynchronous):
    def body(rank):
        other, value = dist.new_group(), torch.ones(1)

        def start():
            if cause == "message":
                return dist.isend(value, 0) if rank else dist.irecv(value, 1)
            return dist.all_reduce(value, group=other, async_op=True)

        def meet(_future):
            return dist.barrier(async_op=True).wait() if asynchronous else dist.barrier()

        chained = start().get_future().then(meet) if rank == 0 else None
        dist.barrier()
        if rank == 0:
            with pytest.raises(RuntimeError, match="wait for the callback"):
                chained.wait()
        else:
            started = start()
            with pytest.raises(gradsync.AbortedError, match="wait for the callback"):
                dist.barrier()
            poll(started.is_completed, 30)

    in_process_group(2, body)


@pytest.mark.parametrize("wait", ["call", "work", "future"])
def test_callbacks_that_wait_for_each_others_groups_fail_both(wait):
    attached = FORK.Barrier(2)

    def body(rank):
        groups, sums, inside = [dist.group.WORLD, dist.new_group()], Sums(4), threading.Barrier(2)

        def use(index):
            inside.wait()
            if wait == "call":
                dist.all_reduce(sums.tensors[2 + index], group=groups[index])
                return
            work = sums.start(2 + index, groups[index])
            (work.get_future() if wait == "future" else work).wait()

        if rank == 1:
            attached.wait()
        works = [sums.start(index, groups[index]) for index in range(2)]
        if rank == 0:
            chains = [works[index].get_future().then(lambda _, i=index: use(1 - i)) for index in range(2)]
            attached.wait()
        for waiting in chains if rank == 0 else [dist.barrier(group, async_op=True) for group in groups]:
            with pytest.raises(RuntimeError, match="until that callback has ended"):
                waiting.wait()

    in_process_group(2, body)


def test_other_futures_and_works_behave_as_before():
    class Plain(dist.Work):
        pass

    @dataclasses.dataclass(init=False)
    class Unhashable(Future):
        pass

    def body(_rank):
        sums, own = Sums(3), Unhashable()
        together = collect_all([own])
        chained = own.then(sums.callback(0))
        sums.start(1).wait()
        own.set_result(None)
        assert chained.done()
        assert together.done()
        assert sums.start(2, gloo_group()).get_future().then(lambda done: done.value()[0][0]).wait() == 18
        sums.check()
        with pytest.raises(RuntimeError, match="getFuture"):
            Plain().get_future()

    in_process_group(2, body)
