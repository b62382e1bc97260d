"""The totals of `acdc show`: parameters, size, and arithmetic by op."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import onnx_ir as ir
from rich.filesize import decimal

from acdc.ir import exporters, functions, ops, walk
from acdc.ir.arithmetic import counts_products, iterations, operations
from acdc.ir.control_flow import is_if
from acdc.ir.errors import Error, some
from acdc.ir.files import data_files
from acdc.ir.printer import quoted
from acdc.ir.shapes import Shapes, forget
from acdc.passes.context import Context
from acdc.passes.prepare.specialize import batch_places, fix_sizes
from acdc.passes.weights import roles, stores

_ASSUMED_SIZE = 128
_ROWS = 12


@dataclass
class Totals:
    parameters: dict[str, int]
    """How many numbers the weights hold, by the type that they are stored in."""
    bytes: int
    """The size of the model's file and its data files together."""
    ops: dict[str, dict[str, int]]
    """The `nodes` and `operations` of each op, with the most operations first."""
    assumed_shapes: dict[str, list[int]]
    """The shape taken for each input that has open sizes."""
    unsized_nodes: int
    """How many nodes have sizes that are unknown even then, so that their count is a guess."""
    uncounted_ops: list[str]
    """The kinds of attention of which only the elements are counted."""


def totals(model: ir.Model, file: Path, shape: Sequence[str]) -> Totals:
    """Counts a model, which it edits. `shape` holds the values of `--shape`."""
    tensors = data_files.large_tensors(model).values()
    files = {file, *(Path(t.path) for t in tensors if isinstance(t, ir.ExternalTensor))}
    functions.inline(model)
    assumed = _fix_open_sizes(model, shape)
    shapes = Shapes(model)
    work = _arithmetic(model.graph, shapes)
    nodes = Counter(map(ops.name_of, walk.nodes(model.graph)))
    unsized = sum(
        operations(node, shapes) > 0 and shapes[node.outputs[0]].static_shape is None
        for node in walk.nodes(model.graph)
        if node.outputs and not walk.bodies(node)
    )
    ranked = sorted(nodes, key=lambda op: (-work[op], -nodes[op]))
    by_op = {op: {"nodes": nodes[op], "operations": work[op]} for op in ranked}
    size = sum(one.stat().st_size for one in files)
    attentions = (node for node in walk.nodes(model.graph) if node.op_type.endswith("Attention"))
    uncounted = sorted({ops.name_of(node) for node in attentions if not counts_products(node)})
    return Totals(_parameters(model), size, by_op, assumed, unsized, uncounted)


def _fix_open_sizes(model: ir.Model, shape: Sequence[str]) -> dict[str, list[int]]:
    """Applies `--shape`, and returns the shapes assumed for the inputs that it leaves open."""
    fix_sizes(model, context := Context(), shape)
    if context.changes:
        raise Error("--shape sets only open sizes here. To change a fixed one, use `acdc rewrite`.")
    batches, assumed = batch_places(model.graph.inputs), {}
    for value in (value for value in model.graph.inputs if isinstance(value.type, ir.TensorType)):
        name, declared = walk.name(value), list(value.shape or ())
        is_cache = exporters.names_cache(name) and not exporters.names_encoders_cache(name)
        other = 0 if is_cache and len(declared) > 2 else _ASSUMED_SIZE
        guesses = (1 if (value, axis) in batches else other for axis in range(len(declared)))
        sizes = [
            size if isinstance(size, int) and size >= 0 else guess
            for size, guess in zip(declared, guesses, strict=True)
        ]
        if sizes != declared:
            value.shape, assumed[name] = ir.Shape(sizes), sizes
    forget(model)
    return assumed


def _arithmetic(graph: ir.Graph, shapes: Shapes) -> Counter[str]:
    """Counts operations by op, for each iteration of a loop and the costlier branch of an If."""
    work = Counter[str]()
    for node in graph:
        bodies = [_arithmetic(body, shapes) for body in walk.bodies(node)]
        if not bodies:
            work[ops.name_of(node)] += operations(node, shapes)
        for body in [max(bodies, key=Counter.total)] if bodies and is_if(node) else bodies:
            work.update({op: count * iterations(node, shapes) for op, count in body.items()})
    return work


def _parameters(model: ir.Model) -> dict[str, int]:
    stores.gather(model)
    counts = defaultdict[str, int](int)
    for value in model.graph.initializers.values():
        users = roles.quantized_uses(value)
        if (tensor := value.const_value) is not None and (users or roles.is_weight(value)):
            # MatMulNBits and its kin pack several numbers into each byte.
            bits = walk.attribute(users[0], "bits", 8) if users else 8
            if tensor.dtype == ir.DataType.UINT8 and bits in (2, 4):
                counts[f"uint{bits}"] += tensor.size * 8 // bits
            else:
                counts[tensor.dtype.name.lower()] += tensor.size
    return dict(counts)


def lines(found: Totals) -> Iterator[str]:
    """Yields the totals as text. Ops with little arithmetic share the table's last row."""
    counts = found.parameters
    types = ", ".join(f"{n:,} " * (len(counts) > 1) + name for name, n in counts.items())
    yield f"parameters: {sum(counts.values()):,}" + f" ({types})" * bool(types)
    yield f"size: {decimal(found.bytes)}"
    work = sum(row["operations"] for row in found.ops.values())
    yield f"arithmetic: about {_rounded(work)} operations, with a multiply-add as one"
    rows = [(quoted(op), row["nodes"], row["operations"]) for op, row in found.ops.items()]
    if len(rest := rows[_ROWS:]) > 1:
        _, nodes_left, work_left = zip(*rest, strict=True)
        rows[_ROWS:] = [(f"{len(rest)} other ops", sum(nodes_left), sum(work_left))]
    width = max((len(op) for op, _, _ in rows), default=0)
    for op, nodes, count in rows:
        noun = "node " if nodes == 1 else "nodes"
        yield f"  {op:{width}} {nodes:6} {noun} {_rounded(count):>8} {count / (work or 1):7.1%}"
    if found.assumed_shapes:
        flags = (f"{n}={','.join(map(str, sizes))}" for n, sizes in found.assumed_shapes.items())
        yield f"Open sizes were taken as in {some(flags, 3)}. Set others with --shape."
    if found.unsized_nodes:
        yield f"For {found.unsized_nodes} of the nodes, sizes are unknown and were guessed."
    if found.uncounted_ops:
        yield f"The matrix products inside {some(found.uncounted_ops)} are not counted."


def _rounded(count: int) -> str:
    """Returns the first three digits with a unit, as in 4.09 G."""
    rounded = Decimal(f"{Decimal(count):.3g}")  # a float would overflow on absurd shapes
    if (power := rounded.adjusted() // 3) > 5:
        return str(rounded)
    return f"{rounded.scaleb(-3 * power):f} {' kMGTP'[power]}".strip()
