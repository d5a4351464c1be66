"""Takes the stage of ZeRO as its argument."""

import sys

import deepspeed
import torch

from common import BATCH, STEPS, batch, final_loss, loss_of, network, report

model = network()
config = {"train_micro_batch_size_per_gpu": BATCH, "zero_optimization": {"stage": int(sys.argv[1])}}
config["zero_optimization"] |= {"reduce_bucket_size": 50_000, "stage3_param_persistence_threshold": 0}
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for step in range(STEPS):
    engine.backward(loss_of(engine, *batch(step, engine.global_rank)))
    engine.step()
report(final_loss(engine))
torch.distributed.destroy_process_group()
