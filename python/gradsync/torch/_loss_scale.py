"""Finds the factor by which a GradScaler has multiplied the loss of the running backward pass.

PyTorch tells a communication hook nothing about loss scaling. So while a hook needs to know, GradScaler.scale
is wrapped, and the losses that it returns announce their scaler when a backward pass starts from them.
"""

import functools
import weakref
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.autograd import Variable


class _ScalerWatch:
    """Keeps GradScaler.scale wrapped for as long as any of its users lives."""

    def __init__(self) -> None:
        self.scaler: GradScaler | None = None  # of the running backward pass
        self._users = 0
        self._original: Any = None
        self._wrapper: Any = None

    def add_user(self, user: object) -> None:
        self._users += 1
        weakref.finalize(user, self._remove_user)
        if self._wrapper is not None:
            return
        self._original = original = GradScaler.scale

        @functools.wraps(original)
        def scale(scaler: GradScaler, outputs: Any) -> Any:
            scaled = original(scaler, outputs)
            return self._tag(scaled, scaler) if scaler.is_enabled() else scaled

        self._wrapper = GradScaler.scale = scale  # type: ignore[method-assign,assignment]

    def _remove_user(self) -> None:
        self._users -= 1
        # If other code has wrapped the method since, restoring it would remove that wrapper too.
        if self._users == 0 and GradScaler.scale is self._wrapper:
            GradScaler.scale, self._wrapper = self._original, None  # type: ignore[method-assign]

    def _tag(self, scaled: Any, scaler: GradScaler) -> Any:
        if not isinstance(scaled, Tensor):
            tagged = (self._tag(item, scaler) for item in scaled)
            return type(scaled)(tagged) if isinstance(scaled, list | tuple) else tagged
        if scaled.requires_grad:
            scaled.register_hook(functools.partial(self._begin_backward, scaler))
        return scaled

    def _begin_backward(self, scaler: GradScaler, _gradient: Tensor) -> None:
        self.scaler = scaler
        # In the first step of a static graph, DDP runs its hook from a final callback of the autograd engine
        # that it queues later than this one. A callback that another has queued runs after both.
        queue = Variable._execution_engine.queue_callback
        queue(lambda: queue(self._end_backward))

    def _end_backward(self) -> None:
        self.scaler = None


_watch = _ScalerWatch()


class GradScalerScale:
    """A function that gives the loss scale of the running backward pass, or 1 if it has no GradScaler."""

    def __init__(self) -> None:
        _watch.add_user(self)

    def __call__(self) -> float:
        scaler = _watch.scaler
        return 1.0 if scaler is None else scaler.get_scale()
