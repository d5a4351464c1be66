"""Ranks with a PyTorch process group."""

import pytest
import torch._dynamo  # noqa: F401  Optimizers import it, which would cost every rank seconds.
import torch.distributed as dist

from gradsync.torch._backend import RELEASE
from ranks import run_ranks


def needs(major, minor):
    return pytest.mark.skipif((major, minor) > RELEASE, reason=f"PyTorch allows this from {major}.{minor}")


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
