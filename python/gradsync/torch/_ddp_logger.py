"""Keeps DDP's logger from mistaking our backend for Gloo's C++ class.

If a group's default backend has the type GLOO, the logger casts it to ProcessGroupGloo without a check, and
crashes. Ours has that type when it replaces Gloo, and in every group that shrink_group returns. While such
a backend lives, DDP therefore sets itself up on a group whose default type is hidden.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

_TYPES = dist.ProcessGroup.BackendType
_SET_UP = "_ddp_init_helper"

_backends: weakref.WeakSet[object] = weakref.WeakSet()


def _is_mistaken_for_gloo(group: dist.ProcessGroup) -> bool:
    if dist.ProcessGroup.name(group) != "gloo":
        return False
    backends = (group._get_backend(device) for device in group._device_types)
    return any(getattr(backend, "wrapped_pg", backend) in _backends for backend in backends)


def _hiding_the_type(set_up: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(set_up)
    def wrapper(model: DistributedDataParallel, *arguments: Any, **keywords: Any) -> Any:
        group = model.process_group
        if not isinstance(group, dist.ProcessGroup) or not _is_mistaken_for_gloo(group):
            return set_up(model, *arguments, **keywords)
        group._set_default_backend(_TYPES.UNDEFINED)
        try:
            return set_up(model, *arguments, **keywords)
        finally:
            group._set_default_backend(_TYPES.GLOO)

    vars(wrapper)["hides_the_type"] = wrapper
    return wrapper


def _is_wrapped() -> bool:
    return hasattr(getattr(DistributedDataParallel, _SET_UP), "hides_the_type")


def _unwrap_if_unused() -> None:
    """Leaves the wrapper in place if other code has since wrapped it in turn."""
    current = getattr(DistributedDataParallel, _SET_UP)
    if not list(_backends) and getattr(current, "hides_the_type", None) is current:
        setattr(DistributedDataParallel, _SET_UP, vars(current)["__wrapped__"])


def protect(backend: object) -> None:
    if not hasattr(DistributedDataParallel, _SET_UP):
        warnings.warn(f"PyTorch's DDP has no {_SET_UP}, so its logger may crash on this group", stacklevel=2)
        return
    _backends.add(backend)
    if not _is_wrapped():
        setattr(DistributedDataParallel, _SET_UP, _hiding_the_type(getattr(DistributedDataParallel, _SET_UP)))
    weakref.finalize(backend, _unwrap_if_unused).atexit = False
