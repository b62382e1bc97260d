"""What is proven about the values that enter and leave the bodies of If, Loop and Scan.

Inside a loop, a symbol stands for a size within one iteration.
"""

from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir

from acdc.ir import limits, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.control_flow import Ports, loop_depth, ports
from acdc.ir.shapes.containers import common_rank
from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.sizes import Monomial, Size, Symbols
from acdc.ir.variables import before_identities, is_identity

Facts = Callable[[ir.Value], Fact]
Suppose = Callable[[Mapping[ir.Value, Fact]], Facts]
"""A function that gives the facts which follow from a guess about a body's inputs."""


def either(symbols: Symbols, a: Fact, b: Fact) -> Fact:
    """What holds for a value that may be one or the other."""
    type = a.type or b.type
    if not isinstance(type, ir.TensorType):
        return Fact(type, element_rank=common_rank(a, b))
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Fact(type)
    pairs = zip(a.shape, b.shape, strict=True)
    return Fact(type, tuple(m if m == n else symbols.fresh() for m, n in pairs))


def enter(symbols: Symbols, node: ir.Node, facts: Facts, suppose: Suppose) -> None:
    """Infers a loop body's inputs, by assuming fixed shapes and weakening that to a fixed point."""
    loop = ports(node)
    guess = {
        port.entering: _of_any_value(facts(port.initial), port.entering) for port in loop.carried
    }
    if node.op_type == "Scan":  # its states cannot change shape
        suppose(guess | dict(_items(node, loop, facts)))
        return
    if loop_depth(node) > limits.LOOP_DEPTH:  # a guess that cannot fail
        guess = {value: Fact(fact.type) for value, fact in guess.items()}
    iteration, condition = loop.body.inputs[:2]
    guess[iteration] = Fact(ir.TensorType(ir.DataType.INT64), _rank_of_counter(iteration))
    is_kept = before_identities(loop.body.outputs[0]) is condition
    guess[condition] = Fact(
        ir.TensorType(ir.DataType.BOOL), _rank_of_counter(condition) if is_kept else None
    )
    retracted: set[Size] = set()
    for port in loop.carried:  # what starts empty is there to grow, so that guess is not tried
        if (shape := guess[port.entering].shape) and len(shape) > 1 and 0 in shape:
            grown = tuple(size or symbols.fresh() for size in shape)
            guess[port.entering] = Fact(guess[port.entering].type, grown)
            retracted |= set(grown) - set(shape)
    while True:
        inner = suppose(guess)
        failed = [
            p for p in loop.carried if not covers(guess[p.entering], inner(p.leaving), retracted)
        ]
        if not failed:
            return
        for port in failed:
            before = guess[port.entering]
            guess[port.entering] = after = either(symbols, before, inner(port.leaving))
            retracted |= set(after.shape or ()) - set(before.shape or ())


def _of_any_value(fact: Fact, declared: ir.Value) -> Fact:
    return Fact(fact.type or declared.type, fact.shape, element_rank=fact.element_rank)


def _rank_of_counter(iteration: ir.Value) -> tuple[int, ...] | None:
    """The shape of a Loop's counter: one element, unless the body declares a scalar."""
    return None if iteration.shape is None else (1,) if len(iteration.shape) else ()


def _items(node: ir.Node, loop: Ports, facts: Facts) -> Iterable[tuple[ir.Value, Fact]]:
    axes = walk.attribute(node, "scan_input_axes") or [0] * len(loop.scanned)
    for (whole, item), axis in zip(loop.scanned, axes, strict=True):
        fact = facts(whole)
        shape = fact.shape and (*fact.shape[:axis], *fact.shape[axis:][1:])
        yield item, Fact(fact.type or item.type, shape)


def covers(guess: Fact, found: Fact, free: set[Size]) -> bool:
    if guess.shape is None:
        return guess.element_rank in (None, common_rank(guess, found))
    return (
        found.shape is not None
        and len(found.shape) == len(guess.shape)
        and all(m == n or m in free for m, n in zip(guess.shape, found.shape, strict=True))
    )


def leave(symbols: Symbols, node: ir.Node, facts: Facts) -> list[Fact]:
    """Infers the outputs of a Loop or a Scan."""
    loop = ports(node)
    finals = [facts(port.initial) for port in loop.carried]
    if node.op_type == "Loop":
        ends = (facts(port.leaving) for port in loop.carried)
        finals = [either(symbols, end, first) for end, first in zip(ends, finals, strict=True)]
    trips, is_steady = _trips(node, loop, facts) or symbols.fresh(), steadiness(node, facts)
    axes = walk.attribute(node, "scan_output_axes") or [0] * len(loop.stacked)
    results = [Fact(fact.type, fact.shape, element_rank=fact.element_rank) for fact in finals]
    for item, axis in zip(map(facts, loop.stacked), axes, strict=True):
        sizes = [size if is_steady(size) else symbols.fresh() for size in item.shape or ()]
        sizes.insert(axis % (len(sizes) + 1), trips)
        results.append(Fact(item.type, None if item.shape is None else tuple(sizes)))
    return results


def steadiness(node: ir.Node, facts: Facts) -> Callable[[Size], bool]:
    """Returns a test of whether a size in a loop's body is the same in every iteration."""
    outside = {
        symbol
        for fact in map(facts, walk.operands(node))
        for size in (*(fact.shape or ()), *(() if fact.contents is None else fact.contents.flat))
        if isinstance(size, Monomial)
        for symbol in size.symbols
    }
    return lambda size: isinstance(size, int) or outside.issuperset(size.symbols)


def _trips(node: ir.Node, loop: Ports, facts: Facts) -> Size | None:
    if node.op_type == "Scan":
        shape, axes = (
            facts(loop.scanned[0][0]).shape,
            walk.attribute(node, "scan_input_axes") or [0],
        )
        return shape[axes[0]] if shape else None
    count, conditions = node.inputs[0], [walk.input_at(node, 1), loop.body.outputs[0]]
    contents = None if count is None else facts(count).contents
    if contents is None or not all(_is_true(value, loop.body.inputs[1]) for value in conditions):
        return None
    trips: Size | None = contents.item()
    return max(trips, 0) if isinstance(trips, int) else trips


def _is_true(condition: ir.Value | None, entering: ir.Value) -> bool:
    while condition is not None and (node := condition.producer()) and is_identity(node):
        condition = node.inputs[0]
    if condition is None or condition is entering:
        return True
    tensor = stored_tensor(condition)
    return tensor is not None and bool(tensor.numpy().all())
