"""The time axis of one direction of a recurrent op."""

from collections.abc import Callable, Sequence

from acdc.ir.build import idioms, regions
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr


class Steps:
    """The steps of one direction. Sequences are [step, batch, feature], with padding last."""

    def __init__(
        self, op: Builder, x: Expr, lengths: Expr | None, width: idioms.Extent, reverse: bool
    ) -> None:
        self._op, self._reverse, self._padded = op, reverse, lengths is not None
        self._count, batch = idioms.extent(op, x, 0), idioms.extent(op, x, 1)
        self._shape = [self._count, batch, width]
        self._times = op.Unsqueeze(idioms.positions(op, self._count), [1, 2])
        if lengths is None:
            lengths = op.Expand([self._count], [batch])
        self._lengths = idioms.cast(op, lengths, idioms.INT64)
        self.zero_state = idioms.filled(op, [batch, width], 0, x)

    def filled(self, fill: float) -> Expr:
        return idioms.filled(self._op, self._shape, fill, self.zero_state)

    def reordered(self, sequence: Expr) -> Expr:
        """Converts a sequence from the op's order to that of processing, or back."""
        return self._op.ReverseSequence(sequence, self._lengths) if self._reverse else sequence

    def unpadded(self, sequence: Expr) -> Expr:
        """Zeroes a sequence's padding, which may hold anything."""
        inside = self._times < self._op.Unsqueeze(self._lengths, [1])
        return self._op.Where(inside, sequence, 0) if self._padded else sequence

    def at_the_end(self, state: Expr) -> Expr:
        """Zeros, but for `state` at the last step of each batch entry that has one."""
        is_last = self._op.Equal(self._times + 1, self._op.Unsqueeze(self._lengths, [1]))
        return idioms.cast(self._op, is_last, state) * state

    def delayed(self, initial: Expr, states: Expr) -> Expr:
        """The state before each step, from that after it."""
        joined = self._op.Concat(self._op.Unsqueeze(initial, [0]), states, axis=0)
        return self._sized(self._op.Slice(joined, [0], [-1], [0]))

    def forwards(self, step: Callable[..., Expr], initial: Expr, *sequences: Expr) -> Expr:
        """The states that `step(state, *items)` gives in turn."""

        def iteration(t: Expr, state: Expr) -> list[Expr]:
            return [step(state, *(self._op.Gather(s, t) for s in sequences))] * 2

        trips = self._op.Size(self._times)
        _, states = regions.repeat(self._op, trips, iteration, [initial])
        return self.unpadded(self._sized(states))

    def backwards(self, step: regions.Block, carried: int, *sequences: Expr) -> Sequence[Expr]:
        """Run `step(*states, *items)` from the last step to the first, starting from zeros.

        It returns the next states, and after them values of the same shape to make sequences of.
        """
        op = self._op

        def iteration(i: Expr, *states: Expr) -> Sequence[Expr]:
            t = -1 - i
            return step(*states, *(op.Gather(s, t) for s in sequences))

        results = regions.repeat(op, op.Size(self._times), iteration, [self.zero_state] * carried)
        flipped = (op.Slice(s, [-1], [-idioms.END], [0], [-1]) for s in results[carried:])
        return [*results[:carried], *map(self._sized, flipped)]

    def _sized(self, states: Expr) -> Expr:
        return idioms.reshape(self._op, states, self._shape)
