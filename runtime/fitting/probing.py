"""`acdc probe`: which ops, types, ranks and opsets a runtime gets right."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import tomli_w

from acdc.ir import families, ops, schemas, walk
from acdc.ir.effects.table import is_random
from acdc.ir.errors import Error
from acdc.ir.shapes import Shapes
from acdc.passes.config.forms import OpForm
from acdc.passes.config.options import Options
from acdc.passes.decompositions.qdq import QUANTIZERS
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.lowering.safeguards import write_defaults
from acdc.passes.partition import retype_interface
from acdc.passes.policy.traits import grouping, traits
from acdc.passes.result import compile_model
from acdc.runtime.fitting import op_tests, patterns
from acdc.runtime.fitting.generalize import Traits, explanations
from acdc.runtime.fitting.op_tests import OpTest
from acdc.runtime.fitting.parts import case_of, declare_outputs, fed
from acdc.runtime.fitting.remedies import USUAL_TYPES
from acdc.runtime.fitting.runners import Runner
from acdc.runtime.fitting.trials import TIME_LIMIT, Trials
from acdc.runtime.judge.precision import FAST_FLOAT32, FLOAT16

_OPSETS = (13, 17, 21, 23)
_CONVERTING = default_pipeline().only("raise_opset", "opset")
_RANKS = (4, 5, 6)
_BASIC = ("Conv", "Sigmoid")
"""The ops that are always tried for a limit on opsets, whichever are measured."""
_LOGIC = {"And", "Not"}
_FLOAT = ir.DataType.FLOAT
_AT_BORDERS = {*families.VIEWS, "Cast"}
_NEVER_AVOIDED = {*families.VIEWS, *QUANTIZERS}
_RETYPED_PER_OP = 3
_HOPELESS = 6
"""An op is given up once so many of its first, most usual forms have all failed."""
_SELDOM = 0.25
"""A type or a rank whose models pass less often than this is ruled out altogether."""


class Finding(NamedTuple):
    op: str
    traits: Traits
    passed: bool
    floats: frozenset[ir.DataType] = frozenset()
    """The float types that the node takes or gives."""
    is_on_cpu: bool = False
    needs_defaults: bool = False


class Table(NamedTuple):
    document: dict[str, Any]
    summary: str

    def text(self) -> str:
        return f"# Written by `acdc probe`. {self.summary}\n\n{tomli_w.dumps(self.document)}"


def probe(runner: Runner, only: Sequence[str] = (), progress: bool = False) -> Table:
    trials = Trials(runner, TIME_LIMIT, progress)
    trials.require_working()

    def chosen(every: Iterable[OpTest]) -> list[OpTest]:
        return [one for one in every if not only or ops.matches_any(only, ops.parse(one.op))]

    written = chosen(op_tests.usual())
    usual = [one for one in written if not one.pattern]
    by_op = defaultdict(list)
    for test in (*usual, *chosen(op_tests.standard())):
        by_op[test.op].append(test)
    basic = (one for one in op_tests.usual() if one.op in _BASIC and not one.pattern)
    opset = _latest_opset(trials, [*usual, *(basic if only else ())])
    groups = (one for one in op_tests.usual() if one.pattern and not one.remedy)
    found = _of_groups(trials, (one for one in groups if by_op.keys() & _judged_in(one)), opset)
    for number, (op, own) in enumerate(sorted(by_op.items()), 1):
        retyped = chain.from_iterable(map(op_tests.in_other_types, own[:_RETYPED_PER_OP]))
        measured: list[Finding] = []
        for finding in _measured(trials, (*own, *retyped), opset):
            measured.append(finding)
            if len(measured) == _HOPELESS and not any(one.passed for one in measured):
                break
        # A runtime may refuse codes as an input or an output, so only groups tell against those.
        found += (one for one in measured if one.passed or op not in QUANTIZERS)
        said = [finding.passed for finding in found if finding.op == op]
        trials.say(f"{number} of {len(by_op)}: {op} is right in {sum(said)} of {len(said)} forms")
    if not any(finding.passed for finding in found):
        raise Error(f"{runner.name} ran none of {len(found)} small models.")
    summary = f"{sum(f.passed for f in found):,} of {len(found):,} small models "
    summary += "gave the right outputs." if runner.compares else "ran. No numbers were compared."
    document = _document(runner, opset, found)
    if runner.compares and (trials.precision or trials.measure_precision()) == FLOAT16:
        document["runtime"]["float16"] = True
    if not trials.takes_open_sizes():
        document["policy"]["static_shapes"] = True
    if avoided := _avoided(found):
        document["runtime"]["avoid"] = avoided
    for test in (one for one in written if one.remedy):
        document = patterns.mended_for(test, document, trials)
    return Table(document, summary)


def _judged_in(group: OpTest) -> set[str]:
    return set(QUANTIZERS) if group.op in QUANTIZERS else {group.op}


def _of_groups(trials: Trials, groups: Iterable[OpTest], opset: int) -> list[Finding]:
    """Measures QDQ groups. A failure does not count against a form that is right in another."""
    found: list[Finding] = []
    for group in groups:
        if (model := _in_opset(group, opset)) is None:
            continue
        shapes, own = Shapes(model), (n for n in model.graph if n.op_type in _judged_in(group))
        forms = [(node.op_type, traits(node, shapes) | grouping(node)) for node in own]
        with suppress(Error):
            passed = bool(_passes(trials, model, group))
            found += (Finding(*form, passed) for form in forms)
    right = {(one.op, one.traits) for one in found if one.passed}
    return [one for one in dict.fromkeys(found) if one.passed or (one.op, one.traits) not in right]


def _uses_cpu(trials: Trials, test: OpTest, opset: int) -> bool:
    """Whether the latest run left the op to the CPU. Views and casts around it do not count."""
    if all(layer.op in _AT_BORDERS - {test.op} for layer in trials.on_cpu):
        return False
    usual = op_tests.USUAL_OPSET  # kernels for later ones follow only slowly
    if opset <= usual or (model := _in_opset(test, usual)) is None:
        return True
    return not _passes(trials, model, test) or _uses_cpu(trials, test, usual)


def _avoided(found: Iterable[Finding]) -> list[str]:
    """The forms on float32 that ran right, but on the CPU. Integers suit the host anyway."""
    sides: dict[str, dict[bool, set[Traits]]] = defaultdict(lambda: {False: set(), True: set()})
    integral: dict[str, set[Traits]] = defaultdict(set)
    for one in (one for one in found if one.passed and one.op not in _NEVER_AVOIDED):
        if not one.floats:
            integral[one.op].add(one.traits)
        elif one.floats == {_FLOAT}:
            sides[one.op][not one.is_on_cpu].add(one.traits)
    return sorted(
        str(OpForm(op, some))
        for op, own in sides.items()
        for some in (
            explanations(own[False], own[True] | integral[op]) if own[True] else [frozenset()]
        )
    )


def _latest_opset(trials: Trials, usual: Sequence[OpTest]) -> int:
    """The last opset before one in which some of the usual nodes stop working."""
    firsts = {test.op: test for test in reversed(usual)}

    def is_right(test: OpTest, opset: int) -> bool | None:
        return next((one.passed for one in _measured(trials, [test], opset)), None)

    for earlier, opset in pairwise(_OPSETS):
        broken: set[str] = set()
        for one in usual:
            is_new = any(earlier < v.since <= opset for v in schemas.history(ops.parse(one.op)))
            is_tried = (is_new or one is firsts[one.op]) and one.op not in broken
            if is_tried and is_right(one, opset) is False and is_right(one, earlier):
                broken.add(one.op)
            if len(broken) > 1:
                trials.say(f"Opset {opset} breaks {' and '.join(sorted(broken))}")
                return earlier
        trials.say(f"Opset {opset} works")
    return _OPSETS[-1]


def _measured(trials: Trials, candidates: Iterable[OpTest], opset: int) -> Iterator[Finding]:
    """Measures one test of each form, if onnxruntime runs it and the opset can express it."""
    seen = set()
    for test in candidates:
        if (model := _in_opset(test, opset)) is None:
            continue
        shapes = Shapes(model)
        own = [node for node in model.graph if ops.name_of(node) == test.op]
        others = {node.op_type for node in model.graph} - {test.node.op_type, "Constant"}
        if len(own) != 1 or others or is_random(own[0]):
            continue
        if (key := (test.op, traits(own[0], shapes) | grouping(own[0]))) in seen:
            continue
        held = {shapes[value].dtype for value in (*walk.inputs(own[0]), *own[0].outputs)}
        floats = frozenset(dtype for dtype in held if dtype and dtype.is_floating_point())
        with suppress(Error):
            if (passed := _passes(trials, model, test)) is None:
                continue
            seen.add(key)
            again = None if passed else _in_opset(test, opset)
            is_mended = bool(again and write_defaults(again) and _passes(trials, again, test))
            is_right = passed or is_mended
            is_on_cpu = is_right and not walk.bodies(own[0]) and _uses_cpu(trials, test, opset)
            yield Finding(*key, is_right, floats, is_on_cpu, is_mended)


def _in_opset(test: OpTest, opset: int) -> ir.Model | None:
    try:
        proto = onnx.shape_inference.infer_shapes(test.model(), check_type=True)
        return compile_model(proto, Options(opset=opset), _CONVERTING).model
    except (Error, onnx.shape_inference.InferenceError):
        return None


def _passes(trials: Trials, model: ir.Model, test: OpTest) -> bool | None:
    inputs = {name: test.arrays[name] for name in test.fed}
    case = case_of(model, copy.deepcopy(inputs))
    if not all(
        isinstance(y, np.ndarray) and y.dtype.kind in "biuf" for y in case.expected.values()
    ):
        return None
    declare_outputs(model, case)
    is_half = any(y.dtype == np.float16 for y in case.expected.values())
    allowed = FLOAT16 if is_half else FAST_FLOAT32
    if trials.fault(model, [case], allowed) is None:
        return True
    # Some runtimes compute in types that they cannot be fed.
    return _in_floats(model) and trials.fault(model, [case], allowed) is None


def _in_floats(model: ir.Model) -> bool:
    """Makes floats of the inputs and outputs. Returns whether any was not."""
    others = [walk.name(v) for v in (*fed(model), *model.graph.outputs) if v.dtype != _FLOAT]
    retype_interface(model, dict.fromkeys(others, _FLOAT))
    return bool(others)


def _document(runner: Runner, opset: int, found: list[Finding]) -> dict[str, Any]:
    measured = {finding.op for finding in found}
    allowed = sorted({finding.op for finding in found if finding.passed})
    found = [finding for finding in found if finding.op in allowed]

    def is_seldom(trait: str) -> bool:
        """Whether a trait's models seldom pass.

        Codes that only quantizers take count as passing.
        """
        own = [finding for finding in found if trait in finding.traits]
        if trait in ("int8", "uint8") and any(f.passed and f.op in QUANTIZERS for f in own):
            return False
        verdicts = [finding.passed for finding in own]
        return len(verdicts) > 2 and sum(verdicts) < _SELDOM * len(verdicts)

    def is_lacking_rank(rank: int) -> bool:
        """Whether the runtime lacks a rank, as it does if Reshape fails on it."""
        views = [f.passed for f in found if f.op == "Reshape" and f"rank={rank}" in f.traits]
        return is_seldom(f"rank={rank}") or (bool(views) and not any(views))

    policy: dict[str, Any] = {"simplify": True, "max_opset": opset}
    if any(finding.needs_defaults for finding in found):
        policy["write_defaults"] = True
    indices = {t for f in found if f.passed and {"computed=indices"} < f.traits for t in f.traits}
    lacking = [name for name in USUAL_TYPES if is_seldom(name) and name not in indices]
    if (_LOGIC & measured) - set(allowed):  # masks then fare better as numbers
        lacking.append("bool")
    if lacking:
        policy["types"] = [name for name in USUAL_TYPES if name not in lacking]
    if {"int8", "uint8"} <= set(lacking):
        policy["unpack_weights"] = True
    if (rank := next((n for n in _RANKS if is_lacking_rank(n + 1)), None)) is not None:
        policy["max_rank"] = rank
        lacking += (f"rank={n}" for n in range(rank + 1, 10))
    denied: list[str] = []
    for op in allowed:
        own = [f for f in found if f.op == op and (f.passed or f.traits.isdisjoint(lacking))]
        failing, passing = ({f.traits for f in own if f.passed == side} for side in (False, True))
        denied += [str(OpForm(op, some)) for some in explanations(failing, passing)]
    # A standard op by its bare name would match onnxruntime's op of that name too.
    qualified = [op if "::" in op else f"ai.onnx::{op}" for op in allowed]
    about: dict[str, Any] = {"name": runner.name, "version": runner.version}
    about |= {"provider": True} if runner.is_provider else {}
    return {"policy": policy, "runtime": about | {"deny": sorted(denied), "allow": qualified}}
