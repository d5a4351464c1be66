"""Lets a negative or conjugate view, such as z.conj().imag, receive a result.

PyTorch's dispatcher passes a backend a copy of such a view, and never copies it back, so on Gloo the result
is lost. The kernels here are reached only by calls that have such a view. They pass it on unchanged to our
backend, which stages it itself, and pass other backends a copy as before.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_KEYS = ("Negative", "Conjugate")
_OPERATORS = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "gather_", "scatter_"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_", "recv_", "recv_any_source_"),
)


def _leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, list | tuple):
        for item in argument:
            yield from _leaves(item)
    else:
        yield argument


def _resolved(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_resolved(item) for item in argument]
    return argument.resolve_neg().resolve_conj() if isinstance(argument, Tensor) else argument


def _is_ours(arguments: tuple[Any, ...]) -> bool:
    tensor = next(leaf for leaf in _leaves(arguments) if isinstance(leaf, Tensor))
    boxed = next(leaf for leaf in arguments if isinstance(leaf, torch.ScriptObject))
    backend = dist.ProcessGroup.unbox(boxed)._get_backend(tensor.device)
    return hasattr(getattr(backend, "wrapped_pg", backend), "_collectives")


def _kernel(operator: Any, keys: Any, *arguments: Any, **named: Any) -> Any:
    if not _is_ours(arguments):
        return operator(*map(_resolved, arguments), **named)
    for key in _KEYS:
        keys = keys.remove(getattr(torch.DispatchKey, key))
    return operator.redispatch(keys, *arguments, **named)


def register() -> object:
    """Registers the kernels, which stay for as long as the object that is returned."""
    library = torch.library.Library("c10d", "IMPL")
    for name in _OPERATORS:
        operator = getattr(torch.ops.c10d, name).default
        for key in _KEYS:
            library.impl(operator, partial(_kernel, operator), key, with_keyset=True)
    return library
