"""How long a run may take before it counts as a hang, by what the runtime has needed so far."""

_MARGIN = 10
_OVERHEAD = 20
"""The units of work of any run, however small. At first, a unit is taken to need 1 s."""
_LEAST = 10


def work_of(nodes: int, size: int) -> float:
    """A run's units of work. `size` has the bytes of the model, its inputs and its outputs."""
    return _OVERHEAD + nodes / 10 + size / 2**20


class AdaptiveTimeout:
    def __init__(self) -> None:
        self._pace = self._most_work = 0.0

    def note(self, work: float, seconds: float) -> None:
        """Records the time of a run that gave its outputs."""
        self._pace, self._most_work = max(self._pace, seconds / work), max(self._most_work, work)

    def seconds(self, work: float) -> float:
        """The time to allow. A record amount of work gets more, as compilers are not linear."""
        return max(_MARGIN * self._pace * work, _LEAST if work <= self._most_work else work)
