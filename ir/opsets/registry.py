"""The table of what changed in the standard's ops, beyond what their schemas show.

A schema shows new types, new attributes, and attributes that became inputs. It does not show a new
meaning, default, rank or attribute value, nor that an attribute does not matter to a node. Such a
change has up to three entries:

- `up` edits an older node, so that it means the same from the change on.
- `down` undoes the change in a draft of a later node, or raises an Error that says why it cannot.
- `around` is a decomposition for the nodes that `down` refuses. Most call the same op again, in a
  plainer way. They are written in the newest form, like any other, and are lowered afterwards.

`at` is the opset that brought the change. By default it is the one in `schemas.MEANING_CHANGED`.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn, TypeVar

import onnx_ir as ir

from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Results
from acdc.ir.errors import Error
from acdc.ir.ops import describe
from acdc.ir.opsets.draft import NodeDraft
from acdc.ir.schemas import MEANING_CHANGED

Up = Callable[[Builder, ir.Node], None]
Down = Callable[[NodeDraft], None]
Rule = Callable[..., Results]
_Entry = TypeVar("_Entry")

UP: dict[str, list[tuple[int, Up]]] = defaultdict(list)
DOWN: dict[str, list[tuple[int, Down]]] = defaultdict(list)
AROUND: dict[str, Rule] = {}


def up(*op_types: str, at: int | None = None) -> Callable[[Up], Up]:
    return _entering(UP, op_types, at)


def down(*op_types: str, at: int | None = None) -> Callable[[Down], Down]:
    return _entering(DOWN, op_types, at)


def _entering(
    table: dict[str, list[tuple[int, _Entry]]], op_types: tuple[str, ...], at: int | None
) -> Callable[[_Entry], _Entry]:
    def register(entry: _Entry) -> _Entry:
        for op_type in op_types:
            table[op_type].append((at or MEANING_CHANGED[op_type], entry))
            table[op_type].sort(key=lambda change: change[0])
        return entry

    return register


def around(op_type: str) -> Callable[[Rule], Rule]:
    return lambda rule: AROUND.setdefault(op_type, rule)


def around_each(*op_types: str) -> Callable[[Callable[[str], Rule]], None]:
    """Decorates a function that makes the rule for one of several ops."""
    return lambda make: AROUND.update({op_type: make(op_type) for op_type in op_types})


def refuse_to_raise(op: Builder, node: ir.Node, what: str) -> NoReturn:
    raise Error(
        f"this rewrite needs opset {op.opset}, but {describe(node)} {what}, which that opset "
        f"does not have. Export the model with opset {op.opset} or later."
    )
