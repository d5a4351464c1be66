"""The devices of this host."""

from dataclasses import dataclass

from ._calls import check
from ._native import lib
from ._structs import Struct, read


@dataclass(frozen=True)
class DeviceInfo:
    """Every figure comes from the driver, and is 0 if the driver does not report it."""

    backend: str
    ordinal: int
    name: str
    driver: str
    uuid: bytes
    is_gpu: bool
    has_f64: bool
    memory_free_known: bool
    compute_units: int
    clock_mhz: int
    lanes: int
    memory_total: int
    memory_free: int
    max_allocation: int
    max_grid_size: int
    max_block_size: int
    max_shared_bytes: int


def devices() -> list[DeviceInfo]:
    """CUDA's devices, then OpenCL's, then the host itself."""
    info, found = Struct("gsync_device_info"), []
    for index in range(lib.gsync_device_count()):
        check(lib.gsync_device_describe(index, info.pointer))
        found.append(read(DeviceInfo, info.pointer))
    return found
