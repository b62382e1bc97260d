"""Branches, loops and assertions, which are Python's own in eager mode."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.frontend import mode, nests
from acdc.frontend.function import function
from acdc.frontend.scope import Scope, Symbolic, current_scope
from acdc.frontend.tensor import Tensor, ops, tensor
from acdc.ir import edits
from acdc.ir.build import regions
from acdc.ir.errors import Error, RunError
from acdc.ir.shapes import Fact, Size
from acdc.ir.shapes.bodies import covers, either


def _tensors(nest: Any) -> Any:
    return nests.mapped(lambda x: None if x is None else tensor(x), nest)


def _body(
    outer: Scope, block: Callable[..., Any], inputs: Sequence[Fact] = ()
) -> tuple[Scope, Any]:
    """Trace `block(*inputs)` into a graph whose outputs are the leaves of its result."""
    scope = Scope(outer.trace, outer)
    with mode.entered(mode.current()._replace(scope=scope)):
        results = _tensors(block(*map(scope.add_input, inputs)))
        scope.graph.outputs.extend(scope.outputs(nests.present(results)))
    for output in scope.graph.outputs:  # a name of the inputs' sizes would bind every iteration
        output.shape = outer.trace.shapes[output].declared_shape
    return scope, results


def _require_alike(a: Any, b: Any, what: str) -> None:
    def outline(nest: Any) -> Any:
        return nests.mapped(lambda x: None if x is None else x.dtype.name, nest)

    if outline(a) != outline(b):
        raise Error(f"{mode.site()}: {what} must be alike, but are {outline(a)} and {outline(b)}.")


def cond(
    condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None
) -> Any:
    """The result of one of two functions. Only that one's effects happen."""
    if (scope := current_scope()) is None:
        return _tensors(then() if condition else otherwise())
    test = tensor(condition)
    # ONNX wants an output, even from a branch that is there for its effects.
    (yes, (_, a)), (no, (_, b)) = (_body(scope, lambda f=f: (0, f())) for f in (then, otherwise))
    _require_alike(a, b, "the results of both branches")
    count = len(yes.graph.outputs)
    results = ops.If(test, then_branch=yes.graph, else_branch=no.graph, outputs=count)
    return nests.refilled(a, results[1:])


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """`while condition(state): state = body(state)`. Sizes in the state may change, not types."""
    state = _tensors(state)
    if (scope := current_scope()) is None:
        while condition(state):
            before, state = state, _tensors(body(state))
            _require_alike(before, state, "the states before and after an iteration")
        return state

    def step(index: Tensor, before: Any) -> tuple[Any, Any, None]:
        after = _tensors(body(before))
        return condition(after), after, None

    return _loop(scope, None, condition(state), step, state)[0]


def scan(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, xs: Any) -> tuple[Any, Any]:
    """`state, y = step(state, x)` for each row x of `xs`. Returns the state, and the stacked ys."""
    state, xs = _tensors(state), _tensors(xs)
    first, *others = nests.present(xs)
    count = ops.Shape(first)[0]
    for other in others:
        assert_that(ops.Shape(other)[0] == count, "all that scan goes through must be equally long")

    def iteration(index: Any, before: Any) -> tuple[bool, Any, Any]:
        return True, *step(before, nests.refilled(xs, (x[index] for x in nests.present(xs))))

    if (scope := current_scope()) is not None:
        return _loop(scope, count, True, iteration, state)
    if not count:  # only a trace can tell what the ys would be like
        return function(lambda: scan(step, state, xs))()  # type: ignore[no-any-return]
    rows = []
    for index in range(int(count)):
        before, (state, y) = state, _tensors(iteration(index, state)[1:])
        _require_alike(before, state, "the states before and after an iteration")
        rows.append(nests.present(y))
    return state, nests.refilled(
        y, (Tensor(np.stack(column)) for column in zip(*rows, strict=True))
    )


def _loop(
    outer: Scope, count: Any, go_on: Any, step: Callable[[Tensor, Any], Any], state: Any
) -> tuple[Any, Any]:
    initial, go_on = nests.present(state), tensor(go_on)
    facts = [Fact(x.fact.type, x.fact.shape, element_rank=x.fact.element_rank) for x in initial]
    symbols = outer.trace.shapes.symbols

    def block(index: Tensor, _: Tensor, *carried: Tensor) -> Any:
        condition, after, ys = step(index, nests.refilled(state, carried))
        return ops.Reshape(tensor(condition), []), 0, after, ys

    # Suppose that the state keeps its sizes, and trace again with those left open that do not.
    free: set[Size] = set()
    while True:
        inputs = [regions.ITERATION, regions.CONDITION, regions.ITERATION, *facts]
        scope, (_, _, after, ys) = _body(outer, lambda i, c, _, *rest: block(i, c, *rest), inputs)
        _require_alike(state, after, "the states before and after an iteration")
        pairs = list(zip(facts, (x.fact for x in nests.present(after)), strict=True))
        if all(covers(guess, found, free) for guess, found in pairs):
            break
        facts = [
            guess if covers(guess, found, free) else either(symbols, guess, found)
            for guess, found in pairs
        ]
        for (guess, _), fact in zip(pairs, facts, strict=True):
            free |= set(fact.shape or ()) - set(guess.shape or ())
        for node in scope.graph:
            edits.detach(node)
    _read_ahead(outer, scope)
    # The 0 is carried so that a loop with no state has an output too.
    _, *results = ops.Loop(
        count, go_on, 0, *initial, body=scope.graph, outputs=len(scope.graph.outputs) - 1
    )
    return nests.refilled((state, ys), results)  # type: ignore[no-any-return]


def _read_ahead(outer: Scope, body: Scope) -> None:
    """Read what a loop never writes before it, so that a gradient need not record each read."""
    ahead: dict[int, ir.Value] = {}
    for variable, read in body.reads:
        if variable not in body.written and read.inputs[0] is outer.handle(variable):
            if id(variable) not in ahead:
                ahead[id(variable)] = outer.value_of(variable)
            read.domain, read.op_type, read.version = "", "Identity", None
            read.replace_input_with(0, ahead[id(variable)])


def assert_that(condition: Any, message: str) -> Tensor:
    """Fail unless every element is true. `control_dependencies` can wait for the result."""
    test = tensor(condition)
    if test.dtype != np.bool_:
        raise Error(f"{mode.site()}: assert_that needs booleans, not {test.dtype}. Compare first.")
    if (scope := current_scope()) is None:
        if not test.numpy().all():
            raise RunError(f"Assert failed: {message}")
        return test
    value = scope.value_of(test)
    scope.build(lambda op: op["acdc::Assert"](value, message=message, outputs=0))
    return Symbolic(scope, value, next(reversed(scope.graph)))
