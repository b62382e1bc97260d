"""`Replicas`, the distribution strategy: the same code, on each replica's own variables."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from acdc.frontend import mode, nests, placement
from acdc.frontend.placement import Group, Placement
from acdc.frontend.tensor import Tensor, as_array
from acdc.ir.errors import Error
from acdc.runtime.replicas.world import join

T = TypeVar("T")


class Replicas:
    """A set of replicas. Under MPI each process is one; otherwise `size` take turns in this one."""

    def __init__(self, size: int | None = None) -> None:
        world = join()
        if size is not None and (not isinstance(size, int) or size < 1):
            raise Error(f"the number of replicas must be 1 or more, not {size!r}.")
        if world.size > 1 and size not in (None, world.size):
            raise Error(f"this MPI job has {world.size} replicas, not {size}. Leave the size out.")
        self.size = size or world.size
        own = range(world.rank, world.rank + 1) if world.size > 1 else range(self.size)
        self._group = Group(world, own)

    @property
    def rank(self) -> int:
        """The rank of the replica that is running."""
        group, rank, _ = placement.current()
        if group is not self._group or rank is None:
            raise Error(f"{mode.site()}: there is a rank only inside replicas.run().")
        if mode.current().scope is not None:
            raise Error(
                f"{mode.site()}: all replicas share a trace, which would hold this one's rank. "
                "Pass it in as an argument."
            )
        return rank

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Gives each variable made in the block a component for each replica, all equal."""
        self._require_outside("scope")
        with (
            self._group.world.failing_together(),
            placement.entered(Placement(self._group, mirrors=True)),
        ):
            yield

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Call `function` inside each replica of this process. Returns a result for each."""
        self._require_outside("run")
        if mode.current().scope is not None:
            raise Error(f"{mode.site()}: replicas.run() cannot be traced. Trace what it calls.")
        results = []
        with self._group.world.failing_together():
            for rank in self._group.ranks:
                with placement.entered(Placement(self._group, rank)):
                    results.append(function(*args, **kwargs))
        return results

    def sum(self, results: Sequence[Any]) -> Any:
        """What `run` returned, summed over all replicas, and nested as one result is."""
        self._require_outside("sum")
        world, count = self._group.world, len(self._group.ranks)
        with world.failing_together():
            if not isinstance(results, list | tuple) or len(results) != count:
                raise Error(f"{mode.site()}: sum() takes {count} results, as run() returns them.")
            own = [[np.asarray(as_array(x)) for x in nests.present(result)] for result in results]
            forms = [[(x.dtype, x.shape) for x in arrays] for arrays in own]
            if any(form != forms[0] for theirs in world.gather(forms) for form in theirs):
                raise Error(f"{mode.site()}: the replicas' results differ in types or shapes.")
            return nests.refilled(results[0], map(self._total, zip(*own, strict=True)))

    def _total(self, terms: Sequence[Any]) -> Tensor:
        dtype = terms[0].dtype
        if dtype.kind not in "iuf":
            raise Error(f"{mode.site()}: sum() takes numbers, not {dtype}.")
        total = np.array(terms[0], np.float32 if dtype == np.float16 else dtype, order="C")
        for term in terms[1:]:
            total += term
        self._group.world.add_up(total)
        return Tensor(total.astype(dtype, copy=False))

    def _require_outside(self, method: str) -> None:
        if placement.current().rank is not None:
            raise Error(f"{mode.site()}: call replicas.{method}() outside any replica.")
