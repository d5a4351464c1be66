"""Importing this makes "gradsync" a backend of torch.distributed."""

from . import _backend, _callbacks, _hook, _lane, _operations, _work
from ._backend import register as _register
from ._backend import zeros
from ._hook import CompressionState, compression_hook
from ._uncompiled import leave_uncompiled as _leave_uncompiled

__all__ = ["CompressionState", "compression_hook", "zeros"]

_leave_uncompiled(_backend, _callbacks, _hook, _lane, _operations, _work)
_register()
