import os

import pytest

pytest.register_assert_rewrite("ranks", "torch_ranks")

# Before NumPy or PyTorch loads: a pool of threads would not survive the fork into ranks.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("POCL_DEVICES", "pthread pthread")
