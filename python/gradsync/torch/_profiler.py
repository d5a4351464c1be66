"""Records gradsync:OP events in torch.profiler, with the shapes of the inputs, as Gloo records its own."""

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


def start_event(name: str, inputs: Sequence[Tensor]) -> Callable[[], None]:
    """Starts to record an asynchronous call. Any thread may end the event with the function returned.

    The profiler's state is thread-local, and only this operator carries it over to a future's callback.
    """
    end_with = private("ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction", _FEATURE)
    if end_with is None:
        return lambda: None
    ended: Future[None] = Future()
    end_with(_AUTOGRAD._record_function_with_args_enter("gradsync:" + name, *inputs), ended)
    starter = threading.get_ident()

    def end() -> None:
        if not state._is_profiler_enabled:
            return
        if threading.get_ident() != starter:
            ended.set_result(None)
            return
        # The profiler takes an event that ends on its own thread for the parent of all that ran meanwhile.
        other = threading.Thread(target=end, name="gradsync profiler")
        other.start()
        other.join()

    return end
