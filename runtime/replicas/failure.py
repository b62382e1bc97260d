"""Ends a job with one error, however many of its ranks fail.

A rank that simply exits waits in MPI_Finalize for the others, which wait for it in a collective.
So one that fails tells all others, and listens for a moment. The lowest that has failed reports
its error, and aborts the job unless every rank has failed and can leave by itself.
"""

import atexit
import sys
import time
from typing import Any, NoReturn

from acdc.ir.errors import Error, exit_code

_GRACE = 2.0
"""Seconds for the other ranks to run into the same error."""
_TIMEOUT = 30.0
"""Seconds for a lower rank to end the job, before this one does."""
_POLL = 0.01
_DRAIN = 0.2
"""Seconds for the launcher to pass on what was printed, which an abort would cut off."""


def end_job(notices: Any, error: BaseException) -> NoReturn:
    """Raises what this rank should end with. `notices` is a communicator for this use alone."""
    rank, size = notices.rank, notices.size
    own = (isinstance(error, SystemExit), rank)  # an exit has nothing to report, so it comes last
    sent = [notices.isend(own, other) for other in range(size) if other != rank]
    failed = _listen(notices, own)
    if len(failed) == size:
        for request in sent:
            request.wait()
        if own == min(failed):
            raise error
        raise SystemExit(error.code if isinstance(error, SystemExit) else exit_code(error))
    if isinstance(error, SystemExit):  # even with the status 0, the job's work is not done
        error = Error(f"it called sys.exit({error.code!r}) while other replicas were running.")
    atexit.register(_abort, notices, exit_code(error))  # runs before mpi4py's MPI_Finalize
    if isinstance(error, Error):
        error.file = ": ".join(filter(None, [f"replica {rank}", error.file]))
    else:
        error.add_note(f"It was raised in replica {rank}.")
    raise error


def _listen(notices: Any, own: tuple[bool, int]) -> set[tuple[bool, int]]:
    """Returns the ranks that fail in time. Unless all do, a lower one's abort ends the wait."""
    failed, start = {own}, time.monotonic()
    while len(failed) < notices.size:
        if notices.iprobe():
            failed.add(notices.recv())
        elif time.monotonic() - start > (_GRACE if own == min(failed) else _TIMEOUT):
            break
        else:
            time.sleep(_POLL)
    return failed


def _abort(communicator: Any, code: int) -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(_DRAIN)
    finally:
        communicator.Abort(code)
