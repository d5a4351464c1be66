"""Makes every "gloo" group ours, for GRADSYNC_REPLACE_GLOO.

Programs get Gloo in two ways: by its name, through init_process_group and new_group, or by constructing
torch.distributed.ProcessGroupGloo, as torchft, RPC and TORCH_DISTRIBUTED_DEBUG=DETAIL do. Both are
replaced. PyTorch's own class stays in torch._C._distributed_c10d.
"""

import functools
import inspect
import os
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

from _gradsync_startup import setting_text

from . import _ddp_logger
from ._backend import BACKENDS_IN_PYTHON, DEVICES, WORK_IS_FORWARDED, Backend, ProcessGroup, connect, create
from ._communicator import Communicator

_GLOO = "gloo"
_ORIGINAL: Any = getattr(c10d, "ProcessGroupGloo", None)  # None if PyTorch was built without Gloo


def _log(text: str) -> None:
    """Writes a line as the C library's log does."""
    if setting_text("GRADSYNC_LOG").lower() in ("info", "debug"):
        os.write(2, f"gradsync[{os.getpid()}]: {text}\n".encode())


def _gloo_options() -> Any:
    return _ORIGINAL._Options() if hasattr(_ORIGINAL, "_Options") else c10d.Backend.Options(_GLOO)


class ProcessGroupGloo(Backend):
    """gradsync's backend with Gloo's name, constructor and options. Of those, only the timeout is used."""

    kind = dist.ProcessGroup.BackendType.GLOO

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: Any = dist.constants.default_pg_timeout,
        enable_reconfigure: bool = False,
        *,
        options: Any = None,
    ) -> None:
        if not isinstance(timeout, timedelta | float):
            options = timeout
        if options is not None:
            timeout, enable_reconfigure = options._timeout, getattr(options, "enable_reconfigure", False)
        timeout = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        self._open(connect(store, rank, size, timeout, enable_reconfigure), store, rank, size)
        self._options, self.resizable = options or self._options, enable_reconfigure

    def _open(self, comm: Communicator, store: dist.Store, rank: int, size: int) -> None:
        super()._open(comm, store, rank, size)
        _ddp_logger.protect(self)

    def _adopt(self, comm: Communicator, rank: int, size: int) -> None:
        super()._adopt(comm, rank, size)
        # Gloo's destructor closes its connections, so programs that construct it just drop it.
        weakref.finalize(self, comm.close).atexit = False
        _log(f'rank {rank} of {size} of a "gloo" group runs on gradsync')

    _new_options = staticmethod(_gloo_options)

    def getBackendName(self) -> str:
        return _GLOO


class _WholeGroup(ProcessGroup):
    """Stands for Gloo's class while a release before 2.16 creates a group that has no other backend."""

    backend_class = ProcessGroupGloo

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **_unused: Any) -> None:
        super().__init__(Communicator(store, rank, size, timeout), store, "")
        if BACKENDS_IN_PYTHON:
            self.options = self._get_backend(torch.device("cpu")).options
        else:
            self.options = _gloo_options()
            _log(f'rank {rank} of {size} of a "gloo" group runs on gradsync')

    # Only Python is told this name. In C++, it would make DDP's logger look for Gloo's class.
    def name(self) -> str:
        return _GLOO

    _get_backend_name = name


def _replace_while_creating(create_group: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps _new_process_group_helper, which before 2.16 may ignore a backend registered as "gloo"."""
    signature = inspect.signature(create_group)

    @functools.wraps(create_group)
    def replacing(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        backends = set(distributed_c10d.BackendConfig(given["backend"]).get_device_backend_map().values())
        usual = chosen = vars(distributed_c10d)["ProcessGroupGloo"]
        if given.get("enable_reconfigure") or (backends != {_GLOO} and not BACKENDS_IN_PYTHON):
            if _GLOO in backends:
                chosen = _ORIGINAL
                warnings.warn(
                    f'GRADSYNC_REPLACE_GLOO: this "{given["backend"]}" group stays on Gloo, because this '
                    "release of PyTorch lets no backend written in Python serve it",
                    stacklevel=2,
                )
        elif backends == {_GLOO}:
            chosen = _WholeGroup
        vars(distributed_c10d)["ProcessGroupGloo"] = chosen
        try:
            return create_group(*arguments, **keywords)
        finally:
            vars(distributed_c10d)["ProcessGroupGloo"] = usual

    return replacing


@functools.cache
def replace_gloo() -> None:
    if BACKENDS_IN_PYTHON:
        for name in ("Device", "_Options", "create_device", "create_default_device"):
            if hasattr(_ORIGINAL, name):
                setattr(ProcessGroupGloo, name, getattr(_ORIGINAL, name))
        vars(dist)["ProcessGroupGloo"] = vars(distributed_c10d)["ProcessGroupGloo"] = ProcessGroupGloo
    if WORK_IS_FORWARDED:
        creator = functools.partial(create, backend_class=ProcessGroupGloo)
        dist.Backend.register_backend(_GLOO, creator, extended_api=True, devices=DEVICES)
        # Registering gives every backend the type CUSTOM, after which a group would be named "custom".
        dist.Backend.backend_type_map[_GLOO] = ProcessGroupGloo.kind
    else:
        helper = _replace_while_creating(distributed_c10d._new_process_group_helper)
        vars(distributed_c10d)["_new_process_group_helper"] = helper
    _log('GRADSYNC_REPLACE_GLOO is on: gradsync takes the place of Gloo in PyTorch\'s "gloo" groups')
