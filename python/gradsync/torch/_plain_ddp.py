"""Warns once that GRADSYNC_COMPRESSION has no effect on a DDP model that lacks the compression hook."""

import os
import warnings
import weakref
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

hooked_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_registration: Any = None
_has_warned = False


def _setting() -> str | None:
    setting = os.environ.get("GRADSYNC_COMPRESSION", "").strip(" \t\r\n\"'")
    return None if setting.lower() in ("", "none") else setting


def warn_of_ignored_compression() -> None:
    """If the variable is set, watches the DDP models that are made from now on."""
    global _registration
    if _registration is None and _setting():
        _registration = register_module_module_registration_hook(_watch_model)


def _watch_model(parent: nn.Module, name: str, _child: nn.Module) -> None:
    """A communication hook is registered after the model is made, so the check waits for a forward pass."""
    if isinstance(parent, DistributedDataParallel) and name == "module":
        parent.register_forward_pre_hook(_check_model)


def _check_model(model: nn.Module, _inputs: object) -> None:
    global _has_warned
    for key in [key for key, hook in model._forward_pre_hooks.items() if hook is _check_model]:
        del model._forward_pre_hooks[key]
    if _has_warned or model in hooked_models or not (setting := _setting()):
        return
    _has_warned = True
    if _registration is not None:
        _registration.remove()
    warnings.warn(
        f"GRADSYNC_COMPRESSION={setting} has no effect on this DistributedDataParallel model. To compress "
        "its gradients, import CompressionState and compression_hook from gradsync.torch, and call "
        "model.register_comm_hook(CompressionState(model), compression_hook)",
        stacklevel=1,
    )
