"""All that the backend changes in PyTorch, which lasts only while one of its process groups lives."""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from _gradsync_startup import setting_flag

from . import _callbacks, _negative_views, _profiler
from ._private import private, warn_of_loss

_ORDERING = "order the collectives that futures' callbacks start"


class _Patch:
    """Wraps whatever the attribute holds now, which may be another library's wrapper."""

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any, Callable[[], bool]], Any]) -> None:
        self._owner, self._name, self._original, self._active = owner, name, vars(owner)[name], True
        self._wrapper = wrap(getattr(owner, name), lambda: self._active)
        setattr(owner, name, self._wrapper)

    def undo(self) -> None:
        """If another library has wrapped ours in turn, ours stays beneath it and passes all calls on."""
        self._active = False
        if vars(self._owner).get(self._name) is self._wrapper:
            setattr(self._owner, self._name, self._original)


# It is re-entrant because the garbage collector may close a group at any point.
_lock = threading.RLock()
_users: set[object] = set()
_patches: list[_Patch] = []
_kernels: list[object] = []


def _wrap_futures() -> None:
    methods = ("then", "add_done_callback", "wait")
    if not all(private(f"_C.Future.{name}", _ORDERING) for name in methods):
        return
    future = torch._C.Future
    _patches.append(_Patch(future, "then", _callbacks.wrap_attach))
    _patches.append(_Patch(future, "add_done_callback", _callbacks.wrap_attach))
    _patches.append(_Patch(future, "wait", _callbacks.wrap_wait))
    _patches.append(_Patch(dist.Work, "get_future", _callbacks.wrap_get_future))
    if private("_C._collect_all", _ORDERING):
        _patches.append(_Patch(torch._C, "_collect_all", _callbacks.wrap_collect_all))


def _wrap_profiler() -> None:
    if private("autograd.profiler._disable_profiler", "record how long asynchronous calls take"):
        _patches.append(_Patch(torch.autograd.profiler, "_disable_profiler", _profiler.wrap_stop))


def _register_kernels() -> None:
    try:
        _kernels.append(_negative_views.register())
    except (AttributeError, TypeError, RuntimeError) as error:
        warn_of_loss("write to negative views", error)


def are_wanted() -> bool:
    return bool(setting_flag("GRADSYNC_PATCH_TORCH", default=True))


def acquire(user: object) -> None:
    with _lock:
        _users.add(user)
        if not _patches and not _kernels:
            _wrap_futures()
            _wrap_profiler()
            _register_kernels()


def release(user: object) -> None:
    with _lock:
        _users.discard(user)
        if not _users:
            _profiler.end_open_events()
        while _patches and not _users:
            _patches.pop().undo()
        if not _users:
            _kernels.clear()


def _forget_parent() -> None:
    """A forked child has no groups. It keeps the patches, since undoing them could deadlock."""
    global _lock
    _lock = threading.RLock()
    _users.clear()


os.register_at_fork(after_in_child=_forget_parent)
