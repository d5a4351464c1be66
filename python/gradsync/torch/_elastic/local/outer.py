"""The C optimizer with local steps, on the model's trainable parameters."""

import math
from numbers import Real

import torch
from torch import Tensor

from ...._errors import ArgumentError
from ...._group import Group
from ...._optimizer import Optimizer, SyncResult
from ..gradients import as_real
from ..handles import Handles
from ..state import OuterState, TrainingState

_FRAGMENTS_MAX = 64


def _defaults(compression: str | None) -> tuple[float, float, float]:
    """Gives the rate, the momentum and the local residual. docs/performance/sites.md has the measurements."""
    name = (compression or "").partition(":")[0].strip().lower()
    return {"topk": (2.0, 0.0, 0.0), "topk-2bit": (2.0, 0.0, 0.5)}.get(name, (1.0, 0.6, 0.0))


def _is_real(value: object) -> bool:
    return isinstance(value, Real)


class OuterOptimizer:
    def __init__(
        self,
        state: TrainingState,
        local_steps: int,
        fragments: int,
        rate: float | None,
        momentum: float | None,
        local_residual: float | None,
        overlap: bool,
        keeps_pace: bool,
        compression: str | None,
        bucket_bytes: int | None,
    ) -> None:
        default_rate, default_momentum, default_residual = _defaults(compression)
        rate = default_rate if rate is None else rate
        momentum = default_momentum if momentum is None else momentum
        local_residual = default_residual if local_residual is None else local_residual
        if fragments > _FRAGMENTS_MAX or local_steps % fragments:
            raise ArgumentError(
                f"fragments is {fragments}: expected a divisor of local_steps ({local_steps}), "
                f"up to {_FRAGMENTS_MAX}"
            )
        if not _is_real(rate) or not 0 < rate < math.inf:
            raise ArgumentError(f"outer_rate is {rate!r}: expected a positive number")
        if not _is_real(momentum) or not 0 <= momentum < 1:
            raise ArgumentError(f"outer_momentum is {momentum!r}: expected 0 or more, and less than 1")
        if not _is_real(local_residual) or not 0 <= local_residual <= 1:
            raise ArgumentError(f"local_residual is {local_residual!r}: expected 0 to 1")
        self._local_residual = float(local_residual)
        self._state, self._local_steps, self._fragments = state, local_steps, fragments
        self._rate, self._momentum, self._keeps_pace = float(rate), float(momentum), bool(keeps_pace)
        self._handles = Handles(state.device, compression, bucket_bytes)
        self.overlap, self.round_length = bool(overlap), local_steps // fragments
        self.parameters = {name: value for name, value in state.parameters.items() if value.requires_grad}
        self.begun = False

    def signature(self) -> list[str]:
        return [
            f"local_steps={self._local_steps}",
            f"fragments={self._fragments}",
            f"outer_rate={self._rate}",
            f"outer_momentum={self._momentum}",
            f"overlap={self.overlap}",
            *self._handles.signature(list(self.parameters)),
        ]

    def attach(self, group: Group) -> None:
        """Collective, for each new group. A rank that joins gets the outer state here."""
        if self._handles.optimizer:
            self._ready().move(group)
            return
        self.detach()
        self._handles.open(
            group,
            sum(array.numel() for array in self._arrays(self.parameters)),
            len(self.parameters),
            self.overlap,
            local_steps=self._local_steps,
            fragments=self._fragments,
            outer_rate=self._rate,
            outer_momentum=self._momentum,
            keeps_pace=self._keeps_pace,
            local_residual=self._local_residual,
        )

    def detach(self) -> None:
        """Keeps a copy of the outer state, so that it can still be saved."""
        begun, self.begun = self.begun, False
        try:
            if begun:
                self._state.read_outer = self.read().copy
        finally:
            self._handles.close()

    def begin_job(self) -> None:
        """Starts from the outer state that was loaded, or else from the parameters."""
        own = {name: value.detach().clone() for name, value in self.parameters.items()}
        loaded = self._state.read_outer() if self._state.read_outer else {}
        self.take_shared_weights()
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(own[name])
        self.write({"weights": own | loaded.get("weights", {}), "momentum": loaded.get("momentum", {})})

    def take_shared_weights(self) -> None:
        self._ready().begin_local_steps(self._arrays(self.parameters))
        self._state.read_outer, self.begun = self.read, True

    def read(self) -> OuterState:
        weights, momentum = self._allocate(), self._allocate() if self._momentum else {}
        self._ready().get_outer_state(self._arrays(weights), self._arrays(momentum))
        return {"weights": weights, "momentum": momentum}

    def write(self, outer: OuterState) -> None:
        """Momentum that is missing is zero."""
        weights, momentum = self._allocate(), self._allocate() if self._momentum else {}
        for targets, sources in ((weights, outer["weights"]), (momentum, outer["momentum"])):
            for name in targets.keys() & sources.keys():
                targets[name].copy_(sources[name])
        self._ready().set_outer_state(self._arrays(weights), self._arrays(momentum))

    def steps_left(self) -> int:
        assert self._handles.optimizer
        return self._handles.optimizer.steps_left()

    def count_step(self, weight: float) -> None:
        """A rank's speed is measured up to its last step of the round, so that one must have finished."""
        assert self._handles.optimizer
        if self._state.device.type == "cuda" and self.steps_left() == 1:
            torch.cuda.current_stream(self._state.device).synchronize()
        self._handles.optimizer.local_step(weight)

    def step(self, last: bool) -> SyncResult:
        """Collective."""
        return self._ready().outer_step(self._arrays(self.parameters), last=last)

    def _ready(self) -> Optimizer:
        assert self._handles.optimizer
        self._handles.follow_stream()
        return self._handles.optimizer

    def _allocate(self) -> dict[str, Tensor]:
        """The library keeps 16-bit parameters in float32."""
        return {
            name: torch.zeros_like(value, dtype=torch.promote_types(value.dtype, torch.float32))
            for name, value in self.parameters.items()
        }

    @staticmethod
    def _arrays(tensors: dict[str, Tensor]) -> list[Tensor]:
        return [as_real(tensor.detach()) for tensor in tensors.values()]
