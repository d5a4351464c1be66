"""What torch.profiler and the flight recorder see of our calls, against what they see of Gloo's."""

import gc
import json
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, schedule

from gradsync.torch import _profiler
from ranks import FORK
from torch_ranks import gloo_group, in_process_group, needs

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def recorded(run, prefix):
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        run()
    return [event for event in profiler.events() if event.name.startswith(prefix)]


def every_call(group, asynchronous):
    rank, how = dist.get_rank(), {"group": group, "async_op": asynchronous}
    pair = [torch.ones(2), torch.ones(2)]
    for call in (
        lambda: dist.barrier(**how),
        lambda: dist.broadcast(torch.ones(3, 4), 0, **how),
        lambda: dist.all_reduce(torch.ones(5), **how),
        lambda: dist.all_reduce_coalesced([torch.ones(2), torch.ones(3)], **how),
        lambda: dist.reduce(torch.ones(6), 1, **how),
        lambda: dist.all_gather(pair, torch.ones(2), **how),
        lambda: dist.all_gather_into_tensor(torch.ones(14), torch.ones(7), **how),
        lambda: dist.gather(torch.ones(2), None if rank else pair, 0, **how),
        lambda: dist.scatter(torch.ones(2), None if rank else pair, 0, **how),
        lambda: dist.all_to_all_single(torch.ones(8), torch.ones(8), **how),
        lambda: (dist.irecv if rank else dist.isend)(torch.ones(9), 1 - rank, group),
        lambda: dist.irecv(torch.ones(1), None, group) if rank else dist.isend(torch.ones(1), 1, group),
    ):
        if work := call():
            work.wait()


def test_every_call_is_recorded_with_gloos_name_and_shapes():
    def summary(group, asynchronous, prefix):
        events = recorded(lambda: every_call(group, asynchronous), prefix)
        return [(event.name.removeprefix(prefix), event.input_shapes) for event in events]

    def body(_rank):
        expected = summary(gloo_group(), False, "gloo:")
        assert len(expected) == 12
        assert summary(None, False, "gradsync:") == summary(None, True, "gradsync:") == expected
        (event,) = recorded(lambda: dist.reduce_scatter_tensor(torch.ones(1), torch.ones(2)), "gradsync:")
        assert (event.name, event.input_shapes) == ("gradsync:reduce_scatter", [[2]])

    in_process_group(2, body)


def test_an_event_lasts_until_the_slow_rank_has_arrived():
    started, pause = FORK.Barrier(2), 0.1
    starts = [
        lambda: dist.all_reduce(torch.ones(1), async_op=True),
        lambda: dist.all_reduce(torch.ones(1), async_op=True).get_future(),
        lambda: (dist.isend if dist.get_rank() else dist.irecv)(torch.ones(1), 1 - dist.get_rank()),
    ]

    def early():
        for start in starts:
            pending = start()
            started.wait()
            pending.wait()

    def body(rank):
        if rank == 0:
            return [
                (e.time_range.elapsed_us() >= pause * 1e6, e.is_async) for e in recorded(early, "gradsync:")
            ]
        for start in starts:
            started.wait()
            time.sleep(pause)
            start().wait()
        return None

    assert in_process_group(2, body)[0] == [(True, True)] * 3


def test_a_call_may_outlast_the_profile():
    stopped = FORK.Barrier(2)

    def body(rank):
        total, works = torch.ones(1), []
        if rank == 0:
            recorded(lambda: works.append(dist.all_reduce(total, async_op=True)), "gradsync:")
            recorded(lambda: (stopped.wait(), works[0].wait()), "gradsync:")
        else:
            stopped.wait()
            dist.all_reduce(total)
        return total.item()

    assert in_process_group(2, body) == [2, 2]


def names_and_ends(profiler):
    """An event that was never ended has no end thread."""
    events = profiler.profiler.kineto_results.events()
    return [(e.name(), e.end_thread_id() != 0) for e in events if e.name().startswith("gradsync:")]


@pytest.mark.parametrize("dropped", [False, True])
def test_unfinished_calls_end_with_their_cycle_and_leave_the_next_ones_alone(dropped):
    """A later end would write to freed records, which the next cycle is likely to be using again."""
    next_cycle, calls, cycles = FORK.Barrier(2), 50, []

    def start(rank):
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(calls)]
        return [*works, (dist.irecv if rank else dist.isend)(torch.ones(1), 1 - rank)]

    def body(rank):
        if rank == 1:
            for _ in range(3):
                next_cycle.wait()
                for work in start(rank):
                    work.wait()
                dist.barrier()
            return None
        with profile(
            activities=[ProfilerActivity.CPU],
            schedule=schedule(wait=0, warmup=0, active=1, repeat=6),
            on_trace_ready=lambda profiler: cycles.append(names_and_ends(profiler)),
        ) as profiler:
            for _ in range(3):
                works = start(rank)
                profiler.step()
                next_cycle.wait()
                while works and not dropped:
                    works.pop().wait()
                dist.barrier()
                works.clear()
                gc.collect(0)
                profiler.step()
        return cycles

    started = [("gradsync:all_reduce", True)] * calls + [("gradsync:send", True)]
    assert in_process_group(2, body)[0] == [started, [("gradsync:barrier", True)]] * 3


def test_a_profile_stops_only_after_an_event_that_is_ending():
    ending, stopping, set_result = threading.Event(), threading.Event(), torch.futures.Future.set_result

    def slow_set_result(future, result):
        ending.set()
        stopping.wait()
        time.sleep(0.1)  # This gives the profile time to stop, if nothing holds it back.
        set_result(future, result)

    def body(_rank):
        torch.futures.Future.set_result = slow_set_result
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            work = dist.all_reduce(torch.ones(1), async_op=True)
            ending.wait()
            stopping.set()
        work.wait()
        return names_and_ends(profiler)

    assert in_process_group(1, body) == [[("gradsync:all_reduce", True)]]


def test_an_event_ends_with_the_last_group():
    def body(_rank):
        stop = torch.autograd._disable_profiler
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            work = dist.irecv(torch.ones(1))
            dist.destroy_process_group()
            assert torch.autograd.profiler._disable_profiler is stop
        del work
        return names_and_ends(profiler)

    assert in_process_group(2, body) == [[("gradsync:recvAnySource", True)]] * 2


def test_without_patches_an_asynchronous_call_is_recorded_as_it_starts(monkeypatch):
    monkeypatch.setenv("GRADSYNC_PATCH_TORCH", "off")

    def body(_rank):
        assert torch.autograd.profiler._disable_profiler is torch.autograd._disable_profiler
        return [event.is_async for event in recorded(lambda: every_call(None, True), "gradsync:")]

    assert in_process_group(2, body) == [[False] * 12] * 2


def test_no_profiling_code_runs_while_nobody_profiles():
    def body(_rank):
        files = set()
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        every_call(None, False)
        every_call(None, True)
        sys.setprofile(None)
        assert _profiler.__file__.replace("_profiler", "_communicator") in files
        assert _profiler.__file__ not in files

    in_process_group(2, body)


@needs(2, 16)
def test_the_flight_recorder_tells_finished_calls_from_hung_and_failed_ones():
    over = FORK.Barrier(2)

    def states():
        trace = torch._C._distributed_c10d._dump_fr_trace_json(backend="gradsync")
        return [(entry["state"], entry["retired"]) for entry in json.loads(trace)["entries"]]

    def body(rank):
        every_call(None, False)
        every_call(None, True)
        finished = [("completed", True)] * 24
        assert states() == finished
        over.wait()
        if rank == 0:
            dist.irecv(torch.ones(1))
            late = dist.barrier(async_op=True, timeout=timedelta(seconds=0.2))
            assert states() == finished + [("scheduled", False)] * 2
            with pytest.raises(RuntimeError, match="timed out"):
                late.wait()
            assert states() == finished + [("scheduled", False)] * 2
        over.wait()

    in_process_group(2, body)
