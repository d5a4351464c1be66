"""Rendezvous through a key-value store written in Python."""

from typing import Protocol

from ._calls import CData, callback, text
from ._native import ffi, lib
from ._structs import Struct


class Store(Protocol):
    """A mapping that all ranks can reach. `get` does not wait, and each key is set once."""

    def __setitem__(self, key: str, value: bytes, /) -> None: ...

    def get(self, key: str, /) -> bytes | None: ...


def store_set(context: CData, key: CData, value: CData, size: int) -> int:
    ffi.from_handle(context)[text(key)] = bytes(ffi.buffer(value, size))
    return 0


def store_get(context: CData, key: CData, value: CData, capacity: int, size: CData) -> int:
    found = ffi.from_handle(context).get(text(key)) or b""
    ffi.memmove(value, found, min(len(found), capacity))
    size[0] = len(found)
    return 0


callback(store_set, on_error=lib.GSYNC_ERR_SYSTEM)
callback(store_get, on_error=lib.GSYNC_ERR_SYSTEM)


def describe_store(store: Store) -> Struct:
    return Struct("gsync_store", context=ffi.new_handle(store), set=lib.store_set, get=lib.store_get)
