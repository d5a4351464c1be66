"""Carries out PyTorch's collectives on a gradsync group. Every method blocks, and runs in the lane."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._collectives import Collectives
from .._errors import ArgumentError, MismatchError
from .._exchange import Exchange
from .._group import Group
from ._staging import HOST, buffer, counts, dense, pack, room_for, sizes, store, unpack

# Tensors below this size are cheaper to copy into one buffer than to reduce one by one.
_COALESCE_BELOW = 64 * 1024


@dataclass(frozen=True, slots=True)
class Reduction:
    op: str
    factor: float | Tensor | None = None  # what PREMUL_SUM multiplies this rank's input by

    def prepare(self, tensor: Tensor) -> Tensor:
        if self.factor is None:
            return tensor
        if not (tensor.is_floating_point() or tensor.is_complex()):
            raise ArgumentError(f"PREMUL_SUM takes floating-point tensors, not {tensor.dtype}")
        factor = self.factor.to(tensor.device).reshape(()) if isinstance(self.factor, Tensor) else self.factor
        return (tensor.detach() * factor).to(tensor.dtype)


def _uneven(tensors: Sequence[Tensor]) -> list[int] | None:
    lengths = sizes(tensors)
    return None if len(set(lengths)) == 1 else counts(lengths, tensors[0])


class Engine:
    def __init__(self, group: Group) -> None:
        self.group = group
        self._exchange: tuple[Exchange, torch.device] | None = None

    def close(self) -> None:
        self._exchange = None
        self.group.close()

    def _route(self, tensor: Tensor) -> tuple[Collectives[None], torch.device]:
        """What carries the tensor, and where its buffers must lie for that."""
        if not tensor.is_cuda:
            return self.group, HOST
        if self._exchange is None:
            self._exchange = Exchange(self.group, str(tensor.device)), tensor.device
        exchange, device = self._exchange
        exchange.stream = torch.cuda.current_stream(device).cuda_stream
        return exchange, device

    def broadcast(self, tensor: Tensor, root: int) -> None:
        carrier, device = self._route(tensor)
        data = dense(tensor, device)
        carrier.broadcast(buffer(data), root)
        if self.group.rank != root:
            store(tensor, data)

    def allreduce(self, tensor: Tensor, reduction: Reduction) -> None:
        if tensor.is_sparse:
            self._allreduce_sparse(tensor, reduction)
            return
        carrier, device = self._route(tensor)
        data = reduction.prepare(dense(tensor, device))
        carrier.allreduce(buffer(data), reduction.op)
        store(tensor, data)

    def allreduce_coalesced(self, tensors: Sequence[Tensor], reduction: Reduction) -> None:
        small: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            if tensor.is_sparse or tensor.nbytes >= _COALESCE_BELOW:
                self.allreduce(tensor, reduction)
            else:
                small.setdefault(tensor.dtype, []).append(tensor)
        for alike in small.values():
            packed = pack(alike, alike[0].device)
            self.allreduce(packed, reduction)
            unpack(alike, packed)

    def _allreduce_sparse(self, tensor: Tensor, reduction: Reduction) -> None:
        """Every rank gathers all entries, and adds those that share an index."""
        own = tensor.detach().coalesce().cpu()
        entries = self._entries_of_each_rank(own, reduction.op)
        indices = self._gather_rows(own.indices().t(), entries)
        values = self._gather_rows(reduction.prepare(own.values()), entries)
        if values.is_floating_point() and values.itemsize < 4:
            values = values.float()
        total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=False).coalesce()
        if reduction.op == "avg":
            total.values().div_(
                len(entries),
                rounding_mode=None if values.is_floating_point() or values.is_complex() else "trunc",
            )
        with torch.no_grad():
            tensor.copy_(total.to(tensor.device, tensor.dtype))

    def _entries_of_each_rank(self, own: Tensor, op: str) -> list[int]:
        call = f"the {op} of a tensor of shape {list(own.shape)} with {own.sparse_dim()} sparse dimensions"
        headers = torch.empty(self.group.world_size, 2, dtype=torch.int64, device=HOST)
        header = torch.tensor([own._nnz(), zlib.crc32(call.encode())], device=HOST)
        self.allgather(headers, header)
        for rank, other in enumerate(headers[:, 1].tolist()):
            if other != header[1]:
                raise MismatchError(f"rank {self.group.rank} asked for {call}, but rank {rank} did not", rank)
        return headers[:, 0].tolist()

    def _gather_rows(self, rows: Tensor, lengths: list[int]) -> Tensor:
        gathered = rows.new_empty(sum(lengths), *rows.shape[1:])
        width = rows.shape[1:].numel()
        self.allgather(gathered, rows, [length * width for length in lengths])
        return gathered

    def reduce(self, tensor: Tensor, reduction: Reduction, root: int) -> None:
        data = reduction.prepare(dense(tensor, HOST))
        self.group.reduce(buffer(data), reduction.op, root)
        if self.group.rank == root:
            store(tensor, data)

    def allgather(self, output: Tensor, tensor: Tensor, lengths: list[int] | None = None) -> None:
        carrier, device = (self.group, HOST) if lengths else self._route(tensor)
        whole = dense(output, device)
        carrier.allgather(buffer(dense(tensor, device)), buffer(whole), counts=lengths)
        store(output, whole)

    def allgather_list(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        whole = room_for(outputs, tensor.device)
        self.allgather(whole, tensor, _uneven(outputs))
        unpack(outputs, whole)

    def allgather_lists(self, outputs: Sequence[Sequence[Tensor]], tensors: Sequence[Tensor]) -> None:
        for index, tensor in enumerate(tensors):
            self.allgather_list([of_rank[index] for of_rank in outputs], tensor)

    def gather(self, output: Tensor | None, tensor: Tensor, root: int) -> None:
        if output is None:
            self.group.gather(buffer(dense(tensor, HOST)), None, root)
            return
        whole = dense(output, HOST)
        self.group.gather(buffer(dense(tensor, HOST)), buffer(whole), root)
        store(output, whole)

    def gather_list(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
        whole = room_for(outputs, HOST) if outputs else None
        self.gather(whole, tensor, root)
        if whole is not None:
            unpack(outputs, whole)

    def scatter_list(self, output: Tensor, tensors: Sequence[Tensor], root: int) -> None:
        part = dense(output, HOST)
        self.group.scatter(buffer(pack(tensors, HOST)) if tensors else None, buffer(part), root)
        store(output, part)

    def reduce_scatter(
        self, output: Tensor, tensor: Tensor, reduction: Reduction, lengths: list[int] | None = None
    ) -> None:
        carrier, device = (self.group, HOST) if lengths else self._route(tensor)
        whole, part = reduction.prepare(dense(tensor, device)), dense(output, device)
        carrier.reduce_scatter(buffer(whole), buffer(part), reduction.op, counts=lengths)
        store(output, part)

    def reduce_scatter_list(self, output: Tensor, tensors: Sequence[Tensor], reduction: Reduction) -> None:
        self.reduce_scatter(output, pack(tensors, output.device), reduction, _uneven(tensors))

    def alltoall(self, output: Tensor, tensor: Tensor, received: list[int], sent: list[int]) -> None:
        source, target = dense(tensor, HOST), dense(output, HOST)
        self.group.alltoall(
            buffer(source),
            buffer(target),
            send_counts=counts(sent, tensor),
            recv_counts=counts(received, output),
        )
        store(output, target)

    def alltoall_list(self, outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        target = room_for(outputs, HOST)
        self.alltoall(target, pack(tensors, HOST), sizes(outputs), sizes(tensors))
        unpack(outputs, target)
