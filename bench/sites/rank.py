"""One rank of one run of figures.py. It trains the GPT example, and logs each step to FOLDER/PID.jsonl.

A line has the step, the time, the ranks, the micro-batches computed and the bytes that the host has sent.
Rank 0 also keeps copies of its weights, and evaluates them once the clock has stopped.
"""

import argparse
import contextlib
import copy
import json
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples/pytorch"))

import gpt
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from gradsync.torch import Elastic

LIGHTHOUSE_PORT = 29510


def sent_bytes() -> int:
    """Whole IP packets that have left this host for the others, or 0 where there is no long link."""
    for line in Path("/proc/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == "far0":
            return int(counters.split()[8])
    return 0


class Training:
    """Its two loops yield the step, the number of ranks and the micro-batches that this rank has computed
    since the last yield. They do so before each step, and so after any sync, and once more at the end.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        rows, self.held_out = gpt.read_text(options.text, options.context)
        self.model, self.optimizer, self.scheduler = gpt.make_model(options)
        self.elastic = Elastic(
            self.model,
            self.optimizer,
            options.micro_batches,
            state=[self.scheduler],
            **({} if options.torchft else self._method()),
        )
        self.batch = self.elastic.loader(TensorDataset(rows), options.batch)

    def _method(self) -> dict[str, Any]:
        names = ["local_steps", "compression", "overlap", "fragments"]
        names += ["outer_rate", "outer_momentum", "local_residual"]
        return {name: getattr(self.options, name) for name in names}

    def update(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.scheduler.step()

    def with_gradsync(self) -> Iterator[tuple[int, int, int]]:
        computed = 0
        for step in self.elastic.steps(self.options.steps):
            yield step, self.elastic.world_size, computed
            computed = 0
            for index in self.elastic.micro_batches():
                self.model(*self.batch(step, index)).backward()
                computed += 1
            self.update()
        yield self.elastic.step, self.elastic.world_size, computed

    def with_torchft(self) -> Iterator[tuple[int, int, int]]:
        """The Elastic never joins a job here. It only supplies the same samples in the same order."""
        from torchft import Manager, ProcessGroupGloo
        from torchft.coordination import LighthouseServer
        from torchft.local_sgd import DiLoCo

        logging.getLogger("torchft").setLevel(logging.ERROR)
        options, rank, ranks = self.options, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        master = os.environ["MASTER_ADDR"]
        lighthouse = LighthouseServer(f"{master}:{LIGHTHOUSE_PORT}", ranks, 60_000) if rank == 0 else None
        store = dist.TCPStore(master, int(os.environ["MASTER_PORT"]), ranks, is_master=rank == 0)
        host = f"{master.rpartition('.')[0]}.{rank + 1}"
        own_store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        manager = Manager(
            ProcessGroupGloo(),
            self.model.load_state_dict,
            self.model.state_dict,
            min_replica_size=ranks,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            store_addr=host,
            store_port=own_store.port,
            hostname=host,
            lighthouse_addr=f"http://{master}:{LIGHTHOUSE_PORT}",
            replica_id=f"replica{rank}",
            init_sync=False,
        )
        manager.start_quorum()  # connects Gloo before the clock starts, as joining does for gradsync
        outer = torch.optim.SGD(
            self.model.parameters(), options.outer_rate, options.outer_momentum, nesterov=True
        )
        with DiLoCo(
            manager, [self.model], self.optimizer, outer, options.local_steps, use_bucketization=True
        ):
            for step in range(options.steps):
                yield step, ranks, int(step > 0)
                self.optimizer.zero_grad()
                self.model(*self.batch(step, rank)).backward()
                self.update()
        yield options.steps, ranks, 1
        if manager.current_step() != options.steps // options.local_steps:
            raise SystemExit("some of torchft's outer steps did not commit")
        store.set(f"done{rank}", "")
        if lighthouse:
            store.wait([f"done{other}" for other in range(ranks)])
        manager.shutdown(wait=False)


def schedule(moment: float, action: Callable[[], None]) -> None:
    timer = threading.Timer(moment - time.monotonic(), action)
    timer.daemon = True
    timer.start()


def start_timers(options: argparse.Namespace, elastic: Elastic) -> None:
    """The hosts are namespaces of one machine, so they share a clock, and the first step's time."""
    began = options.folder / "began"
    with contextlib.suppress(FileExistsError):
        began.symlink_to(str(time.monotonic()))
    start, rank = float(began.readlink().name), int(os.environ["RANK"])
    schedule(start + options.seconds, elastic.leave)
    death = start + (rank + 0.5) * options.kill_every
    if time.monotonic() < death and (rank + 1) * options.kill_every <= options.seconds:
        schedule(death, lambda: os.kill(os.getpid(), signal.SIGKILL))


def main() -> None:
    parser = gpt.make_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--torchft", action="store_true")
    parser.add_argument("--evaluate-every", type=int, help="steps")
    parser.add_argument("--seconds", type=float, help="after which all ranks leave")
    parser.add_argument(
        "--kill-every",
        type=float,
        default=math.inf,
        help="seconds; rank r dies in the middle of the r-th period",
    )
    options = parser.parse_args()
    torch.set_num_threads(1)

    training, rank = Training(options), int(os.environ["RANK"])
    loop = training.with_torchft() if options.torchft else training.with_gradsync()
    weights = {}
    with (options.folder / f"{os.getpid()}.jsonl").open("w", buffering=1) as log:
        for number, (step, ranks, computed) in enumerate(loop):
            if number == 0 and options.seconds:
                start_timers(options, training.elastic)
            print(json.dumps([rank, step, time.monotonic(), ranks, computed, sent_bytes()]), file=log)
            if rank == 0 and options.evaluate_every and step and step % options.evaluate_every == 0:
                weights[step] = copy.deepcopy(training.model.state_dict())
    training.elastic.close()

    losses = {}
    for step, state in weights.items():
        training.model.load_state_dict(state)
        losses[step] = gpt.held_out_loss(training.model, training.held_out)
    if losses:
        (options.folder / "losses.json").write_text(json.dumps(list(losses.items())))


if __name__ == "__main__":
    main()
