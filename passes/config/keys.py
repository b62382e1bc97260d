"""The keys of a policy. One row makes a key of the config file, a flag, and a field of `Options`.

The command line builds its flags from this table, so it imports onnx late.
"""

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from acdc.ir.errors import Error, did_you_mean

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
    deny: tuple[str, ...] = _key(_OPS, "The model must not hold this op, or OP:TRAIT.", "OP")
    allow: tuple[str, ...] = _key(_ALLOWED, "Deny every op but these.", "OP")
    avoid: tuple[str, ...] = _key(_OPS)
    """Ops to replace as `deny` does, where there is an exact replacement. The rest may stay."""
    max_opset: int | None = _key(_LIMIT, "The latest opset allowed.", "N")
    target: tuple[str, ...] = _key(
        _TARGETS,
        "Deny what this runtime does not run: cpu, cuda, tract, tensorrt and more, or your own.",
        "NAME|FILE.toml",
    )
    """Always empty after merging, since a target's file is merged into the other fields."""
    static_shapes: bool = _key(_SWITCH, "Every size must be a known number.")
    max_rank: int | None = _key(_LIMIT, "The most axes that a tensor may have.", "N")
    types: "tuple[ir.DataType, ...]" = _key(_TYPES, "The element types allowed.", "A,B")
    attributes: "tuple[AttributeLimit, ...]" = _key(_ATTRIBUTES)
    require_declared_effects: bool = _key(_SWITCH, "Each custom op must be in [effects].")
    approximate: bool = _key(_SWITCH, "Approximate an op that has no exact replacement.")
    break_qdq: bool = _key(_SWITCH, "Replace an op even in a QDQ group.")
    strip: tuple[str, ...] = _key(
        _OPS, "Remove this pass-through or output-less op.", "OP", is_judged=False
    )
    unordered: tuple[str, ...] = _key(
        _OPS, "Keep this op off the shared chain of effects.", "OP", is_judged=False
    )
    assume_finite: bool = _key(_SWITCH, "Allow what is exact unless a value is NaN or infinite.")
    simplify: bool = _key(_SWITCH, "Fold constants and clean up, in any case.")
    unpack_weights: bool = _key(_SWITCH, "Store quantized weights as floats, in a larger file.")
    write_defaults: bool = _key(_SWITCH)
    """Whether to write out default attributes, without which some converters fail."""
    shape: tuple[str, ...] = _key(
        _SHAPES,
        "Set the sizes of an input, or one named size: batch=4, or batch=N for any.",
        "NAME=8,128",
    )


KEYS: dict[str, Key] = {row.name: row.metadata["key"] for row in fields(PolicyKeys)}


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def check_keys(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key not in known:
            hint = " It belongs under [policy]." if key in KEYS else did_you_mean(key, known)
            raise Error(f"unknown key {key!r} {where}.{hint or f' The keys are {list(known)}.'}")
