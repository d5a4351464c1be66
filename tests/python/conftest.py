import os
from importlib import metadata

import pytest

pytest.register_assert_rewrite("ranks", "torch_ranks")

# Before NumPy or PyTorch loads: a pool of threads would not survive the fork into ranks.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("POCL_DEVICES", "pthread pthread")


def pytest_collection_modifyitems(config, items):
    """Deselects what this release of PyTorch does not allow, since under CI a skip is a failure."""

    def allowed(item):
        return all(mark.args <= release for mark in item.iter_markers("needs_torch"))

    release = tuple(int(part) for part in metadata.version("torch").split(".")[:2])
    config.hook.pytest_deselected(items=[item for item in items if not allowed(item)])
    items[:] = filter(allowed, items)
