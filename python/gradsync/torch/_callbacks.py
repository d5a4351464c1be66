"""Gives the collectives that a future's callbacks start the same order on every rank.

A callback that is attached to a completed future runs at once, and so do its collectives. On a rank where
the future is still pending it runs later, possibly after collectives that follow it in the program, and
the ranks would then reduce different tensors with each other. So a callback gets a sequence number and an
entry in the work queue when it is attached.

PyTorch has no hook for that moment, and it rewraps the futures that a backend returns, so a subclass of
Future cannot observe it either. So Future.then, add_done_callback and wait, Work.get_future and collect_all
need the wrappers below, which _patches.py puts in place. Other futures run their callbacks as before.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.futures import Future

from ._latch import Latch
from ._signals import on_main_thread

if TYPE_CHECKING:
    from ._work_queue import WorkQueue

Function = Callable[[Future[Any]], Any]
IsActive = Callable[[], bool]

# Sequence numbers give this process's calls and callbacks their program order, across all groups.
next_sequence = itertools.count(1).__next__

# The queue that will complete each future of ours, and each future derived from one. A message's future has
# none, and neither has one that is derived from the futures of several queues.
_owners: "weakref.WeakKeyDictionary[Future[Any], WorkQueue | None]" = weakref.WeakKeyDictionary()


class _ThreadState(threading.local):
    context: "CallbackContext | None" = None  # of the callback that is running

    def __init__(self) -> None:
        self.last_owners: list[WorkQueue | None] = []  # of the pending future that a Work has just returned


current = _ThreadState()


class Untracked(functools.partial[Any]):
    """A callback of the backend's own. It starts no collective, so it needs no place in the order."""


class CallbackContext:
    """The sequence number that a callback's collectives inherit, and the queue that runs the callback."""

    def __init__(self, sequence: int, work_queue: "WorkQueue | None") -> None:
        self.sequence, self.work_queue = sequence, work_queue
        self.dequeued = False  # all earlier entries of the queue have run

    def run(self, function: Callable[[Any], Any], argument: Any) -> Any:
        outer, current.context = current.context, self
        try:
            return function(argument)
        finally:
            current.context = outer


class DeferredCallback(CallbackContext):
    """A callback that is chained to a private trigger future, so that the queue decides when it runs."""

    has_callbacks = True

    def __init__(self, sequence: int, work_queue: "WorkQueue", future: Future[Any]) -> None:
        super().__init__(sequence, work_queue)
        self._future = future
        self.trigger: Future[None] = Future()

    def release(self) -> None:
        """Runs the callback, unless it has already run or its future is still pending."""
        if self._future.done() and not self.trigger.done():
            self.trigger.set_result(None)


def set_owner(future: Future[Any], work_queue: "WorkQueue | None") -> None:
    """Records that the future is ours, and which queue will complete it."""
    _owners[future] = work_queue
    current.last_owners[:] = [work_queue]


def _is_ours(future: Future[Any]) -> bool:
    """Our futures are of the base class of torch.futures.Future. A subclass may be unhashable."""
    return type(future) in Future.__bases__ and future in _owners


def _owner_of(future: Future[Any]) -> "WorkQueue | None":
    return _owners[future] if _is_ours(future) else None


def _is_done(future: Future[Any]) -> bool:
    """Inside a callback, first runs the earlier entries: on a rank where it ran at once, they are done."""
    context = current.context
    if context is not None and context.work_queue is not None and not future.done():
        context.work_queue.run_predecessors(context)
    return bool(future.done())


def _run_foreign(sequence: int, function: Function, future: Future[Any]) -> Any:
    """Runs a callback of a future that no queue owns. One of our calls may still be what completed it."""
    cause = current.context
    if cause is None or cause.sequence >= sequence:
        return function(future)
    return CallbackContext(sequence, cause.work_queue).run(function, future)


def _attach(native: Callable[..., Any], future: Future[Any], function: Function) -> Any:
    """Attaches a callback through `native`, which is PyTorch's own `then` or `add_done_callback`."""
    if type(function) is Untracked or _is_done(future) or not callable(function):
        return native(future, function)
    sequence, work_queue = current.context.sequence if current.context else next_sequence(), _owner_of(future)
    if work_queue is None:
        chained = native(future, functools.partial(_run_foreign, sequence, function))
    else:
        callback = DeferredCallback(sequence, work_queue, future)
        chained = native(callback.trigger, lambda _: callback.run(function, future))
        work_queue.enqueue_callback(callback)
        future.add_done_callback(Untracked(lambda _: work_queue.ready.append(callback)))
    if chained is not None and _is_ours(future):
        _owners[chained] = work_queue
    return chained


def _wait_until_done(future: Future[Any]) -> None:
    """PyTorch's own wait detects no deadlock between callbacks, and runs no signal handler."""
    if _is_done(future) or not _is_ours(future) or (current.context is None and not on_main_thread()):
        return
    done = Latch()
    future.add_done_callback(Untracked(lambda _: done.set()))
    if (work_queue := _owners[future]) is None:
        done.wait()
    else:
        work_queue.wait_interruptibly(done.wait, future.done)


def wrap_attach(native: Callable[..., Any], is_active: IsActive) -> Callable[..., Any]:
    def attach(self: Future[Any], callback: Function) -> Any:
        return _attach(native, self, callback) if is_active() else native(self, callback)

    return attach


def wrap_wait(native: Callable[..., Any], is_active: IsActive) -> Callable[..., Any]:
    def wait(self: Future[Any]) -> Any:
        if is_active():
            _wait_until_done(self)
        return native(self)

    return wait


def wrap_get_future(native: Callable[..., Any], _is_active: IsActive) -> Callable[..., Any]:
    def get_future(self: dist.Work) -> Any:
        """Passes the owner on to the new Future object in which PyTorch wraps ours.

        It must keep the name of the method that it replaces, or pybind11 takes it for a subclass's override.
        """
        current.last_owners.clear()
        future = native(self)
        if current.last_owners:
            _owners[future] = current.last_owners.pop()
        return future

    return get_future


def wrap_collect_all(native: Callable[..., Any], _is_active: IsActive) -> Callable[..., Any]:
    def collect_all(futures: list[Any]) -> Any:
        pending: list[Any] = [future for future in futures if isinstance(future, Future.__bases__[0])]
        pending = [future for future in pending if not future.done()]
        together = native(futures)
        if any(map(_is_ours, pending)):
            work_queues = set(map(_owner_of, pending))
            _owners[together] = work_queues.pop() if len(work_queues) == 1 else None
        return together

    return collect_all
