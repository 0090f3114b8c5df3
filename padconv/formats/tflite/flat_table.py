"""Bounds-checked reading of one flatbuffer table. The generated accessors check nothing and are ten times slower."""

from __future__ import annotations

import struct
from functools import cache
from typing import Any

import numpy as np

from padconv.formats.allowance import Allowance
from padconv.formats.tflite.schema import HARMLESS_SLOTS, layout, newer
from padconv.schemas.graph import Array

_CODES = {"bool": "?", "int8": "b", "uint8": "B", "int16": "h", "int32": "i", "uint32": "I", "uint64": "Q"}
_CODES |= {"int64": "q", "float32": "f", "offset": "I"}
_UNPACK = {kind: struct.Struct("<" + code).unpack_from for kind, code in _CODES.items()}
_U32, _I32, _I16 = _UNPACK["uint32"], _UNPACK["int32"], _UNPACK["int16"]
_TABLE_COST = 64


@cache
def _vtable_reader(count: int) -> Any:
    return struct.Struct(f"<{count}H").unpack_from


class Table:
    """Reading past the end raises `struct.error` or `ValueError`."""

    __slots__ = ("_allowance", "_fields", "_known", "_offsets", "data", "kind", "position")

    def __init__(self, data: memoryview, position: int, kind: str, allowance: Allowance | None = None) -> None:
        self.data, self.position, self.kind = data, position, kind
        # Tables may point at the same vectors over and over, so the file's size alone does not bound the work.
        self._allowance = allowance or Allowance(2**20 + 16 * len(data), ValueError("its tables repeat without end"))
        self._known, self._fields = layout(kind)
        vtable = position - _I32(data, position)[0]
        size = _I16(data, vtable)[0] if vtable >= 0 else 0
        if not 4 <= size <= 512:
            raise ValueError(f"a {kind} table is damaged")
        self._offsets: tuple[int, ...] = _vtable_reader(size // 2 - 2)(data, vtable + 4)

    def position_of(self, name: str) -> int:
        slot = self._fields[name].slot
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return offset and self.position + offset

    def _follow(self, name: str) -> int:
        at = self.position_of(name)
        return at and at + int(_U32(self.data, at)[0])

    def check_known(self, what: str) -> None:
        """Refuse a table with a field that our schema does not know, since that may change what the rest means."""
        for slot in range(self._known, len(self._offsets)):
            if self._offsets[slot] and slot not in HARMLESS_SLOTS.get(self.kind, ()):
                raise newer(what)

    def scalar(self, name: str) -> Any:
        at, field = self.position_of(name), self._fields[name]
        return _UNPACK[field.kind](self.data, at)[0] if at else field.default

    def has(self, name: str) -> bool:
        return bool(self.position_of(name))

    def array(self, name: str, dtype: Any) -> Array:
        at = self._follow(name)
        return np.frombuffer(self.data, dtype, _U32(self.data, at)[0], at + 4) if at else np.zeros(0, dtype)

    def copied(self, name: str, dtype: Any, cost: int = 1) -> Array:
        """A vector that the caller will make Python objects of, at `cost` for each element."""
        array = self.array(name, dtype)
        self._allowance.spend(array.size * cost)
        return array

    def ints(self, name: str) -> list[int]:
        return list(self.copied(name, np.int32, 4).tolist()) if self.position_of(name) else []

    def text(self, name: str) -> str:
        return self.copied(name, np.uint8).tobytes().decode(errors="replace") if self.position_of(name) else ""

    def table(self, name: str, kind: str) -> Table | None:
        at = self._follow(name)
        return Table(self.data, at, kind, self._allowance) if at else None

    def tables(self, name: str, kind: str) -> list[Table]:
        start = self._follow(name) + 4
        offsets = self.copied(name, np.uint32, _TABLE_COST).tolist()
        return [Table(self.data, start + 4 * i + offset, kind, self._allowance) for i, offset in enumerate(offsets)]
