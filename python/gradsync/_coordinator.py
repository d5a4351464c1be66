"""Splits an operation among the devices of this process, and runs it on all at once."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from ._arrays import Array, on_host
from ._calls import CData, check
from ._device import DeviceInfo
from ._errors import ArgumentError
from ._group import Group
from ._handle import Handle, create
from ._native import ffi, lib
from ._operation import Argument, Arguments, DeviceArray, Kernel
from ._request import Request
from ._structs import Struct, c_string, read


@dataclass(frozen=True)
class Assignment:
    """A device's share: `count` elements from `first`, which may be none."""

    first: int
    count: int
    grid_size: int = 0
    block_size: int = 0
    shared_bytes: int = 0


@dataclass(frozen=True)
class DeviceResult:
    first: int
    count: int
    tiles: int
    seconds: float
    kernel_seconds: float
    communication_seconds: float


@dataclass(frozen=True)
class OperationResult:
    seconds: float
    communication_seconds: float
    devices: list[DeviceResult]


@dataclass(frozen=True)
class MemoryStats:
    total: int
    allocated: int
    free: int
    free_from_driver: bool
    memories: int


class Coordinator(Handle):
    """`devices` is "all", or a list such as "cuda:0*2,opencl,host". One thread at a time may use it.

    A policy is "round-robin", "compute", "memory" or "measured".
    """

    def __init__(
        self,
        devices: str = "all",
        *,
        policy: str | None = None,
        memory_limit: int | None = None,
        tile_bytes: int | None = None,
    ) -> None:
        config = Struct(
            "gsync_coordinator_config", policy=policy, memory_limit=memory_limit, tile_bytes=tile_bytes
        )
        super().__init__(
            create("gsync_coordinator", lib.gsync_coordinator_create, config.pointer),
            lib.gsync_coordinator_destroy,
        )
        self._call_exclusive(lib.gsync_coordinator_initialize, c_string(devices))
        self._device_count: int = lib.gsync_coordinator_device_count(self._pointer)

    @property
    def devices(self) -> list[DeviceInfo]:
        info, found = Struct("gsync_device_info"), []
        for index in range(self._device_count):
            check(lib.gsync_device_get_info(lib.gsync_coordinator_device(self._pointer, index), info.pointer))
            found.append(read(DeviceInfo, info.pointer))
        return found

    def assign(
        self,
        count: int,
        operation: str | Kernel = "kernel",
        *,
        memory_bytes: int = 0,
        policy: str | None = None,
    ) -> list[Assignment]:
        """Returns one share for each device. The shares are consecutive, and cover all `count` elements."""
        if isinstance(operation, Kernel):
            workload_fields = {
                "name": operation.name,
                "complexity": operation.complexity,
                "shared_per_thread": operation.shared_per_thread,
            }
        else:
            workload_fields = {"kind": operation}
        workload = Struct(
            "gsync_workload", count=count, memory_bytes=memory_bytes, policy=policy, **workload_fields
        )
        shares = ffi.new("gsync_assignment[]", self._device_count)
        self._call_exclusive(lib.gsync_coordinator_assign, workload.pointer, shares)
        return [read(Assignment, share) for share in shares]

    def array(self, initial: Array, split: Sequence[Assignment] | None = None) -> DeviceArray:
        """Copies an array to the devices: to each the rows that `split` assigns it, or else all."""
        array = DeviceArray(self, *on_host(initial), self._shares(split) or ffi.NULL)
        array.write(initial)
        return array

    def execute(
        self,
        operation: str | Kernel,
        *arguments: Argument,
        count: int | None = None,
        policy: str | None = None,
        assignments: Sequence[Assignment] | None = None,
        everywhere: bool = False,
    ) -> OperationResult:
        """Runs a Kernel, or one of these, over `count` rows, which are by default the split arguments':

            "add", "subtract", "multiply", "divide"    out, a, b
            "scale"     out, a, alpha                  "axpy"    out, a, b, alpha
            "relu"      out, a                         "matmul"  out, a, b
            "reduce"    out or Reduced(out, op), a     "dot"     out, a, b

        Host arrays stream through the devices in tiles, so they may be larger than their memory.
        """
        return self.start(
            operation, *arguments, count=count, policy=policy, assignments=assignments, everywhere=everywhere
        ).wait()

    def start(
        self,
        operation: str | Kernel,
        *arguments: Argument,
        count: int | None = None,
        policy: str | None = None,
        assignments: Sequence[Assignment] | None = None,
        everywhere: bool = False,
    ) -> Request[OperationResult]:
        """The non-blocking form of `execute`. Operations run in the order of the calls."""
        passed = Arguments(operation, arguments, count)
        kernel_fields = {}
        if isinstance(operation, Kernel):
            kernel_fields = {
                "source": operation.source,
                "kernel": operation.name,
                "complexity": operation.complexity,
                "shared_per_thread": operation.shared_per_thread,
            }
        described = Struct(
            "gsync_operation",
            kind=passed.kind,
            count=passed.count,
            argument_count=len(arguments),
            arguments=passed.structs,
            policy=policy,
            assignments=self._shares(assignments),
            everywhere=everywhere,
            **kernel_fields,
        )

        def finish(task: CData, _coordinator: CData = self._pointer) -> OperationResult:
            filled = Struct("gsync_operation_result")
            result = filled.pointer
            check(lib.gsync_task_wait(task, result))
            passed.finish()
            devices = [read(DeviceResult, device) for device in result.devices[0 : result.device_count]]
            return read(OperationResult, result, devices=devices)

        return Request(
            self._create("gsync_task", lib.gsync_coordinator_start, described.pointer),
            lib.gsync_task_test,
            finish,
        )

    def _shares(self, assignments: Sequence[Assignment] | None) -> CData:
        if assignments is None:
            return None
        if len(assignments) != self._device_count:
            raise ArgumentError(f"expected {self._device_count} assignments, one for each device")
        return ffi.new("gsync_assignment[]", [astuple(share) for share in assignments])

    def synchronize(self) -> None:
        self._call_exclusive(lib.gsync_coordinator_synchronize)

    def memory_stats(self, group: Group | None = None) -> MemoryStats:
        """The sum over the devices, and with a group collectively over its ranks. Each memory counts once."""
        ranks = ffi.NULL if group is None else group._pointer
        return self._read(MemoryStats, "gsync_memory_stats", lib.gsync_coordinator_get_memory_stats, ranks)
