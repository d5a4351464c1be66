"""Trains a small byte-level GPT to the same weights on any number of ranks, as they come and go.

    gradsync run -n 2 --threads 1 --keep-going -- python examples/pytorch/gpt.py

With --local-steps it trains over a slow link, and the weights then depend on the ranks.

The text is The Free On-line Dictionary of Computing, http://foldoc.org/, Editor Denis Howe, which is under
the GNU Free Documentation License. Debian packages it as dict-foldoc.
"""

import argparse
import gzip
import hashlib
import math
import signal
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import TensorDataset

from gradsync.torch import Elastic

BYTES = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attention_in(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class GPT(nn.Module):
    """A decoder-only transformer on bytes, with about 12 * layers * width**2 parameters."""

    def __init__(self, layers: int, width: int, heads: int, context: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, width)
        self.positions = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss, in nats, of predicting each byte of each row from the bytes before it."""
        inputs, targets = text[:, :-1].long(), text[:, 1:].long()
        logits = self.head(self.blocks(self.embedding(inputs) + self.positions))
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def read_text(path: Path, context: int) -> tuple[Tensor, Tensor]:
    """The training rows and the held-out ones, which are every hundredth. A row has context + 1 bytes."""
    if not path.exists():
        raise SystemExit(f"{path} is missing: install dict-foldoc, or name another file with --text")
    data = gzip.decompress(path.read_bytes()) if path.suffix in (".gz", ".dz") else path.read_bytes()
    text = bytearray(b" ".join(data.split()))
    if len(text) < 100 * (context + 1):
        raise SystemExit(f"{path} is too short: it needs 100 rows of {context + 1} bytes")
    rows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, context + 1, context + 1)
    held_out = torch.arange(len(rows)) % 100 == 99
    return rows[~held_out], rows[held_out]


@torch.no_grad()
def held_out_loss(model: GPT, rows: Tensor) -> float:
    model.eval()
    total = sum(float(model(part)) * len(part) for part in rows.split(64))
    model.train()
    return total / len(rows)


def weights_hash(model: GPT) -> str:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]


def warm_up_then_cosine(step: int, steps: int) -> float:
    return min((step + 1) / (0.05 * steps), 0.55 + 0.45 * math.cos(math.pi * step / steps))


def make_model(options: argparse.Namespace) -> tuple[GPT, torch.optim.AdamW, LambdaLR]:
    torch.manual_seed(options.seed)
    model = GPT(options.layers, options.width, options.heads, options.context, options.dropout)
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, betas=(0.9, 0.95))
    return model, optimizer, LambdaLR(optimizer, lambda step: warm_up_then_cosine(step, options.steps))


def train(options: argparse.Namespace, after_step: Callable[[int, Elastic], None]) -> str:
    """Returns the line that describes the result."""
    training, held_out = read_text(options.text, options.context)
    model, optimizer, scheduler = make_model(options)
    elastic = Elastic(
        model,
        optimizer,
        micro_batches=options.micro_batches,
        state=[scheduler],
        local_steps=options.local_steps,
        compression=options.compression,
        outer_rate=options.outer_rate,
        outer_momentum=options.outer_momentum,
        local_residual=options.local_residual,
        fragments=options.fragments,
        overlap=options.overlap,
        keeps_pace=options.keeps_pace,
    )
    with elastic:
        signal.signal(signal.SIGTERM, lambda *_: elastic.leave())
        batch = elastic.loader(TensorDataset(training), batch_size=options.batch, shuffle=True)
        for step in elastic.steps(options.steps):
            for index in elastic.micro_batches():
                loss = model(*batch(step, index))
                loss.backward()
                elastic.report(loss)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            after_step(step + 1, elastic)
    if elastic.left:
        return f"left after step {elastic.step}"
    return f"held_out_loss={held_out_loss(model, held_out):.4f} weights={weights_hash(model)}"


def print_progress(step: int, elastic: Elastic) -> None:
    if elastic.rank == 0 and step % 20 == 0 and elastic.loss is not None:
        print(f"step {step}: loss {elastic.loss:.4f} on {elastic.world_size} ranks")


def make_parser(description: str | None = __doc__) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, default=Path("/usr/share/dictd/foldoc.dict.dz"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--micro-batches", type=int, default=6, help="in a step, over all ranks")
    parser.add_argument("--batch", type=int, default=4, help="rows in a micro-batch")
    parser.add_argument("--context", type=int, default=64, help="bytes that the model sees")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--heads", type=int, default=4, help="must divide the width")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    parser.add_argument("--local-steps", type=int, help="that each rank takes alone between two syncs")
    parser.add_argument("--compression", help="such as topk-2bit:0.03")
    parser.add_argument("--outer-rate", type=float, help="by which the mean change is multiplied")
    parser.add_argument("--outer-momentum", type=float)
    parser.add_argument("--local-residual", type=float, help="share of the unsent change that a rank keeps")
    parser.add_argument("--fragments", type=int, help="parts of the weights that are synced in turn")
    parser.add_argument(
        "--overlap", action="store_true", default=None, help="sync during the next local steps"
    )
    parser.add_argument("--keeps-pace", action="store_true", help="a slow rank takes fewer local steps")
    parser.add_argument("--seed", type=int, default=0)
    return parser


if __name__ == "__main__":
    print(train(make_parser().parse_args(), print_progress))
