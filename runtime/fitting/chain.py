"""`--partition`: the largest part that the target runs, and a check of the chain around it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import onnx
import onnx_ir as ir

from acdc.ir import interface, names, ops, origins, walk
from acdc.ir.errors import Error, PolicyError, VerificationError
from acdc.ir.files import load, save
from acdc.passes.config.options import Options
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.partition import Partitioner, Parts, retype_interface
from acdc.passes.pipeline import Pipeline
from acdc.passes.policy.traits import traits
from acdc.passes.report import Partition
from acdc.passes.result import Result, compile_model
from acdc.runtime import feeds
from acdc.runtime.engine import Engine
from acdc.runtime.fitting.parts import fed
from acdc.runtime.judge import precision
from acdc.runtime.judge.candidate import Candidate
from acdc.runtime.judge.cases import Cases
from acdc.runtime.judge.real_data import Batch, RealData
from acdc.runtime.judge.reference import Case, Reference
from acdc.runtime.judge.tally import Tally, succeeded

Attempt = Callable[[onnx.ModelProto, Options, RealData], Result]
"""Rewrites a part for the target, or raises a PolicyError."""

_ROUNDS, _CASES = 24, 8


@dataclass
class _Border(RealData):
    """What reaches the middle part, for each case of the whole."""

    cases: Sequence[Case] = ()
    before: Candidate | None = None
    inputs: str = ""

    def label(self, rows: Sequence[int]) -> str:
        return self.cases[rows[0]].label

    def summary(self, rows: int) -> str:
        return self.inputs

    def batches(self, model: ir.Model, least: int = 1) -> Iterator[tuple[list[int], Batch]]:
        for number, case in enumerate(self.cases):
            known = case.inputs | (self.before.run(case.inputs) if self.before else {})
            yield [number], {name: known[name] for name in map(walk.name, fed(model))}


class Chain:
    def __init__(
        self,
        source: load.Source,
        options: Options,
        pipeline: Pipeline,
        given: Mapping[str, Any],
        data: RealData | None,
        engine: Engine,
    ) -> None:
        self._options, self._engine = options, engine
        plain = options.without_policy(kept=("shape",))
        self._whole = compile_model(source, replace(plain, simplify=True), pipeline)
        model, report = self._whole.model, self._whole.report
        has_effects = report.state or report.control_edges
        if (
            has_effects
            or self._whole.backward
            or interface.DONE in map(walk.name, model.graph.outputs)
        ):
            raise Error("--partition takes one model without state or effects.")
        for node in model.graph:  # a refusal of a part then names its nodes
            node.name = origins.label(node)
        names.settle(model)
        self._partitioner = Partitioner(model)
        reference = Reference(compile_model(source, plain, pipeline).model, engine)
        given = feeds.checked(given, {walk.name(value): value for value in model.graph.inputs})
        self._inputs = Cases(reference, given, data, is_narrowed=True)
        self._cases = [case for case in islice(self._inputs, _CASES) if case.is_declared]

    def around(self, refusal: PolicyError, attempt: Attempt) -> Result:
        """Partitions the model around the nodes that `refusal` blames, until a part is accepted."""
        nodes, shapes = list(self._whole.model.graph), self._partitioner.shapes
        excluded = self._alike([n for n in nodes if origins.given_label(n) in refusal.culprits])
        if self._options.static_shapes:  # a refusal names only the first
            values = ((n, y) for n in nodes for y in (*walk.operands(n), *n.outputs) if y.name)
            excluded |= {node for node, value in values if shapes[value].static_shape is None}
        for _ in range(_ROUNDS):
            if (parts := self._partitioner.without(excluded)) is None:
                break
            before = Candidate([parts.before.clone()], self._engine, "it") if parts.before else None
            border = _Border({}, cases=self._cases, before=before, inputs=self._inputs.summary)
            try:
                middle = attempt(save.whole_proto(parts.middle), self._options.policy(), border)
            except PolicyError as error:
                refusal, culprits = error, error.culprits
                found = [n for n in nodes if n.name in culprits]
                found += (n for n in nodes if any(x.name in culprits for x in walk.operands(n)))
                if excluded.issuperset(found):
                    break
                excluded |= self._alike(found)
            else:
                return self._joined(parts, middle, excluded)
        refusal.args = (f"{refusal.args[0]}\n--partition found no part that the target runs.",)
        raise refusal

    def _alike(self, culprits: Collection[ir.Node]) -> set[ir.Node]:
        """All nodes of the culprits' forms, since a search would find them only one by one."""
        shapes = self._partitioner.shapes
        keys = set(map(ops.key_of, culprits))
        forms = {(ops.key_of(node), traits(node, shapes)) for node in culprits}
        nodes = (node for node in self._whole.model.graph if ops.key_of(node) in keys)
        return {node for node in nodes if (ops.key_of(node), traits(node, shapes)) in forms}

    def _joined(self, parts: Parts, middle: Result, excluded: Collection[ir.Node]) -> Result:
        graph, whole = middle.model.graph, self._whole
        types = {walk.name(v): v.dtype for v in (*graph.inputs, *graph.outputs) if v.dtype}

        def finished(part: ir.Model | None) -> Result | None:
            if part is None:
                return None
            retype_interface(part, types)
            interface.stamp(part)
            plain = Options(effects=self._options.effects)
            return compile_model(save.whole_proto(part), plain, default_pipeline())

        middle.before, middle.after = finished(parts.before), finished(parts.after)
        middle.model.metadata_props.update(whole.model.metadata_props)
        middle.spare_source_of(whole)
        report = middle.report
        report.partition = Partition(parts.share, sorted(set(map(ops.name_of, excluded))))
        report.fixed_shapes, report.pinned = whole.report.fixed_shapes, whole.report.pinned
        report.nodes = whole.report.nodes[0], report.nodes[1]
        self._check(middle)
        return middle

    def _check(self, middle: Result) -> None:
        models = [part.model.clone() for part in (middle.before, middle, middle.after) if part]
        chain, tally, report = Candidate(models, self._engine, "the chain"), Tally(), middle.report
        allowed = max(chain.precision, precision.of_approximations(report))
        for case in self._cases:
            outputs = chain.run(case.inputs)
            tally.add(case.label, chain.verdicts(case, case.inputs, outputs, allowed))
        if not succeeded(checks := list(tally.checks().values())):
            raise VerificationError(checks, ["Try --data or --input."])
        report.checks = checks
        report.verified_on = f"{self._inputs.summary}, with the parts in a chain on onnxruntime"
