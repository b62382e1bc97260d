"""Labels some units narrow and the others wide, at the least cost: a minimum cut."""

from collections.abc import Collection, Hashable
from typing import Generic, TypeVar

Unit = TypeVar("Unit", bound=Hashable)

_NARROW, _WIDE = "narrow", "wide"
_RESOLUTION, _PROHIBITIVE = 1e9, 1e6
"""The scale of costs, and their cap. Flows must be integers, or rounding would spoil the cut."""


class Labelling(Generic[Unit]):
    def __init__(self) -> None:
        self._edges: list[tuple[Hashable, Hashable, dict[str, int]]] = []

    def charge_if_any_is_narrow(self, units: Collection[Unit], cost: float) -> None:
        joint = len(self._edges)
        self._edges += [(unit, joint, {}) for unit in units]
        self._edges.append((joint, _WIDE, _capacity(cost)))

    def charge_if_any_is_wide(self, units: Collection[Unit], cost: float) -> None:
        joint = len(self._edges)
        self._edges += [(joint, unit, {}) for unit in units]
        self._edges.append((_NARROW, joint, _capacity(cost)))

    def narrow(self) -> set[Hashable]:
        """The units that the minimum cut labels narrow. On a tie, a unit stays wide."""
        import networkx

        graph: networkx.DiGraph[Hashable] = networkx.DiGraph()
        graph.add_nodes_from([_NARROW, _WIDE])
        graph.add_edges_from(self._edges)
        flow = networkx.algorithms.flow.boykov_kolmogorov
        _, (_, found) = networkx.minimum_cut(graph.reverse(), _WIDE, _NARROW, flow_func=flow)
        return set(found)


def _capacity(cost: float) -> dict[str, int]:
    return {"capacity": round(min(cost, _PROHIBITIVE) * _RESOLUTION)}
