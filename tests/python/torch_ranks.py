"""Ranks with a PyTorch process group."""

import pytest
import torch._dynamo  # noqa: F401  Optimizers import it, which would cost every rank seconds.
import torch.distributed as dist

import gradsync.torch  # noqa: F401  Releases before 2.14 do not find the backend by themselves.
from ranks import run_ranks

# Gloo cannot create a group on an interface that does not exist, so whatever works under these is ours.
WITHOUT_GLOO = {"GLOO_SOCKET_IFNAME": "nosuch0", "GRADSYNC_INTERFACE": "lo"}


def needs(major, minor):
    """Marks a test of something that earlier releases do not allow. conftest.py deselects it on them."""
    return pytest.mark.needs_torch(major, minor)


def in_process_group(size, body, backend="gradsync", killed=(), **options):
    def with_group(rank):
        dist.init_process_group(backend, **options)
        result = body(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    return run_ranks(size, with_group, killed)


def gloo_group():
    return dist.new_group(backend="gloo")
