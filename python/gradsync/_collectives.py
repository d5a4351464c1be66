"""The collectives, written once for the blocking and the non-blocking form."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from ._arrays import Array, Buffer, flat
from ._errors import ArgumentError
from ._native import ffi

Result = TypeVar("Result")
Data: TypeAlias = Array | Buffer


def _expect(name: str, buffer: Buffer, count: int, like: Buffer) -> None:
    if buffer.element is not like.element or buffer.count != count:
        raise ArgumentError(
            f"{name} holds {buffer.count // buffer.element.lanes} x {buffer.element.name}, "
            f"but must hold {count // like.element.lanes} x {like.element.name}"
        )


def _pointer(buffer: Buffer | None) -> Any:
    return ffi.NULL if buffer is None else buffer.pointer


def _copy_if_overlapping(send: Buffer, recv: Buffer, in_place: int | None) -> Buffer:
    """Returns `send`, or a copy if it overlaps `recv` without being in place.

    The call is in place if `send` starts `in_place` elements into `recv`. The library would refuse any
    other overlap, or take equal pointers to mean that the data is in place.
    """
    (send_start, send_end), (recv_start, recv_end) = send.extent(), recv.extent()
    if max(send_start, recv_start) >= min(send_end, recv_end):
        return send
    return send if in_place is not None and send_start - recv_start == send.offset(in_place) else send.copy()


class Collectives(ABC, Generic[Result]):
    """All ranks make the same collectives in the same order.

    Arrays may have any shape, and count as their elements in row-major order. Where an array holds a
    part for each rank, the parts lie in rank order and are equal unless `counts` gives their lengths.
    In those calls, `send` and `recv` may overlap in any way.
    `op` is "sum", "avg", "prod", "min", "max", "band", "bor" or "bxor".
    """

    rank: int
    world_size: int

    @abstractmethod
    def _run(self, call: str, read: Buffer | None, written: Buffer | None, *arguments: Any) -> Result:
        """Calls the C function of this name. `read` and `written` are the buffers that it uses."""

    def barrier(self) -> Result:
        return self._run("barrier", None, None)

    def broadcast(self, array: Data, root: int = 0) -> Result:
        receives = self.rank != root
        data = flat(array, receives)
        return self._run(
            "broadcast", data, data if receives else None, data.pointer, data.count, data.element.dtype, root
        )

    def allreduce(self, array: Data, op: str = "sum", *, out: Data | None = None) -> Result:
        """The result replaces `array`, unless `out` is given."""
        send, recv = self._reduction(array, out)
        element = send.element
        return self._run(
            "allreduce", send, recv, send.pointer, recv.pointer, send.count, element.dtype, element.op(op)
        )

    def reduce(self, array: Data, op: str = "sum", root: int = 0, *, out: Data | None = None) -> Result:
        """As allreduce, but only the root's array or `out` is written."""
        send, recv = self._reduction(array, out) if self.rank == root else (flat(array), None)
        element = send.element
        return self._run(
            "reduce",
            send,
            recv,
            send.pointer,
            _pointer(recv),
            send.count,
            element.dtype,
            element.op(op),
            root,
        )

    def allgather(self, send: Data, recv: Data, *, counts: Sequence[int] | None = None) -> Result:
        """`send` may be this rank's part of `recv`."""
        part, whole = flat(send), flat(recv, True)
        form, lengths = self._parts("send", part, "recv", whole, counts)
        part = _copy_if_overlapping(part, whole, self._own_start(lengths))
        return self._run(
            "allgather" + form, part, whole, part.pointer, whole.pointer, lengths, part.element.dtype
        )

    def gather(
        self, send: Data, recv: Data | None = None, root: int = 0, *, counts: Sequence[int] | None = None
    ) -> Result:
        """`recv` is used only at the root."""
        part, whole = flat(send), self._at_root("recv", recv, root, True)
        form, lengths = self._parts("send", part, "recv", whole, counts)
        if whole is not None:
            part = _copy_if_overlapping(part, whole, self._own_start(lengths))
        return self._run(
            "gather" + form, part, whole, part.pointer, _pointer(whole), lengths, part.element.dtype, root
        )

    def reduce_scatter(
        self, send: Data, recv: Data, op: str = "sum", *, counts: Sequence[int] | None = None
    ) -> Result:
        """`recv` receives this rank's part of the result, and may be that part of `send`."""
        whole, part = flat(send), flat(recv, True)
        form, lengths = self._parts("recv", part, "send", whole, counts)
        whole = _copy_if_overlapping(whole, part, -self._own_start(lengths))
        element = part.element
        return self._run(
            "reduce_scatter" + form,
            whole,
            part,
            whole.pointer,
            part.pointer,
            lengths,
            element.dtype,
            element.op(op),
        )

    def scatter(
        self, send: Data | None, recv: Data, root: int = 0, *, counts: Sequence[int] | None = None
    ) -> Result:
        """`send` is used only at the root."""
        whole, part = self._at_root("send", send, root, False), flat(recv, True)
        form, lengths = self._parts("recv", part, "send", whole, counts)
        if whole is not None:
            whole = _copy_if_overlapping(whole, part, -self._own_start(lengths))
        return self._run(
            "scatter" + form, whole, part, _pointer(whole), part.pointer, lengths, part.element.dtype, root
        )

    def alltoall(
        self,
        send: Data,
        recv: Data,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
    ) -> Result:
        """Part r of `send` goes to rank r, and part r of `recv` comes from it."""
        source, target = flat(send), flat(recv, True)
        sent, received = (
            self._lengths("send", source, send_counts),
            self._lengths("recv", target, recv_counts),
        )
        _expect("send", source, sum(sent), source)
        _expect("recv", target, sum(received), source)
        source = _copy_if_overlapping(source, target, 0 if sent == received else None)
        # Always the uneven form: a rank whose own parts are equal cannot know that the others' are.
        return self._run(
            "alltoallv", source, target, source.pointer, sent, target.pointer, received, source.element.dtype
        )

    def send(self, array: Data, destination: int, tag: int = 0) -> Result:
        """Finishes once the destination has received it, as MPI_Ssend does. Any thread may call it."""
        data = flat(array)
        return self._run("send", data, None, data.pointer, data.count, data.element.dtype, destination, tag)

    @staticmethod
    def _reduction(array: Data, out: Data | None) -> tuple[Buffer, Buffer]:
        if out is None or out is array:
            data = flat(array, True)
            return data, data
        send, recv = flat(array), flat(out, True)
        _expect("out", recv, send.count, send)
        return send, recv

    def _at_root(self, name: str, array: Data | None, root: int, written: bool) -> Buffer | None:
        if self.rank != root:
            return None
        if array is None:
            raise ArgumentError(f"the root must pass {name}")
        return flat(array, written)

    def _lengths(self, name: str, buffer: Buffer, counts: Sequence[int] | None) -> list[int]:
        """The length of each rank's part of a buffer, as the library counts."""
        lanes = buffer.element.lanes
        if counts is None:
            if buffer.count % (self.world_size * lanes):
                raise ArgumentError(
                    f"{name} holds {buffer.count // lanes} elements: not a multiple of {self.world_size}"
                )
            return [buffer.count // self.world_size] * self.world_size
        if len(counts) != self.world_size or min(counts) < 0:
            raise ArgumentError(f"expected {self.world_size} counts, none negative, not {list(counts)}")
        return [int(count) * lanes for count in counts]

    def _own_start(self, lengths: int | list[int]) -> int:
        return lengths * self.rank if isinstance(lengths, int) else sum(lengths[: self.rank])

    def _parts(
        self,
        part_name: str,
        part: Buffer,
        whole_name: str,
        whole: Buffer | None,
        counts: Sequence[int] | None,
    ) -> tuple[str, int | list[int]]:
        """Checks one rank's part against the whole. Returns the call's suffix, and its lengths."""
        if counts is None:
            if whole is not None:
                _expect(whole_name, whole, part.count * self.world_size, part)
            return "", part.count
        lengths = self._lengths(part_name, part, counts)
        _expect(part_name, part, lengths[self.rank], part)
        if whole is not None:
            _expect(whole_name, whole, sum(lengths), part)
        return "v", lengths
