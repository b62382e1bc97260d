"""The keys of a policy. One row makes a key of the config file, a flag, and a field of `Options`.

The command line builds its flags from this table, so it does not import onnx.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from acdc.ir.errors import Error
from acdc.passes.config.attribute_limits import AttributeLimit
from acdc.passes.targets import shipped

if TYPE_CHECKING:
    import onnx_ir as ir


class Kind(NamedTuple):
    name: str
    """Selects the function in `values` that checks what a file or a flag gives."""
    default: Any
    within: Callable[[Any, Any], Any]
    """Combines the user's value and a target's into one under which both hold."""


class Key(NamedTuple):
    kind: Kind
    help: str | None
    """The help text of its flag, or None if it has no flag."""
    metavar: str | None


def union(own: tuple[Any, ...], target: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(own + target))


def _lower(own: int | None, target: int | None) -> int | None:
    return min((limit for limit in (own, target) if limit is not None), default=None)


def _common_types(own: tuple[Any, ...], target: tuple[Any, ...]) -> tuple[Any, ...]:
    common = tuple(dtype for dtype in own if dtype in target)
    if own and target and not common:
        raise Error("the policy and its target have no element type in common. Correct 'types'.")
    return common or own or target


_OPS = Kind("ops", (), union)
_ALLOWED = Kind("ops", (), lambda own, target: own)  # a target's list stays apart: `allow_lists`
_TARGETS = Kind("targets", (), union)
_TYPES = Kind("types", (), _common_types)
_ATTRIBUTES = Kind("attributes", (), union)
_SHAPES = Kind("shapes", (), union)
_LIMIT = Kind("count", None, _lower)
_SWITCH = Kind("switch", False, operator.or_)


def _key(kind: Kind, help: str | None = None, metavar: str | None = None) -> Any:
    return field(default=kind.default, metadata={"key": Key(kind, help, metavar)})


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
    attributes: tuple[AttributeLimit, ...] = _key(_ATTRIBUTES)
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
    )
    unordered: tuple[str, ...] = _key(
        _OPS, "Let this custom op run in any order with other side effects.", "OP"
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
