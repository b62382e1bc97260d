"""The user's model as the reference for a result: cut, sized and given its loss alike."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import edits, names, ops, opsets, walk
from acdc.ir.errors import RunError
from acdc.ir.files import load
from acdc.passes.config.options import Options
from acdc.passes.context import Context
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.gradients import gather_weights
from acdc.passes.gradients.selection import Values
from acdc.passes.pipeline import semantic_passes
from acdc.passes.report import Report
from acdc.passes.training.losses import CrossEntropy, Loss
from acdc.runtime.engine import Engine
from acdc.runtime.judge.candidate import taken_by
from acdc.runtime.judge.reference import Arrays, Case, Reference, made_repeatable


class Original(Reference):
    def __init__(
        self, source: load.Source, options: Options, report: Report, given: Arrays, engine: Engine
    ) -> None:
        model = made_repeatable(load.load(source))
        _strip(model, options)
        context = Context(options, path=load.path_of(source))
        semantic_passes(default_pipeline()).run(model, context)
        if options.gradient.grad:  # as in the result, all weights can then be fed by name
            gather_weights(model, options)
        opsets.harmonize(model)
        names.settle(model)
        values = Values(model)
        self._loss = options.loss if isinstance(options.loss, Loss) else None
        if isinstance(self._loss, CrossEntropy):
            self._loss = replace(self._loss, class_axis=report.class_axis)
        self._predicted = values.target(options.gradient.grad[0]) if self._loss else None
        self.options = options.with_flags(
            grad=tuple(walk.name(values.target(name)) for name in context.targets),
            stop_gradient=tuple(
                walk.name(values.named(n, "")) for n in options.gradient.stop_gradient
            ),
        )
        """The options, with the names that the values have in this model."""
        watched = {
            *self.options.gradient.grad,
            *report.gradients,
            *report.derivatives,
            *report.tangents,
        }
        super().__init__(model, engine, watched, report.state)
        stored = {name: x for name, x in given.items() if name in model.graph.initializers}
        self.given = stored | taken_by(model, given)
        inputs = (value for value in model.graph.inputs if value.name not in given)
        self._target = next((v for v in inputs if v.name == report.loss.get("target")), None)
        if (target := self._target) and target.shape is None and target.dtype is not None:
            self.given[walk.name(target)] = np.arange(7).astype(target.dtype.numpy())

    def known(self, case: Case) -> dict[str, Any]:
        """The inputs, the stored values and the watched ones of a case."""
        self.interpreter.reset()
        return self.interpreter.state | case.inputs | case.expected

    def case(self, inputs: Arrays, label: str = "") -> Case:
        return super().case({**inputs, **self._fitted_target(inputs)}, label)

    def _fitted_target(self, inputs: Arrays) -> dict[str, Any]:
        """The made-up target, resized to the prediction, whose sizes may show only in a run."""
        if (kind := self._loss) is None or self._target is None:
            return {}
        name, fitted = walk.name(self._target), {}

        def watch(value: ir.Value, y: Any) -> Any:
            if value is self._predicted:
                fitted[name] = np.resize(inputs[name], kind.target_sizes(y.shape))
                if isinstance(kind, CrossEntropy) and fitted[name].dtype.kind == "i":
                    classes = y.shape[kind.axis]
                    fitted[name] = np.where(fitted[name] < 0, fitted[name], fitted[name] % classes)
            return y

        with suppress(RunError):
            self.run(inputs, watch)
        return fitted


def _strip(model: ir.Model, options: Options) -> None:
    """Switches off in the original the effects that `--strip` names."""
    for node in list(walk.nodes(model.graph)):
        if ops.matches_any(options.strip, ops.key_of(node)):
            if ops.key_of(node) == ("", "Dropout"):
                node.resize_inputs(1)
            elif node.op_type == "StopGradient":
                node.domain, node.op_type = "", "Identity"
            elif not any(map(walk.is_used, node.outputs)):
                edits.remove([node])
