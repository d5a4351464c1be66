"""The statistics of a process group."""

import torch.distributed as dist

from .._errors import ArgumentError
from .._group import GroupStats, Straggler
from ._backend import communicator_of
from ._communicator import Communicator


def _communicator(group: dist.ProcessGroup | None) -> Communicator:
    group = dist.distributed_c10d._get_default_group() if group is None else group
    if isinstance(group, int):  # new_group gives NON_GROUP_MEMBER to the ranks outside the group
        raise ArgumentError("this rank is not in the process group")
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(f"expected a process group, not a {type(group).__name__}")
    comm = communicator_of(group)
    if comm is None:
        raise ArgumentError("the process group's backend for CPU tensors is not gradsync")
    return comm


def stats(group: dist.ProcessGroup | None = None) -> GroupStats:
    """Local. This rank's calls, bytes, and time spent waiting and moving data, also asynchronously."""
    return _communicator(group).group.stats()


def find_straggler(group: dist.ProcessGroup | None = None) -> Straggler | None:
    """Collective. The rank of `group` that the others have lately waited for, if any. All ranks agree."""
    comm, found = _communicator(group), []
    comm._work_queue.run(lambda: found.append(comm.group.find_straggler()))
    return found[0]
