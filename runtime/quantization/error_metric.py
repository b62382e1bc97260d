"""The error of a narrowed model beside the float one, on given batches."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import names, opsets, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.interface import Interface
from acdc.passes.quantize import outputs
from acdc.runtime.engine import Engine, failures
from acdc.runtime.judge.reference import Reference
from acdc.runtime.quantization.routes import Batch, giving

_SURVEYED = 8
_OPSET = 13


class Verdict(NamedTuple):
    error: float
    part: str
    """Names the part of the outputs that has this error, the largest of all."""


class ErrorMetric:
    def __init__(self, model: ir.Model, batches: Sequence[Batch], engine: Engine) -> None:
        self._engine = engine
        found = outputs.parts(model)
        self.names = list(dict.fromkeys(part.name for part in found))
        """The names of the values that are compared."""
        self.right = self._runner(model, is_in_float16=False)
        some = batches[:: math.ceil(len(batches) / _SURVEYED)]
        seen = [self.right(batch) for batch in some]
        fitted = (part.fitted(some, [one[part.name] for one in seen]) for part in found)
        self.parts = list(filter(None, fitted))
        if not self.parts:
            raise Error("its outputs are empty for these examples. Give others.")
        self._groups = list(dict.fromkeys(part.group for part in self.parts))
        self._judge = engine.open(self._judging(model, seen[0]))
        counts = np.mean([self._sums(b, x, x)[1] for b, x in zip(some, seen, strict=True)], 0)
        self._shares = dict(zip(self._groups, 1 / np.maximum(counts, 1e-9), strict=True))

    def verdict(self, model: ir.Model, batches: Sequence[Batch], is_in_float16: bool) -> Verdict:
        run, sums = self._runner(model, is_in_float16), np.zeros((2, len(self._groups)))
        for batch in batches:
            own, right = run(batch), self.right(batch)
            if any(own[name].shape != right[name].shape for name in self.names):
                return Verdict(math.inf, "the sizes of the outputs")
            sums += self._sums(batch, own, right)
        errors = np.nan_to_num(np.sqrt(sums[0] / np.maximum(sums[1], 1e-30)), nan=math.inf)
        return Verdict(float(errors.max()), self._groups[errors.argmax()])

    def residuals(self, op: Builder, right: Callable[[Expr], Expr]) -> Iterator[Expr]:
        """Builds residuals whose squares add up to about the sum of all parts' squared errors."""
        values = {walk.name(value): op(value) for value in walk.values(op.model.graph)}
        wanted = {name: right(values[name]) for name in self.names}
        for part in self.parts:
            mask = None if part.mask is None else values[part.mask]
            found, _ = part.residuals(op, values[part.name], wanted[part.name], mask)
            yield found * math.sqrt(self._shares[part.group])

    def _runner(self, model: ir.Model, is_in_float16: bool) -> Callable[[Batch], dict[str, Any]]:
        own = giving(model, self.names)
        if is_in_float16:  # the CPU provider would compute in float32
            return Reference(own, self._engine).run
        session = self._engine.open(own)

        def run(batch: Batch) -> dict[str, Any]:
            with failures("the model fails on the examples"):
                return dict(zip(self.names, session.run(self.names, dict(batch)), strict=True))

        return run

    def _judging(self, model: ir.Model, seen: Mapping[str, Any]) -> ir.Model:
        graph = ir.Graph([], [], nodes=[], name="judge", opset_imports={"": _OPSET})
        judge, fed = ir.Model(graph, ir_version=8), dict[str, ir.Value]()
        op, inputs = Builder(judge), {value.name: value for value in model.graph.inputs}

        def taken(name: str, dtype: ir.DataType | None, rank: int) -> Expr:
            if name not in fed:
                graph.inputs.append(fed.setdefault(name, ir.val(name, dtype, [None] * rank)))
            return op(fed[name])

        terms: dict[str, list[tuple[Expr, Expr]]] = defaultdict(list)
        for part in self.parts:
            rank, float32 = seen[part.name].ndim, ir.DataType.FLOAT
            y, right = (taken(f"{side}.{part.name}", float32, rank) for side in ("own", "right"))
            mask = taken(f"input.{part.mask}", inputs[part.mask].dtype, 2) if part.mask else None
            found, count = part.residuals(op, y, right, mask)
            terms[part.group].append((op.ReduceSumSquare(found, keepdims=0), count))
        sums = [
            op.Sum(*column) for group in self._groups for column in zip(*terms[group], strict=True)
        ]
        op.append(graph, *sums)
        for total in sums:
            Interface(judge).expose(total.value, op.shapes)
        opsets.harmonize(judge)
        names.settle(judge)
        return judge

    def _sums(self, batch: Batch, own: Batch, right: Batch) -> Any:
        """For each group of parts, the sum of its squared residuals and that of its counts."""
        sides = {"input": batch, "own": own, "right": right}
        wanted = (one.name.split(".", 1) for one in self._judge.get_inputs())
        with failures("the outputs cannot be compared"):
            found = self._judge.run(None, {f"{side}.{n}": sides[side][n] for side, n in wanted})
        return np.reshape(found, (-1, 2)).T.astype(float)
