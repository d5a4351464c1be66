"""Elastic on a fixed set of ranks: its results, and what it refuses."""

import copy
import time
import warnings

import pytest
import torch
from torch import nn

import gradsync
from elastic_training import Training, expected_hash, hash_of, train_plainly, without_newcomers  # noqa: F401
from gradsync.torch import Elastic
from ranks import forget_launcher, run_ranks

pytestmark = pytest.mark.usefixtures("without_newcomers")


@pytest.mark.parametrize(("size", "micro_batches"), [(1, 6), (2, 6), (3, 7), (5, 3)])
def test_any_number_of_ranks_gives_the_bits_of_one_plain_process(size, micro_batches):
    def body(rank):
        warnings.simplefilter("error")
        training, losses = Training(rank, micro_batches), []
        elastic = training.elastic(check_every=2)
        computed = training.run(elastic, 3, after_step=lambda _: losses.append(elastic.loss))
        computed += training.run(elastic, 7, after_step=lambda _: losses.append(elastic.loss))
        assert (elastic.step, elastic.rank, elastic.world_size, elastic.left) == (7, rank, size, False)
        assert training.model.unused.weight.grad is None
        return training.hash(), losses, computed

    reference = Training(0, micro_batches)
    expected_losses = train_plainly(reference, 7)
    results = run_ranks(size, body)
    assert [result[:2] for result in results] == [(reference.hash(), expected_losses)] * size
    computed = sorted(place for result in results for place in result[2])
    assert computed == [(step, index) for step in range(7) for index in range(micro_batches)]


def test_buckets_leave_during_the_last_backward_pass():
    def body(rank):
        model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300))
        elastic = Elastic(model, torch.optim.SGD(model.parameters(), 0.1), 4, bucket_bytes=1024)

        def wait_for_a_bucket(_gradient):
            """It would never end if the later layer's bucket waited for the end of this pass."""
            while not elastic._steps._handles.reducer.stats().operations:
                time.sleep(0.001)

        for _ in elastic.steps(1):  # the first step's shares are equal
            for index in elastic.micro_batches():
                hidden = model[0](torch.randn(4))
                if index == 2 * rank + 1:
                    hidden.register_hook(wait_for_a_bucket)
                model[1](hidden).sum().backward()
        return model[1].bias.grad.tolist()

    assert run_ranks(2, body) == [[1.0] * 300] * 2


def twice_backward(model, elastic, x):
    model(x).sum().backward()
    model[0](x).square().sum().backward()


def clipped_after_backward(model, elastic, x):
    model(x).sum().backward()
    nn.utils.clip_grad_norm_(model[2].parameters(), 0.01)  # PyTorch 2.11 has no sparse norm


def scaled_through_data(model, elastic, x):
    model(x).sum().backward()
    model[2].weight.grad.data.mul_(0.5)  # this does not raise the gradient's version


def weighted_after_backward(model, elastic, x):
    model(x).sum().backward()
    elastic.set_weight(x.sum() + 1)


def with_autocast_and_a_scaler(model, elastic, x, scaler):
    with torch.autocast("cpu", torch.float16):
        loss = model(x).square().sum()
    scaler.scale(loss).backward()


def test_unusual_micro_batches_give_one_result():
    def train(compute, micro_batches=4, compiled=False, scaled=False, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 6, sparse=True), nn.Dropout(), nn.Linear(6, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        scaler = torch.amp.GradScaler("cpu", 2.0**16, growth_interval=2, enabled=scaled)
        used = torch.compile(model, backend="aot_eager") if compiled else model
        with Elastic(used, optimizer, micro_batches, state=[scaler], check_every=1, **options) as elastic:
            for _ in elastic.steps(10):
                for _ in elastic.micro_batches():
                    compute(used, elastic, torch.randint(5, (3,)), *[scaler] * scaled)
                scaler.step(optimizer)
                scaler.update()
        assert all(parameter.isfinite().all() for parameter in model.parameters()) and optimizer.state
        return hash_of(model.parameters()), scaler.get_scale()

    def body(rank, **options):
        warnings.simplefilter("error", RuntimeWarning)
        cases = [twice_backward, clipped_after_backward, scaled_through_data, weighted_after_backward]
        results = [train(case, **options) for case in cases]
        return [*results, train(with_autocast_and_a_scaler, 1, scaled=True, **options)]

    (expected,) = run_ranks(1, lambda rank: body(rank, overlap=False))
    assert expected[-1][1] < 2.0**16
    assert run_ranks(2, body) == [expected] * 2


def test_a_layer_that_is_first_used_in_a_last_micro_batch_may_have_two_backward_passes():
    def body(_rank):
        model = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
        elastic = Elastic(model, torch.optim.SGD(model.parameters()), 2)
        for _ in elastic.steps(1):
            for index in elastic.micro_batches():
                for _ in range(1 + index):
                    model[index](torch.ones(1)).backward()
        return [layer.bias.grad.item() for layer in model]

    assert run_ranks(1, body) == [[0.5, 1.0]]


def test_the_buffers_of_a_module_in_state_follow_micro_batch_0_too():
    def body(_rank):
        warnings.simplefilter("error")
        model, teacher = nn.Linear(1, 1), nn.BatchNorm1d(1, momentum=None)
        elastic = Elastic(model, torch.optim.SGD(model.parameters()), 4, state=[teacher])
        for step in elastic.steps(3):
            for index in elastic.micro_batches():
                model(teacher(torch.full((2, 1), 10.0 * index + step))).sum().backward()
        return teacher.running_mean.item(), teacher.num_batches_tracked.item()

    assert run_ranks(2, body) == [(1.0, 3)] * 2


def test_an_evaluation_may_be_the_first_to_ask_for_a_rank_and_may_read_the_optimizer(tmp_path):
    def body(rank):
        warnings.simplefilter("error")
        training = Training()
        elastic = training.elastic(check_every=1)

        def log(_step):
            if elastic.rank == 0:
                moments = [training.optimizer.state[value] for value in training.model.parameters()]
                assert {} in moments

        with torch.inference_mode():
            if rank == 0:
                elastic.load(tmp_path / "job")
            assert elastic.rank == rank
        training.run(elastic, 4, after_step=log)
        return training.hash()

    def begin(_rank):
        training = Training()
        elastic = training.elastic()
        training.run(elastic, 1)
        elastic.save(tmp_path / "job")

    run_ranks(1, begin)
    assert run_ranks(2, body) == [expected_hash(4)] * 2


def test_a_compiled_model_trains_as_the_plain_one_does():
    def body(rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))
        used = torch.compile(model, backend="aot_eager") if compiles[rank] else model
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        elastic = Elastic(used, optimizer, 4)

        def compute(inputs):
            loss = used(inputs).square().mean()
            loss.backward()
            elastic.report(loss)

        compute = torch.compile(compute, backend="aot_eager") if compiles[rank] else compute
        for _ in elastic.steps(3):
            for _ in elastic.micro_batches():
                compute(torch.randn(5, 4))
            optimizer.step()
        return {
            name: value.numpy() for name, value in copy.deepcopy(model).state_dict().items()
        }, elastic.loss

    compiles = [False]
    (expected,) = run_ranks(1, body)
    compiles = [True, False]
    torch.testing.assert_close(run_ranks(2, body), [expected] * 2)


def test_compression_keeps_the_replicas_equal_and_near_the_exact_result():
    def body(_rank):
        warnings.simplefilter("error")
        training = Training()
        training.run(training.elastic(compression="bf16", check_every=1), 3)
        return (
            training.hash(),
            training.model.frozen.weight.numpy(),
            training.model.head.weight.detach().numpy(),
        )

    reference = Training()
    train_plainly(reference, 3)
    first, second = run_ranks(2, body)
    assert first[0] == second[0] != reference.hash()
    torch.testing.assert_close(first[2], reference.model.head.weight.detach().numpy(), atol=2e-3, rtol=0)


def test_a_non_finite_gradient_names_its_micro_batch_and_rank():
    def body(_rank):
        model = nn.Linear(2, 1)
        elastic, mine = Elastic(model, torch.optim.SGD(model.parameters()), 4), False
        with pytest.warns(RuntimeWarning) as caught:
            for step in elastic.steps(2):
                for index in elastic.micro_batches():
                    mine |= (bad := (step, index) == (1, 3))
                    model(torch.full((2,), torch.inf if bad else 1.0)).backward()
        assert model.weight.grad.isinf().all() and elastic.result.non_finite
        return mine, [str(warning.message) for warning in caught]

    results = run_ranks(2, body)
    culprit = [mine for mine, _ in results].index(True)
    message = f"the gradient of step 1 holds Inf or NaN, from micro-batch 3 on launch rank {culprit}"
    assert [messages for _, messages in results] == [[message]] * 2


def flip_a_bit(tensor):
    tensor.detach().view(torch.int32)[0, 0] ^= 1 << 12


def test_a_rank_that_differs_is_named_and_repaired():
    def body(rank):
        training = Training()

        def damage(step):
            weight = training.model.head.weight
            if (step, rank) == (1, 0):
                flip_a_bit(weight)
            if (step, rank) == (3, 2):
                flip_a_bit(training.optimizer.state[weight]["exp_avg"])
                training.scheduler.last_epoch += 5
            if (step, rank) == (5, 1):
                del training.optimizer.state[weight]

        with pytest.warns(RuntimeWarning) as caught:
            training.run(training.elastic(check_every=2), 8, after_step=damage)
        return training.hash(), [
            str(warning.message).partition(", and was repaired")[0] for warning in caught
        ]

    messages = [
        "launch rank 0 differed from the majority in parameters['embedding.weight']",
        "launch rank 2 differed from the majority in optimizer['state'][2]['exp_avg'], "
        "state[0]['last_epoch']",
        "launch rank 1 differed from the majority in the keys, shapes or strings of its state",
    ]
    assert run_ranks(3, body) == [(expected_hash(8), messages)] * 3


def test_ranks_that_differ_with_no_majority_fail():
    def body(rank):
        training = Training()
        with pytest.raises(
            gradsync.MismatchError, match=r"0 and 1 differ in parameters\['embedding.weight'\]"
        ):
            damage = (lambda _: flip_a_bit(training.model.head.weight)) if rank else None
            training.run(training.elastic(), 3, after_step=damage)

    run_ranks(2, body)


def test_ranks_with_other_thread_counts_are_told_once_and_their_rounding_is_evened_out():
    def body(rank):
        training = Training()
        torch.set_num_threads(1 + rank)
        damage = (lambda _: flip_a_bit(training.model.head.weight)) if rank else None
        with pytest.warns(
            RuntimeWarning, match="rank 1 has 2 threads, but launch rank 0 has 1 thr"
        ) as caught:
            training.run(training.elastic(check_every=2), 4, after_step=damage)
        assert len(caught) == 1
        return training.hash(), training.model.head.weight.detach().numpy()

    reference = Training()
    train_plainly(reference, 4)
    first, second = run_ranks(2, body)
    assert first[0] == second[0]
    torch.testing.assert_close(first[1], reference.model.head.weight.detach().numpy(), atol=1e-3, rtol=0)


def test_a_launch_whose_ranks_differ_fails_on_all_of_them():
    def body(rank):
        training = Training(micro_batches=4 + rank)
        with pytest.raises(
            gradsync.MismatchError, match="1 has micro_batches=5, but rank 0 has micro_batches=4"
        ):
            training.run(training.elastic(), 1)

    run_ranks(2, body)


def test_ranks_whose_loaders_differ_do_not_train_together():
    def body(rank):
        training = Training()
        elastic = training.elastic()
        elastic.loader(range(10 + rank), 2)
        with pytest.raises(
            gradsync.MismatchError, match=r"1 has a loader of 11 samples.* 0 has .* 10 samples"
        ):
            training.run(elastic, 1)

    run_ranks(2, body)


class Unsendable:
    def state_dict(self):
        return {"deep": [1, print]}

    def load_state_dict(self, state):
        raise AssertionError


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"micro_batches": 0}, "micro_batches is 0"),
        ({"micro_batches": 2.5}, "micro_batches is 2.5"),
        ({"seed": -1}, "seed is -1"),
        ({"model": "net"}, "model is a str"),
        ({"optimizer": None}, "optimizer is a NoneType"),
        ({"state": Unsendable()}, "expected a list"),
        ({"state": [3]}, r"state\[0\] is a int"),
        ({"state": [Unsendable()]}, r"state\[0\]\['deep'\]\[1\] is a builtin_function"),
        ({"model": nn.LazyLinear(2)}, "no shape yet"),
        ({"model": nn.Linear(2, 2, device="meta")}, "lie on cpu and meta"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    model = nn.Linear(2, 2)
    arguments = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "micro_batches": 2}
    with pytest.raises(gradsync.ArgumentError, match=message):
        Elastic(**arguments | change)


def test_the_loader_names_what_a_ddp_script_must_leave_out():
    elastic, batches = Training().elastic(), torch.utils.data.DataLoader(range(9), 2)
    with pytest.raises(gradsync.ArgumentError, match="pass its dataset"):
        elastic.loader(batches, 2)
    for name in ("sampler", "batch_sampler", "drop_last", "generator", "in_order"):
        with pytest.raises(gradsync.ArgumentError, match=f"leave out {name}"):
            elastic.loader(range(9), 2, **{name: getattr(batches, name)})


def test_an_update_inside_a_micro_batch_is_refused_before_it_changes_a_weight():
    def body(_rank):
        forget_launcher()
        model = nn.Linear(2, 1)
        optimizer, first = torch.optim.SGD(model.parameters()), model.bias.item()

        def train(elastic):
            for _ in elastic.steps(1):
                for _ in elastic.micro_batches():
                    model(torch.ones(2)).backward()
                    optimizer.step()

        with pytest.raises(gradsync.StateError, match="move it after the loop over micro_batches"):
            train(elastic := Elastic(model, optimizer, 2))
        assert (model.bias.item(), elastic.step) == (first, 0)
        model(torch.ones(2)).backward()
        optimizer.step()
        assert model.bias.item() < first

    run_ranks(1, body)


def test_a_misused_loop_says_what_is_wrong():
    def check(message, in_step):
        model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2))
        elastic = Elastic(model, torch.optim.SGD(model.parameters()), 2)
        with pytest.raises(gradsync.StateError, match=message):
            for _ in elastic.steps(2):
                in_step(elastic, model)

    def second_backward_in_the_last(elastic, model):
        for index in elastic.micro_batches():
            for _ in range(1 + index):
                model(torch.randn(3, 2)).sum().backward()

    def resize_a_buffer(elastic, model):
        for _ in elastic.micro_batches():
            model[1].running_mean = torch.zeros(3)

    def after_the_micro_batches(change):
        return lambda elastic, model: (list(elastic.micro_batches()), change(model))

    def body(_rank):
        forget_launcher()
        for name, change in [
            ("buffer 0.late", lambda model: model[0].register_buffer("late", torch.ones(1))),
            ("parameter 2.weight", lambda model: model.append(nn.Linear(2, 2))),
            ("parameter 0.weight", lambda model: model[0].double()),
            ("parameter 0.weight", lambda model: model.load_state_dict(model.state_dict(), assign=True)),
        ]:
            check(f"the {name} was added, replaced or converted", after_the_micro_batches(change))
        check("did not run its loop", lambda *_: None)
        check("did not run its loop", lambda elastic, _: next(elastic.micro_batches()))
        check("once in each step", lambda elastic, _: [list(elastic.micro_batches()) for _ in range(2)])
        check("inside the loop over micro_batches", lambda elastic, _: elastic.set_weight(2))
        check("must come before steps", lambda elastic, _: elastic.load("nothing"))
        check(
            "0.weight was frozen",
            lambda elastic, model: model.requires_grad_() and list(elastic.micro_batches()),
        )
        check("pass overlap=False", second_backward_in_the_last)
        check("running_mean of a BatchNorm1d has changed its shape", resize_a_buffer)

    run_ranks(1, body)
