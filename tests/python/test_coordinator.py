"""The coordinator against NumPy. Drivers do not survive a fork, so only child processes load them."""

import gc

import ml_dtypes
import numpy as np
import pytest

import gradsync
from ranks import in_group, run_ranks
from test_collectives import OnlyDLPack

WEIGH = gradsync.Kernel(
    """KERNEL(weigh, GLOBAL f32 *y, GLOBAL const f32 *x, GLOBAL const f32 *w, f32 bias) {
        FOR_EACH(i) y[i] = bias + w[0] * x[2 * i] + w[1] * x[2 * i + 1];
    }""",
    "weigh",
)


def on_devices(body, devices="host*2", **config):
    def with_coordinator(_rank):
        with gradsync.Coordinator(devices, **config) as coordinator:
            body(coordinator)

    run_ranks(1, with_coordinator)


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_the_host_is_always_listed():
    (listed,) = run_ranks(1, lambda _: gradsync.devices())
    assert listed[-1].backend == "host" and listed[-1].compute_units >= 1 and len(listed[-1].uuid) == 16


@pytest.mark.parametrize("devices", ["host*2", "all"])
def test_built_in_operations_give_what_numpy_does(devices):
    def body(coordinator):
        a, b, out, total = (
            random(300, 7),
            random(300, 7, seed=1),
            np.empty((7, 300), np.float32).T,
            np.zeros(1, np.float32),
        )
        cases = {
            "add": ((a, OnlyDLPack(b)), a + b),
            "axpy": ((a, b, 0.5), 0.5 * a + b),
            "relu": ((a,), a.clip(0)),
        }
        for name, (arguments, expected) in cases.items():
            execution = coordinator.execute(name, out, *arguments, policy="round-robin")
            np.testing.assert_allclose(out, expected, atol=1e-6)
            assert sum(device.count for device in execution.devices) == a.size
        coordinator.execute("dot", total, a, b)
        assert total[0] == pytest.approx(np.vdot(a, b), abs=1e-2)
        coordinator.execute("reduce", gradsync.Reduced(total, "max"), a)
        assert total[0] == a.max()

    on_devices(body, devices)


def test_matrix_products_and_bfloat16_scalars():
    def body(coordinator):
        a, b, product = random(50, 7), random(9, 7).T, np.empty((50, 9), np.float32)
        coordinator.execute("matmul", product, a, b)
        np.testing.assert_allclose(product, a @ b, atol=1e-5)
        halves = np.arange(8).astype(ml_dtypes.bfloat16)
        coordinator.execute("scale", halves, halves, 0.5)
        assert halves.astype(float).tolist() == [index / 2 for index in range(8)]

    on_devices(body)


def test_a_kernel_runs_on_host_data_and_on_arrays_that_stay_on_the_devices():
    def body(coordinator):
        x, w, y = random(1001, 2), random(2), np.empty(1001, np.float32)
        w.flags.writeable = False
        task = coordinator.start(
            WEIGH, gradsync.Split(y, write_only=True), x, gradsync.Replicated(w), np.float32(3)
        )
        assert len(task.wait().devices) == len(coordinator.devices) == 2
        np.testing.assert_allclose(y, x @ w + 3, atol=1e-5)

        split = coordinator.assign(1001, WEIGH, policy="round-robin")
        assert sorted(share.count for share in split) == [500, 501]
        result, rows, weights = (
            coordinator.array(0 * y, split),
            coordinator.array(x, split),
            coordinator.array(w),
        )
        coordinator.execute(WEIGH, result, rows, gradsync.Replicated(weights), np.float32(3))
        coordinator.close()
        gc.collect()
        np.testing.assert_allclose(result.read(), y, atol=1e-5)

    on_devices(body)


def test_bad_operations_are_refused_and_leave_the_coordinator_usable():
    def body(coordinator):
        four = np.ones(4, np.float32)
        refused = {
            "unknown operation kind 'plus'": lambda: coordinator.execute("plus", four, four, four),
            r"\[4, 4, 3\] rows": lambda: coordinator.execute("add", four, four, four[:3]),
            "only 4 rows": lambda: coordinator.execute("relu", four, four, count=5),
            "read-only": lambda: coordinator.execute("relu", np.broadcast_to(four, 4), four),
            "numpy.float32": lambda: coordinator.execute(WEIGH, four, four, four, 3.0),
            "expected 2 assignments": lambda: coordinator.array(four, [gradsync.Assignment(0, 4)]),
            "expected 4 x float32": lambda: coordinator.array(four).write(four[:2]),
        }
        for message, call in refused.items():
            with pytest.raises(gradsync.ArgumentError, match=message):
                call()
        with pytest.raises(gradsync.DeviceError, match="undeclared"):
            coordinator.execute(gradsync.Kernel("KERNEL(k, GLOBAL f32 *y) { y[0] = nothing; }", "k"), four)
        coordinator.execute("add", four, four, four)
        assert np.all(four == 2)

    on_devices(body)


def test_memory_is_summed_over_ranks():
    def body(group):
        coordinator = gradsync.Coordinator("host")
        held = coordinator.array(np.zeros(1 << 18, np.float32))
        assert (
            coordinator.memory_stats(group).allocated == 2 * coordinator.memory_stats().allocated >= 2 << 20
        )
        held.close()
        assert coordinator.memory_stats().allocated < 1 << 20

    in_group(2, body)
