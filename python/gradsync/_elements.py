"""Element types, as NumPy, DLPack and the C library name them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import ArgumentError
from ._native import lib
from ._structs import Enum

_INT, _UINT, _FLOAT, _OPAQUE, _BFLOAT, _COMPLEX, _BOOL = range(7)  # DLPack's type codes

_OPS = Enum("gsync_op")


@dataclass(frozen=True, slots=True, eq=False)
class Element:
    name: str
    dtype: int  # the gsync_dtype
    lanes: int  # how many values of that dtype make one element: 2 for a complex number
    dlpack: tuple[int, int]  # code and bits
    storage: np.dtype[Any]  # NumPy's type, or an integer of the same size where it has none
    ops: dict[str, int]  # the gsync_op for each name: "sum" of bools is GSYNC_MAX

    def op(self, name: str) -> int:
        op = self.ops.get(name)
        if op is None:
            op = self.ops.get(_OPS.name(_OPS.value(name)))
        if op is None:
            raise ArgumentError(f"{name} is not defined for {self.name}")
        return op


def _ops(kind: int) -> dict[str, int]:
    if kind == _COMPLEX:
        return {name: _OPS.values[name] for name in ("sum", "avg")}
    if kind == _BOOL:
        logical = _OPS.values | {"sum": lib.GSYNC_MAX, "prod": lib.GSYNC_MIN}
        return {name: op for name, op in logical.items() if name != "avg"}
    return {} if kind == _OPAQUE else _OPS.values


def _element(name: str, dtype: int, kind: int, storage: str | None = None) -> Element:
    stored = np.dtype(storage or name)
    return Element(name, dtype, 2 if kind == _COMPLEX else 1, (kind, 8 * stored.itemsize), stored, _ops(kind))


_ALL = [
    *(_element(f"int{bits}", getattr(lib, f"GSYNC_I{bits}"), _INT) for bits in (8, 16, 32, 64)),
    *(_element(f"uint{bits}", getattr(lib, f"GSYNC_U{bits}"), _UINT) for bits in (8, 16, 32, 64)),
    *(_element(f"float{bits}", getattr(lib, f"GSYNC_F{bits}"), _FLOAT) for bits in (16, 32, 64)),
    _element("bfloat16", lib.GSYNC_BF16, _BFLOAT, "uint16"),
    _element("bool", lib.GSYNC_U8, _BOOL),
    _element("complex32", lib.GSYNC_F16, _COMPLEX, "uint32"),
    _element("complex64", lib.GSYNC_F32, _COMPLEX),
    _element("complex128", lib.GSYNC_F64, _COMPLEX),
]
BY_NAME = {element.name: element for element in _ALL}
_BY_DLPACK = {element.dlpack: element for element in _ALL}
_BY_NUMPY = {element.storage: element for element in _ALL if element.storage.name == element.name}

# A byte of a type that can be moved but not combined, such as an 8-bit float.
OPAQUE_BYTE = _element("this type", lib.GSYNC_U8, _OPAQUE, "uint8")


def from_numpy(dtype: np.dtype[Any]) -> Element:
    element = _BY_NUMPY.get(dtype)
    if element is not None:
        return element
    if dtype.name == "bfloat16":  # from the ml_dtypes package
        return BY_NAME["bfloat16"]
    raise ArgumentError(f"arrays of {dtype!r} are not supported")


def from_dlpack(code: int, bits: int, lanes: int) -> Element:
    if lanes != 1 or (code, bits) not in _BY_DLPACK:
        raise ArgumentError(f"DLPack type {code} with {lanes} x {bits} bits is not supported")
    return _BY_DLPACK[code, bits]


def from_library(dtype: int) -> Element:
    return next(element for element in _ALL if element.dtype == dtype)


def scalar(value: float, element: Element) -> NDArray[Any]:
    if element.name != "bfloat16":
        return np.array(value, element.storage)
    bits = int(np.float32(value).view(np.uint32))
    return np.array((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)  # to nearest, ties to even
