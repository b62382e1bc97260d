"""Limits that no real model reaches. A file beyond them is refused before it costs much."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import functions, walk
from acdc.ir.errors import Error

FILE_BYTES = 2**31 - 1
"""The largest model file, which is protobuf's own limit."""
NODES = 1_000_000
"""The most nodes, both in the file and with every function inlined."""
SUBGRAPH_DEPTH = 30
"""The deepest nesting of subgraphs. Protobuf reads 100 levels, and each takes three."""
LOOP_DEPTH = 6
"""The deepest nesting of loops for gradients and shape proofs. Each level doubles the work."""
CALL_DEPTH = 100
BRACKET_DEPTH = 100
"""The deepest nesting of brackets in a text model, lest ONNX's parser overflow the stack."""
RANK = 64
"""The most axes of a tensor, which is NumPy's own limit."""
ELEMENTS = 2**40
"""The most elements of a stored tensor, not counting axes of length 0."""
MADE_BYTES = 2**31
"""The most bytes of a tensor whose size a file only declares, and that acdc must fill in."""

_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*+"|#.*|([({<])|=>|([)}>])')


def check_brackets(text: str) -> None:
    depth = 0
    for match in _BRACKETS.finditer(text):
        depth = max(0, depth + bool(match[1]) - bool(match[2]))
        if depth > BRACKET_DEPTH:
            raise Error(f"its brackets nest more than {BRACKET_DEPTH} deep, which is acdc's limit.")


def check_nodes(count: int, counted: str = "") -> None:
    if count > NODES:
        raise Error(f"it has more than {NODES:,} nodes{counted}, which is acdc's limit.")


def check_depth(depth: int) -> None:
    if depth > SUBGRAPH_DEPTH:
        raise too_deep()


def too_deep() -> Error:
    return Error(f"its subgraphs nest more than {SUBGRAPH_DEPTH} deep, which is acdc's limit.")


def check_made(what: str, shape: Iterable[int], element_bytes: int) -> None:
    lengths = list(shape)
    extent = math.prod(max(length, 1) for length in lengths[:RANK])  # NumPy counts so too
    if len(lengths) > RANK or extent * element_bytes > MADE_BYTES:
        raise Error(
            f"{what} would have the shape {lengths[:RANK]}. "
            f"acdc fills in no tensor of more than {MADE_BYTES >> 30} GB."
        )


class _Inlined(NamedTuple):
    nodes: int = 0
    subgraph_depth: int = 0
    call_depth: int = 0
    copies: int = 0
    """How often a subgraph that the caller passes as an attribute is repeated."""


def check_inlined(model: ir.Model) -> None:
    """Raises if inlining would exceed a limit, as it does if each function calls the next twice."""
    known: dict[ir.OperatorIdentifier, _Inlined] = {}
    for function in functions.callees_first(model):
        known[function.identifier()] = _inlined([function.graph], known)
    _inlined([model.graph], known)


def _inlined(graphs: list[ir.Graph], known: Mapping[ir.OperatorIdentifier, _Inlined]) -> _Inlined:
    nodes = subgraph_depth = call_depth = copies = 0
    for node in (node for graph in graphs for node in graph):
        bodies = walk.bodies(node)
        inner = _inlined(bodies, known) if bodies else _Inlined()
        passed = sum(a.is_ref() and a.type.name == "GRAPH" for a in node.attributes.values())
        own = known.get(node.op_identifier()) or _Inlined(1, bool(bodies or passed), -1, 1)
        nodes += own.nodes + own.copies * inner.nodes
        copies += own.copies * (inner.copies + passed)
        subgraph_depth = max(subgraph_depth, own.subgraph_depth + inner.subgraph_depth)
        call_depth = max(call_depth, own.call_depth + 1 + inner.call_depth)
    check_nodes(max(nodes, copies), " once its functions are inlined")
    check_depth(subgraph_depth)
    if call_depth > CALL_DEPTH:
        raise Error(f"its function calls nest more than {CALL_DEPTH} deep, which is acdc's limit.")
    return _Inlined(nodes, subgraph_depth, call_depth, copies)
