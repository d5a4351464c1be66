"""What the backend changes in PyTorch, for how long, and what it does without PyTorch's private names."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from ranks import run_ranks
from torch_ranks import in_process_group

FUTURE = torch._C.Future


def patchable():
    methods = [vars(FUTURE)[name] for name in ("then", "add_done_callback", "wait")]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "Negative")
    return [*methods, vars(dist.Work)["get_future"], torch._C._collect_all, has_kernel]


def start():
    dist.init_process_group("gradsync", store=dist.HashStore(), rank=0, world_size=1)


def doubled_in_a_callback():
    total = torch.ones(1)
    future = dist.all_reduce(total, async_op=True).get_future()
    future.then(lambda _: dist.all_reduce(total.mul_(2))).wait()
    return total.item()


def test_pytorch_is_patched_only_while_a_group_lives():
    def body(_rank):
        native = patchable()
        for _ in range(2):
            start()
            dist.destroy_process_group(dist.new_group())
            assert not any(now is before for now, before in zip(patchable(), native, strict=True))
            dist.destroy_process_group()
            assert patchable() == native

    run_ranks(1, body)


@pytest.mark.parametrize("when", ["before ours", "after ours"])
def test_another_librarys_patch_survives_ours(when):
    def body(_rank):
        calls = []

        def patch():
            wrapped = FUTURE.then
            FUTURE.then = lambda self, callback: calls.append(callback) or wrapped(self, callback)

        if when == "before ours":
            patch()
        start()
        if when == "after ours":
            patch()
        for _ in range(2):
            calls.clear()
            assert doubled_in_a_callback() == 2 and calls
            dist.destroy_process_group()
            calls.clear()
            chained = (future := torch.futures.Future()).then(id)
            future.set_result(None)
            assert chained.done() and calls == [id]
            start()

    run_ranks(1, body)


def test_the_patches_can_be_turned_off(monkeypatch):
    native = patchable()
    monkeypatch.setenv("GRADSYNC_PATCH_TORCH", "off")
    assert in_process_group(2, lambda _: (patchable() == native, doubled_in_a_callback())) == [(True, 8)] * 2


WITHOUT_PRIVATE_NAMES = """
import warnings, torch, torch.distributed as dist

del torch._C._dynamo.eval_frame._FrameExecStrategy, torch._C._collect_all, torch._C._current_graph_task_id
del torch.autograd._record_function_with_args_enter, torch.library.Library
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import gradsync.torch

    dist.init_process_group("gradsync", store=dist.HashStore(), rank=0, world_size=1)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    assert work.get_future().then(lambda done: done.value()[0].item()).wait() == 1
print(*(warning.message for warning in caught), sep="\\n")
"""


def test_a_private_name_that_has_moved_costs_a_feature_and_a_warning():
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_PRIVATE_NAMES], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    for feature in ("torch.compile", "profiler", "futures' callbacks", "negative views"):
        assert sum(feature in line for line in done.stdout.splitlines()) == 1, done.stdout
