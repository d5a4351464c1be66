"""Records gradsync:OP events in torch.profiler, with the shapes of the inputs, as Gloo records its own.

A profile frees its records when it stops, and an event that is ended or destroyed later writes to that
memory. So we wrap the function that stops a profile, and end the events of unfinished calls before it runs.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from ._private import private

_FEATURE = "record its calls in the profiler"


def _find_state() -> Any:
    needed = ("_record_function_with_args_enter", "_record_function_with_args_exit")
    names = [f"autograd.{name}" for name in (*needed, "profiler._is_profiler_enabled")]
    if any(private(name, _FEATURE) is None for name in names):
        return SimpleNamespace(_is_profiler_enabled=False)
    return torch.autograd.profiler


# Callers test `state._is_profiler_enabled` themselves, so that they make no call while nobody profiles.
state = _find_state()
_AUTOGRAD: Any = torch.autograd


@contextmanager
def event(name: str, inputs: Sequence[Tensor]) -> Iterator[None]:
    """Records a synchronous call."""
    record = _AUTOGRAD._record_function_with_args_enter("gradsync:" + name, *inputs)
    try:
        yield
    finally:
        _AUTOGRAD._record_function_with_args_exit(record)


class _OpenEvent:
    """The event of an asynchronous call, which ends when its future is completed."""

    def __init__(self, future: Future[None]) -> None:
        self._future, self._starter = future, threading.get_ident()
        self._claimed, self.ended = threading.Lock(), threading.Event()

    def end(self) -> None:
        """Returns at once if another thread has begun to end it."""
        if threading.get_ident() != self._starter:
            self._end_here()
            return
        # The profiler takes an event that ends on its own thread for the parent of all that ran meanwhile.
        other = threading.Thread(target=self._end_here, name="gradsync profiler")
        try:
            other.start()
        except RuntimeError:  # Python 3.12 starts no thread in an exit handler
            self._end_here()
        else:
            other.join()

    def _end_here(self) -> None:
        if self._claimed.acquire(False):
            try:
                self._future.set_result(None)
            finally:
                _open.discard(self)
                self.ended.set()


_open: set[_OpenEvent] = set()
_start_or_stop = threading.RLock()  # so that no event starts while a profile stops
_stop_is_wrapped: Callable[[], bool] = bool  # false until wrap_stop is called


def start_event(name: str, inputs: Sequence[Tensor]) -> Callable[[], None]:
    """Starts to record an asynchronous call. Any thread may end the event with the function returned.

    The profiler's state is thread-local, and only this operator carries it over to a future's callback.
    If the event could not be ended safely, it covers only the start of the call.
    """
    end_with = private("ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction", _FEATURE)
    with _start_or_stop:
        if end_with is None or not _stop_is_wrapped():
            with event(name, inputs):
                return lambda: None
        future: Future[None] = Future()
        _open.add(started := _OpenEvent(future))
        end_with(_AUTOGRAD._record_function_with_args_enter("gradsync:" + name, *inputs), future)
    return started.end


def end_open_events() -> None:
    for unfinished in _open.copy():
        unfinished.end()


def wrap_stop(stop: Callable[..., Any], active: Callable[[], bool]) -> Callable[..., Any]:
    global _stop_is_wrapped
    _stop_is_wrapped = active

    def end_events_and_stop(*arguments: Any, **keywords: Any) -> Any:
        with _start_or_stop:
            end_open_events()
            for ending in _open.copy():
                ending.ended.wait()
            return stop(*arguments, **keywords)

    return end_events_and_stop


def _forget_parent() -> None:
    """A forked child must not wait for its parent's threads."""
    global _start_or_stop
    _start_or_stop = threading.RLock()
    for inherited in _open:
        inherited.ended = threading.Event()
        inherited.ended.set()


os.register_at_fork(after_in_child=_forget_parent)
