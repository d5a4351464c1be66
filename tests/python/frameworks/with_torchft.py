"""Three replicas start, one is killed halfway, and the other two finish."""

import multiprocessing
import os
import signal

import torch
import torchft
from torchft.coordination import LighthouseServer

from common import STEPS, batch, final_loss, loss_of, network, report


def train(replica, lighthouse, started):
    store = torch.distributed.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    model = network()
    plain_optimizer = torch.optim.SGD(model.parameters(), 0.05)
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
        lighthouse_addr=lighthouse,
        replica_id=f"replica{replica}",
        init_sync=False,
    )
    replicated = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, plain_optimizer)
    started.wait()
    while (step := manager.current_step()) < STEPS:
        optimizer.zero_grad()
        if replica == 2 and step == STEPS // 2:
            manager.wait_quorum()  # The others are then sure to lose it inside their all-reduce.
            os.kill(os.getpid(), signal.SIGKILL)
        loss_of(replicated, *batch(step, replica)).backward()
        optimizer.step()
    report(final_loss(model))
    manager.shutdown()


if __name__ == "__main__":
    server = LighthouseServer("127.0.0.1:0", min_replicas=2, join_timeout_ms=60_000)
    address = "http://127.0.0.1:" + server.address().rpartition(":")[2]
    spawn = multiprocessing.get_context("spawn")
    barrier = spawn.Barrier(3)
    replicas = [spawn.Process(target=train, args=(index, address, barrier)) for index in range(3)]
    for process in replicas:
        process.start()
    for process in replicas:
        process.join()
    server.shutdown()
    assert [process.exitcode for process in replicas] == [0, 0, -signal.SIGKILL]
