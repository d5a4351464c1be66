"""PyTorch's handles on operations."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import TimedOutError
from .._request import Request, poll
from ._callbacks import Place

if TYPE_CHECKING:
    from ._lane import Lane

Action = Callable[[], object]


class _Latch:
    """A threading.Event that is set once, at a tenth of the cost."""

    def __init__(self) -> None:
        self._set, self._closed = False, threading.Lock()
        self._closed.acquire()

    def set(self) -> None:
        self._set = True
        self._closed.release()

    def is_set(self) -> bool:
        return self._set

    def wait(self, timeout: float | None = None) -> bool:
        if not self._set and self._closed.acquire(timeout=-1 if timeout is None else timeout):
            self._closed.release()
        return self._set


class Work(dist.Work):
    """An operation whose outcome is given to `complete`."""

    # Its place among the collectives, if it is one.
    time = 0
    lane: "Lane | None" = None

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._settled = False
        self._promise: Future[Any] | None = None
        self._future: Future[Any] | None = None
        self._done = _Latch()

    def complete(self, action: Action, afterwards: Action | None = None) -> None:
        """Runs the action, the callbacks of the future and `afterwards`, and then lets waits return."""
        try:
            action()
        except BaseException as error:
            self._error = error
        with self._lock:
            self._settled = True
        try:
            if self._promise is not None:
                Place(self.time, self.lane).run(self._promise.set_result, None)
            if afterwards:
                afterwards()
        finally:
            self._done.set()

    def _finish(self, timeout: float | None) -> bool:
        return self._done.wait(timeout)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout and timeout > timedelta(0) else None
        if not self._finish(seconds):
            raise TimedOutError(f"the operation is not done after {seconds:g} s")
        self.result()
        return True

    def is_completed(self) -> bool:
        return self._done.is_set()

    def result(self) -> list[Tensor]:
        if self._error is not None:
            raise self._error
        return self._outputs

    def get_future(self) -> Future[Any]:
        with self._lock:
            if self._future is None:
                # Only a future that `then` made can hold an error that PyTorch's C++ code understands.
                promise: Future[Any] = Future()
                self._future = promise.then(lambda _: self.result())
                if self._settled:
                    promise.set_result(None)
                else:
                    self._promise = promise
            return self._future


class DeviceWork(dist.Work):
    """An operation already queued on a CUDA stream. Waiting orders the current stream after it."""

    def __init__(self, outputs: list[Tensor], device: torch.device) -> None:
        super().__init__()
        self._outputs = outputs
        self._queued = torch.cuda.current_stream(device).record_event()
        self._future: Future[Any] = Future(devices=[device])
        self._future.set_result(outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        return bool(self._queued.query())

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Future[Any]:
        return self._future


class Message(Work):
    """A send or a receive. The library moves these on its own, apart from the collectives."""

    def __init__(self, tensor: Tensor, request: Request[Any], store: Action) -> None:
        super().__init__([tensor])
        self._request, self._store = request, store
        self._claimed = threading.Lock()

    def _collect(self) -> None:
        if self._claimed.acquire(False):
            self.complete(lambda: (self._request.wait(), self._store()))

    def _finish(self, timeout: float | None) -> bool:
        if timeout is not None and not poll(self._request.done, timeout):
            return False
        self._collect()
        return self._done.wait()

    def is_completed(self) -> bool:
        return self._request.done() and self._finish(None)

    def source_rank(self) -> int:
        return int(self._request.wait())

    _source_rank = source_rank

    def get_future(self) -> Future[Any]:
        if self._future is None:
            threading.Thread(target=self._collect, name="gradsync message", daemon=True).start()
        return super().get_future()
