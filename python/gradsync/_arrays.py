"""Converts arrays in host memory to the contiguous buffers that the library's calls take."""

import math
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _elements
from ._calls import CData
from ._dlpack import Exported, is_host, is_row_major
from ._elements import Element
from ._errors import ArgumentError
from ._native import ffi


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Array: TypeAlias = NDArray[Any] | SupportsDLPack | bytes | bytearray | memoryview
Item = TypeVar("Item")


class _Memory:
    """Exposes raw memory to NumPy, and keeps its owner alive for as long as any array views it."""

    def __init__(self, owner: object, **interface: object) -> None:
        self._owner = owner
        self.__array_interface__ = {"version": 3, **interface}


def view(
    pointer: CData | int,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    owner: object,
    strides: Sequence[int] | None = None,
    writable: bool = True,
) -> NDArray[Any]:
    """An array on memory that `owner` keeps valid. Strides count elements."""
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = _Memory(
        owner,
        data=(int(ffi.cast("uintptr_t", pointer)), not writable),
        typestr=f"|V{dtype.itemsize}",
        shape=tuple(shape),
        strides=strides and tuple(stride * dtype.itemsize for stride in strides),
    )
    return np.asarray(memory).view(dtype)


def _open(array: Any) -> NDArray[Any] | Exported:
    if isinstance(array, np.ndarray):
        return array
    if isinstance(array, np.generic):
        return np.broadcast_to(array, ())  # which is read-only, as the scalar is
    try:
        return np.asarray(memoryview(array))
    except (TypeError, BufferError):
        if not hasattr(array, "__dlpack__"):
            raise ArgumentError(f"expected a NumPy or DLPack array, not {type(array).__name__}") from None
    exported = Exported(array)
    if not is_host(exported.device[0]):
        raise ArgumentError("this call takes arrays in host memory, but was given one on a device")
    return exported


def _as_numpy(array: NDArray[Any] | Exported) -> tuple[NDArray[Any], Element]:
    if isinstance(array, np.ndarray):
        return array, _elements.from_numpy(array.dtype)
    return view(
        array.address, array.element.storage, array.shape, array, array.strides, array.writable
    ), array.element


def on_host(array: Array) -> tuple[NDArray[Any], Element]:
    """The same memory as a NumPy array, and its real type."""
    return _as_numpy(_open(array))


def require_writable(writable: bool) -> None:
    if not writable:
        raise ArgumentError("the array that receives the result is read-only")


def require_list(arrays: Sequence[Item]) -> Sequence[Item]:
    """Refuses a single array, whose rows would otherwise pass for the list."""
    if not isinstance(arrays, list | tuple):
        raise ArgumentError(f"expected a list of arrays, not {type(arrays).__name__}")
    return arrays


class Buffer:
    """`count` contiguous elements of the library's type. `owner` keeps the memory valid."""

    __slots__ = ("count", "element", "owner", "pointer")

    def __init__(self, pointer: CData, size: int, element: Element, owner: object = None) -> None:
        self.pointer = pointer
        self.count = size * element.lanes
        self.element = element
        self.owner = owner

    def finish(self) -> None:
        """Called once the library has written the buffer."""

    def extent(self) -> tuple[int, int]:
        """The address of its first byte, and that after its last."""
        start = int(ffi.cast("uintptr_t", self.pointer))
        return start, start + self.offset(self.count)

    def offset(self, count: int) -> int:
        """The size in bytes of `count` elements of the library's type."""
        return count * self.element.storage.itemsize // self.element.lanes

    def copy(self) -> "Buffer":
        size = self.count // self.element.lanes
        copied = view(self.pointer, self.element.storage, [size], self).copy()
        return Buffer(ffi.from_buffer(copied), size, self.element)


class _Staged(Buffer):
    """A contiguous staging copy of a strided or unaligned array. `finish` copies it back."""

    __slots__ = ("_array", "_copy")

    def __init__(self, array: NDArray[Any], element: Element) -> None:
        self._array, self._copy = array, np.array(array, order="C")
        super().__init__(ffi.from_buffer(self._copy), array.size, element)

    def finish(self) -> None:
        self._array[...] = self._copy


def flat(array: Array | Buffer, written: bool = False) -> Buffer:
    """Returns the array as a Buffer, with no copy if it is contiguous and aligned."""
    if isinstance(array, Buffer):
        return array
    opened = _open(array)
    if isinstance(opened, Exported) and opened.writable and is_row_major(opened.shape, opened.strides):
        return Buffer(ffi.cast("void *", opened.address), math.prod(opened.shape), opened.element, opened)
    host, element = _as_numpy(opened)
    flags = host.flags
    if written:
        require_writable(flags.writeable)
    if flags.c_contiguous and flags.aligned:
        return Buffer(ffi.from_buffer(host), host.size, element)
    return _Staged(host, element)
