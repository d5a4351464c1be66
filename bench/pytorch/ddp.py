"""Times what synchronisation adds to a DDP step, on gradsync and on Gloo, in one run.

    gradsync run --no-bind -n 2 -- python bench/pytorch/ddp.py

The baseline is the same forward and backward pass without DDP, on all ranks at once. So the time added
includes DDP's own copies into and out of its buckets, which no backend can save. A hook that sends
nothing shows those. The limit is a hook that also passes once over each bucket, as any reduction must. The
buckets are in shared memory, unless DDP_DISABLE_COMM_MEM=1.
"""

import argparse
import ctypes
import os
from functools import partial

import torch
import torch.distributed as dist
from timing import compare, report, start
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

LAYERS, WIDTH, BATCH = 24, 1024, 16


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


def one_pass_hook(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    bucket.buffer().neg_()
    return noop_hook(state, bucket)


def shares(
    groups: dict[str, dist.ProcessGroup], rounds: int, width: int = WIDTH, batch_size: int = BATCH
) -> list[tuple[float, float]]:
    """Prints the table, and returns our share of Gloo's time and the limit's, without and with views."""
    keep_freed_memory()
    os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")
    batch, alone = torch.randn(batch_size, width), network(width)
    parameters = sum(parameter.numel() for parameter in alone.parameters())
    report(f"\nDDP, {parameters / 1e6:.1f} M parameters, {dist.get_world_size()} ranks, milliseconds")
    report(
        f"{'gradient_as_bucket_view':23} {'no DDP':>8} {'gloo adds':>10} {'gradsync adds':>14} {'share':>6} "
        f"{'copies':>8} {'limit':>8} {'share':>6}"
    )
    found = []
    for views in (False, True):
        wrapped = {
            name: DistributedDataParallel(network(width), process_group=group, gradient_as_bucket_view=views)
            for name, group in (groups | dict.fromkeys(("copies", "limit"), groups["gradsync"])).items()
        }
        wrapped["copies"].register_comm_hook(None, noop_hook)
        wrapped["limit"].register_comm_hook(None, one_pass_hook)
        models = {"alone": alone, **wrapped}
        actions = {name: partial(step, model, batch) for name, model in models.items()}
        base, *totals = (1e3 * seconds for seconds in compare(actions, rounds, 0).values())
        gloo, ours, copies, limit = (total - base for total in totals)
        report(
            f"{views!s:23} {base:8.1f} {gloo:10.1f} {ours:14.1f} {ours / gloo:6.2f} "
            f"{copies:8.1f} {limit:8.1f} {limit / gloo:6.2f}"
        )
        found.append((ours / gloo, limit / gloo))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--width", type=int, default=WIDTH)
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    groups = start()
    report(f"PyTorch {torch.__version__}")
    shares(groups, options.rounds, options.width, options.batch)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
