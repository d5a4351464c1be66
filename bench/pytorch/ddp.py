"""Times what synchronisation adds to a DDP step, on gradsync and on Gloo, in one run.

    gradsync run -n 2 -- python bench/pytorch/ddp.py

The baseline is the same forward and backward pass without DDP, on all ranks at once. So the time added
includes DDP's own copies into and out of its buckets, which no backend can save. The buckets are in
shared memory, unless DDP_DISABLE_COMM_MEM=1.
"""

import argparse
import ctypes
import os
from functools import partial

import torch
import torch.distributed as dist
from timing import compare, report, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel

LAYERS = 24


def keep_freed_memory() -> None:
    """Or malloc returns the gradients of some models to the kernel at every step, and not of others."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 32 << 20)


def network(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(LAYERS))
    )


def step(model: nn.Module, batch: torch.Tensor) -> None:
    model.zero_grad()
    model(batch).sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    keep_freed_memory()
    os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")
    groups, batch = start(), torch.randn(options.batch, options.width)

    alone = network(options.width)
    parameters = sum(parameter.numel() for parameter in alone.parameters())
    report(
        f"PyTorch {torch.__version__}, {parameters / 1e6:.1f} M parameters, {dist.get_world_size()} ranks, ms"
    )
    report(
        f"{'gradient_as_bucket_view':23} {'no DDP':>8} {'gloo adds':>10} {'gradsync adds':>14} {'share':>6}"
    )
    for views in (False, True):
        models = {"alone": alone} | {
            name: DistributedDataParallel(
                network(options.width), process_group=group, gradient_as_bucket_view=views
            )
            for name, group in groups.items()
        }
        actions = {name: partial(step, model, batch) for name, model in models.items()}
        base, *totals = (1e3 * seconds for seconds in compare(actions, options.rounds, 0).values())
        gloo, ours = (total - base for total in totals)
        report(f"{views!s:23} {base:8.1f} {gloo:10.1f} {ours:14.1f} {ours / gloo:6.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
