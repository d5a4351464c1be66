"""PyTorch's handles on operations, and the lane that runs a group's collectives in order."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ..errors import StateError, TimedOutError
from ..request import Request, poll

Action = Callable[[], object]
Result = TypeVar("Result")

# For how many later calls a pending future is followed. Each costs it one more callback.
_FOLLOWED_CALLS = 64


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

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._settled = False
        self._promise: Future[Any] | None = None
        self._future: Future[Any] | None = None
        self._done = _Latch()

    def complete(self, action: Action) -> None:
        """Runs the action, and then the callbacks of the future."""
        self._settle(action)
        self._announce()

    def _settle(self, action: Action) -> None:
        try:
            action()
        except BaseException as error:
            self._error = error
        with self._lock:
            self._settled = True

    def _announce(self) -> None:
        try:
            if self._promise is not None:
                self._promise.set_result(None)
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


class _Queued(Work):
    def __init__(self, outputs: list[Tensor], lane: "Lane") -> None:
        super().__init__(outputs)
        self._lane = lane

    def _finish(self, timeout: float | None) -> bool:
        if timeout is not None:
            return self._done.wait(timeout)
        return self._lane.finish(self)

    def get_future(self) -> Future[Any]:
        future = super().get_future()
        self._lane.follow(future)
        return future


class Lane:
    """Runs actions one at a time, in the order of the calls.

    A thread of its own runs those that nobody waits for. One that is waited for runs on the waiting thread
    where possible, which saves two hand-offs.

    What a future's callback starts must come at the same point on every rank. Where the future is done, the
    callback runs as it is attached, so that point is after the calls made until then. Where it is pending,
    PyTorch does not say when a callback is attached, but runs them in that order. So each call leaves a mark
    among the callbacks of the pending futures, and a callback's collective first runs the queue to its mark.
    """

    def __init__(self, abort: Callable[[str], None]) -> None:
        self._abort = abort
        self._queue: deque[tuple[int, Work, Action]] = deque()
        self._calls = 0  # queued so far, which numbers them
        self._followed: dict[Future[Any], int] = {}  # pending futures, and the last call that each is told of
        self._mark: int | None = 0  # the last call before the running callback was attached, if known
        self._unannounced: deque[Work] = deque()  # settled, with callbacks yet to run
        self._turn = threading.RLock()
        self._runner: int | None = None  # the thread that has the turn
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="gradsync lane", daemon=True)
        self._thread.start()

    def run(self, action: Action) -> None:
        """Runs the action on this thread, after all that came before it."""
        if self._runner == threading.get_ident():
            self._run_to_mark()
            action()
            return
        self._interruptibly(self._turn.acquire)
        try:
            self._runner = threading.get_ident()
            while self._queue:
                self._run_next()
            action()
        finally:
            self._runner = None
            self._turn.release()

    def start(self, action: Action, outputs: list[Tensor]) -> Work:
        work = _Queued(outputs, self)
        if self._runner == threading.get_ident():
            self._run_to_mark()
            work.complete(action)
        elif not self._thread.is_alive():
            work.complete(action)
        else:
            self._calls += 1
            if self._followed:
                self._mark_followed()
            self._queue.append((self._calls, work, action))
            self._signals.put(True)
        return work

    def follow(self, future: Future[Any]) -> None:
        """Keeps track of the calls that come before each callback that the future is given from now on."""
        if self._runner != threading.get_ident() and not future.done():
            future.add_done_callback(partial(self._pass_mark, self._calls))
            self._followed[future] = self._calls + _FOLLOWED_CALLS

    def _mark_followed(self) -> None:
        for future, last in list(self._followed.items()):
            pending, known = not future.done(), self._calls <= last
            if pending:
                future.add_done_callback(partial(self._pass_mark, self._calls if known else None))
            if not (pending and known):
                self._followed.pop(future, None)

    def _pass_mark(self, mark: int | None, _future: object) -> None:
        if self._runner == threading.get_ident():
            self._mark = mark

    def _run_to_mark(self) -> None:
        """The callbacks of these calls wait until the running one, which was attached first, has ended."""
        if self._mark is None:
            reason = (
                f"a callback that starts a collective was attached over {_FOLLOWED_CALLS} calls after "
                "get_future(), so its order is unknown: attach it with work.get_future().then(...)"
            )
            self._abort(reason)
            raise StateError(reason)
        while self._queue and self._queue[0][0] <= self._mark:
            self._settle_next()

    def finish(self, work: Work) -> bool:
        if self._runner == threading.get_ident():  # asked by a callback
            while not work._settled and self._queue:
                self._settle_next()
            return True
        if not work._settled and self._turn.acquire(False):
            self._runner = threading.get_ident()
            try:
                while not work._settled and self._queue:
                    self._run_next()
            finally:
                self._runner = None
                self._turn.release()
        return self._interruptibly(work._done.wait)

    def is_idle(self) -> bool:
        return not self._queue and self._runner is None

    def stop(self) -> None:
        """Lets the queue run out, and ends the thread."""
        self._signals.put(False)
        if self._runner != threading.get_ident():
            self._interruptibly(self._thread.join)

    def _interruptibly(self, wait: Callable[[], Result]) -> Result:
        """As in the library, a signal handler that raises during a wait fails the group."""
        try:
            return wait()
        except BaseException:
            self._abort("interrupted")
            raise

    def _run_next(self) -> None:
        try:
            self._settle_next()
        finally:
            while self._unannounced:
                work = self._unannounced.popleft()
                work._announce()
                self._mark = 0
                if work._future is not None:
                    self._followed.pop(work._future, None)

    def _settle_next(self) -> None:
        _, work, action = self._queue.popleft()
        work._settle(action)
        self._unannounced.append(work)
        if work._error is not None and not isinstance(work._error, Exception):
            raise work._error  # Ctrl-C belongs to this thread, whichever operation it ended

    def _serve(self) -> None:
        while self._signals.get():
            with self._turn:
                self._runner = threading.get_ident()
                if self._queue:
                    self._run_next()
                self._runner = None
