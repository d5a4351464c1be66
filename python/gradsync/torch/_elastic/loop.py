"""The training loop's two iterators, and what a program may ask between them."""

import contextlib
import operator
import os
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from ..._errors import ArgumentError, Error, StateError
from ..._group import GroupConfig
from ..._optimizer import SyncResult
from . import checkpoint
from .job import Job
from .loader import Loader
from .local import LocalSteps, OuterOptimizer
from .state import Stateful, TrainingState
from .step import NumberedSteps
from .update import Update

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MICRO_BATCHES_MAX = 1 << 20
_MEMBERS_CHECKED_EVERY = 100  # steps, since it takes a walk through the whole model


def _integer(name: str, value: int, least: int, most: int | None = None) -> int:
    with contextlib.suppress(TypeError):
        if least <= (number := operator.index(value)) and (most is None or number <= most):
            return number
    wanted = f"of {least} or more" if most is None else f"from {least} to {most}"
    raise ArgumentError(f"{name} is {value!r}: expected an integer {wanted}")


def _release_arguments(error: BaseException | None) -> None:
    """A traceback holds the arguments of the library's calls. If the program kept it, the group would not be
    destroyed, and the other ranks would wait for this one.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__ if isinstance(error.__context__, Error) else None


class Elastic:
    """Trains on whatever ranks there are, as they come and go, to the weights that one process would get.

        elastic = Elastic(model, optimizer, micro_batches=12, state=[scheduler])
        for step in elastic.steps(1000):
            for index in elastic.micro_batches():
                loss(model, batch(step, index)).backward()
            optimizer.step()
            scheduler.step()

    `state` lists every other object that changes during the training and has state_dict and load_state_dict.
    `seed` defaults to rank 0's torch.initial_seed(). The replicas are compared every `check_every` steps, or
    never if that is 0. The remaining keywords are those of Group.join.

    With `local_steps`, each rank takes that many steps on its own share before the ranks average their
    changes, as in DiLoCo. That suits a slow link, and the result then depends on the ranks.

    The constructor is local. The process joins its job when `steps` begins, or when it asks for a rank.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        micro_batches: int,
        *,
        state: Sequence[Stateful] = (),
        seed: int | None = None,
        check_every: int = 100,
        overlap: bool | None = None,
        compression: str | None = None,
        bucket_bytes: int | None = None,
        local_steps: int | None = None,
        fragments: int | None = None,
        outer_rate: float | None = None,
        outer_momentum: float | None = None,
        local_residual: float | None = None,
        keeps_pace: bool = False,
        **config: "Unpack[GroupConfig]",
    ) -> None:
        for name in config.keys() - GroupConfig.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        micro_batches = _integer("micro_batches", micro_batches, 1, _MICRO_BATCHES_MAX)
        seed = torch.initial_seed() if seed is None else _integer("seed", seed, 0, 2**64 - 1)
        self._config, self._check_every = config, _integer("check_every", check_every, 0)
        self._state = TrainingState(model, optimizer, state, seed)
        self._state.capture()  # a state that cannot be sent is refused before the job depends on this rank
        self._steps: NumberedSteps | LocalSteps
        if local_steps is not None:
            outer = OuterOptimizer(
                self._state,
                _integer("local_steps", local_steps, 1, 2**31 - 1),
                _integer("fragments", 1 if fragments is None else fragments, 1),
                outer_rate,
                outer_momentum,
                local_residual,
                bool(overlap),
                keeps_pace,
                compression,
                bucket_bytes,
            )
            self._steps = LocalSteps(self._state, micro_batches, self._check_every, outer)
        elif keeps_pace or (fragments, outer_rate, outer_momentum, local_residual) != (None,) * 4:
            raise ArgumentError(
                "fragments, outer_rate, outer_momentum, keeps_pace and local_residual need local_steps"
            )
        else:
            overlap = overlap is None or overlap
            self._steps = NumberedSteps(
                self._state, micro_batches, self._check_every, overlap, compression, bucket_bytes
            )
        self._job: Job | None = None
        self._closed = self._leaving = self._left = False
        self._in_steps = False
        self._needs_micro_batches = False
        self._update = Update(self._state)
        self._loaders: list[str] = []  # their signatures

    def steps(self, end: int) -> Iterator[int]:
        """Yields the steps from the job's current one up to `end` - 1.

        Leaving the loop early, by `break` or an exception, takes this rank out of the job. After a loop that
        has run to its end, this may be called again.
        """
        return self._run_steps(_integer("end", end, 0))

    def _run_steps(self, end: int) -> Iterator[int]:
        if self._left:
            return
        if self._in_steps:
            raise StateError("steps() was called inside another loop over steps()")
        with self._closing_on_error():
            self._state.check_members()
            job, self._in_steps = self._joined(), True
            first = self.step
            while (step := self.step) < end:
                self._needs_micro_batches = True
                self._steps.seed(self._steps.micro_batches)
                yield step
                self._update.end()
                if step in (first, end - 1) or step % _MEMBERS_CHECKED_EVERY == 0:
                    self._state.check_members()
                if self.step == step:
                    raise StateError(f"step {step} did not run its loop over micro_batches() to the end")
                if self._closed or self._steps.finish(job, self.step == end, self._leaving):
                    self._left = True
                    self.close()
                    break
            self._in_steps = False

    def micro_batches(self) -> Iterator[int]:
        """Yields the micro-batches that this rank is to compute in this step, which may be none.

        Each begins with no .grad. After the loop, .grad holds the weighted mean over all micro-batches.
        """
        if not self._needs_micro_batches:
            raise StateError("micro_batches() is to be called once in each step of a loop over steps()")
        self._needs_micro_batches = False
        return self._run_micro_batches()

    def _run_micro_batches(self) -> Iterator[int]:
        with self._closing_on_error():
            for index in self._steps.run(self._joined()):
                self._update.in_micro_batch = True
                yield index
                self._update.in_micro_batch = False
                self._joined()
            self._update.expect()

    def set_weight(self, weight: Tensor | float) -> None:
        """Says that this micro-batch's loss is a mean over `weight` samples or tokens. The default is 1.

        Call it before backward().
        """
        self._require_micro_batch("set_weight")
        weight = float(weight)
        if weight != 0 and not 1e-18 <= weight <= 1e18:
            raise ArgumentError(f"the weight is {weight}: expected 0, or 1e-18 to 1e18")
        self._steps.set_weight(weight)

    def report(self, loss: Tensor | float) -> None:
        """Notes this micro-batch's loss, from which `loss` is computed."""
        self._require_micro_batch("report")
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise ArgumentError(f"the loss has shape {list(loss.shape)}: expected one number")
        self._steps.reported = loss.detach().clone() if isinstance(loss, Tensor) else float(loss)

    def loader(
        self, dataset: Dataset[Any], batch_size: int, *, shuffle: bool = True, **options: Any
    ) -> Loader:
        """Returns the function from a step and an index to `batch_size` collated samples.

        The `options` are DataLoader's, such as num_workers and collate_fn.
        """
        batch_size = _integer("batch_size", batch_size, 1)
        loader = Loader(self._state, self._steps, dataset, batch_size, shuffle, **options)
        if not self._job:
            self._loaders.append(loader.signature)
        return loader

    def save(self, path: str | os.PathLike[str]) -> None:
        """Local, after the step's updates. Replaces the file whole or not at all. Any one rank's will do."""
        if self._steps.index is not None:
            raise StateError("save() cannot be called inside a micro-batch")
        if self._update.is_running:
            raise StateError(
                "the optimizer's step() was interrupted, so the state is half updated and was not saved: "
                "to stop at the end of a step, call leave() from a signal handler"
            )
        checkpoint.save(self._state, Path(path))
        if self._update.is_due and self.result and not self.result.non_finite:
            warnings.warn(
                f"the optimizer has not applied the gradient of step {self.step - 1}, so a job that resumes "
                f"from {path} skips that update",
                RuntimeWarning,
                stacklevel=2,
            )

    def load(self, path: str | os.PathLike[str]) -> None:
        """Local, before this process joins. A new job takes rank 0's state; a running one keeps its own."""
        if self._job and not self._closed:
            raise StateError(
                "load() must come before steps(), and before asking for a rank or the world size"
            )
        with torch.inference_mode(False):
            checkpoint.load(self._state, Path(path))
        self._update.end()
        if isinstance(self._steps, NumberedSteps):
            self._state.read_outer = None  # of a file that was saved with local steps

    def leave(self) -> None:
        """Makes `steps` end after this step or the next, so that the others repeat no work.

        A signal handler or another thread may call it.
        """
        self._leaving = True

    def close(self) -> None:
        """Takes this rank out of the job at once. `save` still works."""
        self._closed, self._in_steps, self._needs_micro_batches = True, False, False
        self._update.in_micro_batch = False
        if self._job:
            self._job.group.close()
        self._steps.detach()

    def __enter__(self) -> "Elastic":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def step(self) -> int:
        """How many steps have their gradient. It grows when a loop over `micro_batches` ends."""
        return self._state.step

    @property
    def loss(self) -> float | None:
        """The weighted mean of the losses that were reported in the last step. Equal on all ranks."""
        return self._steps.loss

    @property
    def result(self) -> SyncResult | None:
        """The total weight and the norm of the last step's gradient, and where a non-finite one came from."""
        return self._steps.result

    @property
    def left(self) -> bool:
        """Whether `steps` ended because this rank has left the job."""
        return self._left

    @property
    def rank(self) -> int:
        """It changes as ranks come and go, so that there is always a rank 0."""
        return (self._job or self._joined()).group.rank

    @property
    def world_size(self) -> int:
        return (self._job or self._joined()).group.world_size

    @property
    def launch_rank(self) -> int:
        """It never changes. Newcomers are numbered on from the size of the launch."""
        return (self._job or self._joined()).launch_rank

    def _require_micro_batch(self, call: str) -> None:
        if self._steps.index is None:
            raise StateError(f"{call}() is to be called inside the loop over micro_batches()")

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """A loop that the program abandons gets GeneratorExit, so that closes too."""
        try:
            yield
        except BaseException as error:
            self.close()
            _release_arguments(error)
            raise

    def _joined(self) -> Job:
        if self._closed:
            raise StateError("this rank is out of its job, after close(), an error or leaving a loop early")
        if not self._job:
            signature = [
                *self._state.signature(),
                *self._steps.signature(),
                f"check_every={self._check_every}",
                *self._loaders,
            ]
            self._job = Job(self._config, signature, self._steps.replicas, self._steps.attach)
            # An evaluation may be the first to ask for a rank, and inference tensors cannot be trained.
            with self._closing_on_error(), torch.inference_mode(False):
                self._job.settle()
        return self._job
