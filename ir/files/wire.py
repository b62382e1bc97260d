"""Protobuf's wire format, as far as it takes to go around a model's weights."""

from typing import BinaryIO

from google.protobuf.message import DecodeError

VARINT, DELIMITED = 0, 2
FIXED_BYTES = {1: 8, 5: 4}


def varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError("a number does not end")
