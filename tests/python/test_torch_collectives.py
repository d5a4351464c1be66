"""The backend's collectives against Gloo's, and against the right answer where Gloo has none."""

import random
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import gradsync.torch
from gradsync._request import poll
from torch_ranks import gloo_group, in_process_group, needs

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Sparse invariant")

INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ORDERED = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]


class Case:
    """One random call. The same seed gives the same call and values on either backend."""

    def __init__(self, seed, group, scatter_memory):
        self.group, self.rank, self.ranks = group, group.rank(), group.size()
        self.shared, self.layouts = random.Random(seed), random.Random(seed * 7 + self.rank)
        self.values = torch.Generator().manual_seed(seed * 5 + self.rank)
        self.dtype = self.shared.choice([*INTEGERS, *FLOATS, torch.bool, torch.complex64])
        ops = {torch.complex64: [ReduceOp.SUM]}.get(self.dtype, ORDERED + BITWISE * (self.dtype in INTEGERS))
        self.op, self.root = self.shared.choice(ops), self.shared.randrange(self.ranks)
        self.rows, self.width = self.shared.choice([(0, 3), (1, 1), (1, 3), (5, 2), (33, 7), (150, 301)])
        self.how = {"group": group, "async_op": self.shared.random() < 0.5}
        self.scatter_memory = scatter_memory

    def tensor(self, rows=None):
        shape = (self.rows if rows is None else rows, self.width)
        if self.dtype in (*INTEGERS, torch.bool):
            values = torch.randint(0, 2 if self.dtype == torch.bool else 100, shape, generator=self.values)
        else:
            values = torch.rand(shape, dtype=self.dtype, generator=self.values) + 0.5
        values = values.to(self.dtype)
        # Gloo gets only contiguous tensors, since it goes wrong on others.
        layout = self.layouts.randrange(4) if self.scatter_memory else 0
        if layout == 1:
            return values.t().contiguous().t()
        if layout == 2:
            return values.repeat_interleave(2, 1)[:, ::2]
        if layout == 3:
            return gradsync.torch.zeros(*shape, dtype=self.dtype).copy_(values)
        return values

    def tensors(self):
        return [self.tensor() for _ in range(self.ranks)]

    def broadcast(self):
        tensor = self.tensor()
        return [tensor], dist.broadcast(tensor, self.root, **self.how)

    def all_reduce(self):
        tensor = self.tensor()
        return [tensor], dist.all_reduce(tensor, self.op, **self.how)

    def all_reduce_coalesced(self):
        tensors = [self.tensor(), self.tensor(3), self.tensor(1)]
        return tensors, dist.all_reduce_coalesced(tensors, self.op, **self.how)

    def reduce(self):
        tensor = self.tensor()
        return [tensor] * (self.rank == self.root), dist.reduce(tensor, self.root, self.op, **self.how)

    def all_gather(self):
        outputs = self.tensors()
        return outputs, dist.all_gather(outputs, self.tensor(), **self.how)

    def all_gather_into_tensor(self):
        output = self.tensor(self.rows * self.ranks)
        return [output], dist.all_gather_into_tensor(output, self.tensor(), **self.how)

    def all_gather_coalesced(self):
        outputs = [[self.tensor(), self.tensor(2)] for _ in range(self.ranks)]
        work = dist.all_gather_coalesced(outputs, [self.tensor(), self.tensor(2)], **self.how)
        return [output for pair in outputs for output in pair], work

    def gather(self):
        outputs = self.tensors() if self.rank == self.root else []
        return outputs, dist.gather(self.tensor(), outputs or None, self.root, **self.how)

    def scatter(self):
        output, inputs = self.tensor(), self.tensors() if self.rank == self.root else None
        return [output], dist.scatter(output, inputs, self.root, **self.how)

    def reduce_scatter(self):
        output = self.tensor()
        return [output], dist.reduce_scatter(output, self.tensors(), self.op, **self.how)

    def reduce_scatter_tensor(self):
        output, whole = self.tensor(), self.tensor(self.rows * self.ranks)
        return [output], dist.reduce_scatter_tensor(output, whole, self.op, **self.how)

    def all_to_all_single(self):
        table = [[self.shared.randint(0, self.rows) for _ in range(self.ranks)] for _ in range(self.ranks)]
        sent, received = table[self.rank], [row[self.rank] for row in table]
        if self.shared.random() < 0.5:
            sent = received = None
        output, whole = (self.tensor(sum(rows or [self.rows] * self.ranks)) for rows in (received, sent))
        return [output], dist.all_to_all_single(output, whole, received, sent, **self.how)

    def ring(self):
        output, tag = self.tensor(), self.shared.randrange(1000)
        sending = dist.isend(self.tensor(), (self.rank + 1) % self.ranks, self.group, tag)
        dist.recv(output, (self.rank - 1) % self.ranks, self.group, tag)
        return [output], sending

    def barrier(self):
        return [], dist.barrier(**self.how)


MOVES = [Case.broadcast, Case.all_gather, Case.all_gather_into_tensor, Case.all_gather_coalesced, Case.gather]
MOVES += [Case.scatter, Case.all_to_all_single, Case.ring, Case.barrier]
SUMS = [
    Case.all_reduce,
    Case.all_reduce_coalesced,
    Case.reduce,
    Case.reduce_scatter,
    Case.reduce_scatter_tensor,
]


def run_sequence(seeds, group, scatter_memory):
    """Makes all the calls before it waits for any."""
    started = []
    for seed in seeds:
        call, case = random.Random(-seed).choice(MOVES + SUMS), Case(seed, group, scatter_memory)
        if case.dtype.is_complex and call in (Case.gather, Case.reduce_scatter, Case.reduce_scatter_tensor):
            case.dtype = torch.float32  # PyTorch hands these to Gloo as they are, and Gloo refuses them
        started.append((call, case, *call(case)))
    for *_, work in reversed(started):
        if work is not None:
            work.wait()
    return started


@pytest.mark.parametrize("size", [2, 3, 4])
def test_random_sequences_give_what_gloo_does(size):
    def body(_rank):
        gloo = gloo_group()
        for first in range(1000 * size, 1000 * size + 200, 10):
            seeds = range(first, first + 10)
            ours, theirs = run_sequence(seeds, dist.group.WORLD, True), run_sequence(seeds, gloo, False)
            for (call, case, results, _), (_, _, expected, _) in zip(ours, theirs, strict=True):
                rounds = call in SUMS and (case.dtype.is_floating_point or case.dtype.is_complex)
                error = size * torch.finfo(case.dtype).eps if rounds else 0
                about = f"{first}: {call.__name__} {case.op} of {case.rows} x {case.width} x {case.dtype}"
                torch.testing.assert_close(results, expected, rtol=error, atol=0, msg=about)

    in_process_group(size, body)


def reduced(tensor, op=ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor


def test_numbers_that_gloo_gets_wrong_are_right():
    def body(rank):
        assert torch.all(reduced(torch.full((1000,), [256, 1, 1][rank], dtype=torch.bfloat16)) == 258)
        assert torch.all(reduced(torch.full((1000,), 60000, dtype=torch.float16), ReduceOp.AVG) == 60000)
        for op in (ReduceOp.MIN, ReduceOp.MAX):
            values = torch.ones(999)
            values[rank::3] = torch.nan
            assert torch.all(reduced(values, op).isnan())
        whole = torch.arange(48.0).view(6, 8)
        expected = whole.clone()
        expected[1:5, ::3] *= 3
        reduced(whole[1:5, ::3].t())
        assert torch.equal(whole, expected)

    in_process_group(3, body)


@pytest.mark.parametrize("difference", ["count", "type", "operation", "root", "call", "sparse shape"])
def test_ranks_that_disagree_all_get_an_error(difference):
    def body(rank):
        calls = {
            "count": lambda: reduced(torch.ones(4 + rank)),
            "type": lambda: reduced(torch.ones(4, dtype=[torch.float32, torch.int32][rank])),
            "operation": lambda: reduced(torch.ones(4), [ReduceOp.SUM, ReduceOp.MAX][rank]),
            "root": lambda: dist.broadcast(torch.ones(4), rank),
            "call": lambda: dist.barrier() if rank else reduced(torch.ones(4)),
            "sparse shape": lambda: reduced(torch.ones(4 + rank).to_sparse()),
        }
        with pytest.raises(gradsync.MismatchError):
            calls[difference]()

    in_process_group(2, body)


def test_what_gloo_lacks_works_too():
    def body(rank):
        assert reduced(torch.tensor([1.0 + rank]), ReduceOp.AVG).item() == 2
        for factor in (0.5 * rank, torch.tensor([0.5 * rank])):
            assert reduced(torch.tensor([2.0]), dist._make_nccl_premul_sum(factor)).item() == 3
        part, whole = torch.empty(1), torch.arange(3.0)
        dist.reduce_scatter_tensor(part, whole, dist._make_nccl_premul_sum(2.0))
        assert part.item() == 6 * rank and whole.tolist() == [0, 1, 2]

        uneven = [torch.empty(length, dtype=torch.int16) for length in range(3)]
        dist.all_gather(uneven, torch.full((rank,), rank, dtype=torch.int16))
        assert [part.tolist() for part in uneven] == [[], [1], [2, 2]]
        dist.reduce_scatter(part := torch.empty(rank, dtype=torch.int16), uneven)
        assert part.tolist() == [3 * rank] * rank
        dist.all_to_all(uneven, [torch.full((rank,), 10 * rank + to, dtype=torch.int16) for to in range(3)])
        assert [part.tolist() for part in uneven] == [[], [10 + rank], [20 + rank] * 2]

        eighths = torch.empty(3, dtype=torch.float8_e4m3fn)
        dist.all_gather_into_tensor(eighths, torch.tensor([rank]).to(eighths.dtype))
        assert eighths.float().tolist() == [0, 1, 2]
        dist.reduce_scatter_tensor(part := torch.empty(1, dtype=torch.complex64), whole * 1j)
        assert part.item() == 3j * rank

    in_process_group(3, body)


def test_in_place_forms_parameters_and_inference_tensors():
    def body(rank):
        whole = torch.full((4,), float(rank))
        dist.all_gather_into_tensor(whole, whole[2 * rank : 2 * rank + 2])
        assert whole.tolist() == [0, 0, 1, 1]
        dist.reduce_scatter_tensor(whole[2 * rank : 2 * rank + 2], whole)
        assert whole[2 * rank].item() == 2 * rank

        parameter = torch.nn.Parameter(torch.full((2, 3), float(rank)).t())
        dist.broadcast(parameter, 1, async_op=True).get_future().wait()
        with torch.inference_mode():
            inferred = torch.ones(2, 3).t()
            dist.all_reduce(inferred, async_op=True).get_future().wait()
        assert torch.all(parameter == 1) and torch.all(inferred == 2)
        assert reduced(torch.tensor(1.5)).item() == 3

    in_process_group(2, body)


def test_sparse_sums_are_those_of_gloo():
    def body(rank):
        gloo = gloo_group()
        for seed, (shape, sparse_dimensions) in enumerate([((50,), 1), ((20, 4), 1), ((9, 9, 2), 2)] * 2):
            torch.manual_seed(3 * seed + rank)
            entries = 0 if rank == seed else 30
            indices = torch.randint(0, 9, (sparse_dimensions, entries))
            values = torch.randn(entries, *shape[sparse_dimensions:])
            ours, theirs, mean = (torch.sparse_coo_tensor(indices, values, shape).clone() for _ in range(3))
            dist.all_reduce(ours, async_op=True).wait()
            dist.all_reduce(theirs, group=gloo)
            torch.testing.assert_close(ours.coalesce(), theirs.coalesce())
            torch.testing.assert_close(reduced(mean, ReduceOp.AVG).to_dense(), theirs.to_dense() / 3)

    in_process_group(3, body)


def test_object_collectives_carry_python_objects():
    def body(rank):
        own, everyone = {"rank": rank, "text": "x" * 1000 * rank}, [None] * 3
        dist.all_gather_object(everyone, own)
        assert [item["rank"] for item in everyone] == [0, 1, 2] and everyone[rank] == own
        gathered = [None] * 3 if rank == 1 else None
        dist.gather_object(own, gathered, dst=1)
        assert gathered == (everyone if rank == 1 else None)
        dist.broadcast_object_list(items := [own, rank], src=2)
        assert items == [everyone[2], 2]
        dist.scatter_object_list(mine := [None], everyone, src=0)
        assert mine == [own]
        if rank == 2:
            dist.send_object_list([own], dst=0)
        if rank == 0:
            assert dist.recv_object_list(mine, src=2) == 2 and mine == [everyone[2]]

    in_process_group(3, body)


def test_messages_match_by_tag_from_any_source_and_in_batches():
    def body(rank):
        got = torch.zeros(2)
        if rank:
            for work in [dist.isend(torch.full((2,), 10.0 * rank + tag), 0, tag=tag) for tag in (1, 2)]:
                work.wait()
        else:
            assert dist.recv(got, 2, tag=2) == 2 and got[0] == 22
            assert dist.irecv(got, 1, tag=2).get_future().wait()[0][0] == 12
            assert {(dist.recv(got, tag=1), got[0].item()) for _ in range(2)} == {(1, 11), (2, 21)}
        batch = [dist.P2POp(dist.isend, torch.full((2,), float(rank)), (rank + 1) % 3)]
        for work in dist.batch_isend_irecv([*batch, dist.P2POp(dist.irecv, got, (rank - 1) % 3)]):
            work.wait()
        assert got[0] == (rank - 1) % 3

    in_process_group(3, body)


def test_work_proceeds_on_its_own_and_says_when_it_is_done():
    def body(rank):
        values, signal = torch.ones(3), torch.zeros(1)
        if rank == 1:
            dist.recv(signal, 0)
            return reduced(values)[0].item()
        work = dist.all_reduce(values, async_op=True)
        doubled = work.get_future().then(lambda future: 2 * future.value()[0])
        with pytest.raises(RuntimeError, match="not done"):
            work.wait(timedelta(milliseconds=30))
        assert not work.is_completed()
        sending = dist.isend(signal, 1)
        assert poll(lambda: work.is_completed() and sending.is_completed(), 30)
        assert work.result()[0].data_ptr() == values.data_ptr()
        return doubled.wait()[0].item()

    assert in_process_group(2, body) == [4, 2]


@pytest.mark.parametrize("start", [0, 1, 4])
def test_inputs_may_overlap_outputs_anywhere(start):
    def body(rank):
        gathered, scattered, exchanged = (torch.arange(12.0) + 100 * rank for _ in range(3))
        dist.all_gather_into_tensor(gathered[:8], gathered[start : start + 4])
        assert gathered[:8].tolist() == [
            100 * other + start + index for other in (0, 1) for index in range(4)
        ]
        dist.reduce_scatter_tensor(part := scattered[start : start + 4], scattered[:8])
        assert part.tolist() == [100 + 2 * (4 * rank + index) for index in range(4)]
        dist.all_to_all_single(parts := exchanged[start : start + 8], exchanged[:8])
        assert parts.tolist() == [100 * other + 4 * rank + index for other in (0, 1) for index in range(4)]

    in_process_group(2, body)


def test_expanded_tensors_receive_what_they_can_hold():
    def body(rank):
        assert reduced(torch.tensor([rank + 1.0]).expand(4)).tolist() == [3] * 4
        assert reduced(torch.tensor(torch.nan).expand(2, 2)).isnan().all()
        dist.broadcast(rows := (torch.arange(3) + rank).expand(2, 3), 1)
        assert rows.tolist() == [[1, 2, 3]] * 2
        with pytest.raises(ValueError, match="expanded"):
            dist.all_gather_into_tensor(torch.zeros(1).expand(2), torch.tensor([1.0 + rank]))

    in_process_group(2, body)


def test_coalescing_and_functional_collectives():
    def body(rank):
        wholes, parts = [torch.empty(2), torch.empty(4)], [torch.full((size,), 1.0 + rank) for size in (1, 2)]
        with dist._coalescing_manager():
            for whole, part in zip(wholes, parts, strict=True):
                dist.all_gather_into_tensor(whole, part)
        with dist._coalescing_manager(async_ops=True) as pending:
            for whole, part in zip(wholes, parts, strict=True):
                dist.reduce_scatter_tensor(part, whole)
        pending.wait()
        assert wholes[1].tolist() == [1, 1, 2, 2] and parts[1].tolist() == [2 + 2 * rank] * 2

        world = dist.group.WORLD
        total = functional.all_reduce(wholes[0], "sum", world)
        assert reduced(total).tolist() == [4, 8]
        assert functional.all_gather_tensor(parts[0], 0, world).tolist() == [2, 4]
        assert functional.reduce_scatter_tensor(wholes[0], "avg", 0, world).tolist() == [1 + rank]
        assert functional.all_to_all_single(wholes[0], None, None, world).tolist() == [1 + rank] * 2

    in_process_group(2, body)


@needs(2, 15)
def test_gathering_into_one_tensor():
    def body(rank):
        whole = torch.zeros(2, 2).t()
        dist.gather_single(torch.full((2,), 1.0 + rank), whole, dst=1)
        return whole.tolist()

    assert in_process_group(2, body) == [[[0, 0], [0, 0]], [[1, 1], [2, 2]]]


def test_bad_arguments_are_refused_at_the_call_and_leave_the_group_usable():
    def body(_rank):
        four = torch.ones(4)
        refused = {
            "expected 8 x torch.float32": lambda: dist.all_gather_into_tensor(
                torch.ones(7), four, async_op=True
            ),
            "a list of 2 tensors": lambda: dist.all_gather([four], four, async_op=True),
            "cannot split 3 rows": lambda: dist.all_to_all_single(four[:3], four[:3], async_op=True),
            "have no max": lambda: reduced(four.to_sparse(), ReduceOp.MAX),
            "floating-point": lambda: reduced(four.int(), dist._make_nccl_premul_sum(2.0)),
            "not defined": lambda: reduced(four.to(torch.float8_e5m2)),
            "root": lambda: dist.broadcast(four, group_src=5),
        }
        for message, call in refused.items():
            with pytest.raises(ValueError, match=message):
                call()
        assert reduced(four)[0] == 2

    in_process_group(2, body)
