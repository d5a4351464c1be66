"""One step: this rank's share of the micro-batches, and then the mean gradient over all of them."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ..._group import Group
from ..._optimizer import Optimizer, SyncResult
from .gradients import Gradients, check_frozen
from .handles import Handles
from .job import RECOVERABLE, Job, log
from .replicas import Replicas
from .seeding import seed_at, seed_generators
from .state import TrainingState
from .summary import Summary


class NumberedSteps:
    def __init__(
        self,
        state: TrainingState,
        micro_batches: int,
        check_every: int,
        overlap: bool,
        compression: str | None,
        bucket_bytes: int | None,
    ) -> None:
        self._state, self.micro_batches = state, micro_batches
        self._handles = Handles(state.device, compression, bucket_bytes)
        self.replicas = Replicas(state, check_every)
        self.gradients = Gradients(state.parameters, overlap)
        self._summary = Summary(micro_batches, len(self.gradients.names), len(state.buffers.packs))
        self._scalers = [owner for owner in state.objects.values() if isinstance(owner, GradScaler)]
        self._committed = False
        self._share: list[int] = []  # as it was when the step began
        self.index: int | None = None  # of the open micro-batch
        self.reported: Tensor | float | None = None
        self.result: SyncResult | None = None
        self.loss: float | None = None
        self._begun: int | None = None  # the last step for which the buffers were set aside

    def signature(self) -> list[str]:
        return [f"micro_batches={self.micro_batches}", *self._handles.signature(self.gradients.names)]

    def attach(self, group: Group) -> None:
        """Collective, for each new group."""
        handles, gradients = self._handles, self.gradients
        if handles.optimizer:
            self._committed = handles.optimizer.move(group)
            return
        self.detach()
        gradients.register(
            handles.open(group, gradients.elements, len(gradients.names), micro_batches=self.micro_batches)
        )
        # A GradScaler makes its scale for the first loss, and refuses to step on a rank that has had none.
        for scaler in self._scalers:
            scaler.scale(torch.zeros((), device=self._state.device))

    def detach(self) -> None:
        self.gradients.abandon()
        self._handles.close()
        self.index = None
        begun, self._begun = self._begun, None
        if begun == self._state.step:
            self._state.buffers.abandon_step()

    def seed(self, place: int) -> None:
        state = self._state
        seed_generators(seed_at(state.seed, state.step, place, self.micro_batches), state.device)

    def share_of(self, _step: int) -> list[int]:
        """A guess: that the share stays as it is."""
        return sorted(self._share)

    def set_weight(self, weight: float) -> None:
        self.gradients.set_weight(weight)

    def finish(self, job: Job, _last: bool, leaves: bool) -> bool:
        """Collective, after the program's update. Returns whether this rank has left."""
        return job.between_steps(self._state.step, leaves)

    def run(self, job: Job) -> Iterator[int]:
        """Yields the micro-batches to compute. After a loss, those include some of the lost rank's."""
        optimizer, buffers = self._handles.optimizer, self._state.buffers
        assert optimizer
        check_frozen(self.gradients.frozen)
        self._summary.clear()
        buffers.begin_step()
        self._share, self._committed, has_first = optimizer.share(), False, False
        self._begun = self._state.step
        while True:
            try:
                left = optimizer.share()
                for index in left:
                    self._open(optimizer, index, index == left[-1])
                    yield index
                    self._close(index)
                    has_first |= index == 0
                self.result = self._sync(optimizer, job.group, has_first)
                break
            except RECOVERABLE as error:
                job.recover(error)
        buffers.end_step(self._summary.changed)
        self.loss = self._summary.mean_loss()
        if self.result.non_finite:
            self._report_non_finite(self.result)
        self.seed(self.micro_batches + 1)
        self._state.step += 1

    def _open(self, optimizer: Optimizer, index: int, is_last: bool) -> None:
        self.gradients.open(optimizer, self._handles.follow_stream(), index, is_last)
        self.index, self.reported = index, None
        self.seed(index)

    def _close(self, index: int) -> None:
        self.index = None
        self.gradients.close(self._summary.used_here)
        self._state.buffers.end_micro_batch(index)
        if self.reported is not None:
            self._summary.add_loss(index, self.reported, self.gradients.weight)

    def _sync(self, optimizer: Optimizer, group: Group, has_first: bool) -> SyncResult:
        summary, buffers = self._summary, self._state.buffers
        self._handles.follow_stream()
        if not self._committed:
            summary.combine(group, buffers.find_changed() if has_first else None)
            buffers.broadcast(group, summary.changed, summary.root)
        return self.gradients.sync(optimizer, summary.used)

    def _report_non_finite(self, result: SyncResult) -> None:
        message = f"the gradient of step {self._state.step} holds Inf or NaN"
        if result.non_finite_micro_batch is not None:
            message += (
                f", from micro-batch {result.non_finite_micro_batch} on launch rank {result.non_finite_rank}"
            )
        if any(scaler.is_enabled() for scaler in self._scalers):
            log.info(message)  # this is how a GradScaler finds its scale
        else:
            warnings.warn(message, RuntimeWarning, stacklevel=4)
