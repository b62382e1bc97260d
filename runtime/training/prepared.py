"""The model that is trained: with its new head, what `--load` holds, and its adapters.

It is made once. The step, the evaluator and the trained model all start from it, and know its
weights by the same names.
"""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import interface, names, opsets, walk
from acdc.ir.errors import Error, in_file
from acdc.passes.config.options import Options
from acdc.passes.config.parts import FED, Preparation
from acdc.passes.context import Context, Factors
from acdc.passes.gradients.selection import Values
from acdc.passes.pipeline import Pipeline, halves
from acdc.passes.result import Result, compile_loaded
from acdc.passes.training import lora
from acdc.passes.training.loss_pass import LOSS, SAMPLE_WEIGHT, TARGET
from acdc.passes.training.modes import switch_to_inference
from acdc.passes.training.step import LEARNING_RATE
from acdc.passes.weights import stores, ties
from acdc.runtime.folders.export import Export

State = Mapping[str, NDArray[Any]]


class Prepared:
    def __init__(self, export: Export, options: Options, pipeline: Pipeline) -> None:
        self.export, self.model = export, export.model.clone()
        self._context = Context(options, path=export.path)
        preparing, self._later = halves(pipeline)
        with in_file(export.path):
            preparing.run(self.model, self._context)
        reserved = [TARGET, SAMPLE_WEIGHT, LOSS] * bool(options.loss)
        stores.name_apart(self.model, reserved + [LEARNING_RATE] * (options.update.lr == FED))
        self.added, self.warnings = self._context.added, self._context.report.warnings
        self._stored = {store.name for store in stores.stores(self.model)}

    @cached_property
    def original(self) -> ir.Model:
        """The export's model, with the same embeddings tied as in this one."""
        model = self.export.model.clone()
        gone = model.graph.initializers.keys() - self._stored
        ties.tie(model, ties.declared(model, self.export.path, gone))
        return model

    def unties(self, changing: Collection[str]) -> bool:
        """Whether a declared tie is lost, as when an adapter is merged into the output layer."""
        return bool(ties.declared(self.model, self.export.path, changing))

    def compile(self, model: ir.Model, options: Options) -> Result:
        """Runs the remaining passes on `model`, a copy of this one, which they modify."""
        later = options.with_flags(preparation=Preparation())
        with in_file(self.export.path):
            return compile_loaded(model, None, later, self._later, prepared=self._context)

    def trainable(self, copy: ir.Model) -> dict[str, ir.TensorProtocol]:
        """Returns the weights of a copy that the flags choose, even if the loss skips some."""
        model, options = copy.clone(), self._context.options
        stores.gather(model, options.gradient.wrt)
        every = set(walk.values(model.graph))
        with in_file(self.export.path):
            chosen = Values(model).sources(every, Context(options, added=self.added))
        return {walk.name(v): v.const_value for v in chosen if v.const_value is not None}

    def variables(self, step: Result) -> list[str]:
        """Returns the names of the model's stored tensors that a step updates."""
        for name in set(step.report.trained) - self._stored:
            with in_file(self.export.path):
                raise Error(
                    f"the weight {name!r} would not reach the trained model. If a pass adds it, "
                    "insert that before the pass 'loss'. If a function holds it, inline that."
                )
        return [name for name in step.report.state if name in self._stored]

    def changing(self, variables: Collection[str]) -> set[str]:
        """Returns the names of the export's stored tensors that training may change."""
        adapted = {adapter.weight for adapter in self.adapters({})}
        own = {*variables} - {*self.added.adapters, *self.added.scales}
        return own | {*self._context.report.loaded, *adapted}

    def adapters(self, state: State) -> dict[lora.Adapter, Factors]:
        """The adapters that change something in that state. Without a state, all of them."""
        return _changing(
            lora.attached(self._with(state) if state else self.model, self.added), state
        )

    def trained(self, state: State, merge: bool = True) -> ir.Model:
        """Returns the inference model with that state. Unmerged adapters get a scale of 1."""
        model = self._with(state)
        found = _changing(lora.detach(model, self.added), state)
        if merge:
            lora.merge(model, found)
        else:
            lora.attach(model, {adapter: factors.folded() for adapter, factors in found.items()})
        return _settled(model)

    def taking(self, model: ir.Model, variables: Collection[str]) -> ir.Model:
        """Edits `model` into one for inference that takes each variable as an input."""
        stores.gather(model, variables)
        graph = _settled(model).graph
        for name in variables:
            value = graph.initializers.pop(name)
            value.const_value = None
            if value.is_graph_input():
                graph.inputs.remove(value)
            interface.Interface(model).add_input(value, name)
        return model

    def _with(self, state: State) -> ir.Model:
        model = self.model.clone()
        for store in [store for store in stores.stores(model) if store.name in state]:
            store.write(state[store.name])
        return model


def _changing(found: dict[lora.Adapter, Factors], state: State) -> dict[lora.Adapter, Factors]:
    return {
        one: x
        for one, x in found.items()
        if not state or one.a in state or one.b in state or x.b.any()
    }


def _settled(model: ir.Model) -> ir.Model:
    switch_to_inference(model)
    opsets.harmonize(model)
    names.settle(model)
    return model
