"""Error feedback for parameters that no rank has used in a step, under find_unused_parameters.

DDP discards the reduced gradient of such a parameter, and leaves its .grad as it was. Without compression
nothing is lost by that. With it, the result holds the part of the residuals that the step has sent. That
part is withheld here, and added to the result of the next step that uses the parameter. Returning it to the
residuals would also be correct, but top-k would then spend its entries on the same values in every step.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

# What a rank contributes for a parameter. The maximum over the ranks decides. A stale gradient is a .grad
# that an earlier step left, which DDP sends again even though it discards the result.
_NOTHING, _STALE, _USED = range(3)


def _note_use(usage: list[int], index: int, _parameter: Tensor) -> None:
    usage[index] = _USED


def _widened(gradient: Tensor) -> Tensor:
    return gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)


class UnusedParameters:
    """Parameters are known by their index in the reducer."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.withheld: dict[int, Tensor] = {}  # unscaled, and equal on all ranks
        self._usage = [_NOTHING] * len(parameters)  # since the last synchronized step, as in DDP
        self._stale: dict[int, Tensor] = {}
        for index, parameter in enumerate(parameters):
            handle = parameter.register_post_accumulate_grad_hook(partial(_note_use, self._usage, index))
            weakref.finalize(self, handle.remove)

    def before_reduction(self, index: int, parameter: Tensor, gradient: Tensor) -> None:
        if self._usage[index] != _USED and parameter.grad is not None and gradient.any():
            self._usage[index], self._stale[index] = _STALE, gradient.clone()

    def after_reduction(
        self,
        results: Mapping[int, Tensor],
        group: dist.ProcessGroup,
        divisor: int,
        loss_scale: float,
        is_finite: Callable[[], bool],
    ) -> None:
        """Collective. `results` are the sums over the ranks, divided by `divisor`.

        A step that is not finite has left the residuals as they were, so it leaves `withheld` alone too.
        """
        usage = torch.tensor(self._usage, dtype=torch.uint8, device=next(iter(results.values())).device)
        stale, self._stale = self._stale, {}
        self._usage[:] = [_NOTHING] * len(self._usage)
        dist.all_reduce(usage, dist.ReduceOp.MAX, group)

        for index, used in enumerate(usage.tolist()):
            result = results[index]
            if used == _USED:
                if index in self.withheld and is_finite():
                    self._deliver(index, result, loss_scale)
            elif used == _STALE or result.any():
                own = stale[index] if index in stale else torch.zeros_like(result)
                from_residuals = _widened(result)
                if used == _STALE:
                    dist.all_reduce(total := _widened(own), group=group)
                    from_residuals.sub_(total, alpha=1 / divisor)
                if is_finite():
                    self._withhold(index, from_residuals.div_(loss_scale))
                # With gradient_as_bucket_view, this memory is the parameter's .grad.
                result.copy_(own)

    def _withhold(self, index: int, values: Tensor) -> None:
        self.withheld[index] = values.add_(self.withheld[index]) if index in self.withheld else values

    def _deliver(self, index: int, result: Tensor, loss_scale: float) -> None:
        """Keeps back what would overflow the gradient's type, as top-k does for float16."""
        total = self.withheld.pop(index).mul_(loss_scale).add_(result)
        limit = torch.finfo(result.dtype).max
        fitting = total.clamp(-limit, limit)
        result.copy_(fitting)
        if total.sub_(fitting).any():
            self._withhold(index, total.div_(loss_scale))
