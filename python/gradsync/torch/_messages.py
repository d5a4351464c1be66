"""Sends and receives. The library makes progress on these itself, so they bypass the work queue."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.futures import Future

from .._errors import StateError
from .._group import Group
from .._request import Request, poll
from . import _profiler
from ._callbacks import current, set_owner
from ._signals import may_run_handler
from ._staging import HOST, as_buffer, contiguous_on, copy_back
from ._work import Action, Work


class PointToPointWork(Work):
    def __init__(
        self, messages: "Messages", name: str, tensor: Tensor, request: Request[Any], copy_back: Action
    ) -> None:
        super().__init__([tensor])
        self._messages, self._request, self._copy_back = messages, request, copy_back
        self._claimed = threading.Lock()
        if _profiler.state._is_profiler_enabled:
            self.observe(_profiler.start_event(name, [tensor]))

    def _finish_request(self) -> None:
        self.complete(lambda: (self._request.wait(), self._copy_back()))

    def _finish_in_background(self) -> None:
        if self._claimed.acquire(False):
            self._messages.start_thread(self._finish_request)

    def _finish(self, timeout: float | None) -> bool:
        if self._has_run and current.context is not None:
            return True  # this may be one of its own callbacks, which `_done` waits for
        if timeout is not None and not poll(lambda: self._has_run or self._request.done(), timeout):
            return False
        if may_run_handler() and not self._request.done():
            self._finish_in_background()
        elif self._claimed.acquire(False):
            self._finish_request()
        try:
            return self._done.wait()
        except BaseException:
            self._messages.abort("interrupted")
            raise

    def is_completed(self) -> bool:
        return self._request.done() and self._finish(None)

    def source_rank(self) -> int:
        self.wait()
        if (received := self._request.wait()) is None:
            raise StateError("only a receive has a source rank")
        return int(received[0])

    _source_rank = source_rank

    def get_future(self) -> Future[Any]:
        future = super().get_future()
        self._finish_in_background()
        set_owner(future, None)
        return future


class Messages:
    """One process group's messages."""

    def __init__(self, group: Group, abort: Callable[[str], None]) -> None:
        self._nonblocking, self.abort = group.nonblocking, abort
        self._sends: deque[Request[None]] = deque()  # that may not have been received yet
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def send(self, tensor: Tensor, destination: int, tag: int) -> Work:
        request = self._nonblocking.send(as_buffer(contiguous_on(tensor, HOST)), destination, tag)
        self._forget_some_sends()
        self._sends.append(request)
        return PointToPointWork(self, "send", tensor, request, lambda: None)

    def recv(self, tensor: Tensor, source: int | None, tag: int) -> Work:
        data = contiguous_on(tensor, HOST)
        request = self._nonblocking.recv_up_to(as_buffer(data), source, tag)
        name = "recvAnySource" if source is None else "recv"
        return PointToPointWork(self, name, tensor, request, partial(copy_back, tensor, data))

    def _forget_some_sends(self) -> None:
        """Tests two sends for each new one, so that finished ones cannot accumulate."""
        with contextlib.suppress(IndexError):
            for _ in range(min(2, len(self._sends))):
                if not (request := self._sends.popleft()).done():
                    self._sends.append(request)

    def all_sent(self) -> bool:
        return all(request.done() for request in self._sends.copy())

    def start_thread(self, wait: Action) -> None:
        thread = threading.Thread(target=wait, name="gradsync send/recv", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread in an exit handler
            wait()
        else:
            self._threads.add(thread)

    def join_threads(self, timeout: float) -> None:
        """Destroying the group ends their waits. They must not be inside PyTorch when the process ends."""
        for thread in list(self._threads):
            if thread is not threading.current_thread():
                thread.join(timeout)
