"""The saved state of reducers and optimizers."""

from collections.abc import Callable, Iterable

from ._handle import Handle
from ._native import ffi


def save(owner: Handle, function: Callable[..., int]) -> bytes:
    size = ffi.new("size_t *")
    owner._call(function, ffi.NULL, 0, size)
    record = ffi.new("char[]", size[0])
    owner._call(function, record, len(record), size)
    return bytes(ffi.buffer(record, size[0]))


def load(owner: Handle, function: Callable[..., int], records: bytes | Iterable[bytes]) -> None:
    state = bytes(records) if isinstance(records, bytes | bytearray | memoryview) else b"".join(records)
    owner._call(function, state, len(state))
