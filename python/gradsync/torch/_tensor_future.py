"""Makes futures that PyTorch's C++ code sees as holding a list of tensors.

A future that Python completes holds an opaque Python object. DDP converts that, but its built-in FP16 hook
asserts on it. Only TorchScript can make a future of another type.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from ._private import warn_of_loss

_SOURCE = """
def after(future: Future[Any], tensors: List[Tensor]) -> List[Tensor]:
    wait(future)
    return tensors

def start(future: Future[Any], tensors: List[Tensor]) -> Future[List[Tensor]]:
    return fork(after, future, tensors)
"""


@functools.cache
def _compiled() -> Any:
    try:
        unit: Any = torch._C.CompilationUnit()
        unit.define(_SOURCE, {"fork": torch.jit._fork, "wait": torch.jit._wait}.get)
    except (AttributeError, TypeError, RuntimeError) as error:
        warn_of_loss("serve DDP's built-in FP16 hook", error)
        return None
    return unit


def tensor_future(future: Future[Any], tensors: list[Tensor]) -> Future[Any]:
    """Returns a future of these tensors, which completes or fails with the given one."""
    unit = _compiled()
    if unit is None:
        return future
    typed: Future[Any] = unit.start(future, tensors)
    if future.done():
        # Callbacks then run at once on this thread, and so on its CUDA stream.
        with contextlib.suppress(RuntimeError):
            typed.wait()
    return typed
