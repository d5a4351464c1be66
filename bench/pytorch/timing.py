"""What the PyTorch benchmarks share: a process group on each backend, and a fair way to time them."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import cast

import torch
import torch.distributed as dist

import gradsync.torch  # noqa: F401


def start() -> dict[str, dist.ProcessGroup]:
    torch.set_num_threads(1)
    dist.init_process_group("gradsync")
    return {
        backend: cast(dist.ProcessGroup, dist.new_group(backend=backend)) for backend in ("gloo", "gradsync")
    }


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def _seconds_each(action: Callable[[], object], repeats: int) -> float:
    """The mean time of the action, on the slowest rank."""
    dist.barrier()
    begin = time.perf_counter()
    for _ in range(repeats):
        action()
    elapsed = torch.tensor(time.perf_counter() - begin, dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed) / repeats


def compare(actions: Mapping[str, Callable[[], object]], rounds: int, seconds: float) -> dict[str, float]:
    """Each action's median time. They take turns of about `seconds`, so that a noisy moment hits all."""
    for action in actions.values():
        _seconds_each(action, 2)
    repeats = {name: max(1, int(seconds / _seconds_each(action, 2))) for name, action in actions.items()}
    times = [
        {name: _seconds_each(action, repeats[name]) for name, action in actions.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(turn[name] for turn in times) for name in actions}
