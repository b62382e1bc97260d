"""Gradients. They are nodes in the trace, which the gradient pass replaces."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.frontend import mode, nests
from acdc.frontend.function import function
from acdc.frontend.scope import Scope, Symbolic, current_scope
from acdc.frontend.tensor import ops, tensor
from acdc.frontend.variable import Variable
from acdc.ir import walk
from acdc.ir.errors import Error

Wrt = int | Sequence[int] | Any


def gradients(ys: Any, xs: Any, seeds: Any = None, *, allow_unused: bool = False) -> Any:
    """The gradients of the sum of `ys`, nested as `xs` is. It needs a graph or a trace."""
    if (scope := current_scope()) is None:
        raise Error("eager ops keep no record to differentiate. Use acdc.grad on a function.")
    targets = [ops.Identity(y).value for y in nests.present(ys)]
    weights = [None] * len(targets) if seeds is None else nests.leaves_like(ys, seeds)
    typed = zip(weights, nests.present(ys), strict=True)
    given = [None if w is None else scope.value_of(tensor(w, y.dtype)) for w, y in typed]
    sources = []
    for x in nests.present(xs):
        if not isinstance(x, Symbolic | Variable) or x.dtype.kind != "f":
            raise Error(
                f"{mode.site()}: gradients are for a graph's floats and variables, not {x!r}."
            )
        sources.append(scope.handle(x) if isinstance(x, Variable) else scope.value_of(x))
        if scope.parent and sources[-1].graph is not scope.graph:
            raise Error(f"{mode.site()}: {x!r} is from outside this branch or loop. Use acdc.grad.")
    results = scope.build(
        lambda op: op["acdc::Gradient"](
            *targets, *given, *sources, outputs=len(sources), allow_unused=allow_unused
        )
    )
    return nests.refilled(xs, results)


def value_and_grad(python: Callable[..., Any], wrt: Wrt = 0) -> Any:
    """A function that returns `python`'s scalar result, and its gradient.

    `wrt` is an argument's position, or a variable, or a nest of those.
    """

    @functools.wraps(python, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        scope, arguments = current_scope(), list(args)
        assert scope is not None

        def watched(x: Any) -> Any:
            if isinstance(x, Variable):  # only the reads from here on count
                handle = scope.handle(x)
                scope.aliases[x] = scope.build(lambda op: [op.Identity(handle)])[0].value
                return x
            arguments[x] = nests.mapped(lambda leaf: ops.Identity(tensor(leaf)), arguments[x])
            return arguments[x]

        before = dict(scope.aliases)
        try:
            sources = nests.mapped(watched, wrt)
            y = tensor(python(*arguments, **kwargs))
            if y.shape != ():
                raise Error(
                    f"{mode.site()}: a gradient needs a scalar, not shape {y.shape}. Sum it."
                )
            return y, gradients(y, sources, allow_unused=True)
        finally:
            scope.aliases = before

    traced = function(differentiated)
    places = [x for x in nests.leaves(wrt) if not isinstance(x, Variable)]

    @functools.wraps(python, updated=())
    def with_tensors(*args: Any, **kwargs: Any) -> Any:
        """Passes each differentiated Python number as data, not as a constant of the trace."""
        if any(not isinstance(place, int) or not 0 <= place < len(args) for place in places):
            raise Error(f"wrt holds variables, or positions among the {len(args)} arguments.")
        given = [nests.mapped(_data, x) if i in places else x for i, x in enumerate(args)]
        return traced(*given, **kwargs)

    return with_tensors


def _data(x: Any) -> Any:
    return (
        tensor(x) if isinstance(x, Variable) else np.float32(x) if isinstance(x, int | float) else x
    )


def grad(python: Callable[..., Any], wrt: Wrt = 0) -> Any:
    """A function that returns the gradient of `python`'s scalar result, as in `value_and_grad`."""
    both = value_and_grad(python, wrt)
    return functools.wraps(python, updated=())(lambda *args, **kwargs: both(*args, **kwargs)[1])


def stop_gradient(x: Any) -> Any:
    if current_scope() is None:
        return nests.mapped(tensor, x)
    return nests.mapped(lambda leaf: ops["acdc::StopGradient"](tensor(leaf)), x)


def custom_gradient(python: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Decorates a function of tensors that returns its result, and a function for the gradient.

    That takes the result's gradient, and returns one for each argument.
    """

    @functools.wraps(python, updated=())
    def wrapped(*args: Any) -> Any:
        arguments = [tensor(x) for x in args]
        if (scope := current_scope()) is None:
            return python(*arguments)[0]
        earlier = set(scope.graph)
        results, backward = python(*arguments)
        ends = [scope.snapshot(tensor(y)) for y in nests.present(results)]
        given = list(map(scope.value_of, arguments))
        # What else it uses has no gradient through it. So that is refused, and not taken for zero.
        taken = [*given, *_other_inputs(scope, earlier, given, [y.value for y in ends])]
        body = Scope(scope.trace, scope)
        for value in taken:
            body.add_input(scope.trace.shapes[value])
        with mode.entered(mode.current()._replace(scope=body)):
            parts = backward(nests.refilled(results, [body.add_input(y.fact) for y in ends]))
            parts = [parts] if len(args) == 1 and not isinstance(parts, tuple | list) else parts
            if len(parts) != len(args):
                raise Error(f"{mode.site()}: {len(args)} arguments need as many gradients.")
            pairs = zip(parts, arguments, strict=True)
            dense = [
                ops.Expand(tensor(0, x.dtype), ops.Shape(x)) if g is None else g for g, x in pairs
            ]
            body.graph.outputs.extend(body.outputs(dense))
        settings = {"acdc.gradient": body.graph}
        inputs = [*taken, *(y.value for y in ends)]
        return nests.refilled(
            results,
            scope.build(
                lambda op: op["acdc::CustomGradient"](*inputs, outputs=len(ends), **settings)
            ),
        )

    return wrapped


def _other_inputs(
    scope: Scope, earlier: set[ir.Node], given: list[ir.Value], results: list[ir.Value]
) -> list[ir.Value]:
    own = [node for node in walk.needed_for(scope.graph, results) if node not in earlier]
    made = {*given, *(value for node in own for value in node.outputs)}
    used = [*results, *(value for node in own for value in walk.operands(node))]
    return [value for value in dict.fromkeys(used) if value not in made]
