"""The methods that PyTorch calls: each checks its arguments, and puts the work in line."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._errors import ArgumentError
from ._engine import Reduction
from ._session import Session
from ._staging import HOST, buffer, dense, store
from ._work import Message

Tensors = list[Tensor]
Pending = dist.Work | None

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


def _check_fit(whole: Tensor, part: Tensor, ranks: int) -> None:
    if whole.dtype != part.dtype or whole.numel() != part.numel() * ranks:
        raise ArgumentError(
            f"expected {part.numel() * ranks} x {part.dtype}, not {whole.numel()} x {whole.dtype}"
        )


def _split(tensor: Tensor, rows: Sequence[int], ranks: int) -> list[int]:
    """The elements in each rank's rows. Without `rows`, all ranks have equally many."""
    total = tensor.shape[0] if tensor.dim() else 1
    rows = rows or [total // ranks] * ranks
    if len(rows) != ranks or sum(rows) != total or min(rows) < 0:
        raise ArgumentError(f"cannot split {total} rows among {ranks} ranks as {list(rows)}")
    return [count * tensor.shape[1:].numel() for count in rows]


def _each(call: Callable[..., None], outputs: Tensors, tensors: Tensors, *rest: Any) -> None:
    for output, tensor in zip(outputs, tensors, strict=True):
        call(output, tensor, *rest)


class Operations:
    """What the Backend and the ProcessGroup of older releases share."""

    def _attach(self, session: Session) -> None:
        self._session, self._engine, self._submit = session, session.engine, session.submit
        self._rank, self._ranks = session.group.rank, session.group.world_size

    def _one_for_each_rank(self, tensors: Tensors, like: Tensor) -> Tensors:
        if len(tensors) != self._ranks or any(tensor.dtype != like.dtype for tensor in tensors):
            raise ArgumentError(
                f"expected a list of {self._ranks} tensors of {like.dtype}, one for each rank"
            )
        return tensors

    def _list_at_root(self, lists: list[Tensors], like: Tensor, root: int) -> Tensors:
        tensors = self._one_for_each_rank(_one(lists), like) if self._rank == root else []
        for tensor in tensors:
            _check_fit(tensor, like, 1)
        return tensors

    def getBackendName(self) -> str:
        return "gradsync"

    def barrier(self, opts: Any = None) -> Pending:
        return self._submit(opts, [], None, self._engine.group.barrier)

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier of the library names all the ranks that have not arrived, and on every rank."""
        waiting = dist.BarrierOptions()
        waiting.asyncOp = False
        if opts is not None:
            waiting.timeout = opts if isinstance(opts, timedelta) else opts.timeout
        self._submit(waiting, [], None, self._engine.group.barrier)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Pending:
        tensor, root = _one(tensors), opts.rootRank if opts else 0
        return self._submit(opts, tensors, tensor, partial(self._engine.broadcast, tensor, root))

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Pending:
        tensor, reduction = _one(tensors), _reduction(opts)
        if tensor.is_sparse and reduction.op not in ("sum", "avg"):
            raise ArgumentError(f"sparse tensors can be summed or averaged, but have no {reduction.op}")
        return self._submit(opts, tensors, tensor, partial(self._engine.allreduce, tensor, reduction))

    def allreduce_sparse(self, tensors: Tensors, opts: Any = None) -> Pending:
        return self.allreduce(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Pending:
        action = partial(self._engine.allreduce_coalesced, tensors, _reduction(opts))
        return self._submit(opts, tensors, tensors[0], action)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Pending:
        tensor, root = _one(tensors), opts.rootRank if opts else 0
        return self._submit(
            opts, tensors, tensor, partial(self._engine.reduce, tensor, _reduction(opts), root)
        )

    def allgather(self, output_lists: list[Tensors], tensors: Tensors, opts: Any = None) -> Pending:
        tensor = _one(tensors)
        outputs = self._one_for_each_rank(_one(output_lists), tensor)
        _check_fit(outputs[self._rank], tensor, 1)
        return self._submit(opts, outputs, tensor, partial(self._engine.allgather_list, outputs, tensor))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Pending:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Pending:
        for output, tensor in zip(outputs, tensors, strict=True):
            _check_fit(output, tensor, self._ranks)
        return self._submit(
            opts, outputs, tensors[0], partial(_each, self._engine.allgather, outputs, tensors)
        )

    def allgather_coalesced(self, output_lists: list[Tensors], tensors: Tensors, opts: Any = None) -> Pending:
        if len(output_lists) != self._ranks or any(len(outputs) != len(tensors) for outputs in output_lists):
            raise ArgumentError(f"expected {self._ranks} lists, one for each rank, of {len(tensors)} tensors")
        for outputs in output_lists:
            _each(_check_fit, outputs, tensors, 1)
        action = partial(self._engine.allgather_lists, output_lists, tensors)
        return self._submit(
            opts, [output for outputs in output_lists for output in outputs], tensors[0], action
        )

    def gather(self, output_lists: list[Tensors], tensors: Tensors, opts: Any = None) -> Pending:
        tensor, root = _one(tensors), opts.rootRank if opts else 0
        outputs = self._list_at_root(output_lists, tensor, root)
        return self._submit(opts, outputs, tensor, partial(self._engine.gather_list, outputs, tensor, root))

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Pending:
        root = opts.rootRank if opts else 0
        if self._rank != root:
            return self._submit(opts, [], tensor, partial(self._engine.gather, None, tensor, root))
        _check_fit(output, tensor, self._ranks)
        return self._submit(opts, [output], tensor, partial(self._engine.gather, output, tensor, root))

    def scatter(self, outputs: Tensors, input_lists: list[Tensors], opts: Any = None) -> Pending:
        output, root = _one(outputs), opts.rootRank if opts else 0
        tensors = self._list_at_root(input_lists, output, root)
        return self._submit(opts, outputs, output, partial(self._engine.scatter_list, output, tensors, root))

    def reduce_scatter(self, outputs: Tensors, input_lists: list[Tensors], opts: Any = None) -> Pending:
        output = _one(outputs)
        tensors = self._one_for_each_rank(_one(input_lists), output)
        _check_fit(tensors[self._rank], output, 1)
        action = partial(self._engine.reduce_scatter_list, output, tensors, _reduction(opts))
        return self._submit(opts, outputs, output, action)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Pending:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Pending:
        _each(_check_fit, tensors, outputs, self._ranks)
        action = partial(_each, self._engine.reduce_scatter, outputs, tensors, _reduction(opts))
        return self._submit(opts, outputs, tensors[0], action)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Pending:
        received, sent = _split(output, output_rows, self._ranks), _split(tensor, input_rows, self._ranks)
        return self._submit(
            opts, [output], tensor, partial(self._engine.alltoall, output, tensor, received, sent)
        )

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Pending:
        for listed in (tensors, outputs):
            self._one_for_each_rank(listed, tensors[0])
        return self._submit(opts, outputs, tensors[0], partial(self._engine.alltoall_list, outputs, tensors))

    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> dist.Work:
        tensor = _one(tensors)
        request = self._engine.group.nonblocking.send(buffer(dense(tensor, HOST)), destination, tag)
        return Message(tensor, request, lambda: None)

    def recv(self, tensors: Tensors, source: int | None, tag: int = 0) -> dist.Work:
        tensor = _one(tensors)
        data = dense(tensor, HOST)
        request = self._engine.group.nonblocking.recv(buffer(data), source, tag)
        return Message(tensor, request, partial(store, tensor, data))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> dist.Work:
        return self.recv(tensors, None, tag)

    def _get_sequence_number_for_group(self) -> int:
        return self._session.collectives

    def _set_sequence_number_for_group(self) -> None:
        """It starts at 0 on every rank."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._session.set_timeout(timeout)

    def abort(self) -> None:
        self._session.abort("the process group was aborted")
        self._session.close()

    def shutdown(self) -> None:
        self._session.close()
