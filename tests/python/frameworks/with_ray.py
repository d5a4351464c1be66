import tempfile
from pathlib import Path

import ray
import ray.train.torch
import torch

from common import STEPS, batch, final_loss, loss_of, network, report

RESULTS = Path.cwd()


def train():
    rank = ray.train.get_context().get_world_rank()
    model = ray.train.torch.prepare_model(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, *batch(step, rank)).backward()
        optimizer.step()
    (RESULTS / f"loss{rank}").write_text(repr(final_loss(model.module)))


# The paths of Ray's sockets must be short.
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    ray.init("local", num_cpus=3, object_store_memory=100 << 20, include_dashboard=False, _temp_dir=folder)
    ray.train.torch.TorchTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=folder),
    ).fit()
    ray.shutdown()
for path in RESULTS.glob("loss?"):
    report(float(path.read_text()))
    path.unlink()
