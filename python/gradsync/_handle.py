"""The lifetime of the C library's objects."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ._calls import CData, check, fail
from ._errors import StateError
from ._exit import at_exit, watch_forked_process
from ._native import ffi
from ._structs import Struct, read

Self = TypeVar("Self", bound="Handle")
Record = TypeVar("Record")

# What each C object depends on. A global keeps these from the cycle collector, which would destroy an
# object and its dependencies in arbitrary order.
_dependencies: dict[object, object] = {}
_handles: "weakref.WeakValueDictionary[int, Handle]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_exiting = False


def create(c_type: str, function: Callable[..., int], *arguments: Any) -> CData:
    """Calls a function whose last argument receives a pointer, and returns that."""
    created = ffi.new(c_type + " **")
    check(function(*arguments, created))
    return created[0]


def owned(
    pointer: CData, destroy: Callable[[CData], None], keep_alive: dict[str, object] | None = None
) -> CData:
    """Returns a pointer that is destroyed with its last reference. `keep_alive` lives until then."""
    key = object()
    _dependencies[key] = keep_alive

    def destroy_then_release(pointer: CData) -> None:
        if not _exiting:
            destroy(pointer)
            del _dependencies[key]

    return ffi.gc(pointer, destroy_then_release)


@at_exit
def _close_all() -> None:
    """Closes the handles newest first, and thus in the same order on all ranks.

    NCCL waits for the other ranks to destroy the same communicator. Objects that survive this would be
    collected in arbitrary order, so they are never destroyed.
    """
    global _exiting
    for handle in reversed(list(_handles.values())):
        handle.close()
    _exiting = True


os.register_at_fork(after_in_child=_handles.clear)  # they are the parent's to close


class Handle:
    """Owns one object of the library.

    A call in progress holds a reference to its pointer, and so does whatever was made from the object,
    so no order of closing can leave a pointer dangling.
    """

    def __init__(self, pointer: CData, destroy: Callable[[CData], None], **keep_alive: object) -> None:
        self._keep_alive = keep_alive
        self._owned: CData = owned(pointer, destroy, keep_alive)
        _handles[next(_numbers)] = self
        self._busy = threading.Lock()
        watch_forked_process()

    def close(self) -> None:
        """Frees the object, once no call and nothing made from it is using it. Later calls raise."""
        self._owned, self._keep_alive = None, {}

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError(f"a {type(self).__name__} belongs to one process, and cannot be copied or pickled")

    @property
    def _pointer(self) -> CData:
        if self._owned is None:
            raise StateError(f"this {type(self).__name__} is closed")
        return self._owned

    def _call(self, function: Callable[..., int], *arguments: Any) -> None:
        check(function(self._pointer, *arguments))

    def _call_exclusive(self, function: Callable[..., int], *arguments: Any) -> None:
        """Makes a call that is not thread-safe. Raises if another such call is in progress."""
        if not self._busy.acquire(False):
            raise StateError(f"another call on this {type(self).__name__} is still in progress")
        try:
            status = function(self._pointer, *arguments)
        finally:
            self._busy.release()
        if status:
            fail(status)

    def _create(self, c_type: str, function: Callable[..., int], *arguments: Any) -> CData:
        """As `create`, for a function that takes this object first."""
        created = ffi.new(c_type + " **")
        self._call_exclusive(function, *arguments, created)
        return created[0]

    def _read(
        self, record: type[Record], c_type: str, function: Callable[..., int], *arguments: Any
    ) -> Record:
        """Calls a function that fills in a struct, and returns it as a dataclass."""
        struct = Struct(c_type)
        self._call(function, *arguments, struct.pointer)
        return read(record, struct.pointer)
