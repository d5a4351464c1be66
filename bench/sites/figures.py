"""Trains the GPT example between four sites: by local steps, torchft's DiLoCo, and a sync in each step.

    python bench/sites/figures.py [--plot docs/performance/sites.svg]

It needs two idle cores, torchft, and bench_delay_line from the release build. The manual has
the method. The exit status is 1 if a goal is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from matplotlib import rcParams
from matplotlib.figure import Figure

HERE = Path(__file__).resolve().parent
HOSTS, BATCH, CONTEXT, LOCAL_STEPS = 4, 8, 32, 24
OURS = f"--local-steps {LOCAL_STEPS} --compression topk-2bit:0.04 --outer-rate 3"
TORCHFT = "--torchft --outer-rate 1 --outer-momentum 0.6"
WARM_UP = 2  # steps that a run which is cut short does not count
RESTARTING = ["bash", "-c", 'while "$@"; status=$?; ((status == 137)); do :; done; exit $status', "rank"]


class Entry(NamedTuple):
    rank: int
    step: int
    time: float
    ranks: int
    micro_batches: int
    sent_bytes: int


@dataclass
class Logs:
    processes: list[list[Entry]]
    losses: list[tuple[int, float]]


@dataclass
class Run:
    name: str
    curve: list[tuple[float, float]]  # seconds and held-out loss
    bytes_a_step: float  # of the mean host
    extrapolated: bool = False

    def seconds_to(self, target: float) -> float | None:
        for (before, above), (after, below) in pairwise([self.curve[0], *self.curve]):
            if below <= target:
                return (
                    after
                    if above <= target
                    else after - (after - before) * (target - below) / (above - below)
                )
        return None


def train(options: argparse.Namespace, arguments: str, on_link: bool = True) -> Logs:
    link = [str(HERE.parent / "reducer/slow-link"), "--hosts", str(HOSTS), "--rate", options.rate]
    link += [
        "--round-trip",
        options.round_trip,
        "--loss",
        options.loss,
        "--congestion",
        options.congestion,
        "--",
    ]
    one_host = [sys.executable, "-m", "gradsync", "run", "-n", str(HOSTS), "--no-bind", "--"]
    sizes = f"--micro-batches {HOSTS} --batch {BATCH} --context {CONTEXT} --dropout 0 --width {options.width}"
    settings = {"GRADSYNC_ENCRYPT": "on"} if on_link else {}
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, str(HERE / "rank.py"), folder, *sizes.split(), *arguments.split()]
        subprocess.run(
            [*link, *RESTARTING, *program] if on_link else [*one_host, *program],
            env=os.environ
            | settings
            | {
                "OMP_NUM_THREADS": "1",
                "TORCHFT_USE_OTEL": "false",
                "RUST_LOG": "error",
                "TORCH_CPP_LOG_LEVEL": "ERROR",
            },
            check=True,
        )
        logs = [log.read_text().splitlines() for log in Path(folder).glob("*.jsonl")]
        losses = Path(folder, "losses.json")
        return Logs(
            sorted([Entry(*json.loads(line)) for line in lines] for lines in logs if lines),
            json.loads(losses.read_text()) if losses.exists() else [],
        )


def whole(options: argparse.Namespace) -> str:
    return f"--steps {options.steps} --evaluate-every {options.evaluate_every}"


def bytes_a_step(processes: list[list[Entry]]) -> float:
    return fmean((log[-1].sent_bytes - log[0].sent_bytes) / (log[-1].step - log[0].step) for log in processes)


def run_whole(options: argparse.Namespace, name: str, arguments: str) -> Run:
    logs = train(options, f"{whole(options)} {arguments}")
    start = min(log[0].time for log in logs.processes)
    curve = [(logs.processes[0][step].time - start, loss) for step, loss in logs.losses]
    return Run(name, curve, bytes_a_step(logs.processes))


def run_cut(options: argparse.Namespace, methods: dict[str, str]) -> list[Run]:
    """The link changes no result of these methods. So each trains to the end on one host, and over the link
    only for long enough to time its step. They hardly use a core then, and so run side by side.
    """
    with ThreadPoolExecutor() as pool:
        cut = f"--steps {options.steps} --seconds {options.cut}"
        timings = list(pool.map(lambda method: train(options, f"{cut} {method}"), methods.values()))
    runs = []
    for (name, method), timing in zip(methods.items(), timings, strict=True):
        # The last entry follows the leaving.
        processes = [log[WARM_UP:-1] for log in timing.processes]
        if min(map(len, processes)) < 2:
            raise SystemExit(f"{name} took too few steps in {options.cut} s: raise --cut")
        seconds = fmean((log[-1].time - log[0].time) / (len(log) - 1) for log in processes)
        losses = train(options, f"{whole(options)} {method}", on_link=False).losses
        runs.append(
            Run(name, [(step * seconds, loss) for step, loss in losses], bytes_a_step(processes), True)
        )
    return runs


def run_with_kills(options: argparse.Namespace) -> float:
    """Returns the share of the undisturbed tokens a second that is left."""
    period, seconds = options.kill_every, options.kills * options.kill_every
    logs = train(options, f"{OURS} --steps 100000 --seconds {seconds} --kill-every {period}")
    start = min(log[0].time for log in logs.processes)
    by_rank = [[log for log in logs.processes if log[0].rank == rank] for rank in range(HOSTS)]
    restarts = [(lives[0], lives[1]) for lives in by_rank if len(lives) == 2]
    if len(restarts) != options.kills:
        raise SystemExit(f"{len(restarts)} of the {options.kills} ranks that were killed came back")

    def computed(begin: float, end: float) -> int:
        return sum(
            entry.micro_batches for log in logs.processes for entry in log if begin < entry.time <= end
        )

    # A rank that dies loses the steps of its current round.
    lost = sum(
        entry.micro_batches
        for dead, _ in restarts
        for entry in dead
        if entry.step > dead[-1].step // LOCAL_STEPS * LOCAL_STEPS
    )
    calm = period / 3
    undisturbed = fmean(computed(dead[-1].time - calm, dead[-1].time) / calm for dead, _ in restarts)
    disturbed: float = (computed(start, start + seconds) - lost) / seconds
    away = ", ".join(f"{new[0].time - dead[-1].time:.1f}" for dead, new in restarts)
    print(
        f"\nA kill every {period:g} s: {disturbed * BATCH * CONTEXT:,.0f} tokens a second, against "
        f"{undisturbed * BATCH * CONTEXT:,.0f} before each kill. The ranks were away for {away} s."
    )
    return disturbed / undisturbed


def print_table(runs: list[Run], dense: Run, target: float) -> None:
    print(f"\n{'':42} {'loss':>6} {'seconds':>8} {f'to {target:.3f}':>9} {'bytes a step':>13} {'fewer':>7}")
    for run in runs:
        (seconds, loss), reached = run.curve[-1], run.seconds_to(target)
        print(
            f"{run.name + ' (extrapolated)' * run.extrapolated:42} {loss:6.3f} {seconds:8.1f} "
            f"{'never' if reached is None else f'{reached:.1f}':>9} {run.bytes_a_step:13,.0f} "
            f"{dense.bytes_a_step / run.bytes_a_step:6.0f}x"
        )


def judge(what: str, value: float, goal: float, met: bool) -> bool:
    print(f"{what}: {value:.3f}; goal: {goal:.3f}, {'met' if met else 'MISSED'}")
    return met


def judge_time(ours: Run, name: str, others: list[Run], target: float, goal: float) -> bool:
    times = [seconds for run in others if (seconds := run.seconds_to(target))]
    share = (ours.seconds_to(target) or 0) / min(times, default=float("inf"))
    return judge(f"Time to that loss, over {name}", share, goal, share <= goal)


def draw(runs: list[Run], title: str, path: Path) -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gradsync"})
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        label, style = (f"{run.name} (time extrapolated)", "--") if run.extrapolated else (run.name, "-")
        axes.plot(*zip(*run.curve, strict=True), style, label=label, marker="o", markevery=[-1])
    axes.set(title=title, xlabel="seconds of training", ylabel="held-out loss, nats a byte", xscale="log")
    axes.grid(alpha=0.3, which="both")
    axes.legend(loc="lower left", fontsize="small")
    figure.savefig(path, metadata={"Date": None})


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rate", default="10mbit")
    parser.add_argument("--round-trip", default="100", help="ms")
    parser.add_argument("--loss", default="1", help="percent")
    parser.add_argument("--congestion", default="bbr", choices=["bbr", "cubic"])
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--steps", type=int, default=1440)
    parser.add_argument("--evaluate-every", type=int, default=4 * LOCAL_STEPS, help="steps")
    parser.add_argument("--cut", type=float, default=40, help="seconds of a run with a sync in each step")
    parser.add_argument("--kills", type=int, default=3, choices=range(HOSTS + 1))
    parser.add_argument("--kill-every", type=float, default=60, help="seconds")
    parser.add_argument("--without-torchft", action="store_true")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if options.steps % options.evaluate_every or options.evaluate_every % (4 * LOCAL_STEPS):
        parser.error(f"--evaluate-every must divide --steps, and be a multiple of {4 * LOCAL_STEPS}")
    if not options.without_torchft and not find_spec("torchft"):
        parser.error("torchft is missing: use `python/env --install frameworks`, or pass --without-torchft")
    return options


def main() -> None:
    options = parse_options()
    ours = run_whole(options, "local steps", OURS)
    streaming = run_whole(options, "local steps, overlap", f"{OURS} --overlap --fragments 3")
    peers = [
        run_whole(options, f"torchft DiLoCo, H = {steps}", f"{TORCHFT} --local-steps {steps}")
        for steps in (() if options.without_torchft else (LOCAL_STEPS, 2 * LOCAL_STEPS, 4 * LOCAL_STEPS))
    ]
    dense, topk = run_cut(options, {"dense": "", "topk:0.01": "--compression topk:0.01"})
    runs, loss = [ours, streaming, *peers, topk, dense], ours.curve[-1][1]
    target = max(run.curve[-1][1] for run in (ours, *peers[:1]))
    print_table(runs, dense, target)
    if options.plot:
        link = f"{options.rate}, {options.round_trip} ms, {options.loss}% loss"
        draw(runs, f"The GPT example on {HOSTS} hosts: {link}", options.plot)

    fewer = dense.bytes_a_step / ours.bytes_a_step
    met = [
        judge("Fewer bytes than dense", fewer, 800, fewer >= 800),
        judge_time(ours, "dense's", [dense], target, 0.1),
    ]
    if peers:
        met.append(judge_time(ours, "torchft's best", peers, target, 0.5))
        met.append(judge("Loss at equal tokens", loss, peers[0].curve[-1][1], loss <= peers[0].curve[-1][1]))
    if options.kills:
        share = run_with_kills(options)
        met.append(judge("Share of the undisturbed tokens a second", share, 0.9, share >= 0.9))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
