"""Accumulates weighted micro-batches, and syncs them to their weighted mean over all ranks."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from . import _saved
from ._arrays import Array
from ._calls import CData, check
from ._errors import ArgumentError
from ._group import Group
from ._handle import Handle, create
from ._native import ffi, lib
from ._reducer import Reducer
from ._structs import Struct, c_string
from ._tensors import Gradient, Tensor, TensorList


@dataclass(frozen=True)
class SyncResult:
    """Equal on all ranks. If `non_finite`, skip the update.

    With numbered micro-batches, the last two fields name one that held Inf or NaN, and its launch rank.
    """

    step: int
    micro_batches: int
    weight: float
    norm: float
    clipped: bool
    non_finite: bool
    non_finite_micro_batch: int | None = None
    non_finite_rank: int | None = None


class Optimizer(Handle):
    """Collective. Syncs through `reducer`, which nothing else may then use. Without one, it is local.

    The trainer applies the mean to the weights. All methods are thread-safe. Set `repeats_calls` if the
    program repeats a save_file or load_file that failed, after shrinking and moving.

    With `micro_batches`, a step has that many over all ranks, and its result has the same bits on any number
    of ranks. Accumulate each that `next_micro_batch` names, and then sync.

    With `local_steps`, each rank updates its own parameters: call `begin_local_steps` once, `local_step`
    after each update, and `outer_step` when `should_sync`.
    """

    def __init__(
        self,
        reducer: Reducer | None = None,
        *,
        accumulation_steps: int = 1,
        clip_norm: float | None = None,
        repeats_calls: bool = False,
        micro_batches: int | None = None,
        local_steps: int | None = None,
        fragments: int | None = None,
        outer_rate: float | None = None,
        outer_momentum: float | None = None,
        keeps_pace: bool = False,
        local_residual: float | None = None,
    ) -> None:
        backend = Struct("gsync_optimizer_backend")
        if reducer is None:
            check(lib.gsync_optimizer_backend_single(backend.pointer))
        else:
            reducer._call(lib.gsync_optimizer_backend_from_reducer, backend.pointer)
        config = Struct(
            "gsync_optimizer_config",
            accumulation_steps=accumulation_steps,
            clip_norm=clip_norm,
            repeats_calls=repeats_calls,
            micro_batches=micro_batches,
            local_steps=local_steps,
            fragments=fragments,
            outer_rate=outer_rate,
            outer_momentum=outer_momentum,
            keeps_pace=keeps_pace,
            local_residual=local_residual,
        )
        pointer = create("gsync_optimizer", lib.gsync_optimizer_create, backend.pointer, config.pointer)
        super().__init__(pointer, lib.gsync_optimizer_destroy, reducer=reducer and reducer._pointer)
        self._streams = reducer._streams if reducer else [0]

    def accumulate(
        self, gradients: Sequence[Gradient], weight: float = 1.0, *, index: int | None = None
    ) -> None:
        """Local. Adds one micro-batch, whose gradients are the mean over `weight` samples or tokens.

        `index` is its number, if the optimizer has `micro_batches`.
        """
        listed = TensorList(gradients, False, self._streams[0])
        if index is None:
            self._call(lib.gsync_optimizer_accumulate_weighted, listed.structs, listed.count, weight)
        else:
            self._call(lib.gsync_optimizer_accumulate_numbered, index, listed.structs, listed.count, weight)

    def register(self, gradients: Sequence[Gradient]) -> None:
        """Local. Fixes the types and shapes, as the first list would."""
        listed = TensorList(gradients, False, self._streams[0])
        self._call(lib.gsync_optimizer_register_tensors, listed.structs, listed.count)

    def next_micro_batch(self) -> int | None:
        """Local. The lowest number that this rank has left to compute in this step, if any."""
        index = ffi.new("int64_t *")
        self._call(lib.gsync_optimizer_next_micro_batch, index)
        return int(index[0]) if index[0] >= 0 else None

    def share(self) -> list[int]:
        """Local. All the numbers that this rank has left to compute in this step."""
        count = ffi.new("size_t *")
        self._call(lib.gsync_optimizer_get_share, ffi.NULL, 0, count)
        indices = ffi.new("int64_t[]", count[0])
        self._call(lib.gsync_optimizer_get_share, indices, len(indices), count)
        return list(indices)[: count[0]]

    def mark_ready(self, index: int, tensor: int, gradient: Gradient, weight: float = 1.0) -> None:
        """Local. Hands over one tensor early, so that this rank's last micro-batch overlaps the reduction.

        The micro-batch still ends with `accumulate`, which reads the other tensors.
        """
        described = Tensor(gradient, False, self._streams[0])
        self._call(lib.gsync_optimizer_mark_ready, index, tensor, described.struct, weight)

    def should_sync(self) -> bool:
        return bool(lib.gsync_optimizer_should_sync(self._pointer))

    def sync(self, gradients: Sequence[Gradient]) -> SyncResult:
        """Collective. Writes the weighted mean of all ranks' micro-batches to `gradients`, and clears them.

        If it raises, nothing is lost: call it again, after `move` if the group has failed.
        """
        return self._step(lib.gsync_optimizer_sync, gradients)

    def drain(self, gradients: Sequence[Gradient]) -> SyncResult:
        """Collective. With asynchronous updates, returns the step in flight and starts no other."""
        return self._step(lib.gsync_optimizer_drain, gradients)

    def begin_local_steps(self, parameters: Sequence[Array]) -> None:
        """Local. Makes `parameters` the shared weights, or after a join or a load sets them to those."""
        listed = TensorList(parameters, True, self._streams[0])
        self._call(lib.gsync_optimizer_begin_local_steps, listed.structs, listed.count)

    def local_step(self, weight: float = 1.0) -> None:
        """Local. Counts one update of the parameters, from `weight` samples or tokens."""
        self._call(lib.gsync_optimizer_local_step, weight)

    def steps_left(self) -> int:
        """Local. The local steps until `should_sync`."""
        left = ffi.new("int *")
        self._call(lib.gsync_optimizer_get_steps_left, left)
        return int(left[0])

    def get_outer_state(self, weights: Sequence[Array], momentum: Sequence[Array] = ()) -> None:
        """Local. Writes the shared weights, and the outer momentum if there is one, to lists of arrays."""
        self._copy_outer_state(lib.gsync_optimizer_get_outer_state, weights, momentum, True)

    def set_outer_state(self, weights: Sequence[Array], momentum: Sequence[Array] = ()) -> None:
        """Local. The inverse, with the same values on all ranks. It changes no parameter."""
        self._copy_outer_state(lib.gsync_optimizer_set_outer_state, weights, momentum, False)

    def _copy_outer_state(
        self, function: Callable[..., int], weights: Sequence[Array], momentum: Sequence[Array], written: bool
    ) -> None:
        first, second = (TensorList(arrays, written, self._streams[0]) for arrays in (weights, momentum))
        if second.count not in (0, first.count):
            raise ArgumentError(f"there are {first.count} weights, but {second.count} arrays of momentum")
        self._call(function, first.structs, second.structs if second.count else ffi.NULL, first.count)

    def outer_step(self, parameters: Sequence[Array], *, last: bool = False) -> SyncResult:
        """Collective. Syncs the next fragment of `parameters` in place, or with `last` all that is left.

        If it raises, nothing is lost: call it again, after `move` if the group has failed.
        """
        listed = TensorList(parameters, True, self._streams[0])
        return self._result(lib.gsync_optimizer_outer_step, listed.structs, listed.count, last)

    def _step(self, function: Callable[..., int], gradients: Sequence[Gradient]) -> SyncResult:
        listed = TensorList(gradients, True, self._streams[0])
        return self._result(function, listed.structs, listed.count)

    def _result(self, function: Callable[..., int], tensors: CData, count: int, *more: bool) -> SyncResult:
        result = self._read(SyncResult, "gsync_sync_result", function, tensors, count, *more)
        if result.non_finite_micro_batch == -1:
            return replace(result, non_finite_micro_batch=None, non_finite_rank=None)
        return result

    def move(self, group: Group) -> bool:
        """Collective over `group`, the result of a shrink or a join. Moves the reducer too.

        Returns whether the interrupted sync had committed on any survivor. Either way, call `sync` again.
        """
        committed = ffi.new("bool *")
        self._call(lib.gsync_optimizer_move, group._pointer, committed)
        return bool(committed[0])

    def save(self) -> bytes:
        """Local. This rank's record: the reducer's, and what it has accumulated."""
        return _saved.save(self, lib.gsync_optimizer_save)

    def load(self, records: bytes | Iterable[bytes]) -> None:
        """Local. Takes this rank's record, or those of all ranks if the world size has changed."""
        _saved.load(self, lib.gsync_optimizer_load, records)

    def save_file(self, path: str | os.PathLike[str]) -> None:
        """Collective. Saves the records of all ranks in one file, which rank 0 replaces atomically."""
        self._call(lib.gsync_optimizer_save_file, c_string(path))

    def load_file(self, path: str | os.PathLike[str]) -> None:
        self._call(lib.gsync_optimizer_load_file, c_string(path))
