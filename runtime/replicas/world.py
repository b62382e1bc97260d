"""The processes that a launcher such as mpiexec started together, or else this one alone."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error
from acdc.runtime.installing import install_command
from acdc.runtime.replicas.failure import end_job

T = TypeVar("T")

# MPICH and Intel MPI, Open MPI, srun. A launcher that speaks only PMIx states no size.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_PMIX = "PMIX_RANK"


class World:
    """A single process. In a job, all ranks call the methods that communicate in one order."""

    rank = 0
    size = 1

    def add_up(self, array: NDArray[Any]) -> None:
        """Overwrites a contiguous array with its sum over all ranks, the same bits on each."""

    def gather(self, item: T) -> list[T]:
        """Returns the items of all ranks."""
        return [item]

    def from_first(self, item: T) -> T:
        """Broadcasts rank 0's item."""
        return item

    def share(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Returns this rank's rows of a batch, which may be none."""
        return np.array_split(rows, self.size)[self.rank]

    def threads(self) -> int | None:
        """Returns this rank's share of the cores. None leaves the choice to onnxruntime."""
        return None

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Refuses facts that differ between ranks, which would hang or sum unrelated numbers."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for what in (what for what in first if first[what] != theirs.get(what)):
                raise Error(f"replicas 0 and {rank} differ in {what!r}. Give all the same.")

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Whatever leaves the block as an exception, on any rank, ends the job."""
        yield


class _Job(World):
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        # Copies, so that neither meets the other's messages, or those of the user's program.
        self._all, self._notices = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._all.rank, self._all.size
        self._has_failed = False

    def add_up(self, array: NDArray[Any]) -> None:
        self._all.Allreduce(self._mpi.IN_PLACE, array, self._mpi.SUM)

    def gather(self, item: T) -> list[T]:
        return list(self._all.allgather(item))

    def from_first(self, item: T) -> T:
        return cast(T, self._all.bcast(item))

    def threads(self) -> int:
        machine, cores = self._mpi.Get_processor_name(), _cores()
        everyone = self.gather((machine, cores))
        # A launcher may have bound each rank to cores of its own.
        rivals = sum(where == machine and not cores.isdisjoint(its) for where, its in everyone)
        return max(1, len(cores) // rivals)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._has_failed:  # in an inner block
                raise
            self._has_failed = True
            end_job(self._notices, error)


def _cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


@cache
def join() -> World:
    """Returns this process's world. mpi4py is imported only under a launcher."""
    stated = (os.environ.get(name, "") for name in _SIZES)
    launched = next((int(text) for text in stated if text.isdecimal()), None)
    if launched == 1 or (launched is None and _PMIX not in os.environ):
        return World()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the latter when it finds no MPI library
        raise Error(
            f"this process is one of an MPI job, but mpi4py cannot be loaded ({error}). "
            f"Start one process, or run: {install_command('mpi')}"
        ) from error
    size = MPI.COMM_WORLD.size
    if launched not in (None, size):
        raise Error(
            f"the launcher started {launched} processes, but MPI sees {size}. Use the mpiexec of "
            f"the library that mpi4py loads, which is {MPI.get_vendor()[0]}."
        )
    return _Job(MPI) if size > 1 else World()
