"""A pipeline is a table of passes. One loop checks, times, verifies and dumps them."""

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import onnx_ir as ir

from acdc.ir import names, ops, opsets, origins, printer, verifier, walk
from acdc.ir.errors import Error, did_you_mean, some
from acdc.ir.shapes import forget, remembering, share_facts
from acdc.ir.variables import Variables
from acdc.passes.config.keys import flag
from acdc.passes.context import Context
from acdc.passes.state.promotion import promote_variables

PassFunction = Callable[[ir.Model, Context], object]
Watcher = Callable[[str | None, ir.Model, Context], object]

_MANY_NODES = 2000
"""A larger graph is verified after a user's pass and at the end, and not after each pass."""


@dataclass(frozen=True)
class Pass:
    run: PassFunction
    serves: tuple[str, ...] = ()
    """The options that come to nothing without this pass."""
    idles: bool = False
    """It has nothing to do without them, and is skipped."""
    essential: bool = False
    """Without it the result is not plain ONNX that obeys the policy, so it always runs."""
    changes_semantics: bool = False
    """It says what is to be computed, where other passes say how."""
    prepares: bool = False
    """It makes the model that is trained, and so its work reaches the trained model."""
    keeps_shapes: bool = False
    """What was proven stays true, or the pass drops it, so the next need not infer it again."""
    edits: bool = True
    foreign: bool = False
    cleans: bool = False

    @property
    def name(self) -> str:
        return getattr(self.run, "__name__", type(self.run).__name__)


class Pipeline:
    """An immutable sequence of passes. A pass is `my_pass(model, context)`, or an onnx-ir pass."""

    def __init__(self, passes: Iterable[Pass], omitted: Iterable[Pass] = ()) -> None:
        self._passes = tuple(passes)
        self._omitted = tuple(omitted)
        self._watcher: Watcher = lambda name, model, context: None

    @property
    def names(self) -> list[str]:
        return [step.name for step in self._passes]

    def insert_before(self, name: str, new: PassFunction | ir.passes.PassBase) -> Self:
        return self._insert(self._index(name), new)

    def insert_after(self, name: str, new: PassFunction | ir.passes.PassBase) -> Self:
        return self._insert(self._index(name) + 1, new)

    def only(self, *names: str) -> Self:
        """Keeps these passes and those that every rewrite needs, in the pipeline's order."""
        for name in names:
            self._index(name)
        kept = [step for step in self._passes if step.name in names or step.essential]
        left = [step for step in self._passes if step not in kept]
        return type(self)(kept, [*self._omitted, *left])

    def _index(self, name: str) -> int:
        if name not in self.names:
            hint = did_you_mean(name, self.names)
            raise Error(f"no pass is named {name!r}.{hint} The passes are {', '.join(self.names)}.")
        return self.names.index(name)

    def _insert(self, index: int, new: PassFunction | ir.passes.PassBase) -> Self:
        if not callable(new):
            raise Error(f"a pass is a function of a model and a context, not {new!r}.")
        step = Pass(_adapt(new) if isinstance(new, ir.passes.PassBase) else new, foreign=True)
        longer = copy.copy(self)
        longer._passes = (*self._passes[:index], step, *self._passes[index:])
        return longer

    def run(self, model: ir.Model, context: Context, dump_dir: Path | None = None) -> None:
        for step in self._omitted:
            for option in filter(context.options.flag, step.serves):
                raise Error(f"{flag(option)} needs the pass {step.name!r}. Add it to --passes.")
        with remembering(model):
            self._run_all(model, context, dump_dir)

    def _run_all(self, model: ir.Model, context: Context, dump_dir: Path | None) -> None:
        origins.adopt(model)
        self._watcher(None, model, context)
        outline, is_verified = _outline(model), True
        for number, step in enumerate(self._passes, 1):
            start = time.perf_counter()
            if not step.idles or any(map(context.options.flag, step.serves)):
                before = _wiring(model) if step.foreign else None
                share_facts(model, step.keeps_shapes)
                _run(step, model, context)
                if step.foreign or step.changes_semantics:
                    forget(model)
                is_suspect = step.foreign or step.name == "normalize"
                found = _outline(model) if step.edits else outline
                if is_suspect or found != outline:
                    is_verified = is_suspect or len(found) < _MANY_NODES
                    _tidy(step, model, is_verified, None if is_suspect else _new(found, outline))
                    if step.foreign and _wiring(model) != before:
                        self._clean_up_after(number, model, context)
                    # What tidying replaces shows as one more change, which does no harm.
                    outline = _outline(model) if step.foreign else found
            if dump_dir is not None:
                _dump(model, context, dump_dir / f"{number:02}-{step.name}.txt")
            context.report.seconds[step.name] = time.perf_counter() - start
            self._watcher(step.name, model, context)
        if not is_verified:
            verifier.verify(model)

    def _clean_up_after(self, number: int, model: ir.Model, context: Context) -> None:
        """Runs the cleaning passes again, if they came before a user's pass."""
        context.awaits_optimizer = context.is_edited = True
        if "lower" in self.names[number:]:
            for step in (step for step in self._passes[:number] if step.cleans):
                _run(step, model, context)
                _tidy(step, model)


def watched(pipeline: Pipeline, watcher: Watcher) -> Pipeline:
    """Shows `watcher` the model as it comes in, and after each pass, with the name of that pass."""
    clone = copy.copy(pipeline)
    clone._watcher = watcher
    return clone


def watcher_of(pipeline: Pipeline) -> Watcher:
    return pipeline._watcher


def semantic_passes(pipeline: Pipeline) -> Pipeline:
    """The passes that make of the original the model with which a result must agree."""
    return Pipeline(step for step in pipeline._passes if step.changes_semantics)


def has_foreign_passes(pipeline: Pipeline) -> bool:
    """Whether it has passes of the user's, which may look for any node of the model."""
    return any(step.foreign for step in pipeline._passes)


def halves(pipeline: Pipeline) -> tuple[Pipeline, Pipeline]:
    """The passes that prepare a model, with the user's that come before `loss`, and the others."""
    names, steps = pipeline.names, pipeline._passes
    end = names.index("loss") if "loss" in names else 0
    first = [step for n, step in enumerate(steps) if step.prepares or (step.foreign and n < end)]
    rest = [step for step in steps if not any(step is one for one in first)]
    return Pipeline(first, pipeline._omitted), Pipeline(rest, pipeline._omitted)


def _run(step: Pass, model: ir.Model, context: Context) -> None:
    if step.foreign:
        verifier.verify_types(model)  # so that it is not blamed for what it was given
    try:
        step.run(model, context)
    except Error:
        raise
    except Exception as error:
        raise Error(f"the pass {step.name!r} failed: {type(error).__name__}: {error}") from error


def _outline(model: ir.Model) -> list[object]:
    """Returns the nodes, inputs and outputs. acdc's passes break nothing unless these change."""
    return [*walk.nodes(model.graph), *model.graph.inputs, *model.graph.outputs]


def _new(found: list[object], before: list[object]) -> list[ir.Node]:
    known = set(before)
    return [item for item in found if item not in known and type(item) is ir.Node]


def _wiring(model: ir.Model) -> list[object]:
    nodes = walk.nodes(model.graph)
    return [*((node, node.op_type, *node.inputs) for node in nodes), *model.graph.outputs]


def _tidy(
    step: Pass, model: ir.Model, verifies: bool = True, new: list[ir.Node] | None = None
) -> None:
    """Names and credits the `new` nodes of a pass, or else any that lack it."""
    try:
        if verifies:
            verifier.verify(model)
        is_upgraded = opsets.harmonize(model, new)
        names.settle(model)
        origins.credit(walk.nodes(model.graph) if is_upgraded or new is None else new, step.name)
        if step.foreign:
            verifier.verify_types(model)
    except Error as error:
        raise Error(f"the pass {step.name!r} broke the graph: {error}") from error


def _dump(model: ir.Model, context: Context, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(printer.model_text(model, context.effects(model)), encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot write {str(path)!r}: {error.strerror}.") from error


def _adapt(stock: ir.passes.PassBase) -> PassFunction:
    """Wraps an onnx-ir pass, which knows nothing of effects, and refuses it if it drops any."""

    def run(model: ir.Model, context: Context) -> None:
        promote_variables(model)
        names.settle(model)
        before = _effects(model, context)
        result = stock(model).model
        if result is not model:
            model.graph = result.graph
            model.functions.clear()
            model.functions.update(result.functions)
        if lost := before - _effects(model, context):
            raise Error(
                f"the pass {run.__name__!r} removed or merged {some(lost)}, since it does "
                "not know about effects. Leave it out for this model."
            )

    run.__name__ = type(stock).__name__
    return run


def _effects(model: ir.Model, context: Context) -> Counter[str]:
    effects = context.effects(model)
    found = Counter(ops.name_of(node) for node in walk.nodes(model.graph) if effects.of(node))
    return found + Counter(f"variable {variable.name}" for variable in Variables(model).all)
