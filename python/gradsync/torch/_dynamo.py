"""Keeps torch.compile from tracing this package.

While a compiled function runs, Dynamo traces every Python frame, even one that PyTorch's C++ code calls.
torch.compiler.disable would also prevent that, but it takes seconds to import and slows every call.
"""

import inspect
from types import ModuleType
from typing import Any

import torch

_FRAMES: Any = torch._C._dynamo.eval_frame
_SKIP_WITH_CALLEES = _FRAMES._FrameExecStrategy(_FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.SKIP)


def skip_tracing(*owners: ModuleType | type) -> None:
    """Marks the functions and methods that these modules define as skipped, with all that they call."""
    for owner in owners:
        home = owner.__module__ if isinstance(owner, type) else owner.__name__
        for member in vars(owner).values():
            if inspect.isclass(member) and member.__module__ == home:
                skip_tracing(member)
            elif inspect.isfunction(member) and member.__module__ == home:
                _FRAMES.set_code_exec_strategy(member.__code__, _SKIP_WITH_CALLEES)
