"""Importing this makes "gradsync" a backend of torch.distributed."""

from . import _backend, _callbacks, _hook, _operations, _work, _work_queue
from ._backend import register as _register
from ._backend import zeros
from ._dynamo import skip_tracing as _skip_tracing
from ._hook import CompressionState, compression_hook

__all__ = ["CompressionState", "compression_hook", "zeros"]

_skip_tracing(_backend, _callbacks, _hook, _work_queue, _operations, _work)
_register()
