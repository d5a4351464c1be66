"""Rendezvous through a torch.distributed.Store: creates the gradsync group behind a process group."""

import ipaddress
import os
import secrets
from datetime import timedelta

import torch.distributed as dist

from _gradsync_startup import setting_text

from .._errors import TimedOutError
from .._group import Group
from .._request import poll

_NO_HOST = "-"


def _read(store: dist.Store, key: str) -> bytes | None:
    return store.get(key) if store.check([key]) else None


class _StoreAdapter:
    """Presents PyTorch's store as a gradsync.Store, whose `get` must not block."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def __setitem__(self, key: str, value: bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes | None:
        return _read(self._store, key)


def _serve_rendezvous_id(store: dist.Store, size: int, timeout: float) -> str:
    """On rank 0: draws a random id, and replies to requests until every rank has acknowledged it."""
    rendezvous_id, waiting = secrets.token_hex(8), set(range(1, size))

    def all_acknowledged() -> bool:
        for rank in sorted(waiting):
            if store.check([f"{rendezvous_id}/ack/{rank}"]):
                waiting.remove(rank)
            elif nonce := _read(store, f"request/{rank}"):
                store.set(f"reply/{nonce.decode()}", rendezvous_id)
        return not waiting

    if not poll(all_acknowledged, timeout):
        ranks = ", ".join(map(str, sorted(waiting)))
        raise TimedOutError(f"timed out after {timeout:g} s waiting for rank {ranks} to arrive", min(waiting))
    return rendezvous_id


def _wait_for_rank_0(store: dist.Store, key: str, timeout: float) -> str:
    if not poll(lambda: store.check([key]), timeout):
        raise TimedOutError(f"timed out after {timeout:g} s waiting for rank 0 to arrive", 0)
    return store.get(key).decode()


def _request_rendezvous_id(store: dist.Store, rank: int, timeout: float) -> str:
    """On the other ranks. The acknowledgement also tells rank 0 how this rank addresses the store."""
    nonce = secrets.token_hex(8)
    store.set(f"request/{rank}", nonce)
    rendezvous_id = _wait_for_rank_0(store, f"reply/{nonce}", timeout)
    store.set(f"{rendezvous_id}/ack/{rank}", _host_of(store) or _NO_HOST)
    return rendezvous_id


def _interface() -> str | None:
    if setting_text("GRADSYNC_INTERFACE"):
        return None
    return os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip() or None


def _host_of(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _master_addr(store: dist.Store, rendezvous_id: str, rank: int, size: int, timeout: float) -> str | None:
    """Chooses master_addr, which is normally the host name of the TCPStore.

    Given a loopback address, the library listens only on loopback. That is right only if every rank
    reaches the store that way. Otherwise the ranks that do must use the address that a remote rank uses.
    """
    own = _host_of(store)
    if rank == 0:
        hosts = (store.get(f"{rendezvous_id}/ack/{other}").decode() for other in range(1, size))
        outside = next((host for host in hosts if host != _NO_HOST and not _is_loopback(host)), own)
        store.set(f"{rendezvous_id}/master", outside or "localhost")
    return _wait_for_rank_0(store, f"{rendezvous_id}/master", timeout) if own and _is_loopback(own) else own


def timeout_seconds(timeout: timedelta) -> float:
    """PyTorch always passes a timeout, so GRADSYNC_TIMEOUT_MS overrides only PyTorch's default one."""
    setting = setting_text("GRADSYNC_TIMEOUT_MS")
    if timeout == dist.constants.default_pg_timeout and setting.isdecimal():
        return int(setting) / 1000
    return timeout.total_seconds()


def rendezvous(store: dist.Store, rank: int, size: int, timeout: float) -> Group:
    """Collective. Creates a group under a key prefix that no earlier rendezvous has used.

    The store may hold stale keys: torchrun keeps it across restarts, and PyTorch reuses a prefix after
    destroy_process_group. So rank 0 draws a random id to serve as the prefix. Each other rank posts a
    fresh nonce and reads the id from a key named after that nonce, which cannot be stale.
    """
    store = dist.PrefixStore("gradsync", store)
    rendezvous_id = (
        _serve_rendezvous_id(store, size, timeout)
        if rank == 0
        else _request_rendezvous_id(store, rank, timeout)
    )
    return Group(
        rank=rank,
        world_size=size,
        store=_StoreAdapter(dist.PrefixStore(rendezvous_id, store)),
        master_addr=_master_addr(store, rendezvous_id, rank, size, timeout),
        job_id=rendezvous_id,
        interface_name=_interface(),
        timeout=timeout,
    )
