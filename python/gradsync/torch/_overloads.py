"""Accepts the short forms of a Backend's methods, such as backend.broadcast(tensor, root).

PyTorch's C++ code always passes lists of tensors and an options object. A program that holds the Backend
itself reaches our methods directly, and they hide the overloads that PyTorch's binding has for it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch._C import _distributed_c10d as c10d

Method = TypeVar("Method", bound=Callable[..., Any])

_OPTIONS = frozenset(
    getattr(c10d, kind + "Options")
    for kind in (
        *("Allreduce", "Broadcast", "Reduce", "Allgather", "Gather", "Scatter", "ReduceScatter", "Barrier"),
    )
)


def overloaded(method: Method) -> Method:
    """Hands any other form to PyTorch's binding, which converts it and calls the method again."""

    @functools.wraps(method)
    def dispatch(self: Any, *arguments: Any, **named: Any) -> Any:
        if (arguments and type(arguments[-1]) in _OPTIONS) or not isinstance(self, c10d.Backend):
            return method(self, *arguments, **named)
        return getattr(c10d.Backend, method.__name__)(self, *arguments, **named)

    return cast(Method, dispatch)
