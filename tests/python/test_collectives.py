"""The binding's collectives against NumPy, and the arrays that they take."""

import array
import gc
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest

import gradsync
from ranks import in_group

DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32"]
DTYPES += ["float64", ml_dtypes.bfloat16, "complex64", "complex128", "bool"]
OPS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


class OnlyDLPack:
    """An array of some other library."""

    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __dlpack__(self, **request):
        return self.wrapped.__dlpack__(**request)

    def __dlpack_device__(self):
        return self.wrapped.__dlpack_device__()


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.wrapped.__dlpack__(stream=stream)


class Case:
    """One random call. Every rank draws the same numbers, so each knows what the others hold."""

    def __init__(self, group, seed):
        self.group, self.rank, self.ranks = group, group.rank, group.world_size
        self.shared, self.own = np.random.default_rng(seed), np.random.default_rng([seed, group.rank])
        self.dtype = np.dtype(DTYPES[self.shared.integers(len(DTYPES))])
        self.root = int(self.shared.integers(self.ranks))
        ops = {"c": {"sum": np.add}, "f": OPS, "V": OPS}.get(self.dtype.kind, OPS | BITWISE)
        self.op = str(self.shared.choice(list(ops)))
        self.combine = lambda parts: ops[self.op].reduce(parts, dtype=self.dtype)
        self.count = int(self.shared.choice([0, 1, 2, 7, 1000, 40_001]))
        uneven = self.shared.integers(0, self.count + 1, self.ranks).tolist()
        self.counts = uneven if self.shared.integers(2) else None
        self.lengths = self.counts or [self.count] * self.ranks

    def values(self, count):
        """Small whole numbers, which every type combines exactly."""
        numbers = self.shared.integers(0, 4, (2, count))
        return (numbers[0] + 1j * numbers[1] if self.dtype.kind == "c" else numbers[0]).astype(self.dtype)

    def placed(self, values):
        """A copy in plain, strided, reversed or shared memory."""
        count = len(values)
        room = [
            lambda: np.empty(count, self.dtype),
            lambda: np.empty(2 * count, self.dtype)[::2],
            lambda: np.empty(count, self.dtype)[::-1],
            lambda: self.group.alloc(count + 1, self.dtype)[1:],
        ][self.own.integers(4)]()
        room[:] = values
        return room

    def blank(self, count):
        return self.placed(np.ones(count, self.dtype))

    def call(self, name, *arguments, **keywords):
        if self.dtype.kind != "V" and self.own.integers(2):
            arguments = [OnlyDLPack(item) if isinstance(item, np.ndarray) else item for item in arguments]
        if self.own.integers(2):
            getattr(self.group, name)(*arguments, **keywords)
        else:
            getattr(self.group.nonblocking, name)(*arguments, **keywords).wait()

    def part(self, whole):
        return np.split(whole, np.cumsum(self.lengths))[self.rank]

    def broadcast(self):
        held = [self.values(self.count) for _ in range(self.ranks)]
        data = self.placed(held[self.rank])
        self.call("broadcast", data, self.root)
        return data, held[self.root]

    def allreduce(self):
        held = [self.values(self.count) for _ in range(self.ranks)]
        data, out = self.placed(held[self.rank]), self.blank(self.count) if self.own.integers(2) else None
        self.call("allreduce", data, self.op, out=out)
        return data if out is None else out, self.combine(held)

    def reduce(self):
        held = [self.values(self.count) for _ in range(self.ranks)]
        data = self.placed(held[self.rank])
        self.call("reduce", data, self.op, self.root)
        return data, self.combine(held) if self.rank == self.root else held[self.rank]

    def allgather(self):
        whole = self.values(sum(self.lengths))
        out = self.blank(len(whole))
        self.call("allgather", self.placed(self.part(whole)), out, counts=self.counts)
        return out, whole

    def gather(self):
        whole = self.values(sum(self.lengths))
        out = self.blank(len(whole))
        self.call("gather", self.placed(self.part(whole)), out, self.root, counts=self.counts)
        return out, whole if self.rank == self.root else np.ones_like(whole)

    def scatter(self):
        whole, out = self.values(sum(self.lengths)), self.blank(self.lengths[self.rank])
        self.call(
            "scatter",
            self.placed(whole) if self.rank == self.root else None,
            out,
            self.root,
            counts=self.counts,
        )
        return out, self.part(whole)

    def reduce_scatter(self):
        held = [self.values(sum(self.lengths)) for _ in range(self.ranks)]
        out = self.blank(self.lengths[self.rank])
        self.call("reduce_scatter", self.placed(held[self.rank]), out, self.op, counts=self.counts)
        return out, self.part(self.combine(held))

    def alltoall(self):
        table = self.shared.integers(
            0 if self.counts else self.count, self.count + 1, (self.ranks, self.ranks)
        )
        parts = [[self.values(count) for count in row] for row in table]
        expected = np.concatenate([row[self.rank] for row in parts])
        out = self.blank(len(expected))
        counts = {"send_counts": table[self.rank], "recv_counts": table[:, self.rank]} if self.counts else {}
        self.call("alltoall", self.placed(np.concatenate(parts[self.rank])), out, **counts)
        return out, expected


CALLS = [Case.broadcast, Case.allreduce, Case.reduce, Case.allgather, Case.gather, Case.scatter]
CALLS += [Case.reduce_scatter, Case.alltoall]


@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "shm"), (3, "tcp"), (4, "auto")])
def test_random_calls_give_what_numpy_does(size, transport):
    def body(group):
        for seed in range(240):
            call, case = CALLS[seed % len(CALLS)], Case(group, 1000 * size + seed)
            result, expected = call(case)
            assert np.array_equal(result, expected), (seed, call.__name__, case.dtype, case.op, case.lengths)

    in_group(size, body, transport=transport)


def test_a_transposed_slice_gets_the_result_and_nothing_else_is_touched():
    def body(group):
        whole = np.arange(48.0).reshape(6, 8)
        expected = whole.copy()
        expected[1:5, ::3] *= 2
        if group.rank == 0:
            group.allreduce(whole[1:5, ::3].T)
            assert np.array_equal(whole, expected)
        else:
            dense = whole[1:5, ::3].T.copy()
            group.allreduce(dense)
            assert np.array_equal(dense, expected[1:5, ::3].T)

    in_group(2, body)


@pytest.mark.parametrize("wrap", [lambda values: values, OnlyDLPack, OldDLPack, memoryview])
def test_contiguous_arrays_are_not_copied(wrap):
    def body(group):
        values = np.ones(1 << 20, np.float32)
        tracemalloc.start()
        group.allreduce(wrap(values))
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 10
        assert np.all(values == 2)

    in_group(2, body)


def test_pythons_own_buffers_and_unaligned_arrays_are_taken():
    def body(group):
        text = b"hello" if group.rank == 0 else bytearray(5)
        group.broadcast(text)
        numbers = array.array("d", [group.rank, 2])
        group.allreduce(numbers, "avg")
        unaligned = np.zeros(17, np.uint8)[1:].view(np.int64)
        unaligned[:] = 3
        group.allreduce(unaligned)
        assert (text, list(numbers), list(unaligned)) == (b"hello", [0.5, 2], [6, 6])

    in_group(2, body)


def test_bad_arguments_are_refused_by_name_and_leave_the_group_usable():
    def body(group):
        four, frozen = np.zeros(4, np.float32), np.broadcast_to(np.float32(1), 4)
        refused = {
            "expected a NumPy or DLPack array, not list": lambda: group.allreduce([1.0]),
            "read-only": lambda: group.allreduce(frozen),
            "is read-only": lambda: group.allreduce(OnlyDLPack(frozen)),
            "result is read-only": lambda: group.allreduce(np.float32(1)),
            "unknown op 'mean': expected sum, avg": lambda: group.allreduce(four, "mean"),
            "max is not defined for complex64": lambda: group.allreduce(four.view(np.complex64), "max"),
            "avg is not defined for bool": lambda: group.allreduce(four > 0, "avg"),
            "band": lambda: group.allreduce(four, "band"),
            ">f4.* not supported": lambda: group.allreduce(four.astype(">f4")),
            "'O'.* not supported": lambda: group.allreduce(four.astype(object)),
            "out holds 3 x float32, but must hold 4": lambda: group.allreduce(four, out=four[:3].copy()),
            "recv holds 8 x float64, but must hold 8 x float32": lambda: group.allgather(four, np.zeros(8)),
            "send holds 4 x float32, but must hold 8": lambda: group.reduce_scatter(four, four.copy()),
            "expected 2 counts": lambda: group.allgather(four, four, counts=[4]),
            "none negative": lambda: group.allgather(four, four, counts=[4, -4]),
            "not a multiple of 2": lambda: group.alltoall(four[:3], four[:3]),
            "the root must pass recv": lambda: group.gather(four, None, group.rank),
            "root": lambda: group.broadcast(four, 2),
            "overlap": lambda: group.allreduce(four[:3], out=four[1:]),
            "pass None": lambda: group.recv(four, -1),
            "cannot allocate": lambda: group.alloc((-1, 2)),
            "positive number of seconds": lambda: group.set_timeout(0),
        }
        for message, call in refused.items():
            with pytest.raises(gradsync.ArgumentError, match=message):
                call()
        group.barrier()

    in_group(2, body)


def test_messages_match_by_tag_and_name_their_sender():
    def body(group):
        if group.rank:
            sends = [group.nonblocking.send(np.full(3, 10 * group.rank + tag), 0, tag) for tag in (1, 2)]
            return [send.wait() for send in sends]
        got = np.zeros((2, 3), np.int64)
        assert group.recv(got[0], 2, tag=2) == 2
        assert group.nonblocking.recv(got[1, ::-1], tag=2).wait() == 1
        assert got[:, 0].tolist() == [22, 12]
        assert {(group.recv(got[0], tag=1), got[0, 0]) for _ in range(2)} == {(1, 11), (2, 21)}
        return None

    in_group(3, body)


def test_a_request_outlasts_a_timed_wait_and_can_be_waited_for_twice():
    def body(group):
        values = np.ones(4)
        if group.rank == 1:
            group.recv(np.zeros(1), 0)
            group.allreduce(values)
            return
        request = group.nonblocking.allreduce(values)
        with pytest.raises(gradsync.TimedOutError):
            request.wait(0.05)
        assert not request.done()
        group.send(np.zeros(1), 1)
        request.wait(), request.wait()
        assert request.done() and np.all(values == 2)

    in_group(2, body)


def test_a_dropped_request_keeps_its_array_until_it_is_done():
    def body(group):
        values = np.full(1 << 18, 7.0)
        if group.rank == 0:
            watched = weakref.ref(values)
            group.nonblocking.send(values, 1)
            del values
            gc.collect()
            assert watched() is not None
        group.barrier()
        if group.rank == 1:
            group.recv(values, 0)
            assert np.all(values == 7)
        for _ in range(200):
            group.nonblocking.barrier().wait()
        assert group.rank == 1 or watched() is None

    in_group(2, body)


@pytest.mark.parametrize("dtype", ["int16", "complex64", ml_dtypes.bfloat16])
@pytest.mark.parametrize("counts", [None, [1, 3, 2]])
def test_parts_may_overlap_their_whole_anywhere(dtype, counts):
    lengths = counts or [2, 2, 2]

    def fresh(rank):
        return (np.arange(12) + 20 * rank).astype(dtype)

    def body(group):
        rank = group.rank
        own = slice(sum(lengths[:rank]), sum(lengths[: rank + 1]))
        for start in range(6):
            place = slice(start, start + lengths[rank])
            whole = np.concatenate([fresh(other)[start:][: lengths[other]] for other in range(3)])
            x = fresh(rank)
            group.nonblocking.allgather(x[place], x[:6], counts=counts).wait()
            assert np.array_equal(x[:6], whole)
            x = fresh(rank)
            group.gather(x[place], x[:6], 1, counts=counts)
            assert np.array_equal(x[:6], whole if rank == 1 else fresh(rank)[:6])
            x = fresh(rank)
            group.scatter(x[:6], x[place], 1, counts=counts)
            assert np.array_equal(x[place], fresh(1)[own])
            x = fresh(rank)
            group.reduce_scatter(x[:6], x[place], counts=counts)
            assert np.array_equal(x[place], (fresh(0) + fresh(1) + fresh(2))[own])
            x, received = fresh(rank), slice(start // 2, start // 2 + 3 * lengths[rank])
            group.alltoall(x[:6], x[received], send_counts=counts, recv_counts=[lengths[rank]] * 3)
            assert np.array_equal(x[received], np.concatenate([fresh(other)[own] for other in range(3)]))

    in_group(3, body)


def test_recv_up_to_gives_the_sender_and_length_of_a_shorter_message():
    def body(group):
        if group.rank == 1:
            return group.send(np.array([1j, 2j]), 0)
        values = np.full(8, 9, complex)
        assert group.nonblocking.recv_up_to(values[::2]).wait() == (1, 2)
        return values.tolist()

    assert in_group(2, body)[0] == [1j, 9, 2j, 9, 9, 9, 9, 9]
