"""Moves values between Python and the C library's structs and enums."""

import dataclasses
import math
import os
from itertools import takewhile
from typing import Any, TypeVar

from ._calls import CData, text
from ._errors import ArgumentError
from ._native import ffi

Record = TypeVar("Record")


class Enum:
    """The members of a C enum, by the names that Python uses: GSYNC_POLICY_ROUND_ROBIN is "round-robin"."""

    def __init__(self, c_type: str) -> None:
        members = ffi.typeof(c_type).relements
        words = zip(*(name.split("_") for name in members), strict=False)
        prefix = "".join(column[0] + "_" for column in takewhile(lambda column: len(set(column)) == 1, words))
        self._what = c_type.rpartition("gsync_")[2].replace("_", " ")
        self.values: dict[str, int] = {
            name.removeprefix(prefix).lower().replace("_", "-"): members[name]
            for name in sorted(members, key=members.get)
        }

    def value(self, name: str) -> int:
        value = self.values.get(name)
        if value is None:
            value = self.values.get(str(name).strip().lower().replace("_", "-"))
        if value is None:
            raise ArgumentError(f"unknown {self._what} {name!r}: expected {', '.join(self.values)}")
        return value

    def name(self, value: int) -> str:
        return next(name for name, member in self.values.items() if member == value)


def c_string(value: str | os.PathLike[str]) -> CData:
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise ArgumentError(f"{value!r} holds a zero byte")
    return ffi.new("char[]", encoded)


def milliseconds(seconds: float | None) -> int | None:
    if seconds is None:
        return None
    if not 0 < seconds < math.inf:
        raise ArgumentError(f"a time limit must be a positive number of seconds, not {seconds}")
    return math.ceil(seconds * 1000)


class Struct:
    """A C struct that begins with its size, and what it points to. Fields given as None stay zero."""

    def __init__(self, c_type: str, **fields: Any) -> None:
        self.pointer = ffi.new(c_type + " *", {"size": ffi.sizeof(c_type)})
        self._targets = []
        types = dict(ffi.typeof(c_type).fields)
        for name, value in fields.items():
            if value is None:
                continue
            if types[name].type.kind == "enum":
                value = Enum(types[name].type.cname).value(value)
            elif isinstance(value, str | os.PathLike) and types[name].type.kind == "pointer":
                value = c_string(value)
            self._targets.append(value)
            try:
                setattr(self.pointer, name, value.pointer if isinstance(value, Struct) else value)
            except (TypeError, OverflowError) as error:
                raise ArgumentError(f"{name}={value!r}: {error}") from None


def read(record: type[Record], struct: CData, **given: Any) -> Record:
    """Fills a dataclass from the struct's fields of the same names, except for those given."""
    c_type = ffi.typeof(struct)
    types = dict((c_type.item if c_type.kind == "pointer" else c_type).fields)

    def value(name: str) -> Any:
        field, raw = types[name].type, getattr(struct, name)
        if field.kind == "enum":
            return Enum(field.cname).name(raw)
        if field.kind in ("array", "pointer"):
            return text(raw) if field.item.cname == "char" else bytes(raw)
        return raw

    names = [field.name for field in dataclasses.fields(record)]  # type: ignore[arg-type]
    return record(**{name: value(name) for name in names if name not in given}, **given)
