"""Elastic while ranks die, leave, restart and join. The result is always that of one plain process."""

import os
import random
import signal
import sys
import warnings
from multiprocessing.connection import wait

import pytest

import gradsync
from elastic_training import ENDLESS, Training, become_newcomer, expected_hash, run_until
from gradsync._exchange import Exchange
from gradsync._native import ffi, lib
from ranks import FORK, Job, die, run_ranks


def assert_all_right(results, count):
    finished = [result for result in results if result]
    assert finished == [(finished[0][0], expected_hash(finished[0][0]))] * count


def test_the_survivors_compute_only_what_the_dead_rank_held():
    def body(rank):
        training = Training(rank)
        elastic = training.elastic()
        computed = training.run(elastic, 4, lambda step, _: (step, rank) == (0, 0) and die())
        assert (elastic.world_size, elastic.launch_rank) == (2, rank)
        return training.hash(), computed

    _, first, second = run_ranks(3, body, killed=[0])
    assert first[0] == second[0] == expected_hash(4)
    assert sorted(first[1] + second[1]) == [(step, index) for step in range(4) for index in range(6)]


def test_every_way_of_going_is_a_departure_that_changes_no_bit():
    def fail(*_):
        raise KeyError("the program's own")

    def body(rank):
        training = Training()
        elastic = training.elastic()
        signal.signal(signal.SIGTERM, lambda *_: elastic.leave())
        if rank == 0:
            with pytest.raises(KeyError, match="the program's own"):
                training.run(elastic, 10, fail)
        elif rank == 1:
            training.run(elastic, 10, after_step=lambda step: step == 2)
            with pytest.raises(gradsync.StateError, match="out of its job"):
                training.run(elastic, 10)
        elif rank == 2:
            training.run(
                elastic, 10, after_step=lambda step: step == 5 and signal.raise_signal(signal.SIGTERM)
            )
            assert elastic.left and training.run(elastic, 10) == []
        elif rank == 3:
            # The handler raises inside the library, where this rank waits for the one that is held up.
            signal.signal(signal.SIGALRM, lambda *_: sys.exit())
            with pytest.raises(SystemExit):
                training.run(elastic, 10, after_step=lambda step: step == 7 and signal.setitimer(0, 0.1)[0])
            interrupted.set()
        else:
            training.run(elastic, 10, after_step=lambda step: step == 7 and not interrupted.wait(60))
            assert elastic.world_size == 1
            finished.set()
        assert finished.wait(60)  # the process lives on, so only the departure can tell the others
        return elastic.step, training.hash()

    interrupted, finished = FORK.Event(), FORK.Event()
    assert run_ranks(5, body)[1:] == [(end, expected_hash(end)) for end in (3, 6, 8, 10)]


def use_the_device_path(monkeypatch):
    """Gradients take the path of a GPU's, on the device "host". PyTorch's CPU kernels cannot be put on its
    queue, so each call of the optimizer waits for that instead.
    """
    devices = []

    def exchange(*arguments):
        made = Exchange(*arguments)
        devices.append(made._keep_alive["device"])
        return made

    def reducer(*arguments, **config):
        return gradsync.Reducer(*arguments, **config | {"device": "host"})

    def call(optimizer, *arguments):
        gradsync._handle.Handle._call(optimizer, *arguments)
        assert lib.gsync_queue_synchronize(devices[-1], ffi.NULL) == 0

    monkeypatch.setattr("gradsync._reducer.Exchange", exchange)
    monkeypatch.setattr("gradsync.torch._elastic.handles.Reducer", reducer)
    monkeypatch.setattr(gradsync.Optimizer, "_call", call)


@pytest.mark.parametrize("on_device", [False, True])
def test_restarted_and_new_ranks_take_over_the_job(on_device, monkeypatch):
    """In the end no process of the launch is left, so the whole state has been passed on."""
    if on_device:
        use_the_device_path(monkeypatch)
    lost, rejoined, grown, done = (FORK.Event() for _ in range(4))

    def train(start, after_step):
        warnings.simplefilter("error")
        training = Training(start)
        elastic = training.elastic()
        return run_until(done, training, elastic, lambda step: after_step(elastic, step))

    def launched(rank):
        def after_step(elastic, step):
            if (rank, step) == (0, 3) or grown.is_set():
                die()
            if elastic.world_size == 1:
                lost.set()

        return train(rank, after_step)

    def restarted(_rank):
        assert lost.wait(60)
        return train(5, lambda *_: rejoined.set())

    def newcomer(_rank):
        become_newcomer()
        assert rejoined.wait(60)
        return train(6, lambda elastic, _: (grown if elastic.world_size == 3 else done).set())

    with Job(2) as job:
        for body, rank in [(launched, 0), (launched, 1), (restarted, 0), (newcomer, 1)]:
            job.start(body, rank)
        assert_all_right(job.results(killed=[0, 1]), 2)


def test_a_newcomer_with_another_model_is_turned_away_alone():
    started, done = FORK.Event(), FORK.Event()

    def launched(_rank):
        training = Training()
        return run_until(done, training, training.elastic(), lambda _: started.set())

    def newcomer(_rank):
        become_newcomer()
        training = Training(width=9)
        assert started.wait(60)
        message = r"turned away: it has parameter wide of torch.float64 \[9\], but the job has .* \[8\]"
        with pytest.raises(gradsync.MismatchError, match=message):
            training.run(training.elastic(), ENDLESS)
        done.set()

    with Job(2) as job:
        for body, rank in [(launched, 0), (launched, 1), (newcomer, 1)]:
            job.start(body, rank)
        results = job.results()
    assert_all_right(results[:1], 1)


def test_a_scheduler_that_was_left_out_is_named_before_it_does_harm():
    started, done = FORK.Event(), FORK.Event()

    def body(is_new):
        if is_new:
            become_newcomer()
            assert started.wait(60)
        training, steps = Training(), []

        def after_step(step):
            steps.append(step)
            started.set()
            if is_new and len(steps) == 3:
                done.set()

        message = r"rank 2 differed from the majority in optimizer\['param_groups'\]\[0\]\['lr'\].*scheduler"
        with pytest.warns(RuntimeWarning, match=message):
            end, (weights, _) = run_until(done, training, training.elastic(state=[]), after_step)
        assert weights == expected_hash(end)[0]

    with Job(2) as job:
        for is_new, rank in [(False, 0), (False, 1), (True, 1)]:
            job.start(lambda _, is_new=is_new: body(is_new), rank)
        job.results()


def die_at_call(number):
    """Kills this process when it has made so many calls that wait for other ranks."""
    waiting = {lib.gsync_optimizer_sync, lib.gsync_optimizer_move, lib.gsync_optimizer_mark_ready}

    def counted(call):
        def wrapper(self, function, *arguments):
            nonlocal number
            call(self, function, *arguments)
            number -= isinstance(self, gradsync.Group) or function in waiting
            if number <= 0:
                die()

        return wrapper

    for name in ("_call", "_call_exclusive"):
        setattr(gradsync._handle.Handle, name, counted(getattr(gradsync._handle.Handle, name)))


@pytest.mark.parametrize("seed", range(int(os.environ.get("ELASTIC_SEEDS", 3))))
def test_ranks_that_die_at_random_calls_change_no_bit(seed):
    """Deaths fall into the first copy of the state, the recoveries, the admissions and the steps."""
    choose, done, started = random.Random(seed), FORK.Event(), FORK.Event()
    lifetimes = choose.sample([None, choose.randrange(1, 120), choose.randrange(1, 200)], 3)
    newcomers = [choose.randrange(1, 14), choose.randrange(1, 60), None]

    def body(lifetime, is_new):
        warnings.simplefilter("error")
        if is_new:
            become_newcomer()
            assert started.wait(60)
        if lifetime:
            die_at_call(lifetime)
        training = Training(is_new)
        elastic = training.elastic(check_every=2)

        def after_step(_step):
            started.set()
            if is_new and not lifetime and len(wait([process.sentinel for process in doomed], 0)) == 4:
                done.set()

        return run_until(done, training, elastic, after_step)

    with Job(3) as job:
        doomed = []
        for rank, lifetime in enumerate(lifetimes):
            process = job.start(lambda _, lifetime=lifetime: body(lifetime, False), rank)
            doomed += [process] * bool(lifetime)
        job.size = 4  # a place for the newcomers' result
        for lifetime in newcomers:
            process = job.start(lambda _, lifetime=lifetime: body(lifetime, True), 3)
            doomed += [process] * bool(lifetime)
        assert_all_right(job.results(killed=range(4)), 2)
