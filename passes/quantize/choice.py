"""Chooses each layer's scheme, for the least time and size at a given price of error.

Time and size count as shares of the float model's. Squared errors add up, since roundings are
independent. Only neighbours affect each other: they share a value's rounding, and spare a border.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import families, walk
from acdc.ir.files import data_files
from acdc.passes.quantize import schemes
from acdc.passes.quantize.costs import Costs
from acdc.passes.quantize.cut import Labelling
from acdc.passes.quantize.eligibility import CLAMPS, SAME_CODES, Operands
from acdc.passes.quantize.layers import LEAST_STORED, Kind, Weight, floats, result_of
from acdc.passes.quantize.ranges import Grid, Histogram
from acdc.passes.quantize.rounding import BYTES
from acdc.passes.quantize.schemes import Arithmetic, Kernels, Scheme
from acdc.passes.quantize.sensitivity import Sensitivity
from acdc.passes.quantize.threads import in_parallel

_HALVINGS, _DEAREST = 12, 1e7
_LARGEST_HALF = float(np.finfo(np.float16).max)

UNREACHED, OVERFLOWS = "no example shows its effect", "its values come near float16's limit"
LOSES, GAINS_LITTLE = "its error would be too large", "it would gain too little"


class Option(NamedTuple):
    scheme: Scheme
    cost: float
    """Its share of the float model's time, plus its share of the size."""
    error: float


@dataclass(eq=False)
class _Unit:
    """Nodes that are narrow or wide together: those of one weight, or an op and its clamp."""

    nodes: list[ir.Node]
    sensitivity: Sensitivity | None = None
    wide: list[Option] = field(default_factory=list)
    narrow: Option | None = None
    obstacle: str | None = None


class Plan(NamedTuple):
    schemes: dict[Sensitivity, Scheme]
    narrow: dict[str, Operands]
    """The nodes that compute in float16, or on static codes, by their results."""
    grids: Mapping[str, Grid]
    error: float
    """The square of the error that is expected."""
    reasons: dict[Weight, str]
    """Why a weight's layers compute in float32 though they need not, or why it is stored so."""


def narrow_values(eligible: Mapping[ir.Node, Operands]) -> Iterator[tuple[ir.Node, ir.Value]]:
    """The computed values that each node would take or give narrow."""
    for node, operands in eligible.items():
        if (maker := _clamped(node, operands)) is not None and maker not in eligible:
            continue
        given = (value for n in operands.inputs if (value := node.inputs[n]) is not None)
        yield from ((node, value) for value in given if floats(value) is None)
        for value in (node.outputs[n] for n in operands.outputs):
            clamps = (user for user in value.consumers() if user in eligible)
            if not any(_clamped(user, eligible[user]) for user in clamps):
                yield node, value


def _clamped(node: ir.Node, operands: Operands) -> ir.Node | None:
    """The op of whose range a clamp becomes a part."""
    is_joined = node.op_type in CLAMPS and not operands.inputs
    return walk.inputs(node)[0].producer() if is_joined else None


class Chooser:
    def __init__(
        self,
        model: ir.Model,
        kernels: Kernels,
        costs: Costs,
        eligible: Mapping[ir.Node, Operands],
        sensitivities: Sequence[Sensitivity],
        histograms: Mapping[str, Histogram],
        headroom: float,
    ) -> None:
        """Takes `headroom`, the factor by which a value must be able to grow in float16."""
        self._kernels, self._costs, self._eligible = kernels, costs, eligible
        layers = {layer.node: layer for one in sensitivities for layer in one.weight.layers}
        nodes = walk.nodes(model.graph)
        self._time = (
            sum(costs.of(node, Arithmetic.FLOAT32, layers.get(node)) for node in nodes) or 1
        )
        self._bytes = data_files.weight_bytes(model) or 1
        self._units = self._grouped(sensitivities)
        in_parallel(self._add_options, self._units)
        self._grids: dict[str, Grid] = {}
        self._roundings: list[tuple[set[_Unit], float]] = []
        self._borders: list[tuple[set[_Unit], float, bool]] = []
        """For each value: its units, a conversion's cost, and whether a wide node has it too."""
        self._add_values(histograms, headroom)

    def within(self, budget: float, least_price: float, may_be_narrow: bool = True) -> Plan:
        """The plan for the lowest price at which the expected squared error is in the `budget`."""
        low, high = least_price, least_price * _DEAREST
        if (plan := self.at(low, may_be_narrow)).error <= budget:
            # The allowance has room for those layers, so only their small gain keeps them wide.
            own = {one: GAINS_LITTLE if x == LOSES else x for one, x in plan.reasons.items()}
            return plan._replace(reasons=own)
        best = None
        for _ in range(_HALVINGS):
            plan = self.at(price := math.sqrt(low * high), may_be_narrow)
            low, high, best = (low, price, plan) if plan.error <= budget else (price, high, best)
        if best and self._kernels.type == "int4":
            return self.at(high, may_be_narrow, budget - best.error)
        return best or plan

    def at(self, price: float, may_be_narrow: bool = True, spare: float = 0) -> Plan:
        """The cheapest plan at this price of error, with `spare` more error to spend on top."""

        def total(option: Option) -> float:
            return option.cost + price * option.error

        chosen = {unit: min(unit.wide, key=total) for unit in self._units}
        chosen = _spending(chosen, spare) if spare else chosen
        free = [unit for unit in self._units if unit.narrow and not unit.obstacle and may_be_narrow]
        labelling = Labelling[_Unit]()
        for unit in self._units if free else ():
            extra = total(unit.narrow) - total(chosen[unit]) if unit.narrow else math.inf
            extra = math.inf if unit.obstacle else extra
            charge = (
                labelling.charge_if_any_is_narrow if extra > 0 else labelling.charge_if_any_is_wide
            )
            charge([unit], abs(extra))
        for units, error in self._roundings if free else ():
            labelling.charge_if_any_is_narrow(units, price * error)
        for units, cost, is_open in self._borders if free else ():
            labelling.charge_if_any_is_narrow(units, cost)
            if not is_open:  # together, these cost once more if the units differ
                labelling.charge_if_any_is_wide(units, cost)
        narrow = labelling.narrow().intersection(free) if free else set()
        chosen |= {unit: unit.narrow for unit in free if unit in narrow and unit.narrow}
        error = sum(option.error for option in chosen.values())
        error += sum(own for units, own in self._roundings if not narrow.isdisjoint(units))
        weighted = {u: u.sensitivity for u in self._units if u.sensitivity is not None}
        return Plan(
            {one: chosen[unit].scheme for unit, one in weighted.items()},
            {result_of(n): self._eligible[n] for u in free if u in narrow for n in u.nodes},
            self._grids,
            error,
            {
                one.weight: reason
                for unit, one in weighted.items()
                if (reason := self._reason(unit, chosen[unit], price))
            },
        )

    def _reason(self, unit: _Unit, chosen: Option, price: float) -> str | None:
        assert unit.sensitivity is not None
        options = [*unit.wide, *filter(None, [unit.narrow])]
        computes = any(option.scheme.arithmetic != Arithmetic.FLOAT32 for option in options)
        if chosen.scheme.arithmetic != Arithmetic.FLOAT32 or not (
            computes or chosen.scheme.is_float32
        ):
            return None
        if unit.obstacle or len(options) == 1:
            return unit.obstacle
        own = (error for units, error in self._roundings if unit in units)
        best = min(options, key=lambda option: option.cost)
        error = best.error + (sum(own) if best is unit.narrow else 0)
        return LOSES if price * error > (chosen.cost - best.cost) / 2 > 0 else GAINS_LITTLE

    def _grouped(self, sensitivities: Sequence[Sensitivity]) -> list[_Unit]:
        units = [_Unit([layer.node for layer in one.weight.layers], one) for one in sensitivities]
        homes: dict[ir.Node, _Unit] = {}
        for unit in units:  # a node with several weights, such as an LSTM, goes with the first
            unit.nodes = [node for node in unit.nodes if homes.setdefault(node, unit) is unit]
        for node, operands in self._eligible.items():
            if (maker := _clamped(node, operands)) is None:
                if node not in homes:
                    units.append(homes.setdefault(node, _Unit([node])))
            elif maker in self._eligible:
                homes[maker].nodes.append(node)
        return units

    def _add_options(self, unit: _Unit) -> None:
        one, kernels = unit.sensitivity, self._kernels
        narrow = schemes.FLOAT16 if kernels.type == "float16" else schemes.STATIC
        unit.wide = [self._option(unit, schemes.FLOAT32)]
        if one is not None and not one.is_felt:
            unit.obstacle = UNREACHED if one.weight.matrix.size >= LEAST_STORED else None
            return
        if one is not None:
            options = (self._option(unit, scheme) for scheme in _wide_schemes(one.weight, kernels))
            unit.wide += [option for option in options if math.isfinite(option.error)]
            if narrow == schemes.STATIC and _is_depthwise(one.weight):
                narrow = narrow._replace(codes=BYTES)  # that kernel widens before it adds
        if unit.nodes and all(node in self._eligible for node in unit.nodes):
            option = self._option(unit, narrow)
            unit.narrow = option if math.isfinite(option.error) else None

    def _option(self, unit: _Unit, scheme: Scheme) -> Option:
        one = unit.sensitivity
        layers = {layer.node: layer for layer in one.weight.layers} if one else {}
        time = sum(self._costs.of(node, scheme.arithmetic, layers.get(node)) for node in unit.nodes)
        if one is None:
            return Option(scheme, time / self._time, 0)
        matrix, error = one.weight.matrix, 0.0
        size: float = matrix.nbytes * len({layer.stored for layer in one.weight.layers})
        if scheme.codes is not None:
            size, error = scheme.codes.size(*matrix.shape), one.error(scheme.codes)
        elif scheme.is_stored_in_float16:
            size, error = matrix.nbytes / 2, one.error_in_float16
        rounding = {Arithmetic.DYNAMIC: one.whole_rounding, Arithmetic.BY_ROWS: one.row_rounding}
        cost = time / self._time + size / self._bytes
        return Option(scheme, cost, error + rounding.get(scheme.arithmetic, 0))

    def _add_values(self, histograms: Mapping[str, Histogram], headroom: float) -> None:
        homes = {node: unit for unit in self._units if unit.narrow for node in unit.nodes}
        touching: dict[ir.Value, set[_Unit]] = defaultdict(set)
        for node, value in narrow_values(self._eligible):
            touching[value].update([homes[node]] if node in homes else ())
        sharing: dict[str, set[_Unit]] = defaultdict(set)
        for value, units in touching.items():
            name = walk.name(self._origin(value))
            own = histograms[name]
            if not own.is_felt or (
                self._kernels.type == "float16" and own.peak * headroom > _LARGEST_HALF
            ):
                for unit in units:
                    unit.obstacle = OVERFLOWS if own.is_felt else UNREACHED
                continue
            sharing[name] |= units
            if self._kernels.type != "float16":
                self._grids[name] = self._grids.get(name) or own.grid(self._kernels.is_symmetric)
                self._grids[walk.name(value)] = self._grids[name]
            others = [value.producer(), *value.consumers()]
            wide = (node for node in others if node not in homes)
            is_open = any(node is None or node.op_type not in families.MEASURING for node in wide)
            cost = self._costs.border(value) / self._time
            self._borders.append((units, cost, is_open or value.is_graph_output()))
        for name, units in sharing.items():
            grid = self._grids.get(name)
            error = grid.error if grid else histograms[name].error_in_float16()
            self._roundings.append((units, error))

    def _origin(self, value: ir.Value) -> ir.Value:
        """The value whose rounding this one only hands on."""
        while (node := value.producer()) in self._eligible and node and node.op_type in SAME_CODES:
            value = walk.inputs(node)[0]
            if floats(value) is not None:
                return node.outputs[0]
        return value


def _spending(chosen: Mapping[_Unit, Option], spare: float) -> dict[_Unit, Option]:
    """Spends `spare` error on cheaper options, to fill the gap that a large weight may leave."""
    found = dict(chosen)

    def worth(pair: tuple[_Unit, Option]) -> float:
        present, other = found[pair[0]], pair[1]
        return (present.cost - other.cost) / max(other.error - present.error, 1e-30)

    while cheaper := [
        (unit, other)
        for unit, present in found.items()
        for other in unit.wide
        if other.cost < present.cost and other.error - present.error <= spare
    ]:
        unit, other = max(cheaper, key=worth)
        spare -= other.error - found[unit].error
        found[unit] = other
    return found


def _wide_schemes(weight: Weight, kernels: Kernels) -> Iterator[Scheme]:
    """Yields the narrow schemes for a weight whose layers still take and give float32."""
    if kernels.is_dynamic and weight.kinds - {Kind.TABLE} == {Kind.PRODUCT}:
        yield from (schemes.DYNAMIC, schemes.BY_ROWS)
    stays_packed = kernels.widens_weights or weight.kinds == {Kind.TABLE}
    if stays_packed and weight.matrix.size >= LEAST_STORED:
        width, is_int4 = weight.matrix.shape[1], kernels.type == "int4"
        blocked = [x for x in schemes.IN_BLOCKS * is_int4 if x.codes and x.codes.fits(width)]
        yield from (schemes.STORED_FLOAT16, *blocked)
        # A product keeps blocks packed in memory too, and reads no more than those for a token.
        is_packed = Kind.PRODUCT in weight.kinds and schemes.IN_BLOCKS[-1] in blocked
        yield from [schemes.STORED_BYTES] * (kernels.type != "float16" and not is_packed)


def _is_depthwise(weight: Weight) -> bool:
    shape = weight.layers[0].shape
    return all(1 < layer.groups == shape[0] and shape[1] == 1 for layer in weight.layers)
