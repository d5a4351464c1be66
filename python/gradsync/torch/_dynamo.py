"""Keeps torch.compile from tracing this package.

While a compiled function runs, Dynamo traces every Python frame, even one that PyTorch's C++ code calls.
torch.compiler.disable would also prevent that, but it takes seconds to import and slows every call.
"""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import torch

from ._private import warn_of_loss


@functools.cache
def _marker() -> Callable[[CodeType], None] | None:
    try:
        frames: Any = torch._C._dynamo.eval_frame
        with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)

        def mark(code: CodeType) -> None:
            frames.set_code_exec_strategy(code, with_callees)

        mark(mark.__code__)
    except (AttributeError, TypeError) as error:
        warn_of_loss("keep torch.compile from tracing its calls", error)
        return None
    return mark


def _skip_code(code: CodeType) -> None:
    """Marks a function, and the functions that are nested in it."""
    if mark := _marker():
        mark(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                _skip_code(constant)


def skip_tracing(*owners: ModuleType | type) -> None:
    """Marks the functions and methods that these modules define as skipped, with all that they call."""
    for owner in owners:
        home = owner.__module__ if isinstance(owner, type) else owner.__name__
        for member in vars(owner).values():
            if inspect.isclass(member) and member.__module__ == home:
                skip_tracing(member)
            elif inspect.isfunction(member) and member.__module__ == home:
                _skip_code(member.__code__)
