"""Keeps gradients in step across processes, hosts and GPUs. For PyTorch, import gradsync.torch."""

from ._calls import text as _text
from ._native import lib as _lib
from ._store import Store
from ._tensors import Absent
from .compress import topk, topk_expand
from .coordinator import Assignment, Coordinator, DeviceResult, Execution, MemoryStats
from .device import DeviceInfo, devices
from .errors import (
    AbortedError,
    ArgumentError,
    CorruptError,
    DeniedError,
    DeviceError,
    Error,
    MismatchError,
    OperatingSystemError,
    OutOfMemoryError,
    PeerError,
    StateError,
    TimedOutError,
    UnsupportedError,
)
from .group import Group, GroupStats
from .operation import DeviceArray, Kernel, Reduced, Replicated, Split
from .optimizer import Optimizer, SyncResult
from .reducer import Gathered, Reducer, ReducerStats
from .request import Request

__version__ = _text(_lib.gsync_version())

__all__ = [
    "AbortedError",
    "Absent",
    "ArgumentError",
    "Assignment",
    "Coordinator",
    "CorruptError",
    "DeniedError",
    "DeviceArray",
    "DeviceError",
    "DeviceInfo",
    "DeviceResult",
    "Error",
    "Execution",
    "Gathered",
    "Group",
    "GroupStats",
    "Kernel",
    "MemoryStats",
    "MismatchError",
    "OperatingSystemError",
    "Optimizer",
    "OutOfMemoryError",
    "PeerError",
    "Reduced",
    "Reducer",
    "ReducerStats",
    "Replicated",
    "Request",
    "Split",
    "StateError",
    "Store",
    "SyncResult",
    "TimedOutError",
    "UnsupportedError",
    "devices",
    "topk",
    "topk_expand",
]
