"""Three replicas start, one is killed halfway, and the other two finish."""

import multiprocessing
import os
import signal

import torch
import torchft
from torchft.coordination import LighthouseServer

from common import STEPS, batch, final_loss, loss_of, network, report

LIGHTHOUSE = "127.0.0.1:29510"


def train(replica, model, plain_optimizer, together):
    store = torch.distributed.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        hostname="localhost",
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=f"replica{replica}",
        init_sync=False,
    )
    replicated = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, plain_optimizer)
    together.wait()
    while (step := manager.current_step()) < STEPS:
        if step == STEPS // 2:
            # The death falls between steps, since torchft's DDP asserts if an all-reduce fails, on Gloo too.
            together.wait()
            if replica == 2:
                os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss_of(replicated, *batch(step, replica)).backward()
        optimizer.step()
    report(final_loss(model))
    manager.shutdown()


fork, initial = multiprocessing.get_context("fork"), network()
shared = (initial, torch.optim.SGD(initial.parameters(), 0.05), fork.Barrier(3))
replicas = [fork.Process(target=train, args=(replica, *shared)) for replica in range(3)]
for process in replicas:
    process.start()
server = LighthouseServer(LIGHTHOUSE, min_replicas=2, join_timeout_ms=60_000)
for process in replicas:
    process.join()
server.shutdown()
assert [process.exitcode for process in replicas] == [0, 0, -signal.SIGKILL]
