"""The keys of a policy. One row makes a key of the config file, a flag, and a field of `Options`.

The command line builds its flags from this table, so it imports onnx late.
"""

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from acdc.ir.errors import Error, did_you_mean
from acdc.passes.targets import shipped

if TYPE_CHECKING:
    import onnx_ir as ir

    from acdc.passes.config.attribute_limits import AttributeLimit


class Kind(NamedTuple):
    default: Any
    read: Callable[[object, str], Any]
    """Checks what a file or a flag gives. The second argument names it, for an error."""
    within: Callable[[Any, Any], Any]
    """Combines the user's value and a target's into one under which both hold."""


class Key(NamedTuple):
    kind: Kind
    help: str | None
    """The help text of its flag, or None if it has no flag."""
    metavar: str | None
    is_judged: bool
    """Whether `acdc check` takes the flag too."""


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


def _types(value: object, what: str) -> "tuple[ir.DataType, ...]":
    from acdc.passes.config import values

    return values.types(value, what)


def _attributes(value: object, what: str) -> "tuple[AttributeLimit, ...]":
    from acdc.passes.config import values

    return values.attributes(value, what)


def _shapes(value: object, what: str) -> tuple[str, ...]:
    if isinstance(value, dict):
        value = [f"{name}={sizes}".replace("'", "") for name, sizes in value.items()]
    return names(value, what, "NAME=SIZES")


def union(own: tuple[Any, ...], target: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(own + target))


def _lower(own: int | None, target: int | None) -> int | None:
    return min((limit for limit in (own, target) if limit is not None), default=None)


def _common_types(own: tuple[Any, ...], target: tuple[Any, ...]) -> tuple[Any, ...]:
    common = tuple(dtype for dtype in own if dtype in target)
    if own and target and not common:
        raise Error("the policy and its target have no element type in common. Correct 'types'.")
    return common or own or target


_OPS = Kind((), names, union)
_ALLOWED = Kind((), names, lambda own, target: own)  # a target's list stays apart: `allow_lists`
_TARGETS = Kind((), partial(names, kind="runtimes or files"), union)
_TYPES = Kind((), _types, _common_types)
_ATTRIBUTES = Kind((), _attributes, union)
_SHAPES = Kind((), _shapes, union)
_LIMIT = Kind(None, _count, _lower)
_SWITCH = Kind(False, _switch, operator.or_)


def _key(
    kind: Kind, help: str | None = None, metavar: str | None = None, is_judged: bool = True
) -> Any:
    return field(default=kind.default, metadata={"key": Key(kind, help, metavar, is_judged)})


@dataclass(frozen=True)
class PolicyKeys:
    deny: tuple[str, ...] = _key(
        _OPS,
        "Forbid this op, as in Erf or 'com.microsoft::*', or one form of it, as in "
        "Conv:dilations. `rewrite` replaces it with other ops.",
        "OP",
    )
    allow: tuple[str, ...] = _key(_ALLOWED, "Forbid every op but those given by this flag.", "OP")
    avoid: tuple[str, ...] = _key(_OPS)
    """Ops to replace as `deny` does, where there is an exact replacement. The rest may stay."""
    max_opset: int | None = _key(
        _LIMIT, "Forbid a later opset than N. `rewrite` lowers such a model.", "N"
    )
    target: tuple[str, ...] = _key(
        _TARGETS,
        "Forbid what this runtime cannot run, going by a table, so that it need not be installed: "
        f"{', '.join(shipped())}, or a .toml file as `acdc probe` writes.",
        "NAME",
    )
    """Always empty after merging, since a target's file is merged into the other fields."""
    static_shapes: bool = _key(_SWITCH, "Require that every tensor's sizes are known numbers.")
    max_rank: int | None = _key(_LIMIT, "Forbid tensors with more than N axes.", "N")
    types: "tuple[ir.DataType, ...]" = _key(
        _TYPES, "Forbid every element type but these, as in float,int32.", "A,B"
    )
    attributes: "tuple[AttributeLimit, ...]" = _key(_ATTRIBUTES)
    require_declared_effects: bool = _key(
        _SWITCH, "Forbid a custom op whose side effects the config file does not declare."
    )
    approximate: bool = _key(
        _SWITCH, "Approximate an op that has no exact replacement, and report the error's bound."
    )
    break_qdq: bool = _key(
        _SWITCH,
        "Replace an op even between DequantizeLinear and QuantizeLinear, although that layer "
        "then runs in floats.",
    )
    strip: tuple[str, ...] = _key(
        _OPS,
        "Remove this op, if it passes its input on or has no output, as Dropout and Assert do.",
        "OP",
        is_judged=False,
    )
    unordered: tuple[str, ...] = _key(
        _OPS, "Let this custom op run in any order with other side effects.", "OP", is_judged=False
    )
    assume_finite: bool = _key(
        _SWITCH, "Allow replacements that are exact unless a value is NaN or infinite."
    )
    simplify: bool = _key(
        _SWITCH, "Fold constants, merge layers and drop idle nodes, as happens after any repair."
    )
    unpack_weights: bool = _key(
        _SWITCH, "Store quantized weights as floats, which makes the file larger."
    )
    write_defaults: bool = _key(_SWITCH)
    """Whether to write out default attributes, without which some converters fail."""
    shape: tuple[str, ...] = _key(
        _SHAPES,
        "Set an input's sizes, as in input_ids=8,128, or one named size, as in batch=4. "
        "A name in place of a number, as in batch=N, makes that size dynamic.",
        "NAME=SIZES",
    )


KEYS: dict[str, Key] = {row.name: row.metadata["key"] for row in fields(PolicyKeys)}


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def check_keys(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key not in known:
            hint = " It belongs under [policy]." if key in KEYS else did_you_mean(key, known)
            raise Error(f"unknown key {key!r} {where}.{hint or f' The keys are {list(known)}.'}")
