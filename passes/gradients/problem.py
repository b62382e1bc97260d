"""One reverse pass: the graph between some sources and some targets, made ready for the rules."""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from acdc.ir import names, ops, opsets, origins, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.control_flow import is_if
from acdc.ir.errors import Error
from acdc.ir.shapes import infer_anew
from acdc.passes.context import Context
from acdc.passes.decompositions import decompose
from acdc.passes.decompositions.search import Search
from acdc.passes.gradients import efficient
from acdc.passes.gradients.backward import pull_back
from acdc.passes.gradients.control_flow import REGION_RULES
from acdc.passes.gradients.path import Flow, Path
from acdc.passes.gradients.precision import narrow_products
from acdc.passes.gradients.registry import PIECEWISE_CONSTANT, RULES
from acdc.passes.optimize.fusion import fuse
from acdc.passes.optimize.simplify import tidy
from acdc.passes.policy import Policy

_HANDLED = (RULES, REGION_RULES, PIECEWISE_CONSTANT)


class Problem:
    """A graph prepared for a reverse pass. That may replace `targets`, `sources` and `stops`."""

    def __init__(
        self,
        model: ir.Model,
        context: Context,
        targets: Sequence[ir.Value],
        sources: Sequence[ir.Value],
        stops: Sequence[ir.Value] = (),
        body: ir.Graph | None = None,
    ) -> None:
        """In a `body`, the targets and sources are its own values, and all else is constant."""
        self.model, self.context = model, context
        self.graph = model.graph if body is None else body
        outputs = self.graph.outputs
        self._counts = len(outputs), len(targets), len(sources)
        # Every edit hands a graph output's place to its successor.
        outputs.extend([*targets, *sources, *stops])
        self.is_efficient = (
            body is None and bool(context.loss) and efficient.suits(model, context.options)
        )
        self._survey(tidies=self.is_efficient)
        if self._fuse_decomposed_ops():
            self._survey()
        while self._decompose_ops_without_rule():
            infer_anew(self.model)
            self._survey(tidies=self.is_efficient)
        if context.options.gradient.precision == "float16" and narrow_products(self.op):
            self._survey()
        pinned = {*self.sources, *self.stops}
        if self.is_efficient and efficient.fuse(self.op, self.path, pinned, context.options):
            self._survey(proves_more=False)
        while len(outputs) > self._counts[0]:
            outputs.pop()
        self.op.differentiates = ()
        self._effects = context.effects(model)
        self.path.refuse_hidden_links(self._effects)

    def pull_back(self, seeds: Sequence[Expr]) -> list[Expr | None]:
        """Each source's gradient, given each target's. None is a zero. `op` holds the nodes."""
        nodes, seeded = self.path.nodes(self.graph), zip(self.targets, seeds, strict=True)
        return pull_back(self.op, self.path, self._effects, nodes, seeded, self.sources)

    def _survey(self, tidies: bool = False, proves_more: bool = True) -> None:
        if tidies:  # so that all layers share one mask, and later passes have less to read
            opsets.harmonize(self.model)
            tidy(self.model, self.context)
        opsets.harmonize(self.model)
        names.settle(self.model)
        if proves_more:
            infer_anew(self.model)
        start, targets, sources = self._counts
        followed = self.graph.outputs[start:]
        self.targets = list(followed[:targets])
        self.sources = list(followed[targets : targets + sources])
        self.stops = list(followed[targets + sources :])
        self.op = Builder(self.model)
        self.op.shapes.learn_forced_sizes()
        self.path = Path(
            Flow(self.op.shapes, [*self.stops, *self._entering()]), self.sources, self.targets
        )

    def _entering(self) -> list[ir.Value]:
        if self.graph is self.model.graph:
            return []
        used = (value for node in self.graph for value in walk.operands(node))
        return [*self.graph.inputs, *(value for value in used if value.graph is not self.graph)]

    def _fuse_decomposed_ops(self) -> bool:
        nodes, policy = self.path.nodes(self.graph), Policy(self.context.options)
        return fuse(self.op, nodes, {*self.sources, *self.stops}, policy.denies)

    def _lacks_rule(self, node: ir.Node) -> bool:
        flow = self.path.flow
        if is_if(node):  # a branch that is never taken need not even be well formed
            return self.op(node.inputs[0]).constant is not None
        if any(ops.key_of(node) in table for table in _HANDLED):
            return False
        return any(map(flow.carries_gradient, node.outputs)) and bool(flow.inputs(node))

    def _crossed_without_rule(self, graph: ir.Graph) -> list[ir.Node]:
        """Returns the nodes on the path that lack a rule, without looking into their bodies."""
        found = []
        for node in self.path.nodes(graph):
            if self._lacks_rule(node):
                found.append(node)
            else:
                found += (n for b in walk.bodies(node) for n in self._crossed_without_rule(b))
        return found

    def _decompose_ops_without_rule(self) -> bool:
        """Decomposes the ops that lack a rule, or refuses. Returns whether the graph changed."""
        lacking = {n: self.path.route(n) for n in self._crossed_without_rule(self.graph)}
        if not lacking:
            return False
        infer_anew(self.model)
        op = Builder(self.model)  # its shapes learn from each decomposition in turn
        homes = {None, *(node.graph for node in lacking)}

        def is_unwanted(made: ir.Node) -> bool:
            return made.graph in homes and self._lacks_rule(made)

        stuck, search = defaultdict(list), Search(op, is_unwanted)
        for node, way in lacking.items():
            try:
                decompose(op, node, is_unwanted, break_qdq=True, search=search)
            except Error as error:
                tried = f" ({error})" if str(error).startswith("tried") else ""
                stuck[ops.name_of(node)].append(f"{origins.blame(node)}, reached by {way}{tried}")
        if stuck:
            lines = [
                found[0] + (f" (and {len(found) - 1} more)" if len(found) > 1 else "")
                for found in stuck.values()
            ]
            raise Error(
                "\n  ".join([f"no gradient rule for {', '.join(stuck)}:", *lines])
                + f'\nAdd one with @acdc.register_gradient("{next(iter(stuck))}") and load it with '
                "--plugin, or cut the path with --stop-gradient."
            )
        return True
