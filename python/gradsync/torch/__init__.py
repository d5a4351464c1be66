"""Importing this makes "gradsync" a backend of torch.distributed."""

import math

import torch
import torch.distributed as dist

from ..errors import ArgumentError
from ._backend import RELEASE, register, session_of, shared_tensor
from ._hook import CompressionState, compression_hook

__all__ = ["CompressionState", "compression_hook", "register", "zeros"]

if RELEASE < (2, 11):
    raise ImportError(f"gradsync.torch needs PyTorch 2.11 or later, not {torch.__version__}")

register()


def zeros(
    *shape: int, dtype: torch.dtype | None = None, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """Local. A CPU tensor that ranks on this host reduce where it lies, with no copy."""
    session = session_of(group or dist.distributed_c10d._get_default_group())
    if session is None:
        raise ArgumentError("the process group's backend for CPU tensors is not gradsync")
    return shared_tensor(session, math.prod(shape), dtype or torch.get_default_dtype()).view(shape)
