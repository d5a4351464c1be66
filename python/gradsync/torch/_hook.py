"""A communication hook that sends DDP's gradients through a Reducer."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .._errors import ArgumentError
from .._reducer import Reducer
from .._tensors import Absent
from ._backend import communicator_of
from ._rendezvous import rendezvous, timeout_seconds


def _dense_parameters(model: DistributedDataParallel) -> list[Tensor]:
    """The parameters that DDP puts in dense buckets, in an order that does not depend on the buckets."""
    embeddings = (nn.Embedding, nn.EmbeddingBag)
    sparse = {
        id(module.weight) for module in model.modules() if isinstance(module, embeddings) and module.sparse
    }
    return [
        parameter
        for name, parameter in model.module.named_parameters()
        if parameter.requires_grad and name not in model.parameters_to_ignore and id(parameter) not in sparse
    ]


class CompressionState:
    """Collective. The state of `compression_hook`, on a process group of any backend:

        model.register_comm_hook(CompressionState(model, "topk:0.01"), compression_hook)

    `compression` is "none", "bf16", "int8", "topk:RATIO" or "auto". Further keywords go to the Reducer.
    """

    def __init__(self, model: DistributedDataParallel, compression: str, **reducer_config: Any) -> None:
        if getattr(model, "skip_all_reduce_unused_params", False):
            raise ArgumentError("the hook must see every bucket: turn off skip_all_reduce_unused_params")
        self._process_group = group = model.process_group
        parameters = _dense_parameters(model)
        self._indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._devices = [parameter.device for parameter in parameters[:1] if parameter.is_cuda]
        self._pending: list[tuple[Future[Tensor], Tensor]] = []

        comm = communicator_of(group)
        timeout = comm.timeout if comm else timeout_seconds(dist.constants.default_pg_timeout)
        store = dist.PrefixStore("hook", dist.distributed_c10d._get_process_group_store(group))
        with rendezvous(store, group.rank(), group.size(), timeout) as ranks:
            self.reducer = Reducer(
                ranks,
                sum(parameter.numel() for parameter in parameters),
                compression=compression,
                device=str(self._devices[0]) if self._devices else None,
                **reducer_config,
            )
        self.reducer.register([Absent(parameter.detach()) for parameter in parameters])

    def state_dict(self) -> dict[str, bytes]:
        """This rank's residuals and step count, under a key of its own."""
        return {f"rank{self._process_group.rank()}": self.reducer.save()}

    def load_state_dict(self, state: Mapping[str, bytes]) -> None:
        """Takes this rank's dictionary, or the merged ones of all ranks if the world size has changed."""
        self.reducer.load(state.values())

    def __getstate__(self) -> NoReturn:
        raise TypeError("a CompressionState holds connections to other ranks: save its state_dict() instead")

    def _average_sparse(self, gradient: Tensor) -> Future[Tensor]:
        gradient.div_(self._process_group.size())
        future = dist.all_reduce(gradient, group=self._process_group, async_op=True).get_future()
        return future.then(lambda done: done.value()[0])

    def _start(self, bucket: dist.GradBucket) -> Future[Tensor]:
        if self._devices and not self._pending:
            self.reducer.set_stream(torch.cuda.current_stream(self._devices[0]).cuda_stream)
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            self.reducer.mark_ready(self._indices[id(parameter)], gradient)
        future: Future[Tensor] = Future(devices=[*self._devices])
        self._pending.append((future, bucket.buffer()))
        return future

    def _end_step(self) -> None:
        pending, self._pending = self._pending, []
        self.reducer.synchronize_all()
        for future, gradients in pending:
            future.set_result(gradients)


def compression_hook(state: CompressionState, bucket: dist.GradBucket) -> Future[Tensor]:
    """A DDP communication hook that compresses gradients, with error feedback.

    Residuals are kept by parameter, so they stay valid when DDP rebuilds its buckets or training resumes.
    The reducer overlaps its transfers with the backward pass. DDP waits for no bucket until it has passed
    the last one to the hook, so the step is synchronized there.
    """
    future = state._average_sparse(bucket.buffer()) if bucket.buffer().is_sparse else state._start(bucket)
    if bucket.is_last():
        state._end_step()
    return future
