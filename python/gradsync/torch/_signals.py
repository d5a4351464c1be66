"""Keeps the main thread able to run signal handlers while it waits for other ranks."""

import _signal  # type: ignore[import-not-found]
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

import torch.distributed as dist

from ._private import private

# The signals that announce a pre-emption or a time limit. Polling all signals would slow every call.
_WATCHED = tuple(
    int(getattr(signal, "SIG" + name)) for name in ("HUP", "INT", "USR1", "USR2", "ALRM", "TERM", "XCPU")
)
_getsignal = _signal.getsignal  # signal.getsignal converts its result to an enum, at many times the cost
_last_seen: tuple[list[object], bool] = [], False

_IN_BACKWARD = "let Ctrl-C end a backward pass"


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def may_run_handler() -> bool:
    """Whether a signal handler of the program's own can interrupt this thread.

    Such a handler may start a collective, for example to save a checkpoint. If it interrupted a call that
    this thread executes, that call could not end before the handler returns, nor the handler's before that.
    """
    global _last_seen
    handlers = [*map(_getsignal, _WATCHED)]
    seen, found = _last_seen
    if handlers != seen:
        found = any(callable(handler) and handler is not signal.default_int_handler for handler in handlers)
        _last_seen = handlers, found
    return found and on_main_thread()


def _runs_backward(frame: FrameType) -> bool:
    return "run_backward" in frame.f_code.co_names


def _ddp_will_wait(caller: FrameType) -> bool:
    """Whether a future that was requested during a backward pass is one that DDP waits for at its end.

    DDP's reducer either asks from C++, right above the frame that runs the pass, or calls a hook with a
    bucket. A pass that is nested in another, as in reentrant checkpointing, ends before DDP waits.
    """
    frames = [caller]
    while outer := frames[-1].f_back:
        frames.append(outer)
    passes = [depth for depth, frame in enumerate(frames) if _runs_backward(frame)]
    if not passes or passes[0] == 0:
        return len(passes) == 1
    hook = frames[passes[0] - 1]
    return any(isinstance(value, dist.GradBucket) and value.is_last() for value in hook.f_locals.values())


def wait_before_ddp(wait: Callable[[], object]) -> None:
    """Called by get_future. If DDP is going to wait for the future, calls `wait` just before it does.

    DDP waits in C++, where Python runs no signal handler. It does so in a callback of the autograd engine,
    and the engine runs its callbacks in order.
    """
    current_pass = private("_C._current_graph_task_id", _IN_BACKWARD)
    if current_pass and current_pass() >= 0 and on_main_thread() and _ddp_will_wait(sys._getframe(2)):
        queue_callback = private("autograd.Variable._execution_engine.queue_callback", _IN_BACKWARD)
        if queue_callback:
            queue_callback(wait)
