"""Registers the backend with torch.distributed.

From PyTorch 2.16, it is a c10d Backend under PyTorch's own ProcessGroup. Earlier releases support a
Backend written in Python only in part or not at all, so there it replaces the ProcessGroup.
"""

import math
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .._errors import ArgumentError, Error, TimedOutError, UnsupportedError
from . import _ddp_logger
from ._communicator import Communicator
from ._membership import Membership, unconfigured
from ._operations import Operations, OptionalWork
from ._work import Work

NAME = "gradsync"
DEVICES = ["cpu", "cuda"]

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
if RELEASE < (2, 11):
    raise ImportError(f"gradsync.torch needs PyTorch 2.11 or later, not {torch.__version__}")

BACKENDS_IN_PYTHON = RELEASE >= (2, 14)
# Before this, PyTorch wraps a Backend's Work in one that forgets is_completed and source_rank.
WORK_IS_FORWARDED = RELEASE >= (2, 16)


Self = TypeVar("Self", bound="Backend")


def shared_tensor(comm: Communicator, size: int, dtype: torch.dtype) -> Tensor:
    if size == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(comm.group.alloc(size * dtype.itemsize, "uint8"), dtype=dtype)


def connect(store: dist.Store, rank: int, size: int, timeout: timedelta, later: bool) -> Communicator:
    """With enable_reconfigure, a rank is created on its own and meets the others `later`."""
    return unconfigured(timeout) if later else Communicator(store, rank, size, timeout)


class Backend(Operations, c10d.Backend):
    """Sits under PyTorch's own ProcessGroup, and so under its dispatcher, profiler and flight recorder."""

    kind = dist.ProcessGroup.BackendType.CUSTOM
    resizable = False  # whether the ProcessGroup above, if there is one, follows a change of rank or size
    supports_splitting = supports_shrinking = True
    supports_reconfigure = WORK_IS_FORWARDED
    # Before 2.16, reading one of these recurses without end unless the subclass gives it.
    supports_coalescing = supports_window = _supports_time_estimate = False

    @classmethod
    def of(cls: type[Self], comm: Communicator, store: dist.Store, rank: int, size: int) -> Self:
        """Bypasses the constructor, which in the subclass that replaces Gloo takes Gloo's arguments."""
        backend = cls.__new__(cls)
        backend._open(comm, store, rank, size)
        return backend

    def _open(self, comm: Communicator, store: dist.Store, rank: int, size: int) -> None:
        c10d.Backend.__init__(self, rank, size)
        self._membership = Membership(store, rank)
        self._options = self._new_options()
        self._adopt(comm, rank, size)
        # Registering a backend ties its Python object's life to the C++ one's. PyTorch does not do that for
        # a backend that it wraps under TORCH_DISTRIBUTED_DEBUG=DETAIL, which would then lose its methods.
        _serve(dist.ProcessGroup(store, rank, size), self)

    def _adopt(self, comm: Communicator, rank: int, size: int) -> None:
        self._attach(comm)
        self._place = rank, size

    def _successor(self: Self, comm: Communicator, store: dist.Store) -> Self:
        return self.of(comm, store, comm.group.rank, comm.group.world_size)

    def rank(self) -> int:
        return self._place[0]

    def size(self) -> int:
        return self._place[1]

    @staticmethod
    def _new_options() -> Any:
        return c10d.Backend.Options(NAME)

    @property
    def options(self) -> Any:
        self._options._timeout = timedelta(seconds=self._comm.timeout)
        return self._options

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> "Backend | None":
        if self.rank() not in ranks:
            return None
        return self._successor(
            Communicator(store, ranks.index(self.rank()), len(ranks), opts._timeout), store
        )

    def shrink(
        self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> "Backend":
        timeout = (opts_override or self.options)._timeout
        shrunk = self._membership.shrink(self._comm, ranks_to_exclude, timeout)
        if shrink_flags & dist.distributed_c10d.SHRINK_ABORT:
            self._comm.abort("the process group was shrunk")
        backend = self._successor(shrunk, self._membership.store)
        _ddp_logger.protect(backend)
        return backend

    def get_reconfigure_handle(self) -> str:
        return self._membership.handle

    def reconfigure(self, opts: Any) -> dist.Work:
        rank, size = self._membership.rank_among(opts.handles), len(opts.handles)
        if (rank, size) != self._place and not self.resizable:
            raise UnsupportedError(
                "a group's rank and size can change only if it has enable_reconfigure=True"
            )
        self._adopt(self._membership.reconfigure(self._comm, opts.uuid, rank, size, opts.timeout), rank, size)
        work = Work([])
        work.complete(lambda: None)
        return work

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
        return WORK_IS_FORWARDED and bool(on_host)

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=device)
        tensor = shared_tensor(self._comm, size, dtype)
        # DDP holds complex gradients as pairs of reals, but converts only buckets that it allocated.
        return torch.view_as_real(tensor).flatten() if dtype.is_complex else tensor


def _serve(group: dist.ProcessGroup, backend: Backend) -> None:
    group._set_default_backend(backend.kind)
    for device in DEVICES:
        group._register_backend(torch.device(device), backend.kind, backend)


class ReconfigurableGroup(dist.ProcessGroup):
    """PyTorch's own ProcessGroup reads its rank and size from Backend fields that Python cannot set."""

    def __init__(self, store: dist.Store, backend: Backend) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend, backend.resizable = backend, True
        _serve(self, backend)

    def getRank(self) -> int:
        return self._backend.rank()

    def getSize(self) -> int:
        return self._backend.size()


def _as_list(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


class ProcessGroup(Operations, dist.ProcessGroup):  # type: ignore[misc]
    """Takes the place of PyTorch's ProcessGroup, under the method names of releases before 2.16."""

    backend_class = Backend

    def __init__(self, comm: Communicator, store: dist.Store, name: str) -> None:
        self._attach(comm)
        self._name, self._description = name, "undefined"
        if not BACKENDS_IN_PYTHON:
            dist.ProcessGroup.__init__(self, self._rank, self._world_size)
            return
        dist.ProcessGroup.__init__(self, store, self._rank, self._world_size)
        _serve(self, self.backend_class.of(comm, store, self._rank, self._world_size))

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


def _has_other_backend(group: dist.ProcessGroup, own: type[Backend]) -> bool:
    """Whether another backend serves some device of the new group, as in cpu:gradsync,cuda:nccl."""
    return bool(group._device_types) or group._get_backend_name() != own.kind.name.lower()


def create(
    request: Any, _options: object, backend_class: type[Backend] = Backend
) -> Backend | dist.ProcessGroup:
    store, rank, size = request.store, request.group_rank, request.group_size
    alone = not BACKENDS_IN_PYTHON or not _has_other_backend(request.process_group, backend_class)
    # PyTorch reconfigures no group that has several backends.
    reconfigurable = WORK_IS_FORWARDED and alone and request.enable_reconfigure
    comm = connect(store, rank, size, request.timeout, reconfigurable)
    if alone and not WORK_IS_FORWARDED:
        return ProcessGroup(comm, store, request.group_id)
    backend = backend_class.of(comm, store, rank, size)
    backend.options.global_ranks_in_group = request.global_ranks_in_group
    backend.options.group_name = request.group_id
    return ReconfigurableGroup(store, backend) if reconfigurable else backend


def _backend_of(group: dist.ProcessGroup) -> Backend | None:
    host = torch.device("cpu")
    backend = group._get_backend(host) if host in group._device_types else None
    backend = getattr(backend, "wrapped_pg", backend)
    return backend if isinstance(backend, Backend) else None


def communicator_of(group: dist.ProcessGroup) -> Communicator | None:
    ours = group if isinstance(group, ProcessGroup) else _backend_of(group)
    return ours._comm if ours else None


def lost_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """Collective among the survivors of a failure. The ranks to exclude in torch.distributed.shrink_group.

    Every survivor gets the same list. A group that has not failed is aborted first.
    """
    backend = _backend_of(group or dist.distributed_c10d._get_default_group())
    if backend is None:
        raise ArgumentError("shrinking needs a process group of gradsync, and PyTorch 2.14 or later")
    return backend._membership.lost_ranks(backend._comm)


def zeros(*shape: int, dtype: torch.dtype | None = None, group: dist.ProcessGroup | None = None) -> Tensor:
    """Local. A zeroed CPU tensor in shared memory, which ranks on this host reduce with zero copies."""
    comm = communicator_of(group or dist.distributed_c10d._get_default_group())
    if comm is None:
        raise ArgumentError("the process group's backend for CPU tensors is not gradsync")
    return shared_tensor(comm, math.prod(shape), dtype or torch.get_default_dtype()).view(shape)


def register() -> None:
    """Registers the name "gradsync" for init_process_group. Importing gradsync.torch calls this."""
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=DEVICES)
