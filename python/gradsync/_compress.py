"""Top-k selection. Compressed syncs are a setting of the Reducer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import Array, Buffer, flat
from ._calls import check
from ._errors import ArgumentError
from ._native import ffi, lib
from ._tensors import Tensor


def selection(values: Array, k: int) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Allocates the outputs for `k` selected values and their indices."""
    return np.empty(k, Tensor(values).storage), np.empty(k, np.int32)


def _require_real(data: Buffer) -> Buffer:
    if data.element.lanes != 1:
        raise ArgumentError(f"top-k takes real floats, not {data.element.name}")
    return data


def topk(values: Array, k: int) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """The `k` values of largest magnitude and their row-major indices, ascending by index.

    Ties go to the lower index, and NaN counts as the largest. NumPy has no bfloat16 of its own, so values
    selected from a DLPack array of that type come back as their bits, in uint16.
    """
    data = _require_real(flat(values))
    if not 0 <= k <= data.count:
        raise ArgumentError(f"k is {k}, but there are {data.count} values")
    selected, indices = selection(values, k)
    check(
        lib.gsync_topk(
            data.pointer,
            data.count,
            data.element.dtype,
            k,
            ffi.from_buffer(selected),
            ffi.from_buffer("int32_t[]", indices),
        )
    )
    return selected, indices


def topk_expand(values: Array, indices: Array, out: Array) -> None:
    """The inverse: makes `out` zero but for the values at their indices, which are int32 and ascend."""
    selected, positions, dense = _require_real(flat(values)), flat(indices), flat(out, True)
    if positions.element.name != "int32" or positions.count != selected.count:
        raise ArgumentError(f"indices must hold {selected.count} x int32")
    if dense.element is not selected.element:
        raise ArgumentError(f"out holds {dense.element.name}, but the values are {selected.element.name}")
    check(
        lib.gsync_topk_expand(
            selected.pointer,
            ffi.cast("int32_t *", positions.pointer),
            positions.count,
            dense.element.dtype,
            dense.count,
            dense.pointer,
        )
    )
    dense.finish()
