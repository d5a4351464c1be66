"""Collectives on the memory of one device of each rank."""

import re
from typing import Any

from . import _dlpack
from ._arrays import Buffer
from ._collectives import Collectives
from ._errors import ArgumentError
from ._group import Group
from ._handle import Handle, create, owned
from ._native import ffi, lib
from ._structs import Struct


class Exchange(Handle, Collectives[None]):
    """Offers broadcast, allreduce, and the even allgather and reduce_scatter, on Buffers of the device.

    Each is ordered on `stream`, which starts as the device's default one.
    """

    def __init__(self, group: Group, device: str) -> None:
        named = re.fullmatch(r"(cuda|host)(?::(\d+))?", device)
        if not named:
            raise ArgumentError(f'device is {device!r}: expected "cuda", "cuda:N" or "host"')
        ordinal = int(named[2] or 0)
        config = Struct("gsync_device_config", backend=named[1], ordinal=ordinal)
        opened = owned(
            create("gsync_device", lib.gsync_device_create, config.pointer), lib.gsync_device_destroy
        )
        pointer = group._create("gsync_exchange", lib.gsync_exchange_create, [opened], 1, ffi.NULL)
        super().__init__(pointer, lib.gsync_exchange_destroy, device=opened)
        self.rank, self.world_size = group.rank, group.world_size
        self.device = (_dlpack.CUDA if named[1] == "cuda" else _dlpack.CPU, ordinal)
        self.stream = 0

    def _run(self, call: str, read: Buffer | None, written: Buffer | None, *arguments: Any) -> None:
        placed = [[(value, 0)] if isinstance(value, ffi.CData) else value for value in arguments]
        queues = [ffi.cast("gsync_queue *", self.stream)]
        self._call_exclusive(getattr(lib, "gsync_exchange_" + call), *placed, queues)

    def synchronize(self) -> None:
        self._call_exclusive(lib.gsync_exchange_synchronize)
