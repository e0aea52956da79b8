"""Immutable values that JSON has no exact form for."""

import base64
import datetime
import decimal
import fractions
import pathlib
import struct
from collections.abc import Callable
from typing import Any, NamedTuple


class Codec(NamedTuple):
    kind: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _bits(value: float) -> str:
    return struct.pack(">d", value).hex()  # keeps the sign and payload of a NaN


def _float(bits: str) -> float:
    return float(struct.unpack(">d", bytes.fromhex(bits))[0])


def _datetime(value: datetime.datetime) -> list[Any]:
    if value.tzinfo is not None and not isinstance(value.tzinfo, datetime.timezone):
        raise TypeError("its time zone is not a fixed offset; convert it to UTC")
    return [value.isoformat(), value.fold]


CODECS = {
    "str": Codec(
        str,
        lambda text: text.encode(errors="surrogatepass").hex(),
        lambda digits: bytes.fromhex(digits).decode(errors="surrogatepass"),
    ),
    "int": Codec(int, hex, lambda text: int(text, 16)),
    "float": Codec(float, _bits, _float),
    "complex": Codec(complex, lambda z: [_bits(z.real), _bits(z.imag)], lambda z: complex(*map(_float, z))),
    "bytes": Codec(bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "range": Codec(range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    "path": Codec(type(pathlib.Path()), str, pathlib.Path),
    "decimal": Codec(decimal.Decimal, str, decimal.Decimal),
    "fraction": Codec(
        fractions.Fraction,
        lambda f: [hex(f.numerator), hex(f.denominator)],
        lambda parts: fractions.Fraction(int(parts[0], 16), int(parts[1], 16)),
    ),
    "timedelta": Codec(
        datetime.timedelta,
        lambda t: [t.days, t.seconds, t.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "date": Codec(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "datetime": Codec(
        datetime.datetime,
        _datetime,
        lambda parts: datetime.datetime.fromisoformat(parts[0]).replace(fold=parts[1]),
    ),
}
CODEC_NAMES = {codec.kind: name for name, codec in CODECS.items()}
