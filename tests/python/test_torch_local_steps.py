"""Elastic with local steps, against DiLoCo in one plain process."""

import os
import random
import threading
import time
import warnings

import pytest
import torch
from torch import nn

import gradsync
from elastic_training import become_newcomer
from gradsync.torch import Elastic
from local_training import Diloco, LocalTraining, assert_close
from ranks import FORK, Job, die, run_ranks

METHOD = {"local_steps": 4, "outer_rate": 0.8, "outer_momentum": 0.6, "overlap": False}


@pytest.mark.parametrize(
    "method", [METHOD, METHOD | {"fragments": 2, "overlap": True}], ids=["plain", "streaming"]
)
def test_it_is_diloco_and_each_loop_ends_with_equal_weights_and_buffers(method):
    def body(rank):
        warnings.simplefilter("error")
        training = LocalTraining(rank)
        elastic = training.elastic(**method, check_every=1)
        return [(training.run(elastic, end), training.values()) for end in (9, 14)]

    results, reference = run_ranks(3, body), Diloco(3, **method)
    for loop, steps in enumerate([range(9), range(9, 14)]):
        computed, values = zip(*(result[loop] for result in results), strict=True)
        assert sorted(place for share in computed for place in share) == [
            (s, i) for s in steps for i in range(4)
        ]
        assert max(map(len, computed)) - min(map(len, computed)) <= 1
        assert values[0] == values[1] == values[2]
        assert_close(values[0], reference.run(steps.stop, computed))


def test_a_dead_rank_loses_only_its_unsynced_steps_and_a_newcomer_gets_the_outer_state():
    """Rank 0 dies in step 5, in its second round. The others learn of it at the end of that round."""
    passed, lost = FORK.Barrier(3), FORK.Event()

    def train(training, elastic):
        computed, joined = [], []

        def after_step(step):
            if step == 5:
                passed.wait(60)
                if elastic.launch_rank == 0:
                    die()
            if step == 8:
                lost.set()
            if step > 8 and elastic.world_size == 3:
                joined.append(step)
            time.sleep(0.02)  # the reference has to repeat every step that is taken while a process starts

        while len(joined) < 5:
            computed += training.run(elastic, elastic.step // 10 * 10 + 10, after_step=after_step)
        return computed, joined[0], elastic.step, training.values()

    def launched(_rank):
        training = LocalTraining()
        return train(training, training.elastic(**METHOD))

    def newcomer(_rank):
        become_newcomer()
        assert lost.wait(60)
        training = LocalTraining(9)
        elastic = training.elastic(**METHOD)
        assert elastic.launch_rank == 3
        return train(training, elastic)

    with Job(3) as job:
        for body, rank in [(launched, 0), (launched, 1), (launched, 2), (newcomer, 0)]:
            job.start(body, rank)
        new, first, second = job.results(killed=[0])
    assert new[1:] == first[1:] == second[1:]
    _, joined, end, values = new
    computed = [
        [(s, i) for s in range(4) for i in range(4) if (4 * s + i) % 3 == 0],
        first[0],
        second[0],
        new[0],
    ]
    reference = Diloco(3, **METHOD)

    def before_step(step):
        if step == 4:
            del reference.replicas[0]
        if step == joined:
            reference.join(3)

    for loop_end in range(10, end + 1, 10):
        expected = reference.run(loop_end, computed, before_step)
    assert_close(values, expected)


class Counter:
    """Every step adds 1 to every weight, so averaging them changes nothing, and they count the steps."""

    def __init__(self, micro_batches=4, **options):
        self.model = nn.ParameterDict({"count": torch.zeros(300), "frozen": torch.ones(3)})
        self.model["frozen"].requires_grad_(False)
        self.optimizer = torch.optim.SGD([self.model["count"]], 1)
        options = {
            "local_steps": 4,
            "outer_rate": 1,
            "outer_momentum": 0,
            "overlap": False,
            "seed": 0,
        } | options
        self.elastic = Elastic(self.model, self.optimizer, micro_batches, **options)

    def run(self, end, in_micro_batch=lambda _: None):
        """Returns the distinct weights."""
        for step in self.elastic.steps(end):
            for _ in self.elastic.micro_batches():
                (-self.model["count"].sum()).backward()
                in_micro_batch(step)
            self.optimizer.step()
        return self.model["count"].unique().tolist()


@pytest.mark.parametrize("overlap", [False, True])
def test_every_outer_step_is_applied_once_whenever_ranks_die_restart_and_leave(overlap):
    """Rank 3 is killed at random times, in admissions too, and is restarted. Then rank 2 leaves."""
    settled, end = FORK.Event(), FORK.Value("q", 0)

    def body(rank, seconds=None):
        counter = Counter(overlap=overlap, check_every=8)
        elastic = counter.elastic

        def in_micro_batch(step):
            if rank == 2 and settled.is_set() and elastic.world_size == 4:
                elastic.leave()
            if rank == 3 and seconds is None:
                settled.set()
            if rank == 0 and not end.value and has_left.is_set():
                end.value = step // 22 * 22 + 44
            time.sleep(0.001)

        assert elastic.world_size
        if seconds is not None:
            threading.Timer(seconds, die).start()
        while not elastic.left and (not end.value or elastic.step < end.value):
            weights = counter.run(elastic.step // 22 * 22 + 22, in_micro_batch)
            assert elastic.left or weights == pytest.approx([elastic.step], abs=0.01)
        has_left.set()
        return elastic.left or weights

    has_left, generator = FORK.Event(), random.Random(overlap)
    with Job(4) as job:
        for rank in range(3):
            job.start(body, rank)
        for _ in range(5):
            seconds = generator.uniform(0, 0.08)
            job.start(lambda rank, seconds=seconds: body(rank, seconds), 3).join(60)
        job.start(body, 3)
        results = job.results(killed=[3])
    assert results[2] is True and results[0] == results[1] == results[3]


def test_a_rank_waits_for_nobody_within_a_round_and_with_overlap_not_at_its_end():
    """Rank 1 stands still early in the second round, while rank 0 goes on to the end of the third."""
    ahead = FORK.Event()

    def body(rank):
        def hold(step):
            if (rank, step) == (0, 11):
                ahead.set()
            assert (rank, step) != (1, 4) or ahead.wait(60)

        return Counter(overlap=True).run(16, hold)

    assert run_ranks(2, body) == [[16], [16]]


def test_a_rank_that_closes_with_a_transfer_in_flight_holds_up_nobody():
    finished = FORK.Event()

    def body(rank):
        counter = Counter(overlap=True, timeout=20)
        if rank == 0:
            with pytest.raises(ZeroDivisionError):
                counter.run(40, lambda step: 1 / (step - 8))
            return finished.wait(60)  # the process lives on, so only the closing can tell the other
        weights = counter.run(40)
        finished.set()
        return weights

    assert run_ranks(2, body) == [True, [40]]


def test_a_slow_rank_that_keeps_pace_skips_steps_even_under_a_gradient_scaler():
    def body(rank):
        model, scaler, computed = nn.Linear(2, 1), torch.amp.GradScaler("cpu"), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        elastic = Elastic(model, optimizer, 2, state=[scaler], local_steps=8, overlap=False, keeps_pace=True)
        for step in elastic.steps(24):
            for _ in elastic.micro_batches():
                scaler.scale(model(torch.ones(2)).square().sum()).backward()
                computed.append(step)
                time.sleep(0.1 * rank)
            scaler.step(optimizer)
            scaler.update()
            assert not elastic.result.non_finite
        return computed, model.weight.tolist()

    (fast, weights), (slow, other_weights) = run_ranks(2, body)
    assert weights == other_weights and len(slow) < len(fast) and {*range(9), 16} <= set(slow)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_check_repairs_what_must_be_equal(overlap):
    def body(rank):
        counter = Counter(overlap=overlap, check_every=4)
        counter.run(4)
        if rank == 1:
            counter.model["frozen"][2] = 5
            counter.elastic._steps._outer.write(
                {"weights": {"count": torch.full([300], 4.5)}, "momentum": {}}
            )
        with pytest.warns(
            RuntimeWarning, match=r"launch rank 1 .*\['frozen'\], outer\['weights'\]\['count'\]"
        ):
            weights = counter.run(20)
        return weights, counter.model["frozen"].tolist()

    first, *others = run_ranks(3, body)
    assert others == [first, first] and first[1] == [1, 1, 1]


def test_a_rank_that_diverges_costs_one_round():
    def body(rank):
        counter = Counter()
        with pytest.warns(RuntimeWarning, match="Inf or NaN before step 8"):
            return counter.run(
                12, lambda step: (rank, step) == (1, 5) and counter.model["count"].data.div_(0) is None
            )

    assert run_ranks(2, body) == [[8], [8]]


def test_a_file_holds_the_outer_state_and_only_rank_0_needs_it(tmp_path):
    def body(rank):
        training = LocalTraining()
        with training.elastic(**METHOD) as elastic:
            if rank == 0 and path.exists():
                elastic.load(path)
            computed = training.run(elastic, 6 * (1 + resumes))
        if rank == 0:
            elastic.save(path)
        return computed, training.values()

    path, reference = tmp_path / "state.pt", Diloco(2, **METHOD)
    for resumes in (0, 1):
        computed, values = zip(*run_ranks(2, body), strict=True)
        assert values[0] == values[1]
        assert_close(values[0], reference.run(6 * (1 + resumes), computed))
        reference.join(1)  # with rank 0's optimizer

    plain = LocalTraining(3)
    plain.elastic().load(path)
    assert plain.values() == values[0]


def test_compressed_changes_train_a_model():
    def body(rank):
        torch.manual_seed(0)
        model, truth = nn.Linear(128, 64, bias=False), torch.randn(128, 64)
        optimizer = torch.optim.SGD(model.parameters(), 4)
        elastic = Elastic(model, optimizer, 2, local_steps=4, compression="topk-2bit:0.1")
        for _ in elastic.steps(160):
            for _ in elastic.micro_batches():
                inputs = torch.randn(16, 128)
                loss = nn.functional.mse_loss(model(inputs), inputs @ truth) / 4
                loss.backward()
                elastic.report(loss)
            optimizer.step()
        error = float((model.weight.detach().T - truth).square().mean())
        return error, elastic._steps._outer._handles.reducer.stats().sent_bytes

    (error, sent), (other_error, _) = run_ranks(2, body)
    assert error == other_error < 0.05 and sent < 40 * 4 * 128 * 64 / 20


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"local_steps": 0}, "local_steps is 0"),
        ({"fragments": 3}, r"a divisor of local_steps \(4\)"),
        ({"outer_rate": 0}, "outer_rate is 0"),
        ({"local_residual": "0.5"}, "local_residual is '0.5'"),
        ({"local_residual": 2}, "local_residual is 2"),
        ({"outer_momentum": "high"}, "outer_momentum is 'high'"),
        ({"local_steps": None}, "need local_steps"),
    ],
)
def test_wrong_arguments_are_refused_before_joining(options, words):
    with pytest.raises(gradsync.ArgumentError, match=words):
        Counter(**options)


def test_ranks_with_other_outer_settings_are_a_mismatch():
    def body(_rank):
        with pytest.raises(gradsync.MismatchError, match=r"rank 1 has outer_rate=2\.0"):
            Counter(outer_rate=1 + int(os.environ["RANK"])).run(1)

    run_ranks(2, body)
