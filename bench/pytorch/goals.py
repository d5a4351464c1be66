"""Measures the PyTorch backend against each of its goals, and exits 1 if one is missed.

    gradsync run --no-bind -n 2 -- python bench/pytorch/goals.py

It times the smallest all_reduce beside PyTorch's fake backend, which does nothing, and then runs
allreduce.py on float32, and ddp.py. A limit is the figure of a backend that only passes once over the data.

PyTorch's flight recorder follows our calls but not the fake backend's. "Unrecorded" is a group without it.
"""

import argparse
import os
import sys
from functools import partial
from typing import Any, cast
from unittest import mock

import torch
import torch.distributed as dist
from allreduce import SIZES, parse_size, sweep
from ddp import WIDTH, shares
from timing import compare, fake_group, report, start


def all_reduce(tensor: torch.Tensor, group: dist.ProcessGroup, asynchronous: bool) -> None:
    work: Any = dist.all_reduce(tensor, group=group, async_op=asynchronous)
    if asynchronous:
        work.wait()


def overheads(ours: dist.ProcessGroup, rounds: int) -> list[float]:
    """Prints the table, and returns our time over the fake backend's, blocking and asynchronous."""
    report(f"\nall_reduce of 8 bytes, {dist.get_world_size()} ranks, microseconds")
    report(f"{'':12} {'fake':>8} {'gradsync':>9} {'ratio':>6} {'unrecorded':>11} {'ratio':>6}")
    groups, tensor, ratios = {"fake": fake_group(), "gradsync": ours}, torch.zeros(2), []
    with mock.patch.dict(os.environ, TORCH_FR_BUFFER_SIZE="0"):
        groups["unrecorded"] = cast(dist.ProcessGroup, dist.new_group(backend="gradsync"))
    for form, asynchronous in (("blocking", False), ("asynchronous", True)):
        actions = {name: partial(all_reduce, tensor, group, asynchronous) for name, group in groups.items()}
        fake, own, bare = (1e6 * seconds for seconds in compare(actions, rounds, 0.05).values())
        report(f"{form:12} {fake:8.1f} {own:9.1f} {own / fake:6.2f} {bare:11.1f} {bare / fake:6.2f}")
        ratios.append(own / fake)
    return ratios


def judge(work: str, figure: float, limit: float, goal: float, is_speed: bool = False) -> bool:
    met = figure >= goal if is_speed else figure <= goal
    report(f"{work:58} {figure:7.2f} {limit:7.2f} {goal:7.2f}  {'met' if met else 'MISSED'}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", nargs="+", type=parse_size, default=SIZES, help="bytes, such as 8 or 25M")
    parser.add_argument("--width", type=int, default=WIDTH, help="of DDP's model")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    groups = start()
    report(f"PyTorch {torch.__version__}")
    blocking, asynchronous = overheads(groups["gradsync"], options.rounds)
    speed = sweep(groups, torch.float32, options.sizes, options.rounds)
    copied, viewed = shares(groups, options.rounds, options.width)
    report(f"\n{'':58} {'figure':>7} {'limit':>7} {'goal':>7}")
    met = [
        judge("8 bytes, time over the fake backend's: blocking", blocking, 1, goal=2),
        judge("The same, asynchronous and waited for", asynchronous, 1, goal=3.5),
        judge("all_reduce, speed over Gloo's", *speed, goal=10, is_speed=True),
        judge("Time that DDP adds, as a share of Gloo's", *copied, goal=0.33),
        judge("The same, with bucket views", *viewed, goal=0.2),
    ]
    dist.destroy_process_group()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
