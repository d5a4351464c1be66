"""Gives the collectives that a future's callbacks start the same order on every rank.

A callback that is attached to a completed future runs at once, and so do its collectives. On a rank where
the future is still pending it runs later, possibly after collectives that follow it in the program, and
the ranks would then reduce different tensors with each other. So a callback gets a sequence number and an
entry in the work queue when it is attached.

PyTorch has no hook for that moment, and it rewraps the futures that a backend returns, so a subclass of
Future cannot observe it either. `install` therefore monkey-patches Future.then, add_done_callback and
wait, Work.get_future, and collect_all. Futures that are not ours run their callbacks as before.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.futures import Future

if TYPE_CHECKING:
    from ._work_queue import WorkQueue

Function = Callable[[Future[Any]], Any]

_BASE: Any = torch._C.Future
_then, _add_done_callback, _wait = _BASE.then, _BASE.add_done_callback, _BASE.wait
_get_future, _collect_all = dist.Work.get_future, torch._C._collect_all

# Sequence numbers give this process's calls and callbacks their program order, across all groups.
next_sequence = itertools.count(1).__next__

# The queue that will complete each future of ours, and each future derived from one.
_owners: "weakref.WeakKeyDictionary[Future[Any], WorkQueue]" = weakref.WeakKeyDictionary()


class _ThreadState(threading.local):
    context: "CallbackContext | None" = None  # of the callback that is running
    last_owner: "WorkQueue | None" = None  # of the last pending future that a Work returned


current = _ThreadState()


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

    def __init__(self, sequence: int, work_queue: "WorkQueue", future: Future[Any]) -> None:
        super().__init__(sequence, work_queue)
        self._future = future
        self.trigger: Future[None] = Future()

    def release(self) -> None:
        """Runs the callback, unless it has already run or its future is still pending."""
        if self._future.done() and not self.trigger.done():
            self.trigger.set_result(None)


def set_owner(future: Future[Any], work_queue: "WorkQueue") -> None:
    """Records that this queue will complete the pending future."""
    _owners[future] = current.last_owner = work_queue


def _owner_of(future: Future[Any]) -> "WorkQueue | None":
    """Our futures are never of a subclass. A subclass may be unhashable, so it is not looked up."""
    return _owners.get(future) if type(future) is _BASE else None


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
    if _is_done(future) or not callable(function):
        return native(future, function)
    sequence, work_queue = current.context.sequence if current.context else next_sequence(), _owner_of(future)
    if work_queue is None:
        return native(future, functools.partial(_run_foreign, sequence, function))
    callback = DeferredCallback(sequence, work_queue, future)
    chained = native(callback.trigger, lambda _: callback.run(function, future))
    if chained is not None:
        _owners[chained] = work_queue
    work_queue.enqueue_callback(callback)
    _add_done_callback(future, lambda _: work_queue.ready.append(callback))
    return chained


def then(self: Future[Any], callback: Function) -> Any:
    return _attach(_then, self, callback)


def add_done_callback(self: Future[Any], callback: Function) -> None:
    _attach(_add_done_callback, self, callback)


def wait(self: Future[Any]) -> Any:
    if current.context is not None and not _is_done(self) and (work_queue := _owner_of(self)) is not None:
        return work_queue.wait_checked(functools.partial(_wait, self), self.done)
    return _wait(self)


def get_future(self: dist.Work) -> Future[Any]:
    """Passes the owner on to the new Future object in which PyTorch wraps ours.

    It must keep the name of the method that it replaces, or pybind11 takes it for a subclass's override.
    """
    current.last_owner = None
    future = _get_future(self)
    if current.last_owner is not None:
        _owners[future] = current.last_owner
    return future


def collect_all(futures: list[Any]) -> Any:
    work_queues = {_owner_of(future) for future in futures if isinstance(future, _BASE) and not future.done()}
    together: Any = _collect_all(futures)
    if len(work_queues) == 1 and (work_queue := work_queues.pop()) is not None:
        _owners[together] = work_queue
    return together


@functools.cache
def install() -> None:
    _BASE.then, _BASE.add_done_callback, _BASE.wait = then, add_done_callback, wait
    dist.Work.get_future = get_future  # type: ignore[method-assign]
    torch._C._collect_all = collect_all
