"""The saved state of the compression hook.

A rank's state is one bytes object, because torch.distributed.checkpoint refuses a checkpoint whose keys
differ from those of state_dict(), and it would make keys of nested dictionaries. The object is the reducer's
record alone unless the hook has state of its own. Then the record follows a prefix: _PREFIX, and a
dictionary as torch.save writes it.
"""

import io
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._errors import ArgumentError, CorruptError
from .._reducer import Reducer

_MAGIC = b"GSYNCDDP"
_PREFIX = struct.Struct("<8sQ")  # _MAGIC, and the length of the dictionary
_RECORD_HEADER = struct.Struct("<16xQII")  # length, rank and world size; see docs/training.md


@dataclass
class HookState:
    """What the hook keeps beside the reducer's record. It is equal on all ranks."""

    loss_scale: float | None = None  # the unit of the residuals; None means that of the next step
    withheld: dict[int, Tensor] = field(default_factory=dict)


def save(reducer: Reducer, state: HookState) -> bytes:
    if state.loss_scale in (None, 1) and not state.withheld:
        return reducer.save()
    file = io.BytesIO()
    withheld = {index: values.cpu() for index, values in state.withheld.items()}
    torch.save({"loss_scale": state.loss_scale, "withheld": withheld}, file)
    return b"".join([_PREFIX.pack(_MAGIC, file.tell()), file.getvalue(), reducer.save()])


def _split(saved: bytes) -> tuple[bytes, bytes]:
    """Returns the hook's dictionary, which may be empty, and the reducer's record."""
    if len(saved) < _PREFIX.size or saved[: len(_MAGIC)] != _MAGIC:
        return b"", saved
    end = _PREFIX.size + _PREFIX.unpack_from(saved)[1]
    return saved[_PREFIX.size : end], saved[end:]


def _parse(dictionary: bytes) -> HookState:
    try:
        return (
            HookState(**torch.load(io.BytesIO(dictionary), weights_only=True)) if dictionary else HookState()
        )
    except Exception as error:
        raise CorruptError(f"the saved state is damaged: {error}") from error


def _survivors_records(records: list[bytes], rank: int, size: int) -> list[bytes] | None:
    """Chooses this rank's records if the job has shrunk and some are missing. Otherwise returns None."""
    if any(len(record) < _RECORD_HEADER.size for record in records):
        return None
    lengths, ranks, sizes = zip(*map(_RECORD_HEADER.unpack_from, records), strict=True)
    if list(lengths) != list(map(len, records)) or len(set(sizes)) > 1 or len(set(ranks)) < len(ranks):
        return None
    lost = sizes[0] - size
    if lost <= 0 or len(records) == sizes[0]:
        return None
    if len(records) > 1:
        return [record for record, saver in zip(records, ranks, strict=True) if saver % size == rank]
    # Survivors keep their order, so a record outside this range is another rank's.
    return records if rank <= ranks[0] <= rank + lost else None


def load(reducer: Reducer, saved: Iterable[bytes], rank: int, size: int) -> HookState:
    parts = [_split(value) for value in saved]
    if not parts:
        raise ArgumentError("the saved state is empty")
    state, records = _parse(parts[0][0]), [record for _, record in parts]
    own = _survivors_records(records, rank, size)
    if own is None:
        reducer.load(records)
    elif own:
        reducer.load_own(own)
    else:
        # This rank's share was lost, so it takes only the step count.
        reducer.load_own(records[0])
        reducer.scale_residuals(0)
    return state
