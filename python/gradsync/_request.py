"""Handles on non-blocking calls, like MPI_Request."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ._calls import CData
from ._errors import TimedOutError

Result = TypeVar("Result")

_LONGEST_PAUSE = 0.005

# The completion function of each pending request. It keeps the arrays alive while the library uses them.
_finishers: dict[CData, Callable[[CData], Any]] = {}

# Requests that were dropped before they were waited for.
_abandoned: deque["Request[Any]"] = deque()


def poll(ready: Callable[[], bool], timeout: float) -> bool:
    """Polls with backoff, and returns whether `ready` became true within `timeout` seconds."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited >= timeout:
            return False
        time.sleep(min(waited / 4, _LONGEST_PAUSE))
    return True


class Request(Generic[Result]):
    """A call in progress. Its arrays belong to the library until `wait` has returned."""

    _result: Result

    def __init__(
        self, pointer: CData, test: Callable[[CData], bool], finish: Callable[[CData], Result]
    ) -> None:
        self._pointer, self._test = pointer, test
        _finishers[pointer] = finish
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._error: BaseException | None = None
        _reap_some()

    def done(self) -> bool:
        """Whether `wait` would return at once. A message that is only polled never times out."""
        if not self._lock.acquire(False):
            return False
        try:
            return self._pointer is None or self._test(self._pointer)
        finally:
            self._lock.release()

    def wait(self, timeout: float | None = None) -> Result:
        """Returns the call's result or raises its error, as often as it is asked.

        After `timeout` seconds it raises TimedOutError, and the call goes on.
        """
        if timeout is not None and not poll(self.done, timeout):
            raise TimedOutError(f"the request is not done after {timeout:g} s")
        self._complete()
        if self._error is not None:
            raise self._error
        return self._result

    def _complete(self) -> None:
        with self._lock:
            pointer, self._pointer = self._pointer, None
            if pointer is None:
                return
            try:
                self._result = _finishers.pop(pointer)(pointer)
            except BaseException as error:
                self._error = error

    def __del__(self) -> None:
        if self._pointer is not None and self._process == os.getpid():
            _abandoned.append(self)


def _reap_some() -> None:
    """Tests two abandoned requests for each new one, so that finished ones cannot accumulate."""
    for _ in range(2):
        try:
            request = _abandoned.popleft()
        except IndexError:
            return
        if request.done():
            request._complete()
        else:
            _abandoned.append(request)


os.register_at_fork(after_in_child=_abandoned.clear)
