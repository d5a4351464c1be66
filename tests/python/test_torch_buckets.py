"""DDP's buckets, which are PyTorch's own unless DDP_DISABLE_COMM_MEM=0 asks for shared ones."""

import os

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from torch_ranks import in_process_group


def same_as_gloo(variables, dtype=torch.float32, hook=None, **options):
    def body(rank):
        os.environ.update(variables)
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(13, 7, dtype=dtype), torch.nn.Linear(7, 3, dtype=dtype))
        model = DistributedDataParallel(layers, **options)
        if hook:
            model.register_comm_hook(*hook())
        torch.manual_seed(rank)
        for _ in range(4):
            model.zero_grad()
            model(torch.randn(2, 13, dtype=dtype)).abs().sum().backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).tolist()

    assert in_process_group(2, body) == in_process_group(2, body, "gloo")


@pytest.mark.parametrize("variables", [{}, {"DDP_DISABLE_COMM_MEM": "0"}], ids=["default", "shared"])
@pytest.mark.parametrize("views", [False, True])
def test_complex_parameters_get_gloos_gradients(variables, views):
    same_as_gloo(variables, torch.complex64, gradient_as_bucket_view=views)


def test_by_default_a_hook_can_grow_a_bucket_to_any_size():
    def grow(state, bucket):
        size = bucket.buffer().numel()
        bucket.buffer().resize_(100 * size).resize_(size)
        return default_hooks.allreduce_hook(state, bucket)

    same_as_gloo({}, hook=lambda: (None, grow))
