"""One process group's life: its gradsync group, the order of its calls, and their time limits."""

import atexit
import contextlib
import os
import sys
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._errors import StateError
from .._request import poll
from ._engine import Engine
from ._lane import Lane
from ._meeting import meet, seconds
from ._work import Action, DeviceWork

_UNSET = timedelta(0)
_EXIT_WAIT_SECONDS = 10

# In the order of their making, so that all ranks end their NCCL communicators in one order.
_open: dict["Session", None] = {}


class Session:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.timeout = seconds(timeout)
        self.group = meet(store, rank, size, self.timeout)
        self.engine = Engine(self.group)
        self._lane = Lane(self.abort)
        self.collectives = 0  # made so far
        _open[self] = None

    def submit(
        self, opts: Any, outputs: list[Tensor], device_of: Tensor | None, action: Action
    ) -> dist.Work | None:
        """Puts the action in line. As with NCCL, a call that is not asynchronous returns no Work."""
        self.collectives += 1
        if opts is not None and opts.timeout > _UNSET:
            action = partial(self._within, opts.timeout.total_seconds(), action)
        asynchronous = opts is None or opts.asyncOp
        if device_of is not None and device_of.is_cuda:
            # Only the calling thread knows the stream that the call is to be ordered on.
            self._lane.run(action)
            return DeviceWork(outputs, device_of.device) if asynchronous else None
        if asynchronous:
            return self._lane.start(action, outputs)
        self._lane.run(action)
        return None

    def _within(self, timeout: float, action: Action) -> None:
        self.group.set_timeout(timeout)
        try:
            action()
        finally:
            with contextlib.suppress(StateError):
                self.group.set_timeout(self.timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self.group.set_timeout(timeout.total_seconds())
        self.timeout = timeout.total_seconds()

    def abort(self, reason: str) -> None:
        with contextlib.suppress(StateError):
            self.group.abort(reason)

    def close(self) -> None:
        """Finishes the collectives that were started, and leaves the group."""
        if self in _open:
            del _open[self]
            self._lane.stop()
            self.engine.close()


@atexit.register
def _close_all() -> None:
    """A lane's thread must not be inside PyTorch when the interpreter ends it.

    Late ranks may still need what this one has started, so it waits a while, unless an exception ends it."""
    if not hasattr(sys, "last_value"):
        with contextlib.suppress(KeyboardInterrupt):
            poll(lambda: all(session._lane.is_idle() for session in list(_open)), _EXIT_WAIT_SECONDS)
    for session in reversed(list(_open)):
        if not session._lane.is_idle():
            session.abort("the process is exiting")
        session.close()


os.register_at_fork(after_in_child=_open.clear)
