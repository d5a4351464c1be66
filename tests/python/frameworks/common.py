"""The model and the data of these scripts, and the line that each rank ends with."""

import sys

import torch
from torch import nn

STEPS, BATCH = 6, 8


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 1))


def samples():
    inputs = torch.randn(3 * STEPS * BATCH, 64, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :8].sum(1, keepdim=True))


def batch(step, rank):
    return samples()[(3 * step + rank) * BATCH : (3 * step + rank + 1) * BATCH]


def loss_of(model, inputs, targets):
    return nn.functional.mse_loss(model(inputs), targets)


def final_loss(model):
    """Ranks train on different samples, so this is equal on all only if they averaged their gradients."""
    with torch.no_grad():
        return loss_of(model, *samples().tensors).item()


def report(loss):
    sys.stdout.write(f"\nfinal loss {loss!r}\n")
    sys.stdout.flush()
