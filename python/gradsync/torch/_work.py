"""The torch.distributed.Work objects that the backend returns."""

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
from ._callbacks import CallbackContext

if TYPE_CHECKING:
    from ._work_queue import WorkQueue

Action = Callable[[], object]


class _Latch:
    """A threading.Event that is set once, at a tenth of the cost."""

    def __init__(self) -> None:
        self._set, self._lock = False, threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        self._set = True
        self._lock.release()

    def is_set(self) -> bool:
        return self._set

    def wait(self, timeout: float | None = None) -> bool:
        if not self._set and self._lock.acquire(timeout=-1 if timeout is None else timeout):
            self._lock.release()
        return self._set


class Work(dist.Work):
    """An operation on CPU tensors. Whichever thread executes it does so through `complete`."""

    # Only collectives have a sequence number and a queue.
    sequence = 0
    work_queue: "WorkQueue | None" = None

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._has_run = False
        self._promise: Future[Any] | None = None
        self._future: Future[Any] | None = None
        self._done = _Latch()

    def complete(self, action: Action, afterwards: Action | None = None) -> None:
        """Runs the action, the future's callbacks and `afterwards`, and only then wakes the waiters."""
        try:
            action()
        except BaseException as error:
            self._error = error
        with self._lock:
            self._has_run = True
        try:
            if self._promise is not None:
                CallbackContext(self.sequence, self.work_queue).run(self._promise.set_result, None)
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
                if self._has_run:
                    promise.set_result(None)
                else:
                    self._promise = promise
            return self._future


class CudaWork(dist.Work):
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


class PointToPointWork(Work):
    """A send or a receive. The library makes progress on these itself, so they bypass the work queue."""

    def __init__(self, tensor: Tensor, request: Request[Any], copy_back: Action) -> None:
        super().__init__([tensor])
        self._request, self._copy_back = request, copy_back
        self._claimed = threading.Lock()

    def _finish_request(self) -> None:
        if self._claimed.acquire(False):
            self.complete(lambda: (self._request.wait(), self._copy_back()))

    def _finish(self, timeout: float | None) -> bool:
        if timeout is not None and not poll(self._request.done, timeout):
            return False
        self._finish_request()
        return self._done.wait()

    def is_completed(self) -> bool:
        return self._request.done() and self._finish(None)

    def source_rank(self) -> int:
        return int(self._request.wait())

    _source_rank = source_rank

    def get_future(self) -> Future[Any]:
        if self._future is None:
            threading.Thread(target=self._finish_request, name="gradsync send/recv", daemon=True).start()
        return super().get_future()
