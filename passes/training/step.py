"""Turns gradients into updates. Weights, slots and the step count become ordinary variables."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from acdc.ir import interface, names, walk
from acdc.ir.build import idioms, regions
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.effects import in_place
from acdc.ir.errors import Error
from acdc.ir.files.init_model import Zeros
from acdc.ir.interface import Interface
from acdc.ir.ops import key_of
from acdc.ir.schemas import ACDC
from acdc.ir.shapes import without_sharing
from acdc.passes.config.parts import FED
from acdc.passes.context import Context
from acdc.passes.gradients import efficient
from acdc.passes.gradients.precision import next_scale
from acdc.passes.policy.suitability import Demands, are_met
from acdc.passes.state import promotion
from acdc.passes.training import optimizers
from acdc.passes.training.standard_ops import lower_optimizer_ops
from acdc.passes.weights import naming

LEARNING_RATE = "learning_rate"
_IN_PLACE = Demands(["Add", "Cast", "Reshape", "Slice", "Unsqueeze"], ["cpu"], is_dynamic=True)
"""The ops of control edges, for each of which a GPU's host would wait."""
_BY_ROWS = Demands(["Gather", "Reshape", "ScatterND"], ["cpu", "cuda"], is_dynamic=True)
_ON_A_GPU = Demands(["Concat", "Split"], providers=["cuda"])
_QUICK_BYTES = 1 << 20
"""A GPU copies such a weight in less time than the launches of an update take."""
_GROUP_BYTES = 1 << 25
"""An update holds several copies of what it joins."""


def optimizer(model: ir.Model, context: Context) -> None:
    with without_sharing(model):  # a slot looks like a constant until something assigns it
        lower_optimizer_ops(model, context)
        if context.options.update.optimizer is not None:
            _Step(model, context, optimizers.parse(context.options.update.optimizer)).build()
            context.overwrites_weights = are_met(_IN_PLACE, context.options)


class _Step:
    def __init__(self, model: ir.Model, context: Context, formula: optimizers.SGD) -> None:
        self._graph, self._options, self._context = model.graph, context.options, context
        self._namer = names.Namer(value.name for value in walk.values(model.graph))
        self._model, self._formula = model, formula
        model.opset_imports[ACDC] = 1
        gradients = self._take_gradients()
        self._weights, self._gradients = list(gradients), list(gradients.values())
        self._readers = {weight: weight.consumers() for weight in self._weights}
        self._count = self._variable("step_count", np.int64, ())
        self._slots = [
            [self._slot(w, name) for name in formula.slots_for(_stored(w).dtype.numpy().itemsize)]
            for w in self._weights
        ]
        self._factors = self._rate_factors()
        self._op = Builder(model)
        for weight, gradient in gradients.items():  # which spares inferring the whole graph again
            self._op.shapes.assume(gradient, self._op.shapes[weight])

    def build(self) -> None:
        op, steps = self._op, self._options.update.accumulate
        op.scope = "optimizer"
        lr, gradients = self._learning_rate(), list(map(op, self._gradients))
        if steps == 1:
            self._update(lr, gradients)
        else:
            self._accumulate(lr, gradients, steps)
        for scale in map(self._graph.initializers.__getitem__, self._context.added.scales):
            self._assign(scale, op.Identity(scale))
        op.append(self._graph)

    def _take_gradients(self) -> dict[ir.Value, ir.Value]:
        """Removes the gradient outputs, and returns them by weight, in the graph's order."""
        graph, context = self._graph, self._context
        inputs = {value.name: value for value in graph.inputs}
        source_of = {output: source for source, output in context.gradients.items()}
        for source in context.gradients:
            if source not in inputs or not inputs[source].is_initializer():
                raise Error(f"--optimizer updates weights, and {source!r} is no initializer.")
        made = (value for node in graph for value in node.outputs if value.name in source_of)
        found = {inputs[source_of[walk.name(value)]]: value for value in made}
        graph.outputs[:] = [value for value in graph.outputs if value.name not in source_of]
        table = interface.read_table(self._model.metadata_props, "gradients")
        self._model.metadata_props["acdc.gradients"] = "{}"
        others = {source: name for source, name in table.items() if name not in source_of}
        interface.extend_table(self._model, "gradients", others)
        context.report.trained, context.report.gradients = list(context.gradients), {}
        context.gradients = {}
        return found

    def _variable(self, name: str, dtype: type | np.dtype, shape: Sequence[int]) -> ir.Value:
        zeros = Zeros(shape, dtype)
        variable = ir.val(self._namer.fresh(name), zeros.dtype, shape, const_value=zeros)
        self._graph.register_initializer(variable)
        return variable

    def _slot(self, weight: ir.Value, name: str) -> ir.Value:
        stored = _stored(weight)
        dtype = np.float64 if stored.dtype == ir.DataType.DOUBLE else np.float32
        return self._variable(f"{weight.name}.{name}", dtype, stored.shape.numpy())

    def _learning_rate(self) -> Expr:
        given = self._options.update.lr
        if given == FED:
            fed = ir.val("", ir.DataType.FLOAT, ())
            name = Interface(self._model).add_input(fed, LEARNING_RATE)
            self._context.learning_rate = self._context.report.learning_rate = name
            return self._op(fed)
        dtype = optimizers.scalar_type(_stored(weight).dtype for weight in self._weights)
        return self._op(optimizers.with_rate(self._formula, given).lr, dtype)

    def _rate_factors(self) -> dict[ir.Value, float]:
        """Returns each weight's factor of the learning rate, from `--lr-for`.

        A fed rate is not known here, so `--lr-for` then gives the factors themselves.
        """
        given = self._options.update.lr
        factors: dict[ir.Value, float] = {}
        base = 1 if given == FED else optimizers.with_rate(self._formula, given).lr
        for pattern, rate in optimizers.rates(self._options.update.lr_for).items():
            named = {weight: naming.names_of(weight) for weight in self._weights}
            if not (matched := naming.matching(pattern, named)):
                hint = naming.nearest(pattern, (known.own for known in named.values()))
                raise Error(f"--lr-for {pattern!r} matches no weight that is trained.{hint}")
            if not base:
                raise Error("--lr-for needs an --lr above zero.")
            factors |= dict.fromkeys(matched, rate / base)
        return factors

    def _assign(self, variable: ir.Value, value: Expr) -> Expr:
        self._op["acdc::Assign"](variable, value, outputs=0)
        promotion.note_fit(value.value)
        return value

    def _update(self, lr: Expr, gradients: Sequence[Expr]) -> Expr:
        """Updates the weights. Under a loss scale, an overflow changes only that scale."""
        op, scale = self._op, self._context.loss_scale
        if scale is None:
            return self._move_weights(lr, gradients)
        sums = [op.ReduceSum(idioms.cast(op, g, op(scale)), keepdims=0) for g in gradients]
        is_finite = op.Abs(sum(sums[1:], sums[0])) < np.finfo(np.float32).max
        streak = self._variable("loss_scale.streak", np.float32, ())
        following = next_scale(op, op(scale), op(streak), is_finite)
        for variable, value in zip((scale, streak), following, strict=True):
            self._assign(variable, value)
        return regions.branch(
            op, is_finite, lambda: [self._move_weights(lr, gradients)], lambda: [op(0)]
        )[0]

    def _move_weights(self, lr: Expr, gradients: Sequence[Expr]) -> Expr:
        op, limit = self._op, self._options.update.clip_norm
        count = self._assign(self._count, op(self._count) + 1)
        shared = optimizers.Count(op, count)
        if limit is not None:
            gradients = optimizers.clipped(op, gradients, limit)
        for group in self._groups():
            first = self._weights[group[0]]
            op.scope = f"{first.name}/update"
            rate = idioms.scaled(lr, self._factors.get(first, 1))
            kinds = list(zip(*((self._weights[n], *self._slots[n]) for n in group), strict=True))
            w, *slots = (_joined(op, list(map(op, variables))) for variables in kinds)
            g = _joined(op, [gradients[n] for n in group])
            if len(group) == 1 and (rows := self._used_rows(first, g)) is not None:
                updated = self._formula.step_rows(op, rate, shared, w, g, slots, rows)
            else:
                updated = self._formula.step(op, rate, shared, w, g, slots)
            for variables, values in zip(kinds, updated, strict=True):
                for variable, value in zip(variables, _parts(op, values, variables), strict=True):
                    self._assign(variable, value)
        return count

    def _used_rows(self, weight: ir.Value, gradient: Expr) -> Expr | None:
        """The rows that an embedding looks up, if the update leaves all others as they are."""
        if not (self._formula.is_sparse and are_met(_BY_ROWS, self._options)):
            return None
        users = [node for node in self._readers[weight] if node.op_type != "Shape"]
        # Clipping, accumulating or summing over replicas would give the gradient another maker.
        nodes = [*users, gradient.value.producer()]
        if len(users) != 1 or not all(n and self._is_lookup(n) for n in nodes):
            return None
        return idioms.cast(self._op, self._op(users[0].inputs[1]), idioms.INT64)

    def _is_lookup(self, node: ir.Node) -> bool:
        is_gather = key_of(node) == ("", "Gather") and not walk.attribute(node, "axis", 0)
        return is_gather and node.graph is self._graph

    def _groups(self) -> list[list[int]]:
        """Returns the indices of the weights, in groups that share one update.

        One for each adapter of a language model would be a quarter of the step's nodes.
        """
        is_on_gpu, groups = are_met(_ON_A_GPU, self._options), defaultdict(list)
        is_efficient = efficient.suits(self._model, self._options)
        limit = _QUICK_BYTES if is_on_gpu else in_place.WORTH_BYTES if is_efficient else 0
        for number, weight in enumerate(self._weights):
            stored = _stored(weight)
            kind = stored.dtype, stored.shape.numpy(), self._factors.get(weight, 1)
            groups[kind if len(stored.shape) and stored.nbytes < limit else number].append(number)
        found: list[list[int]] = []
        for one in groups.values():
            most = _GROUP_BYTES // max(_stored(self._weights[one[0]]).nbytes, 1) or 1
            found += (one[n : n + most] for n in range(0, len(one), most))
        return found

    def _accumulate(self, lr: Expr, gradients: Sequence[Expr], steps: int) -> None:
        """Sums the gradients, and updates with their mean once in `steps` runs."""
        op, runs = self._op, self._variable("run_count", np.int64, ())
        sums = [self._slot(weight, optimizers.SUM) for weight in self._weights]
        totals = [op(s) + idioms.widened(op, g) for s, g in zip(sums, gradients, strict=True)]

        def apply() -> list[Expr]:
            for variable, total in zip(sums, totals, strict=True):
                self._assign(variable, idioms.zeros_like(op, total))
            return [self._update(lr, [total / steps for total in totals])]

        def keep() -> list[Expr]:
            for variable, total in zip(sums, totals, strict=True):
                self._assign(variable, total)
            return [op(0)]

        is_due = op.Equal(op.Mod(self._assign(runs, op(runs) + 1), steps), 0)
        regions.branch(op, is_due, apply, keep)


def _joined(op: Builder, parts: Sequence[Expr]) -> Expr:
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=0)


def _parts(op: Builder, x: Expr, like: Sequence[ir.Value]) -> Sequence[Expr]:
    if len(like) == 1:
        return [x]
    return op.Split(x, [_stored(part).shape[0] for part in like], outputs=len(like))


def _stored(weight: ir.Value) -> ir.TensorProtocol:
    assert weight.const_value is not None
    return weight.const_value
