"""Turns the C library's statuses into exceptions, and propagates exceptions from Python callbacks."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from . import _errors
from ._exit import at_exit
from ._native import ffi, lib

CData = Any

_ERRORS: dict[int, type[_errors.Error]] = {
    lib.GSYNC_ERR_ARGUMENT: _errors.ArgumentError,
    lib.GSYNC_ERR_MEMORY: _errors.OutOfMemoryError,
    lib.GSYNC_ERR_SYSTEM: _errors.OperatingSystemError,
    lib.GSYNC_ERR_MISMATCH: _errors.MismatchError,
    lib.GSYNC_ERR_TIMEOUT: _errors.TimedOutError,
    lib.GSYNC_ERR_PEER: _errors.PeerError,
    lib.GSYNC_ERR_ABORTED: _errors.AbortedError,
    lib.GSYNC_ERR_CORRUPT: _errors.CorruptError,
    lib.GSYNC_ERR_UNSUPPORTED: _errors.UnsupportedError,
    lib.GSYNC_ERR_DEVICE: _errors.DeviceError,
    lib.GSYNC_ERR_DENIED: _errors.DeniedError,
    lib.GSYNC_ERR_STATE: _errors.StateError,
}

# What a callback raised on this thread, until the library's call returns.
_raised = threading.local()


def text(characters: CData) -> str:
    return str(ffi.string(characters), errors="replace")


def fail(status: int) -> NoReturn:
    if vars(_raised):
        raise vars(_raised).pop("exception")
    rank = lib.gsync_last_error_rank()
    raise _ERRORS.get(status, _errors.Error)(text(lib.gsync_last_error()), rank if rank >= 0 else None)


def check(status: int) -> None:
    if status:
        fail(status)


def callback(function: Callable[..., object], on_error: int) -> None:
    """Defines the C callback of this name. If it raises, C gets `on_error`, and `fail` re-raises."""

    def keep(_type: object, exception: BaseException, _traceback: object) -> None:
        _raised.exception = exception

    ffi.def_extern(name=function.__name__, error=on_error, onerror=keep)(function)


def check_signals(_context: CData) -> bool:
    ctypes.pythonapi.PyErr_CheckSignals()
    return False


def install_signal_check() -> None:
    """Lets signal handlers run while the main thread waits. One that raises ends the wait."""
    if threading.current_thread() is threading.main_thread():
        lib.gsync_set_interrupt_check(lib.check_signals, ffi.NULL)


callback(check_signals, on_error=True)
install_signal_check()
at_exit(lambda: lib.gsync_set_interrupt_check(ffi.NULL, ffi.NULL))
