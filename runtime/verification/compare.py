"""`acdc compare`: whether any two models agree, and their sizes and speeds."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from acdc.ir import interface, names, ops, schemas, walk
from acdc.ir.errors import Check, Error, RunError, in_file, some
from acdc.ir.files import data_files, init_model, load
from acdc.passes.config.options import Options
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.result import compile_loaded, initial_state
from acdc.runtime import feeds
from acdc.runtime.engine import Engine
from acdc.runtime.judge import divergence
from acdc.runtime.judge.agreement import FAILED, PASSED, Verdict
from acdc.runtime.judge.candidate import Candidate
from acdc.runtime.judge.cases import Cases
from acdc.runtime.judge.precision import Precision
from acdc.runtime.judge.real_data import RealData
from acdc.runtime.judge.reference import Arrays, Case, Reference, sized_like
from acdc.runtime.judge.tally import Tally
from acdc.runtime.timing import in_turns


@dataclass
class Measures:
    bytes: int
    """The size of the model with its data files."""
    seconds: float | None = None
    """The median of some runs on the first inputs. None if it fails on them."""


@dataclass
class Comparison:
    agree: bool
    checks: list[Check]
    """A check for each output of the first model."""
    inputs: str
    """Describes the inputs that were used."""
    a: Measures
    b: Measures
    node: str | None = None
    """The first node of the second model that gives what the first does not."""
    counterpart: str | None = None
    """The first model's node in its place."""
    warnings: list[str] = field(default_factory=list)


class _Side:
    def __init__(self, source: load.Source, effects: Options) -> None:
        self.path, self.model = load.path_of(source), load.load(source)
        files = [*filter(None, [self.path]), *data_files.sources(self.model)]
        inline = source.ByteSize() if isinstance(source, onnx.ModelProto) else 0
        self.measures = Measures(inline + sum(Path(file).stat().st_size for file in files))
        with in_file(self.path):
            stored = init_model.read_beside(self.model, self.path)
        if schemas.ACDC in self.model.opset_imports:
            result = compile_loaded(self.model, self.path, effects, default_pipeline())
            stored = initial_state(result)
        self.state = {name: feeds.to_array(tensor) for name, tensor in stored.items()}

    @property
    def inputs(self) -> list[ir.Value]:
        """The inputs that must be fed."""
        graph = self.model.graph
        return [v for v in graph.inputs if not v.is_initializer() and v.name not in self.state]

    @property
    def outputs(self) -> list[ir.Value]:
        return [value for value in self.model.graph.outputs if value.name != interface.DONE]


def compare(
    first: load.Source,
    second: load.Source,
    effects: Options,
    given: Arrays,
    data: RealData | None,
    engine: Engine,
) -> Comparison:
    """Compares the outputs of two models, taking the first to be right."""
    a, b = _Side(first, effects), _Side(second, effects)
    with in_file(b.path):
        warnings = _pair_by_place(a, b)
        sized = sized_like(a.model, b.model)
    reference = Reference(sized, engine)
    wanted, offered = ([walk.name(value) for value in side.outputs] for side in (a, b))
    own, other = (
        Candidate([a.model], engine, "it"),
        Candidate([b.model], engine, "the second model"),
    )
    declared = {walk.name(value): value for value in reference.model.graph.inputs}
    allowed, tally, found = max(own.precision, other.precision), Tally(), None
    with in_file(a.path):
        given = a.state | feeds.checked(given, declared)
        cases = Cases(reference, given, data, is_narrowed=other.precision > own.precision)
        for number, case in enumerate(cases):
            fed = b.state | {name: x for name, x in case.inputs.items() if name not in a.state}
            if not number:
                times = _median_times((own, case.inputs), (other, fed))
                a.measures.seconds, b.measures.seconds = times
            verdicts = _verdicts(other, case, fed, allowed, wanted)
            tally.add(case.label, verdicts)
            if wrong := [name for name, one in verdicts.items() if one.status == FAILED]:
                found = _parting(case, other, fed, wrong[0], allowed)
                warnings += cases.advice(case)
                break
    lacking = {n: Check(n, FAILED, "the second model lacks it") for n in wanted if n not in offered}
    checks = [(tally.checks() | lacking)[name] for name in wanted]
    if agree := all(check.status == PASSED for check in checks):
        warnings += cases.notes()
    node, counterpart = (None if one is None else ops.describe(one) for one in found or [None] * 2)
    sides = a.measures, b.measures
    return Comparison(agree, checks, cases.summary, *sides, node, counterpart, warnings)


def _verdicts(
    other: Candidate, case: Case, fed: Arrays, allowed: Precision, wanted: Sequence[str]
) -> dict[str, Verdict]:
    try:
        return other.verdicts(case, fed, other.run(fed), allowed)
    except RunError as error:
        return dict.fromkeys(wanted if case.is_declared else (), Verdict(FAILED, str(error)))


def _parting(
    case: Case, other: Candidate, fed: Arrays, output: str, allowed: Precision
) -> divergence.Divergence | None:
    try:
        return divergence.first(case, other.by_nodes[0], fed, output, allowed)
    except RunError:  # the verdict quotes it
        return None


def _pair_by_place(a: _Side, b: _Side) -> list[str]:
    """Renames the second model's unmatched inputs and outputs as the first's. Returns notes."""
    said = []
    for kind, ours, theirs in (("input", a.inputs, b.inputs), ("output", a.outputs, b.outputs)):
        left = [value for value in ours if value.name not in {v.name for v in theirs}]
        spare = [value for value in theirs if value.name not in {v.name for v in ours}]
        if len(left) == len(spare):
            for ideal, value in zip(left, spare, strict=True):
                said.append(f"The second model's {kind} {value.name!r} stands for {ideal.name!r}.")
                names.insist(value, ideal.name)
            names.settle(b.model)
        elif kind == "input" and spare:
            raise Error(
                f"it needs {some(map(walk.name, spare))}, and the first model has the inputs "
                f"{some(map(walk.name, ours))}. Name them alike."
            )
    return said


def _median_times(*sides: tuple[Candidate, Arrays]) -> Iterator[float | None]:
    """Each model's median time on its inputs, after a run to warm up. None if it fails."""
    runs = [partial(_timed, model, inputs) for model, inputs in sides]
    for times in in_turns(runs, least=2, most=21, seconds=1):
        warm = [seconds for seconds in times if seconds is not None][1:]
        yield statistics.median(warm) if warm else None


def _timed(model: Candidate, inputs: Arrays) -> float | None:
    try:
        return model.seconds(inputs)
    except RunError:
        return None
