"""Runs the package's clean-up when the process ends, after everything that may still use a group.

A group that is destroyed tells the other ranks that this one has left. Without that, they take it for dead.
"""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable

_steps: list[Callable[[], None]] = []


def at_exit(step: Callable[[], None]) -> Callable[[], None]:
    """As atexit.register, except that the step runs after all of atexit's own handlers."""
    _steps.append(step)
    return step


def _run_steps() -> None:
    if _steps:
        try:
            _steps.pop()()
        finally:
            _run_steps()


class _LastHandler:
    """atexit calls the newest handler first, so one that is older than this package would find its groups
    closed. But atexit releases its handlers only after it has called them all, so a destructor comes last.
    """

    called = False  # multiprocessing discards a child's handlers without calling them

    def __call__(self) -> None:
        self.called = True

    def __del__(self) -> None:
        if self.called:
            _run_steps()


def _other_threads() -> list[threading.Thread]:
    """The threads that the process waits for before it ends."""
    this = threading.current_thread()
    return [
        thread
        for thread in threading.enumerate()
        if thread is not this and not thread.daemon and thread.is_alive()
    ]


def _run_steps_after_threads() -> None:
    while threads := _other_threads():
        threads[0].join()
    _run_steps()


def _end_forked_process() -> None:
    """multiprocessing calls this in a `finally`, so a worker's exception is still in flight here."""
    error = sys.exc_info()[1]
    if error is not None and not (isinstance(error, SystemExit) and not error.code):
        return
    if _other_threads():
        threading.Thread(target=_run_steps_after_threads, name="gradsync exit").start()
    else:
        _run_steps()


@functools.cache
def watch_forked_process() -> None:
    """multiprocessing ends a forked worker with os._exit, which skips atexit, but runs its own finalizers."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        from multiprocessing.util import Finalize

        Finalize(None, _end_forked_process, exitpriority=-sys.maxsize)


atexit.register(_LastHandler())
os.register_at_fork(after_in_child=watch_forked_process.cache_clear)
