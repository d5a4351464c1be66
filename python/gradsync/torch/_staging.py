"""Tensors of any layout and device, as the flat buffers that the library takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._arrays import Buffer
from .._elements import BY_NAME, OPAQUE_BYTE
from .._errors import ArgumentError
from .._native import ffi

HOST = torch.device("cpu")

_ELEMENTS = {getattr(torch, name): element for name, element in BY_NAME.items()}
_PLAIN = (Tensor, torch.nn.Parameter)
_POINTER = ffi.typeof("void *")


def dense(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor itself if its elements lie back to back on the device, and else such a copy."""
    if tensor.layout is not torch.strided:
        raise ArgumentError("only all_reduce takes sparse tensors, and only in the COO layout")
    if (
        type(tensor) in _PLAIN
        and (tensor.is_cpu if device is HOST else tensor.device == device)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    ):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor.detach())


def store(tensor: Tensor, result: Tensor) -> None:
    """Brings the result into the tensor, unless it is there."""
    if result is not tensor:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            result = result.view(tensor.shape)
            if 0 in tensor.stride() and tensor.numel() > 1:
                tensor, result = _without_repeats(tensor, result)
            tensor.copy_(result)


def _without_repeats(expanded: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
    """Both tensors, cut down to the elements that have memory of their own in the expanded one."""
    first = tuple(slice(None if stride else 1) for stride in expanded.stride())
    held = result[first].expand_as(result).contiguous()
    if not torch.equal(held.view(-1).view(torch.uint8), result.view(-1).view(torch.uint8)):  # NaN too
        raise ArgumentError("the result differs along a dimension in which its tensor is expanded")
    return expanded[first], result[first]


class _TensorBuffer(Buffer):
    """Copied by PyTorch, since it may lie on a device."""

    __slots__ = ()
    owner: Tensor

    def copy(self) -> Buffer:
        return buffer(self.owner.detach().clone())


def buffer(tensor: Tensor) -> Buffer:
    """Of a dense tensor."""
    pointer, element = ffi.cast(_POINTER, tensor.data_ptr()), _ELEMENTS.get(tensor.dtype)
    if element is None:
        return _TensorBuffer(pointer, tensor.nbytes, OPAQUE_BYTE, tensor)
    return _TensorBuffer(pointer, tensor.numel(), element, tensor)


def sizes(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def counts(sizes: Sequence[int], like: Tensor) -> list[int]:
    """Numbers of elements of the tensor's type, as its buffer counts them."""
    return [size * (1 if like.dtype in _ELEMENTS else like.itemsize) for size in sizes]


def room_for(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.empty(sum(sizes(tensors)), dtype=tensors[0].dtype, device=device)


def pack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The elements of all the tensors, back to back."""
    return torch.cat([dense(tensor, device).detach().view(-1) for tensor in tensors])


def unpack(tensors: Sequence[Tensor], packed: Tensor) -> None:
    for tensor, part in zip(tensors, packed.split(sizes(tensors)), strict=True):
        store(tensor, part)
