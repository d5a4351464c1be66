"""Times torch.distributed.all_reduce on gradsync and on Gloo, in one run.

    gradsync run -n 2 -- python bench/pytorch/allreduce.py

Any launcher that sets RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT will do, on one host or several.
"""

import argparse
import statistics
from functools import partial

import torch
import torch.distributed as dist
from timing import compare, report, start

import gradsync.torch

SIZES = [8 * 4**power for power in range(13)]  # 8 B to 128 MiB
UNITS = {"K": 2**10, "M": 2**20, "G": 2**30}


def parse_size(text: str) -> int:
    return int(text[:-1]) * UNITS[text[-1]] if text[-1] in UNITS else int(text)


def check(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Makes sure of the result, and leaves zeros, which no number of sums overflows."""
    dist.all_reduce(tensor.fill_(1), group=group)
    if not torch.all(tensor == group.size()):
        raise SystemExit(f"{dist.get_backend(group)} gave a wrong sum")
    tensor.zero_()


def sweep(groups: dict[str, dist.ProcessGroup], dtype: torch.dtype, sizes: list[int], rounds: int) -> None:
    report(f"\n{dtype}, {dist.get_world_size()} ranks, microseconds")
    report(f"{'bytes':>10} {'gloo':>11} {'gradsync':>11} {'ratio':>7} {'shared':>11} {'ratio':>7}")
    ratios = []
    for size in sizes:
        count = size // dtype.itemsize
        plain = torch.zeros(count, dtype=dtype)
        cases = {name: (plain, group) for name, group in groups.items()}
        cases["shared"] = (gradsync.torch.zeros(count, dtype=dtype), groups["gradsync"])
        for tensor, group in cases.values():
            check(tensor, group)
        actions = {
            name: partial(dist.all_reduce, tensor, group=group) for name, (tensor, group) in cases.items()
        }
        gloo, ours, shared = (1e6 * seconds for seconds in compare(actions, rounds, 0.02).values())
        report(f"{size:10} {gloo:11.1f} {ours:11.1f} {gloo / ours:7.1f} {shared:11.1f} {gloo / shared:7.1f}")
        ratios.append(gloo / ours)
    report(
        f"ordinary tensors: geometric mean {statistics.geometric_mean(ratios):.1f}, least {min(ratios):.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", nargs="+", type=parse_size, default=SIZES, help="bytes, such as 8 or 25M")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    groups = start()
    report(f"PyTorch {torch.__version__}; 'shared' is gradsync on a tensor from gradsync.torch.zeros")
    for dtype in options.dtypes:
        sweep(groups, getattr(torch, dtype), options.sizes, options.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
