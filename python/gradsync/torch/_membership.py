"""Changes a process group's members, for torch.distributed's shrink_group and reconfiguration."""

import secrets
from collections.abc import Collection, Sequence
from datetime import timedelta

import torch.distributed as dist

from .._errors import ArgumentError, Error, PeerError, StateError
from .._group import Group
from ._communicator import Communicator

_HANDLE_PREFIX = "gradsync:"


def unconfigured(timeout: timedelta) -> Communicator:
    """What a group has between enable_reconfigure=True and its first reconfiguration: every call fails."""
    comm = Communicator(dist.HashStore(), 0, 1, timeout)
    comm.abort("a group with enable_reconfigure=True has no members until it is reconfigured")
    return comm


class Membership:
    """Forms the communicators that succeed one backend's.

    As with ncclCommShrink, PyTorch's caller names the members, and an excluded rank may be alive and take
    no part. A new rendezvous through the store allows that. gsync_group_shrink instead finds the members
    by consensus, which `lost_ranks` offers to a caller who does not know them.
    """

    def __init__(self, store: dist.Store, rank: int) -> None:
        self.store = store
        # The rank comes first, so that sorting a set of handles keeps the ranks in their order.
        self.handle = f"{_HANDLE_PREFIX}{rank:010}:{secrets.token_hex(8)}"
        self._survivors: Group | None = None
        self._lost: list[int] = []

    def lost_ranks(self, comm: Communicator) -> list[int]:
        if self._survivors is None:
            members = comm.group.launch_ranks
            comm.abort("a rank asked which ranks are lost")
            _drain(comm)
            self._survivors = comm.group.shrink()
            left = set(self._survivors.launch_ranks)
            self._lost = [rank for rank, member in enumerate(members) if member not in left]
        return list(self._lost)

    def shrink(self, comm: Communicator, excluded: Collection[int], timeout: timedelta) -> Communicator:
        members = [rank for rank in range(comm.group.world_size) if rank not in excluded]
        if comm.group.rank not in members:
            raise ArgumentError(f"rank {comm.group.rank} is excluded, so it takes no part in shrinking")
        if lost := [rank for rank in self._known_lost(comm) if rank in members]:
            raise PeerError(
                f"rank {lost[0]} is lost but not excluded: gradsync.torch.lost_ranks() lists the lost ranks",
                lost[0],
            )
        rank, size = members.index(comm.group.rank), len(members)
        if self._survivors is None or self._survivors.world_size != size:
            # Ranks that disagree on the members use different keys, and so never form a group.
            store = dist.PrefixStore(f"without/{sorted(excluded)}", self.store)
            shrunk = Communicator(store, rank, size, timeout)
        else:
            shrunk = Communicator(self.store, rank, size, timeout, self._survivors)
            shrunk.set_timeout(timeout)
        self._survivors = None
        return shrunk

    def rank_among(self, handles: Collection[str]) -> int:
        """A list assigns ranks by position, and a set leaves them to the backend."""
        ordered = list(handles) if isinstance(handles, Sequence) else sorted(handles)
        for handle in ordered:
            if not handle.startswith(_HANDLE_PREFIX):
                raise ArgumentError(f"{handle!r} is not a reconfigure handle of gradsync")
        if len(set(ordered)) != len(ordered):
            raise ArgumentError("a reconfigure handle is listed twice")
        if self.handle not in ordered:
            raise ArgumentError("this rank's own reconfigure handle is not among the handles")
        return ordered.index(self.handle)

    def reconfigure(
        self, comm: Communicator, uuid: int, rank: int, size: int, timeout: timedelta | None
    ) -> Communicator:
        """`timeout` limits the rendezvous alone. If that fails, `comm` is left as it was."""
        usual = timedelta(seconds=comm.timeout)
        store = dist.PrefixStore(f"reconfigure/{uuid}", self.store)
        successor = Communicator(store, rank, size, usual if timeout is None else timeout)
        successor.set_timeout(usual)
        self._survivors = None
        comm.abort("the process group was reconfigured")
        comm.close()
        return successor

    def _known_lost(self, comm: Communicator) -> list[int]:
        if self._survivors is not None:
            return self._lost
        try:
            comm.group.check()
        except PeerError as error:
            return [] if error.rank is None else [error.rank]
        except StateError:
            raise
        except Error:
            pass  # A timeout or an abort leaves every rank running.
        return []


def _drain(comm: Communicator) -> None:
    """Returns when no earlier call is running on a failed group, since the group takes one at a time."""
    options = dist.BarrierOptions()
    options.asyncOp = False
    comm.submit("barrier", options, [], [], lambda: None)
