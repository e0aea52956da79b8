"""Immutable values that JSON has no exact form for."""

import base64
import decimal
import functools
import pathlib
import struct
from collections.abc import Callable
from datetime import date, datetime, timedelta, timezone
from fractions import Fraction
from typing import Any, NamedTuple

_int = functools.partial(int, base=16)


class Codec(NamedTuple):
    kind: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _bits(value: float) -> str:
    return struct.pack(">d", value).hex()  # keeps the sign and payload of a NaN


def _float(bits: str) -> float:
    return float(struct.unpack(">d", bytes.fromhex(bits))[0])


def _datetime(value: datetime) -> list[Any]:
    if value.tzinfo is not None and not isinstance(value.tzinfo, timezone):
        raise TypeError("its time zone is not a fixed offset; convert it to UTC")
    return [value.isoformat(), value.fold]


CODECS = {
    "str": Codec(
        str,
        lambda text: text.encode(errors="surrogatepass").hex(),
        lambda digits: bytes.fromhex(digits).decode(errors="surrogatepass"),
    ),
    "int": Codec(int, hex, _int),
    "float": Codec(float, _bits, _float),
    "complex": Codec(complex, lambda z: [_bits(z.real), _bits(z.imag)], lambda z: complex(*map(_float, z))),
    "bytes": Codec(bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "range": Codec(range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    "path": Codec(type(pathlib.Path()), str, pathlib.Path),
    "decimal": Codec(decimal.Decimal, str, decimal.Decimal),
    "fraction": Codec(
        Fraction, lambda f: [*map(hex, f.as_integer_ratio())], lambda p: Fraction(*map(_int, p))
    ),
    "timedelta": Codec(timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda p: timedelta(*p)),
    "date": Codec(date, date.isoformat, date.fromisoformat),
    "datetime": Codec(datetime, _datetime, lambda p: datetime.fromisoformat(p[0]).replace(fold=p[1])),
}
CODEC_NAMES = {codec.kind: name for name, codec in CODECS.items()}
