"""Registers the backend with torch.distributed.

From PyTorch 2.16, it is a c10d Backend under PyTorch's own ProcessGroup. Earlier releases support a
Backend written in Python only in part or not at all, so there it replaces the ProcessGroup.
"""

import math
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .._errors import ArgumentError, Error, TimedOutError
from ._communicator import Communicator
from ._operations import Operations, OptionalWork

NAME = "gradsync"
DEVICES = ["cpu", "cuda"]

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
if RELEASE < (2, 11):
    raise ImportError(f"gradsync.torch needs PyTorch 2.11 or later, not {torch.__version__}")

_BACKENDS_IN_PYTHON = RELEASE >= (2, 14)
# Before this, PyTorch wraps a Backend's Work in one that forgets is_completed and source_rank.
_WORK_IS_FORWARDED = RELEASE >= (2, 16)


def shared_tensor(comm: Communicator, size: int, dtype: torch.dtype) -> Tensor:
    if size == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(comm.group.alloc(size * dtype.itemsize, "uint8"), dtype=dtype)


class Backend(Operations, c10d.Backend):
    """Sits under PyTorch's own ProcessGroup, and so under its dispatcher, profiler and flight recorder."""

    supports_splitting = True
    # Before 2.16, reading one of these recurses without end unless the subclass gives it.
    supports_coalescing = supports_shrinking = supports_reconfigure = supports_window = False
    _supports_time_estimate = False

    def __init__(self, comm: Communicator) -> None:
        c10d.Backend.__init__(self, comm.group.rank, comm.group.world_size)
        self._attach(comm)

    @property
    def options(self) -> Any:
        return c10d.Backend.Options(NAME, timedelta(seconds=self._comm.timeout))

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> "Backend | None":
        if self._rank not in ranks:
            return None
        return Backend(Communicator(store, ranks.index(self._rank), len(ranks), opts._timeout))

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Unlike with ncclCommSplit, ranks outside a new group take no part in creating it."""

    def get_error(self) -> Any:
        try:
            self._comm.group.check()
        except TimedOutError:
            return c10d.ErrorType.TIMEOUT
        except Error:
            return c10d.ErrorType.COMM_ERROR
        return c10d.ErrorType.SUCCESS

    def supports_tensor_alloc(self, device: Any) -> bool:
        on_host = device.type == "cpu" if isinstance(device, torch.device) else device < 0
        return _WORK_IS_FORWARDED and bool(on_host)

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=device)
        return shared_tensor(self._comm, size, dtype)


def _as_list(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


class ProcessGroup(Operations, dist.ProcessGroup):  # type: ignore[misc]
    """Takes the place of PyTorch's ProcessGroup, under the method names of releases before 2.16."""

    def __init__(self, comm: Communicator, store: dist.Store, name: str) -> None:
        self._attach(comm)
        self._name, self._description = name, "undefined"
        if not _BACKENDS_IN_PYTHON:
            dist.ProcessGroup.__init__(self, self._rank, self._world_size)
            return
        dist.ProcessGroup.__init__(self, store, self._rank, self._world_size)
        backend, kind = Backend(comm), dist.ProcessGroup.BackendType.CUSTOM
        self._set_default_backend(kind)
        for device in DEVICES:
            self._register_backend(torch.device(device), kind, backend)

    def allreduce(self, tensors: Tensor | list[Tensor], opts: Any = None, op: Any = None) -> OptionalWork:
        if not isinstance(opts, c10d.AllreduceOptions):
            op, opts = opts or op or dist.ReduceOp.SUM, c10d.AllreduceOptions()
            opts.reduceOp = op
        return super().allreduce(_as_list(tensors), opts)

    def broadcast(self, tensors: Tensor | list[Tensor], opts: Any = None, root: int = 0) -> OptionalWork:
        if not isinstance(opts, c10d.BroadcastOptions):
            root, opts = opts or root, c10d.BroadcastOptions()
            opts.rootRank = root
        return super().broadcast(_as_list(tensors), opts)

    _allgather_base = Operations.all_gather_single
    _reduce_scatter_base = Operations.reduce_scatter_single
    allgather_into_tensor_coalesced = Operations.all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = Operations.reduce_scatter_single_coalesced
    alltoall_base = Operations.all_to_all_single
    gather_into_tensor = Operations.gather_single

    # PyTorch keeps these in the Backend, where there is one.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _has_other_backend(group: dist.ProcessGroup) -> bool:
    """Whether another backend serves some device of the new group, as in cpu:gradsync,cuda:nccl."""
    return bool(group._device_types) or group._get_backend_name() != "custom"


def create(request: Any, _options: object) -> Backend | ProcessGroup:
    comm = Communicator(request.store, request.group_rank, request.group_size, request.timeout)
    if _WORK_IS_FORWARDED or (_BACKENDS_IN_PYTHON and _has_other_backend(request.process_group)):
        return Backend(comm)
    return ProcessGroup(comm, request.store, request.group_id)


def communicator_of(group: dist.ProcessGroup) -> Communicator | None:
    if isinstance(group, ProcessGroup):
        return group._comm
    host = torch.device("cpu")
    backend = group._get_backend(host) if host in group._device_types else None
    backend = getattr(backend, "wrapped_pg", backend)
    return backend._comm if isinstance(backend, Backend) else None


def zeros(*shape: int, dtype: torch.dtype | None = None, group: dist.ProcessGroup | None = None) -> Tensor:
    """Local. A zeroed CPU tensor in shared memory, which ranks on this host reduce with zero copies."""
    comm = communicator_of(group or dist.distributed_c10d._get_default_group())
    if comm is None:
        raise ArgumentError("the process group's backend for CPU tensors is not gradsync")
    return shared_tensor(comm, math.prod(shape), dtype or torch.get_default_dtype()).view(shape)


def register() -> None:
    """Registers the name "gradsync" for init_process_group. Importing gradsync.torch calls this."""
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=DEVICES)
    # DDP asks a backend for its buckets only under this switch. With a GPU it would also change how
    # NCCL's buckets are allocated, so there it is left to the user.
    if torch.cuda.device_count() == 0:
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")
