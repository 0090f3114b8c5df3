"""Protobuf's wire format, just enough to keep large weights out of the parser and the serialiser."""

from __future__ import annotations

from collections.abc import Iterator

MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
LARGE = 4096


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("a number never ends")


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field as (number if length-delimited else 0, its payload, all of its bytes)."""
    at, size = 0, len(data)
    while at < size:
        tag, start = _varint(data, at)
        if tag & 7 == 2:
            length, start = _varint(data, start)
            end = start + length
        elif tag & 7 in (0, 1, 5):
            end = _varint(data, start)[1] if tag & 7 == 0 else start + (8 if tag & 7 == 1 else 4)
        else:
            raise ValueError("a field has an unknown encoding")
        if end > size:
            raise ValueError("it ends in the middle of a field")
        yield tag >> 3 if tag & 7 == 2 else 0, data[start:end], data[at:end]
        at = end


def header(number: int, length: int) -> bytes:
    """What goes in front of a length-delimited field."""
    encoded = bytearray([number << 3 | 2])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def without_weights(data: memoryview) -> tuple[bytes, dict[int, memoryview]]:
    """The model with its large initializers emptied, and their bytes by initializer index."""
    weights: dict[int, memoryview] = {}
    model: list[bytes | memoryview] = []
    count = 0
    for number, graph, whole in _fields(data):
        if number != MODEL_GRAPH:
            model.append(whole)
            continue
        parts: list[bytes | memoryview] = []
        for inner, tensor, all_of_it in _fields(graph):
            if inner == GRAPH_INITIALIZER and len(tensor) > LARGE:
                fields = list(_fields(tensor))
                weights |= {count: payload for n, payload, _ in fields if n == TENSOR_RAW_DATA}
                rest = b"".join(field for n, _, field in fields if n != TENSOR_RAW_DATA)
                parts += [header(inner, len(rest)), rest]
            else:
                parts.append(all_of_it)
            count += inner == GRAPH_INITIALIZER
        model += [header(number, sum(map(len, parts))), *parts]
    return b"".join(model), weights
