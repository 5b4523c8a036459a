"""Thrift's compact encoding, in which Parquet describes its files and pages. Unknown fields survive a round trip."""

from dataclasses import dataclass
from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12
_FIXED_BYTES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}


class Struct(dict[int, Any]):
    """Values by field number. `kinds` has the type of each."""

    def __init__(self) -> None:
        self.kinds: dict[int, int] = {}


class List(list[Any]):
    kind = _STRUCT


@dataclass
class Reader:
    """Raises ValueError or IndexError on damaged data."""

    data: bytes | memoryview
    position: int = 0

    def struct(self) -> Struct:
        # Verifying a file parses a header for each page, so the commonest fields are read without a call.
        fields, number, data, position = Struct(), 0, self.data, self.position
        while header := data[position]:
            kind = header & 15
            if header > 15 and _I16 <= kind <= _I64:
                number += header >> 4
                zigzag = shift = 0
                while (byte := data[position := position + 1]) > 127:
                    zigzag, shift = zigzag | (byte & 127) << shift, shift + 7
                zigzag |= byte << shift
                fields[number], position = (zigzag >> 1) ^ -(zigzag & 1), position + 1
            else:
                self.position = position + 1
                number = number + (header >> 4) if header >> 4 else self._value(_I16)
                fields[number] = None if kind in (_TRUE, _FALSE) else self._value(kind)
                position = self.position
            fields.kinds[number] = kind
        self.position = position + 1
        return fields

    def _value(self, kind: int) -> Any:
        if kind in (_I16, _I32, _I64):
            zigzag = self._varint()
            return (zigzag >> 1) ^ -(zigzag & 1)
        if kind == _STRUCT:
            return self.struct()
        if kind == _LIST:
            header = self._take(1)[0]
            items = List(self._value(header & 15) for _ in range(self._varint() if header >> 4 == 15 else header >> 4))
            items.kind = header & 15
            return items
        if kind != _BINARY and kind not in _FIXED_BYTES:
            raise ValueError(f"no Parquet field has Thrift type {kind}")
        return bytes(self._take(_FIXED_BYTES.get(kind) or self._varint()))

    def _take(self, count: int) -> bytes | memoryview:
        self.position += count
        if self.position > len(self.data):
            raise ValueError("a header runs past its end")
        return self.data[self.position - count : self.position]

    def _varint(self) -> int:
        number = shift = 0
        while True:
            byte = self.data[self.position]
            self.position += 1
            number, shift = number | (byte & 127) << shift, shift + 7
            if byte < 128:
                return number


def encode(value: Any, kind: int = _STRUCT) -> bytes:
    if kind in (_I16, _I32, _I64):
        return _varint(value << 1 ^ value >> 63)
    if kind == _LIST:
        size = bytes([min(len(value), 15) << 4 | value.kind]) + (_varint(len(value)) if len(value) >= 15 else b"")
        return size + b"".join(encode(item, value.kind) for item in value)
    if kind != _STRUCT:
        return (_varint(len(value)) if kind == _BINARY else b"") + bytes(value)
    encoded, previous = bytearray(), 0
    for number in sorted(value):
        own, gap = value.kinds[number], number - previous
        encoded += bytes([gap << 4 | own]) if 0 < gap < 16 else bytes([own]) + encode(number, _I16)
        encoded += b"" if own in (_TRUE, _FALSE) else encode(value[number], own)
        previous = number
    return bytes(encoded) + b"\0"


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    return bytes([*encoded, number])
