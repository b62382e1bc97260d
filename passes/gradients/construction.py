"""The gradient pass: finds what to differentiate, and has the derivative built."""

from collections.abc import Sequence

import onnx_ir as ir

from acdc.ir import edits, functions, names, opsets, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.idioms import TUNED_FOR
from acdc.ir.errors import Error, some
from acdc.ir.interface import Interface
from acdc.ir.opsets.ranges import make_range_limits_scalars
from acdc.ir.schemas import ACDC
from acdc.ir.shapes import Shapes, share_facts
from acdc.passes.batching.maps import vectorize
from acdc.passes.config.options import Options
from acdc.passes.context import Context
from acdc.passes.gradients import efficient
from acdc.passes.gradients.custom import forget_custom_gradients
from acdc.passes.gradients.derivatives import DERIVATIVES
from acdc.passes.gradients.gradient_op import gradient_ops, lower_gradient_op
from acdc.passes.gradients.path import Flow
from acdc.passes.gradients.problem import Problem
from acdc.passes.gradients.selection import Values
from acdc.passes.gradients.traced import is_traced_with_gradients, lower_traced_gradients
from acdc.passes.policy.suitability import Demands, are_met, provider_of
from acdc.passes.state.promotion import promote_variables
from acdc.passes.weights import stores

_OPSET = 13  # the rules take axes as inputs
_TUNED = Demands(["Gather", "MatMul"], providers=["cpu", "cuda"])
"""Winograd's convolution, and sums as products."""


def wants_gradients(model: ir.Model, context: Context) -> bool:
    return bool(context.targets or gradient_ops(model) or is_traced_with_gradients(model))


def gradients(model: ir.Model, context: Context) -> None:
    is_efficient = efficient.suits(model, context.options)
    is_nested = ACDC in model.opset_imports or bool(model.functions or gradient_ops(model))
    if not is_efficient or is_nested:
        share_facts(model, False)
    if context.options.evaluated and context.loss is None:
        expose(model, context.options.gradient.grad)
    context.is_edited |= vectorize(model)
    if is_efficient:
        efficient.pack(model, context)
        if context.options.evaluated:
            efficient.for_evaluation(Builder(model), context)
    if not wants_gradients(model, context):
        return
    is_tuned = are_met(_TUNED, context.options)
    model.meta[TUNED_FOR] = provider_of(context.options) if is_tuned else None
    _prepare(model, context)
    if is_nested:
        lower_traced_gradients(model, context)
        # Now the backward pass sees each variable as it was read, whatever is written later.
        promote_variables(model)
        vectorize(model)
    names.settle(model)
    for node in gradient_ops(model):
        lower_gradient_op(model, context, node)
    if context.targets:
        DERIVATIVES[context.options.gradient.derivative](_requested(model, context))
    if is_nested:
        forget_custom_gradients(model)


def gather_weights(model: ir.Model, options: Options) -> None:
    """Makes weights initializers. A linear model's op stays whole if all `--wrt` names exist."""
    exact = {value.name for value in walk.values(model.graph)}.intersection(options.gradient.wrt)
    wants_weights = not options.gradient.wrt or not exact.issuperset(options.gradient.wrt)
    stores.gather(model, options.gradient.wrt if options.update.optimizer else (), wants_weights)


def expose(model: ir.Model, wanted: Sequence[str]) -> None:
    functions.inline(model)
    names.settle(model)
    for name in wanted:
        Interface(model).expose(Values(model).target(name), Shapes(model))


def _prepare(model: ir.Model, context: Context) -> None:
    functions.inline(model)
    opsets.require(model, _OPSET)
    edits.hoist_all(model.graph)  # where backward bodies see them too
    if context.targets:
        gather_weights(model, context.options)
    for scale in context.added.scales if context.options.update.optimizer else ():
        Interface(model).let_callers_feed(model.graph.initializers[scale])
    make_range_limits_scalars(model)


def _requested(model: ir.Model, context: Context) -> Problem:
    options, values = context.options, Values(model)
    targets = [values.target(name) for name in dict.fromkeys(context.targets)]
    stops = [values.named(name, "--stop-gradient") for name in options.gradient.stop_gradient]
    flow = Flow(Shapes(model), stops)
    upstream = flow.upstream(targets)
    sources = values.sources(upstream - flow.stops, context)
    _refuse_integers(flow, [*targets, *sources])
    unused = [walk.name(source) for source in sources if source not in upstream]
    if unused and not options.gradient.allow_unused:
        raise Error(
            f"{some(context.targets)} does not depend on {some(unused)}, or only through integers "
            "or a stop-gradient. Leave that out of --wrt, or pass --allow-unused to get zeros."
        )
    boundary = Interface(model)
    for source in sources:
        if source.is_initializer():  # first, so that no rule takes its value for a constant
            boundary.let_callers_feed(source)
        else:
            boundary.expose(source, flow.shapes)
    for target in targets if options.gradient.split else ():
        boundary.expose(target, flow.shapes)  # the host computes the seed from it
    return Problem(model, context, targets, sources, stops)


def _refuse_integers(flow: Flow, values: Sequence[ir.Value]) -> None:
    for value in values:
        if not flow.carries_gradient(value) or value in flow.codes:
            raise Error(
                f"{value.name!r} is no float tensor, so it carries no gradient. For token ids, "
                "use the output of their embedding: `acdc show --values '*Gather*'`."
            )
