"""The methods that PyTorch calls. Each validates its arguments and submits the call to the work queue."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._errors import ArgumentError
from ._communicator import Communicator
from ._staging import HOST, as_buffer, contiguous_on, copy_back
from ._tensor_collectives import Reduction
from ._work import PointToPointWork

Tensors = list[Tensor]
OptionalWork = dist.Work | None

_SUM = Reduction("sum")
_NAMES = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_NAMES |= {"BAND": "band", "BOR": "bor", "BXOR": "bxor"}
# A ReduceOp's hash is its kind's number, and far quicker to get than the kind.
_REDUCTIONS = {
    hash(dist.ReduceOp(getattr(dist.ReduceOp, kind))): Reduction(op) for kind, op in _NAMES.items()
}


def _reduction(opts: Any) -> Reduction:
    if opts is None:
        return _SUM
    op = opts.reduceOp
    return _REDUCTIONS.get(hash(op)) or Reduction("sum", op.__getstate__()[1])


def _one(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ArgumentError(f"each rank passes one tensor or list of them, not {len(items)}")
    return items[0]


def _check_size(whole: Tensor, part: Tensor, ranks: int) -> None:
    if whole.dtype != part.dtype or whole.numel() != part.numel() * ranks:
        raise ArgumentError(
            f"expected {part.numel() * ranks} x {part.dtype}, not {whole.numel()} x {whole.dtype}"
        )


def _split(tensor: Tensor, rows: Sequence[int], ranks: int) -> list[int]:
    """Converts all-to-all split sizes from rows to elements. Empty `rows` means an even split."""
    total = tensor.shape[0] if tensor.dim() else 1
    rows = rows or [total // ranks] * ranks
    if len(rows) != ranks or sum(rows) != total or min(rows) < 0:
        raise ArgumentError(f"cannot split {total} rows among {ranks} ranks as {list(rows)}")
    return [count * tensor.shape[1:].numel() for count in rows]


def _each(call: Callable[..., None], outputs: Tensors, tensors: Tensors, *rest: Any) -> None:
    for output, tensor in zip(outputs, tensors, strict=True):
        call(output, tensor, *rest)


class Operations:
    """The mixin that implements the collectives for both Backend and ProcessGroup."""

    def _attach(self, comm: Communicator) -> None:
        self._comm, self._collectives, self._submit = comm, comm.collectives, comm.submit
        self._rank, self._world_size = comm.group.rank, comm.group.world_size

    def _one_for_each_rank(self, tensors: Tensors, like: Tensor) -> Tensors:
        if len(tensors) != self._world_size or any(tensor.dtype != like.dtype for tensor in tensors):
            raise ArgumentError(
                f"expected a list of {self._world_size} tensors of {like.dtype}, one for each rank"
            )
        return tensors

    def _list_at_root(self, lists: list[Tensors], like: Tensor, root: int) -> Tensors:
        tensors = self._one_for_each_rank(_one(lists), like) if self._rank == root else []
        for tensor in tensors:
            _check_size(tensor, like, 1)
        return tensors

    def getBackendName(self) -> str:
        return "gradsync"

    def barrier(self, opts: Any = None) -> OptionalWork:
        return self._submit(opts, [], None, self._collectives.group.barrier)

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier of the library names all the ranks that have not arrived, and on every rank."""
        options = dist.BarrierOptions()
        options.asyncOp = False
        if opts is not None:
            options.timeout = opts if isinstance(opts, timedelta) else opts.timeout
        self._submit(options, [], None, self._collectives.group.barrier)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> OptionalWork:
        tensor, root = _one(tensors), opts.rootRank if opts else 0
        return self._submit(opts, tensors, tensor, partial(self._collectives.broadcast, tensor, root))

    def allreduce(self, tensors: Tensors, opts: Any = None) -> OptionalWork:
        tensor, reduction = _one(tensors), _reduction(opts)
        if tensor.is_sparse and reduction.op not in ("sum", "avg"):
            raise ArgumentError(f"sparse tensors can be summed or averaged, but have no {reduction.op}")
        return self._submit(opts, tensors, tensor, partial(self._collectives.allreduce, tensor, reduction))

    def allreduce_sparse(self, tensors: Tensors, opts: Any = None) -> OptionalWork:
        return self.allreduce(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> OptionalWork:
        action = partial(self._collectives.allreduce_coalesced, tensors, _reduction(opts))
        return self._submit(opts, tensors, tensors[0], action)

    def reduce(self, tensors: Tensors, opts: Any = None) -> OptionalWork:
        tensor, root = _one(tensors), opts.rootRank if opts else 0
        return self._submit(
            opts, tensors, tensor, partial(self._collectives.reduce, tensor, _reduction(opts), root)
        )

    def allgather(self, output_lists: list[Tensors], tensors: Tensors, opts: Any = None) -> OptionalWork:
        tensor = _one(tensors)
        outputs = self._one_for_each_rank(_one(output_lists), tensor)
        _check_size(outputs[self._rank], tensor, 1)
        return self._submit(opts, outputs, tensor, partial(self._collectives.allgather_list, outputs, tensor))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> OptionalWork:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> OptionalWork:
        for output, tensor in zip(outputs, tensors, strict=True):
            _check_size(output, tensor, self._world_size)
        return self._submit(
            opts, outputs, tensors[0], partial(_each, self._collectives.allgather, outputs, tensors)
        )

    def allgather_coalesced(
        self, output_lists: list[Tensors], tensors: Tensors, opts: Any = None
    ) -> OptionalWork:
        if len(output_lists) != self._world_size or any(
            len(outputs) != len(tensors) for outputs in output_lists
        ):
            raise ArgumentError(
                f"expected {self._world_size} lists, one for each rank, of {len(tensors)} tensors"
            )
        for outputs in output_lists:
            _each(_check_size, outputs, tensors, 1)
        action = partial(self._collectives.allgather_lists, output_lists, tensors)
        return self._submit(
            opts, [output for outputs in output_lists for output in outputs], tensors[0], action
        )

    def gather(self, output_lists: list[Tensors], tensors: Tensors, opts: Any = None) -> OptionalWork:
        tensor, root = _one(tensors), opts.rootRank if opts else 0
        outputs = self._list_at_root(output_lists, tensor, root)
        return self._submit(
            opts, outputs, tensor, partial(self._collectives.gather_list, outputs, tensor, root)
        )

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> OptionalWork:
        root = opts.rootRank if opts else 0
        if self._rank != root:
            return self._submit(opts, [], tensor, partial(self._collectives.gather, None, tensor, root))
        _check_size(output, tensor, self._world_size)
        return self._submit(opts, [output], tensor, partial(self._collectives.gather, output, tensor, root))

    def scatter(self, outputs: Tensors, input_lists: list[Tensors], opts: Any = None) -> OptionalWork:
        output, root = _one(outputs), opts.rootRank if opts else 0
        tensors = self._list_at_root(input_lists, output, root)
        return self._submit(
            opts, outputs, output, partial(self._collectives.scatter_list, output, tensors, root)
        )

    def reduce_scatter(self, outputs: Tensors, input_lists: list[Tensors], opts: Any = None) -> OptionalWork:
        output = _one(outputs)
        tensors = self._one_for_each_rank(_one(input_lists), output)
        _check_size(tensors[self._rank], output, 1)
        action = partial(self._collectives.reduce_scatter_list, output, tensors, _reduction(opts))
        return self._submit(opts, outputs, output, action)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> OptionalWork:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> OptionalWork:
        _each(_check_size, tensors, outputs, self._world_size)
        action = partial(_each, self._collectives.reduce_scatter, outputs, tensors, _reduction(opts))
        return self._submit(opts, outputs, tensors[0], action)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> OptionalWork:
        received, sent = (
            _split(output, output_rows, self._world_size),
            _split(tensor, input_rows, self._world_size),
        )
        return self._submit(
            opts, [output], tensor, partial(self._collectives.alltoall, output, tensor, received, sent)
        )

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> OptionalWork:
        for listed in (tensors, outputs):
            self._one_for_each_rank(listed, tensors[0])
        return self._submit(
            opts, outputs, tensors[0], partial(self._collectives.alltoall_list, outputs, tensors)
        )

    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> dist.Work:
        tensor = _one(tensors)
        request = self._collectives.group.nonblocking.send(
            as_buffer(contiguous_on(tensor, HOST)), destination, tag
        )
        return PointToPointWork(tensor, request, lambda: None)

    def recv(self, tensors: Tensors, source: int | None, tag: int = 0) -> dist.Work:
        tensor = _one(tensors)
        data = contiguous_on(tensor, HOST)
        request = self._collectives.group.nonblocking.recv(as_buffer(data), source, tag)
        return PointToPointWork(tensor, request, partial(copy_back, tensor, data))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> dist.Work:
        return self.recv(tensors, None, tag)

    def _get_sequence_number_for_group(self) -> int:
        return self._comm.sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """The sequence number starts at 0 on every rank, so there is nothing to agree on."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._comm.set_timeout(timeout)

    def abort(self) -> None:
        self._comm.abort("the process group was aborted")
        self._comm.close()

    def shutdown(self) -> None:
        self._comm.close()
