"""What a Coordinator runs: built-in operations or kernels, and the roles of their arguments."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._arrays import Array, Buffer, flat, on_host
from ._elements import BY_NAME, Element, scalar
from ._errors import ArgumentError
from ._handle import Handle
from ._native import ffi, lib
from ._structs import Enum

_KINDS = Enum("gsync_operation_kind")
_OPS = Enum("gsync_op")


@dataclass(frozen=True)
class Kernel:
    """A kernel of your own, in the dialect of docs/devices.md. Each source is compiled once."""

    source: str
    name: str
    _: KW_ONLY
    complexity: float = 1.0  # arithmetic operations for each element
    shared_per_thread: int = 0


class DeviceArray(Handle):
    """Rows that stay on a coordinator's devices. Made by Coordinator.array."""

    def __init__(self, coordinator: Handle, like: NDArray[Any], element: Element, split: Any) -> None:
        if element.lanes != 1 or like.ndim == 0:
            raise ArgumentError("an array on devices holds rows of real numbers")
        self.shape: tuple[int, ...] = like.shape
        self.dtype: np.dtype[Any] = like.dtype
        self._element = element
        sizes = (like.shape[0], math.prod(like.shape[1:]))
        pointer = coordinator._create("gsync_array", lib.gsync_array_create, element.dtype, *sizes, split)
        super().__init__(pointer, lib.gsync_array_destroy, coordinator=coordinator._pointer)
        self._busy = coordinator._busy

    def write(self, array: Array) -> None:
        data = flat(array)
        if data.element is not self._element or data.count != math.prod(self.shape):
            raise ArgumentError(f"expected {math.prod(self.shape)} x {self._element.name}")
        self._call_exclusive(lib.gsync_array_write, data.pointer)

    def read(self) -> NDArray[Any]:
        array = np.empty(self.shape, self.dtype)
        self._call_exclusive(lib.gsync_array_read, ffi.from_buffer(array))
        return array


@dataclass(frozen=True)
class Split:
    """Each device gets its rows. A kernel's plain array arguments are split."""

    data: Array | DeviceArray
    _: KW_ONLY
    write_only: bool = False  # the kernel does not read it, so it is not sent
    first_row: int = 0  # of a replicated DeviceArray


@dataclass(frozen=True)
class Replicated:
    """Each device gets all of it."""

    data: Array | DeviceArray


@dataclass(frozen=True)
class Reduced:
    """Each device adds to a copy of its own, and the copies are combined."""

    data: Array | DeviceArray
    op: str = "sum"


Role: TypeAlias = Split | Replicated | Reduced
Argument: TypeAlias = Array | DeviceArray | Role | np.generic | float

# The arguments of built-in operations that are not split, by place.
_ROLES: dict[int, dict[int, type[Replicated | Reduced]]] = {
    lib.GSYNC_OPERATION_REDUCE: {0: Reduced},
    lib.GSYNC_OPERATION_DOT: {0: Reduced},
    lib.GSYNC_OPERATION_MATMUL: {2: Replicated},
}


class Arguments:
    """An operation's gsync_argument structs, and all that they point to."""

    def __init__(self, operation: str | Kernel, arguments: Sequence[Argument], count: int | None) -> None:
        self.kind = "kernel" if isinstance(operation, Kernel) else operation
        self._code = _KINDS.value(self.kind)
        self._is_user_kernel = self._code == lib.GSYNC_OPERATION_KERNEL
        self._keep_alive: list[object] = []
        self._written: list[Buffer] = []
        self._rows: list[int] = []
        self._element = BY_NAME["float32"]  # of the last array, which a built-in operation's scalar takes
        # Element by element, an array's shape means nothing, unless a DeviceArray has fixed the rows.
        self._flatten = self._code not in (
            lib.GSYNC_OPERATION_KERNEL,
            lib.GSYNC_OPERATION_MATMUL,
        ) and not any(
            isinstance(argument.data if isinstance(argument, Role) else argument, DeviceArray)
            for argument in arguments
        )
        fields = [self._describe(position, argument) for position, argument in enumerate(arguments)]
        self.structs = ffi.new("gsync_argument[]", fields)
        self.count = self._range(count)

    def finish(self) -> None:
        for buffer in self._written:
            buffer.finish()

    def _range(self, count: int | None) -> int:
        if count is None:
            if len(set(self._rows)) != 1:
                raise ArgumentError(f"the split arguments have {self._rows or 'no'} rows: pass count")
            return self._rows[0]
        if any(rows < count for rows in self._rows):
            raise ArgumentError(f"count is {count}, but a split argument has only {min(self._rows)} rows")
        return count

    def _describe(self, position: int, argument: Argument) -> dict[str, Any]:
        if isinstance(argument, np.generic | int | float):
            return self._scalar(argument)
        role = (
            argument
            if isinstance(argument, Role)
            else _ROLES.get(self._code, {}).get(position, Split)(argument)
        )
        fields, shape = self._data(role.data, position == 0 and not self._is_user_kernel)
        if isinstance(role, Replicated):
            return fields | {"kind": lib.GSYNC_ARGUMENT_REPLICATED}
        if isinstance(role, Reduced):
            return fields | {"kind": lib.GSYNC_ARGUMENT_REDUCED, "op": _OPS.value(role.op)}
        rows, *row = (math.prod(shape),) if self._flatten or not shape else shape
        self._rows.append(rows - role.first_row)
        if rows and not math.prod(row):
            raise ArgumentError(f"the rows of argument {position} are empty")
        width = {"count": math.prod(row)} if "data" in fields else {}
        return (
            fields
            | width
            | {"kind": lib.GSYNC_ARGUMENT_SPLIT, "write_only": role.write_only, "first_row": role.first_row}
        )

    def _scalar(self, value: np.generic | float) -> dict[str, Any]:
        if self._is_user_kernel and not isinstance(value, np.generic):
            raise ArgumentError(f"give the scalar {value} the kernel's type, as in numpy.float32({value})")
        buffer = flat(np.array(value) if self._is_user_kernel else scalar(float(value), self._element))
        self._keep_alive.append(buffer)
        element = buffer.element if self._is_user_kernel else self._element
        return {"kind": lib.GSYNC_ARGUMENT_SCALAR, "data": buffer.pointer, "dtype": element.dtype}

    def _data(self, data: Array | DeviceArray, written: bool) -> tuple[dict[str, Any], tuple[int, ...]]:
        if isinstance(data, DeviceArray):
            self._element = data._element
            self._keep_alive.append(data._pointer)
            return {"array": data._pointer}, data.shape
        host, element = on_host(data)
        self._element = element
        if element.lanes != 1:
            raise ArgumentError(f"kernels take real numbers, not {element.name}")
        # Only the compiler knows which arguments a kernel writes, so a read-only one is passed as a copy.
        buffer = flat(host.copy() if self._is_user_kernel and not host.flags.writeable else host, written)
        self._keep_alive.append(buffer)
        if written or (self._is_user_kernel and host.flags.writeable):
            self._written.append(buffer)
        return {"data": buffer.pointer, "dtype": element.dtype, "count": buffer.count}, host.shape
