"""The lane that runs a group's collectives in the order of the program."""

import math
import queue
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from torch.futures import Future

from .._errors import StateError
from ._callbacks import Callback, Place, current, install, lend, tick
from ._work import Action, Work

Result = TypeVar("Result")

_OVERTAKEN = (
    "a future's callback started a collective after a later call had run, but other ranks may run the two "
    "in the other order: wait for the callback before the next call on this group"
)
_DEADLOCKED = (
    "a future's callback waits for a group that cannot go on until that callback has ended: "
    "let a callback use another group only while no callback of that group uses its own"
)

# For each thread that waits inside a callback: the lane that it waits for, and whether that wait is over.
_blocked: dict[int, tuple["Lane", Callable[[], bool]]] = {}


class _Queued(Work):
    def __init__(self, outputs: list[Tensor], lane: "Lane", time: int) -> None:
        super().__init__(outputs)
        self.lane: Lane = lane
        self.time = time

    def _finish(self, timeout: float | None) -> bool:
        return self.lane.finish(self, timeout)

    def get_future(self) -> Future[Any]:
        future = super().get_future()
        if not future.done():
            lend(future, self.lane)
        return future


class Lane:
    """Runs actions one at a time, in the order of the calls.

    A thread of its own runs those that nobody waits for. One that is waited for runs on the waiting thread
    where possible, which saves two hand-offs.

    A callback has a place in the queue too, where it was attached. It runs as soon as its future is done,
    but before it starts a collective, all that is ahead of that place runs, other callbacks included.
    """

    def __init__(self, abort: Callable[[str], None]) -> None:
        install()
        self._abort = abort
        self._queue: deque[tuple[_Queued | Callback, Action]] = deque()
        self.ready: deque[Callback] = deque()  # whose futures are done
        self._latest = 0  # the time of the last action that ran
        self._waiting: float = math.inf  # the time of the earliest callback that is catching up
        self._turn = threading.RLock()
        self._runner: int | None = None  # the thread that has the turn
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="gradsync lane", daemon=True)
        self._thread.start()

    def run(self, action: Action) -> None:
        """Runs the action on this thread, after all that came before it."""
        time, action = self._place(action)
        if self._has_turn():
            action()
            return
        self._interruptibly(self._turn.acquire, lambda: False)
        try:
            self._runner = threading.get_ident()
            while self._queue and self._queue[0][0].time <= time:
                self._run_next()
            self._latest = max(self._latest, time)
            action()
        finally:
            self._runner = None
            self._turn.release()

    def start(self, action: Action, outputs: list[Tensor]) -> Work:
        time, action = self._place(action)
        work = _Queued(outputs, self, time)
        if self._has_turn() or not self._thread.is_alive():
            work.complete(action)
        else:
            self._queue.append((work, action))
            self._signals.put(True)
        return work

    def reserve(self, callback: Callback) -> None:
        self._queue.append((callback, callback.release))
        self._signals.put(True)

    def catch_up(self, place: Place) -> None:
        """Runs what is ahead of a callback that this thread is inside."""
        if not self._has_turn():
            return
        outer, self._waiting = self._waiting, min(self._waiting, place.time)
        try:
            while self._queue and self._queue[0][0].time <= self._waiting:
                if place.reached and place.lane is self:
                    break
                self._run_next(in_callback=True)
        finally:
            self._waiting = outer

    def finish(self, work: Work, timeout: float | None) -> bool:
        if self._has_turn():
            while not work._settled and self._queue:
                self._run_next(in_callback=True)
            return True
        if timeout is not None:
            return work._done.wait(timeout)
        if not work._settled and self._turn.acquire(False):
            self._runner = threading.get_ident()
            try:
                while not work._settled and self._queue:
                    self._run_next()
            finally:
                self._runner = None
                self._turn.release()
        return self._interruptibly(work._done.wait, work._done.is_set)

    def block(self, wait: Callable[[], Result], is_over: Callable[[], bool]) -> Result:
        """Waits for this lane. No timeout would end callbacks that wait for each other's lanes."""
        if current.place is None:
            return wait()
        thread = threading.get_ident()
        _blocked[thread] = self, is_over
        try:
            if circle := _circle_through(thread):
                for lane in circle:
                    lane._abort(_DEADLOCKED)
                raise StateError(_DEADLOCKED)
            return wait()
        finally:
            _blocked.pop(thread, None)

    def is_idle(self) -> bool:
        return not self._queue and self._runner is None

    def stop(self) -> None:
        """Lets the queue run out, and ends the thread."""
        self._signals.put(False)
        if not self._has_turn():
            self._interruptibly(self._thread.join, lambda: False)

    def _has_turn(self) -> bool:
        return self._runner == threading.get_ident()

    def _place(self, action: Action) -> tuple[int, Action]:
        """The time of a call that is being made, and its action."""
        place = current.place
        if place is None:
            return tick(), action
        if place.lane is not None and place.lane is not self:
            place.lane.catch_up(place)
        self.catch_up(place)
        return place.time, partial(self._unless_overtaken, place.time, action)

    def _unless_overtaken(self, time: int, action: Action) -> None:
        """Only the callbacks of this lane's own futures have a place kept for them."""
        if not self._latest <= time <= self._waiting:
            self._abort(_OVERTAKEN)
            raise StateError(_OVERTAKEN)
        self._latest = time
        action()

    def _interruptibly(self, wait: Callable[[], Result], is_over: Callable[[], bool]) -> Result:
        """As in the library, a signal handler that raises during a wait fails the group."""
        try:
            return self.block(wait, is_over)
        except BaseException:
            self._abort("interrupted")
            raise

    def _run_next(self, in_callback: bool = False) -> None:
        """Inside a callback, those that were attached after it must wait until it has ended."""
        step, action = self._queue.popleft()
        afterwards = None if in_callback else self._release_ready
        if isinstance(step, Callback):
            step.reached = True
            action()
            if afterwards:
                afterwards()
            return
        self._latest = max(self._latest, step.time)
        step.complete(action, afterwards)
        if step._error is not None and not isinstance(step._error, Exception):
            raise step._error  # Ctrl-C belongs to this thread, whichever operation it ended

    def _release_ready(self) -> None:
        while self.ready:
            self.ready.popleft().release()

    def _serve(self) -> None:
        while self._signals.get():
            with self._turn:
                self._runner = threading.get_ident()
                if self._queue:
                    self._run_next()
                self._runner = None


def _circle_through(thread: int) -> list[Lane]:
    """The lanes by which a thread waits for itself, if it does. The last thread to block finds them."""
    waits: list[tuple[Lane, int, Callable[[], bool]]] = []
    waiter = thread
    while len(waits) < len(_blocked) and (entry := _blocked.get(waiter)):
        lane, is_over = entry
        if (runner := lane._runner) is None:
            break
        waits.append((lane, runner, is_over))
        if runner == thread:
            # The other threads may have moved on while this one followed them.
            holds = all(lane._runner == runner and not is_over() for lane, runner, is_over in waits)
            return [lane for lane, _, _ in waits] if holds else []
        waiter = runner
    return []
