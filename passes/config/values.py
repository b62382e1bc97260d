"""Checks and converts the values that a file or a flag gives for the keys of a policy."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import onnx_ir as ir

from acdc.ir import ops, schemas
from acdc.ir.errors import Error, did_you_mean
from acdc.passes.config.attribute_limits import AttributeLimit
from acdc.passes.config.keys import KEYS

TYPES = {
    **{t.name.lower(): t for t in ir.DataType if t != ir.DataType.UNDEFINED},
    "float32": ir.DataType.FLOAT,
    "float64": ir.DataType.DOUBLE,
}
_NUMBERS = (ir.AttributeType.INT, ir.AttributeType.FLOAT)
_NUMBER_LISTS = (ir.AttributeType.INTS, ir.AttributeType.FLOATS)
_TEXTS = (ir.AttributeType.STRING, ir.AttributeType.STRINGS)


def read_value(key: str, value: object, what: str) -> Any:
    """The value as `Options` holds it. `what` names it, for an error."""
    return _READERS[KEYS[key].kind.name](value, what)


def check_keys(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key not in known:
            hint = " It belongs under [policy]." if key in KEYS else did_you_mean(key, known)
            raise Error(f"unknown key {key!r} {where}.{hint or f' The keys are {list(known)}.'}")


def names(value: object, what: str, kind: str = "ops") -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) and item.strip() for item in listed):
        raise Error(f'{what} must list {kind}, as in ["a", "b"], not {value!r}.')
    return tuple(str(item).strip() for item in listed)


def _switch(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise Error(f"{what} must be true or false, without quotes, not {value!r}.")
    return value


def _count(value: object, what: str) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise Error(f"{what} must be a whole number, without quotes, not {value!r}.")
    return value


def _shapes(value: object, what: str) -> tuple[str, ...]:
    if isinstance(value, dict):
        value = [f"{name}={sizes}".replace("'", "") for name, sizes in value.items()]
    return names(value, what, "NAME=SIZES")


def _types(value: object, what: str) -> tuple[ir.DataType, ...]:
    listed = ",".join(names(value, what, "element types")).replace(",", " ").split()
    for name in listed:
        if name.lower() not in TYPES:
            long_name = name.lower().replace("fp", "float").replace("bf", "bfloat")
            hint = did_you_mean(long_name, TYPES) or f" The types are {', '.join(TYPES)}."
            raise Error(f"unknown element type {name!r} in {what}.{hint}")
    return tuple(TYPES[name.lower()] for name in listed)


def _attributes(value: object, what: str) -> tuple[AttributeLimit, ...]:
    if not isinstance(value, dict) or not all(isinstance(t, dict) for t in value.values()):
        raise Error(f"{what} must hold a table for each op, as in [policy.attributes.Conv].")
    return tuple(limit for op, table in value.items() for limit in _limits(op.strip(), table))


def _limits(op: str, table: Mapping[str, Any]) -> Iterator[AttributeLimit]:
    known = {
        name: attribute.type
        for key in sorted(schemas.known_ops(), reverse=True)  # the standard's op has the last word
        if ops.matches(op, key)
        for schema in schemas.history(key)
        for name, attribute in schema.attributes.items()
    }
    is_known = any(ops.matches(op, key) for key in schemas.known_ops())
    for name, entry in table.items():
        if is_known and name not in known:
            hint = did_you_mean(name, known) or f" It has {sorted(known) or 'none'}."
            raise Error(f"{op} has no attribute {name!r}.{hint}")
        yield _limit(op, name, entry, known.get(name))


def _limit(op: str, name: str, entry: object, type: ir.AttributeType | None) -> AttributeLimit:
    where = f"the limit on {name!r} of {op}"
    if isinstance(entry, dict):
        check_keys(entry, ("min", "max"), f"in {where}")
        limit, given = AttributeLimit(op, name, **entry), list(entry.values())
        fits = type not in _TEXTS and all(isinstance(bound, int | float) for bound in given)
    else:
        listed = entry if isinstance(entry, list) else [entry]
        values: Any = tuple(tuple(one) if isinstance(one, list) else one for one in listed)
        limit = AttributeLimit(op, name, values=values)
        given = [x for one in values for x in (one if isinstance(one, tuple) else [one])]
        kinds = (str,) if type in _TEXTS else (int, float) if type else (int, float, str)
        fits = all(isinstance(x, kinds) for x in given)
    if type is not None and type not in (*_NUMBERS, *_NUMBER_LISTS, *_TEXTS):
        raise Error(f"{name!r} of {op} is a {type.name}. Only numbers and text can be limited.")
    if not given or not fits:
        form = 'text, as in ["a", "b"]' if type in _TEXTS else "numbers, or be { min = 1, max = 3 }"
        raise Error(f"{where} must list {form}, not {entry!r}.")
    return limit


_READERS: dict[str, Callable[[object, str], Any]] = {
    "ops": names,
    "targets": partial(names, kind="runtimes or files"),
    "types": _types,
    "attributes": _attributes,
    "shapes": _shapes,
    "count": _count,
    "switch": _switch,
}
