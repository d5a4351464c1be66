"""The state behind one process group: its gradsync group, its work queue and its timeout."""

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
from .._group import Group
from .._request import poll
from ._plain_ddp import warn_of_ignored_compression
from ._rendezvous import rendezvous, timeout_seconds
from ._tensor_collectives import TensorCollectives
from ._work import Action, CudaWork
from ._work_queue import WorkQueue

_UNSET = timedelta(0)
_EXIT_WAIT_SECONDS = 10

# This set keeps the order of creation, so that all ranks destroy their NCCL communicators in one order.
_open: dict["Communicator", None] = {}


class Communicator:
    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, group: Group | None = None
    ) -> None:
        """Collective, unless `group` is given: the communicator then takes it over, with no rendezvous."""
        self.timeout = timeout_seconds(timeout)
        self.group = group or rendezvous(store, rank, size, self.timeout)
        self.collectives = TensorCollectives(self.group)
        self._work_queue = WorkQueue(self.abort)
        self.sequence_number = 0  # collectives submitted so far
        _open[self] = None
        warn_of_ignored_compression()

    def submit(
        self, opts: Any, outputs: list[Tensor], device_of: Tensor | None, action: Action
    ) -> dist.Work | None:
        """Runs or enqueues a collective. As with ProcessGroupNCCL, a synchronous call returns no Work."""
        self.sequence_number += 1
        if opts is not None and opts.timeout > _UNSET:
            action = partial(self._run_with_timeout, opts.timeout.total_seconds(), action)
        asynchronous = opts is None or opts.asyncOp
        if device_of is not None and device_of.is_cuda:
            # Only the calling thread knows the stream that the call is to be ordered on.
            self._work_queue.run(action)
            return CudaWork(outputs, device_of.device) if asynchronous else None
        if asynchronous:
            return self._work_queue.enqueue(action, outputs)
        self._work_queue.run(action)
        return None

    def _run_with_timeout(self, timeout: float, action: Action) -> None:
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
        """Finishes the collectives that were started, and destroys the group."""
        if self in _open:
            del _open[self]
            self._work_queue.stop()
            self.collectives.close()


@atexit.register
def _close_all() -> None:
    """Stops the worker threads, which must not be inside PyTorch when the interpreter kills them.

    Slower ranks may still need the collectives that this one has started, so those get a grace period,
    unless the process is exiting because of an uncaught exception.
    """
    if not hasattr(sys, "last_value"):
        with contextlib.suppress(KeyboardInterrupt):
            poll(lambda: all(comm._work_queue.is_idle() for comm in list(_open)), _EXIT_WAIT_SECONDS)
    for comm in reversed(list(_open)):
        if not comm._work_queue.is_idle():
            comm.abort("the process is exiting")
        comm.close()


os.register_at_fork(after_in_child=_open.clear)
