"""Groups of ranks: the counterpart of an MPI or NCCL communicator."""

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._arrays import Buffer, flat, view
from ._calls import CData, check, install_signal_check
from ._collectives import Collectives, Data, Result
from ._errors import ArgumentError
from ._handle import Handle, create, owned
from ._native import ffi, lib
from ._recovery import Recovery
from ._request import Request
from ._store import Store, describe_store
from ._structs import Struct, c_string, milliseconds, read

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FUNCTIONS = {
    name.removeprefix("gsync_"): getattr(lib, name) for name in dir(lib) if name.startswith("gsync_")
}
_POINT_TO_POINT = ("send", "recv", "recv_up_to")  # thread-safe, unlike the collectives


class MpiCommunicator(Protocol):
    def py2f(self) -> int: ...


class Tuning(TypedDict, total=False):
    """How data moves. All but `timeout` must be equal on all ranks. Times are in seconds."""

    timeout: float | None
    transport: str | None
    algorithm: str | None
    local_group_size: int | None
    pipeline_depth: int | None
    chunk_bytes: int | None
    connections: int | None
    checksum: bool | None


class GroupConfig(Tuning, total=False):
    """The fields of gsync_group_config.

    One that is left out, or is 0, False or "auto", takes its environment variable, or its default.
    """

    rank: int | None
    world_size: int | None
    master_addr: str | None
    master_port: int | None
    store: Store | None
    store_file: str | os.PathLike[str] | None
    job_id: str | None
    secret: str | None
    interface_name: str | None
    silence: float | None
    min_world_size: int | None  # this and the next two are for Group.join
    max_world_size: int | None
    newcomer: bool | None


@dataclass(frozen=True)
class GroupStats:
    """Measured on this rank. gsync_group_stats describes the fields."""

    calls: int
    sent_bytes: int
    algorithm: str
    transport: str
    hosts: int
    wait_seconds: float = 0.0
    transfer_seconds: float = 0.0
    most_awaited_rank: int = -1
    most_awaited_seconds: float = 0.0


@dataclass(frozen=True)
class Straggler:
    """The rank that the others wait for, as measured over the latest `calls` collectives."""

    rank: int
    calls: int
    wait_seconds: float  # how much longer the other ranks typically spent in them
    slowdown: float  # 0.1 means 10% slower than the others, but overlapped calls overstate it


def find_straggler(owner: Handle, function: Callable[..., int]) -> Straggler | None:
    found = Struct("gsync_straggler")
    owner._call_exclusive(function, found.pointer)
    return read(Straggler, found.pointer) if found.pointer.rank >= 0 else None


def _config_struct(config: Mapping[str, Any], known: Any) -> Struct:
    for name in config.keys() - known.__annotations__:
        raise TypeError(f"unexpected keyword argument {name!r}")
    if (config.get("rank") is None) != (config.get("world_size") is None):
        raise ArgumentError("pass both rank and world_size, or neither")
    fields = dict(config)
    for name in ("timeout", "silence"):
        fields[name + "_ms"] = milliseconds(fields.pop(name, None))
    if fields.get("store") is not None:
        fields["store"] = describe_store(fields["store"])
    return Struct("gsync_group_config", **fields)


def _rendezvous(config: Mapping[str, Any], function: Callable[..., int], *arguments: Any) -> CData:
    install_signal_check()
    described = _config_struct(config, GroupConfig)
    return create("gsync_group", function, *arguments, described.pointer)


def _recv_arguments(array: Data, source: int | None, tag: int) -> tuple[Buffer, CData, tuple[Any, ...]]:
    """Returns a receive's buffer, the output for its sender's rank, and the C call's arguments."""
    if source is not None and source < 0:
        raise ArgumentError(f"source is {source}; pass None to receive from any rank")
    data, sender = flat(array, True), ffi.new("int *")
    source = lib.GSYNC_ANY_SOURCE if source is None else source
    return data, sender, (data.pointer, data.count, data.element.dtype, source, tag, sender)


class Group(Recovery, Collectives[None]):
    """Performs the rendezvous, and returns once all ranks have arrived. With no launcher, there is one
    rank.

    Once a call fails for any reason but a bad argument, the group has failed on every rank.
    """

    def __init__(self, **config: "Unpack[GroupConfig]") -> None:
        self._adopt(_rendezvous(config, lib.gsync_group_create))

    @staticmethod
    def join(**config: "Unpack[GroupConfig]") -> "Group":
        """As Group(), for a rank that may have been restarted: it then waits for the others' `admit`.

        The job starts once `min_world_size` ranks have come. With `max_world_size`, it admits processes that
        pass `newcomer=True`, and ranks may `leave`. Give each job its own `job_id`, unless its launcher does:
        jobs that share a host, a secret and a port may otherwise take in each other's ranks unnoticed.
        """
        return Group._wrap(_rendezvous(config, lib.gsync_group_join))

    @staticmethod
    def from_mpi(communicator: MpiCommunicator, **config: "Unpack[GroupConfig]") -> "Group":
        """Collective over an mpi4py communicator: a group of its ranks, with the rendezvous over MPI."""
        return Group._wrap(_rendezvous(config, lib.gsync_group_from_mpi, communicator.py2f()))

    def _adopt(self, pointer: CData) -> "Group":
        Handle.__init__(self, pointer, lib.gsync_group_destroy)
        self.rank = lib.gsync_rank(pointer)
        self.world_size = lib.gsync_world_size(pointer)
        self.local_rank: int = lib.gsync_local_rank(pointer)
        self.local_size: int = lib.gsync_local_size(pointer)
        return self

    @staticmethod
    def _wrap(pointer: CData) -> "Group":
        return Group.__new__(Group)._adopt(pointer)

    def _successor(self, pointer: CData) -> "Group":
        return self._wrap(pointer)

    def __repr__(self) -> str:
        return f"<gradsync.Group: rank {self.rank} of {self.world_size}>"

    def _run(self, call: str, read: Buffer | None, written: Buffer | None, *arguments: Any) -> None:
        caller = self._call if call in _POINT_TO_POINT else self._call_exclusive
        caller(_FUNCTIONS[call], *arguments)
        if written is not None:
            written.finish()

    def recv(self, array: Data, source: int | None = None, tag: int = 0) -> int:
        """Takes the oldest message with this tag from `source`, or from any rank. Returns its sender."""
        data, sender, arguments = _recv_arguments(array, source, tag)
        self._run("recv", None, data, *arguments)
        return int(sender[0])

    @property
    def nonblocking(self) -> "Nonblocking":
        """The same calls, each returning a Request at once: `group.nonblocking.allreduce(x).wait()`."""
        return Nonblocking(self)

    def alloc(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Local. A zeroed array in shared memory, for zero-copy collectives. It may outlive the group."""
        sizes, element = tuple(map(int, np.ravel(shape))), np.dtype(dtype)
        size = math.prod(sizes) * element.itemsize
        if element.hasobject or min(sizes, default=0) < 0 or size > sys.maxsize:
            raise ArgumentError(f"cannot allocate {sizes} x {element}")
        pointer = create("void", lib.gsync_alloc, self._pointer, max(size, 1))
        return view(pointer, element, sizes, owned(pointer, partial(lib.gsync_free, ffi.NULL)))

    def split(self, color: int | None, key: int = 0) -> "Group | None":
        """Collective. Ranks of one color form a group, ordered by key and then by rank; None joins none."""
        part = self._create("gsync_group", lib.gsync_group_split, -1 if color is None else color, key)
        return self._wrap(part) if part else None

    def duplicate(self, **config: "Unpack[Tuning]") -> "Group":
        """Collective. As MPI_Comm_dup: the same ranks, with an independent order of calls."""
        described = _config_struct(config, Tuning)
        return self._wrap(self._create("gsync_group", lib.gsync_group_duplicate, described.pointer))

    def set_timeout(self, timeout: float | None) -> None:
        """Local. Sets the longest wait without progress, in seconds. None restores the initial timeout."""
        self._call(lib.gsync_group_set_timeout, milliseconds(timeout) or 0)

    def abort(self, reason: str = "") -> None:
        """Fails the group on every rank, and makes waiting calls raise. Any thread may call it."""
        lib.gsync_group_abort(self._pointer, c_string(reason) if reason else ffi.NULL)

    def check(self) -> None:
        """Raises the error that the group has failed with, if it has."""
        self._call(lib.gsync_group_status)

    def stats(self) -> GroupStats:
        return self._read(GroupStats, "gsync_group_stats", lib.gsync_group_get_stats)

    def find_straggler(self) -> Straggler | None:
        """Collective. The rank that the others have lately been waiting for, if any. All ranks agree."""
        return find_straggler(self, lib.gsync_group_find_straggler)


class Nonblocking(Collectives[Request[None]]):
    """A group's non-blocking calls. The library's progress thread runs them in the order of issue."""

    def __init__(self, group: Group) -> None:
        self._group, self.rank, self.world_size = group, group.rank, group.world_size

    def _run(self, call: str, read: Buffer | None, written: Buffer | None, *arguments: Any) -> Request[None]:
        return self._start(call, read, written, arguments, lambda: None)

    def recv(self, array: Data, source: int | None = None, tag: int = 0) -> Request[int]:
        data, sender, arguments = _recv_arguments(array, source, tag)
        return self._start("recv", None, data, arguments, lambda: int(sender[0]))

    def recv_up_to(self, array: Data, source: int | None = None, tag: int = 0) -> Request[tuple[int, int]]:
        """Also takes a message that is shorter than the array. The result is its sender and its length."""
        (data, sender, arguments), count = _recv_arguments(array, source, tag), ffi.new("size_t *")
        return self._start(
            "recv_up_to", None, data, (*arguments, count), lambda: (sender[0], count[0] // data.element.lanes)
        )

    def _start(
        self,
        call: str,
        read: Buffer | None,
        written: Buffer | None,
        arguments: tuple[Any, ...],
        result: Callable[[], Result],
    ) -> Request[Result]:
        def finish(request: CData, _kept: object = read) -> Result:
            check(lib.gsync_request_wait(request))
            if written is not None:
                written.finish()
            return result()

        started = ffi.new("gsync_request **")
        caller = self._group._call if call in _POINT_TO_POINT else self._group._call_exclusive
        caller(_FUNCTIONS["i" + call], *arguments, started)
        return Request(started[0], lib.gsync_request_test, finish)
