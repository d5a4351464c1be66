"""Tells a lane where in the program a future's callback was attached.

A callback of a finished future runs as it is attached, and so do its collectives. On a rank where the future
is still pending it runs later, yet its collectives must take the same place among the others. PyTorch says
nothing when a callback is attached, and rewraps the futures of a backend, so a subclass cannot learn it.
The few calls that matter are thus wrapped. Futures that are not ours still run their callbacks as before.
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
    from ._lane import Lane

Function = Callable[[Future[Any]], Any]

_BASE: Any = torch._C.Future
_then, _add_done_callback, _wait = _BASE.then, _BASE.add_done_callback, _BASE.wait
_get_future, _collect_all = dist.Work.get_future, torch._C._collect_all

# Numbers this process's calls and callbacks in the order of the program.
tick = itertools.count(1).__next__

_lanes: "weakref.WeakKeyDictionary[Future[Any], Lane]" = weakref.WeakKeyDictionary()


class _Thread(threading.local):
    place: "Place | None" = None  # of the callback that is running
    lender: "Lane | None" = None  # of the last pending future that was asked for


current = _Thread()


class Place:
    """Where code that runs late belongs, and the lane that runs it."""

    def __init__(self, time: int, lane: "Lane | None") -> None:
        self.time, self.lane = time, lane
        self.reached = False  # all that is before it in the lane has run

    def run(self, function: Callable[[Any], Any], argument: Any) -> Any:
        outer, current.place = current.place, self
        try:
            return function(argument)
        finally:
            current.place = outer


class Callback(Place):
    """Waits behind a gate of its own, so that the lane chooses when it runs."""

    def __init__(self, time: int, lane: "Lane", future: Future[Any]) -> None:
        super().__init__(time, lane)
        self._future = future
        self.gate: Future[None] = Future()

    def release(self) -> None:
        """Runs it, unless it has run or its future is not done."""
        if self._future.done() and not self.gate.done():
            self.gate.set_result(None)


def lend(future: Future[Any], lane: "Lane") -> None:
    """Notes that a pending future is the lane's."""
    _lanes[future] = current.lender = lane


def _lane_of(future: Future[Any]) -> "Lane | None":
    """Ours are never of a subclass, which need not be hashable."""
    return _lanes.get(future) if type(future) is _BASE else None


def _is_done(future: Future[Any]) -> bool:
    """A callback finds done whatever came before it, as it does where it runs at once."""
    place = current.place
    if place is not None and place.lane is not None and not future.done():
        place.lane.catch_up(place)
    return bool(future.done())


def _run_foreign(time: int, function: Function, future: Future[Any]) -> Any:
    """Work of ours may be what finishes a future that no lane keeps a place for."""
    cause = current.place
    if cause is None or cause.time >= time:
        return function(future)
    return Place(time, cause.lane).run(function, future)


def _attach(native: Callable[..., Any], future: Future[Any], function: Function) -> Any:
    if _is_done(future) or not callable(function):
        return native(future, function)
    time, lane = current.place.time if current.place else tick(), _lane_of(future)
    if lane is None:
        return native(future, functools.partial(_run_foreign, time, function))
    callback = Callback(time, lane, future)
    chained = native(callback.gate, lambda _: callback.run(function, future))
    if chained is not None:
        _lanes[chained] = lane
    lane.reserve(callback)
    _add_done_callback(future, lambda _: lane.ready.append(callback))
    return chained


def then(self: Future[Any], callback: Function) -> Any:
    return _attach(_then, self, callback)


def add_done_callback(self: Future[Any], callback: Function) -> None:
    _attach(_add_done_callback, self, callback)


def wait(self: Future[Any]) -> Any:
    if current.place is not None and not _is_done(self) and (lane := _lane_of(self)) is not None:
        return lane.block(functools.partial(_wait, self), self.done)
    return _wait(self)


def get_future(self: dist.Work) -> Future[Any]:
    """It has the name of what it wraps, by which pybind11 knows not to take it for a subclass's override."""
    current.lender = None
    future = _get_future(self)
    if current.lender is not None:
        _lanes[future] = current.lender
    return future


def collect_all(futures: list[Any]) -> Any:
    lanes = {_lane_of(future) for future in futures if isinstance(future, _BASE) and not future.done()}
    together: Any = _collect_all(futures)
    if len(lanes) == 1 and (lane := lanes.pop()) is not None:
        _lanes[together] = lane
    return together


@functools.cache
def install() -> None:
    _BASE.then, _BASE.add_done_callback, _BASE.wait = then, add_done_callback, wait
    dist.Work.get_future = get_future  # type: ignore[method-assign]
    torch._C._collect_all = collect_all
