"""How long a run may take before it counts as a hang, by what the runtime has needed so far."""

_MARGIN = 10
_OVERHEAD = 20
"""The work that any run is, however small its model. Unless it shows slower, a unit takes 1 s."""
_LEAST = 10


def work_of(nodes: int, size: int) -> float:
    """`size` counts the bytes of the model, and of its inputs and outputs."""
    return _OVERHEAD + nodes / 10 + size / 2**20


class AdaptiveTimeout:
    def __init__(self) -> None:
        self._pace = self._most_work = 0.0

    def note(self, work: float, seconds: float) -> None:
        """Of a run that gave its outputs."""
        self._pace, self._most_work = max(self._pace, seconds / work), max(self._most_work, work)

    def seconds(self, work: float) -> float:
        """A compiler's time may grow faster than its model, so a new record gets more."""
        return max(_MARGIN * self._pace * work, _LEAST if work <= self._most_work else work)
