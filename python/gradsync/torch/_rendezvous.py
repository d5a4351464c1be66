"""Forms a group through PyTorch's store."""

import ipaddress
import os
import secrets
from datetime import timedelta

import torch.distributed as dist

from .._errors import TimedOutError
from .._group import Group
from .._request import poll

_NO_HOST = "-"


def _read(store: dist.Store, key: str) -> bytes | None:
    return store.get(key) if store.check([key]) else None


class _Mapping:
    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def __setitem__(self, key: str, value: bytes) -> None:
        self._store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes | None:
        return _read(self._store, key)


def _hand_out_name(store: dist.Store, size: int, timeout: float) -> str:
    name, waiting = secrets.token_hex(8), set(range(1, size))

    def all_have_it() -> bool:
        for rank in sorted(waiting):
            if store.check([f"{name}/thanks/{rank}"]):
                waiting.remove(rank)
            elif question := _read(store, f"question/{rank}"):
                store.set(f"answer/{question.decode()}", name)
        return not waiting

    if not poll(all_have_it, timeout):
        ranks = ", ".join(map(str, sorted(waiting)))
        raise TimedOutError(f"timed out after {timeout:g} s waiting for rank {ranks} to arrive", min(waiting))
    return name


def _await_rank_0(store: dist.Store, key: str, timeout: float) -> str:
    if not poll(lambda: store.check([key]), timeout):
        raise TimedOutError(f"timed out after {timeout:g} s waiting for rank 0 to arrive", 0)
    return store.get(key).decode()


def _ask_for_name(store: dist.Store, rank: int, timeout: float) -> str:
    question = secrets.token_hex(8)
    store.set(f"question/{rank}", question)
    name = _await_rank_0(store, f"answer/{question}", timeout)
    store.set(f"{name}/thanks/{rank}", _host_of(store) or _NO_HOST)
    return name


def _interface() -> str | None:
    if os.environ.get("GRADSYNC_INTERFACE", "").strip():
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


def _master(store: dist.Store, name: str, rank: int, size: int, timeout: float) -> str | None:
    """Given a loopback address, the library listens nowhere else. That is right only if every rank reaches
    the store there; otherwise those that do take the address that another rank uses."""
    own = _host_of(store)
    if rank == 0:
        hosts = (store.get(f"{name}/thanks/{other}").decode() for other in range(1, size))
        outside = next((host for host in hosts if host != _NO_HOST and not _is_loopback(host)), own)
        store.set(f"{name}/master", outside or "localhost")
    return _await_rank_0(store, f"{name}/master", timeout) if own and _is_loopback(own) else own


def seconds(timeout: timedelta) -> float:
    """PyTorch always passes a timeout, so only its default gives way to GRADSYNC_TIMEOUT_MS."""
    setting = os.environ.get("GRADSYNC_TIMEOUT_MS", "").strip(" \t\r\n\"'")
    if timeout == dist.constants.default_pg_timeout and setting.isdecimal():
        return int(setting) / 1000
    return timeout.total_seconds()


def meet(store: dist.Store, rank: int, size: int, timeout: float) -> Group:
    """The store may hold the keys of an earlier life: torchrun keeps it across restarts, and PyTorch
    reuses a prefix after destroy_process_group. So rank 0 first invents a name for this meeting, and gives
    it to each rank in answer to a question that only this life can have asked."""
    store = dist.PrefixStore("gradsync", store)
    name = _hand_out_name(store, size, timeout) if rank == 0 else _ask_for_name(store, rank, timeout)
    return Group(
        rank=rank,
        world_size=size,
        store=_Mapping(dist.PrefixStore(name, store)),
        master_addr=_master(store, name, rank, size, timeout),
        job_id=name,
        interface_name=_interface(),
        timeout=timeout,
    )
