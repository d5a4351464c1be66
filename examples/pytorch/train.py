"""Trains a small convolutional network on Fashion-MNIST with DDP, once on each backend.

    torchrun --nproc-per-node 2 examples/pytorch/train.py

This is an ordinary DDP script. The import of gradsync.torch and the backend's name are all that is ours.
"""

import argparse
import gzip
import itertools
import math
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gradsync.torch  # noqa: F401

FOLDER = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))


def read(name: str, header_bytes: int) -> Tensor:
    path = FOLDER / f"{name}-ubyte.gz"
    if not path.exists():
        raise SystemExit(f"{path} is missing: install dataset-fashion-mnist, or set FASHION_MNIST_DIR")
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)[header_bytes:]


def load(part: str) -> TensorDataset:
    return TensorDataset(
        read(f"{part}-images-idx3", 16).view(-1, 1, 28, 28), read(f"{part}-labels-idx1", 8).long()
    )


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 7 * 7, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )


def train(model: nn.Module, data: TensorDataset, steps: int, batch: int) -> float:
    """Returns the median time of a step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    sampler: DistributedSampler[int] = DistributedSampler(data)
    loader = DataLoader(data, batch, sampler=sampler)
    times: list[float] = []
    for epoch in range(math.ceil(steps / len(loader))):
        sampler.set_epoch(epoch)
        for images, labels in itertools.islice(loader, steps - len(times)):
            start = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images / 255), labels).backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.no_grad()
def evaluate(model: nn.Module, data: TensorDataset) -> list[float]:
    """The mean loss and the accuracy. Each rank takes a share of the images."""
    images, labels = (tensor[dist.get_rank() :: dist.get_world_size()] for tensor in data.tensors)
    logits = model(images / 255)
    loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
    totals = torch.stack([loss, (logits.argmax(1) == labels).sum()])
    dist.all_reduce(totals)
    return (totals / len(data)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", nargs="+", choices=["gloo", "gradsync"], default=["gloo", "gradsync"])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=32, help="images a step on each rank")
    options = parser.parse_args()
    training, test = load("train"), load("t10k")

    for backend in options.backend:
        dist.init_process_group(backend)
        torch.manual_seed(0)
        model = DistributedDataParallel(network())
        seconds = train(model, training, options.steps, options.batch)
        loss, accuracy = evaluate(model.module, test)
        if dist.get_rank() == 0:
            print(
                f"{backend:8}  test loss {loss:.6f}  accuracy {accuracy:.2%}  {seconds * 1e3:.2f} ms a step"
            )
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
