"""The library's optimizer and the reducer that it owns, which both kinds of step use."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._group import Group
from ..._optimizer import Optimizer
from ..._reducer import Reducer


class Handles:
    def __init__(self, device: torch.device, compression: str | None, bucket_bytes: int | None) -> None:
        self._device, self._compression, self._bucket_bytes = device, compression, bucket_bytes
        self.reducer: Reducer | None = None
        self.optimizer: Optimizer | None = None

    def signature(self, trained: Sequence[str]) -> list[str]:
        return [
            f"compression={self._compression!r}",
            f"bucket_bytes={self._bucket_bytes}",
            f"parameters on {self._device.type}",
            *(f"a gradient for {name}" for name in trained),
        ]

    def open(
        self, group: Group, elements: int, tensors: int, overlap: bool = False, **config: Any
    ) -> Optimizer:
        """Collective. `config` is the optimizer's."""
        self.reducer = Reducer(
            group,
            elements,
            compression=self._compression,
            bucket_bytes=self._bucket_bytes,
            max_tensors=tensors,
            async_updates=overlap,
            device=None if self._device.type == "cpu" else str(self._device),
        )
        self.optimizer = Optimizer(self.reducer, **config)
        return self.optimizer

    def close(self) -> None:
        for handle in (self.optimizer, self.reducer):
            if handle:
                handle.close()
        self.optimizer = self.reducer = None

    def follow_stream(self) -> torch.cuda.Stream | None:
        """Orders the library's work on the program's current stream."""
        if self._device.type != "cuda" or not self.reducer:
            return None
        stream = torch.cuda.current_stream(self._device)
        self.reducer.set_stream(stream.cuda_stream)
        return stream
