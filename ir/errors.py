"""The errors that users see. Each says what is wrong, where, and what to do about it."""

import difflib
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass


class Error(Exception):
    """An unreadable input, a wrong call, or a request that cannot be met."""

    file: str | None = None

    def __str__(self) -> str:
        message = super().__str__()
        return f"{self.file}: {message}" if self.file else message


class PolicyError(Error):
    """The model holds an op that the policy denies, and acdc cannot replace it."""

    culprits: frozenset[str] = frozenset()
    """The nodes of the given model's main graph that are to blame, or its inputs, by label."""


@dataclass(frozen=True)
class Check:
    """What `--verify` found for one output."""

    output: str
    status: str
    """One of "passed", "failed" and "not checked"."""
    detail: str


class VerificationError(Error):
    """The rewritten model was not shown to agree with the original. `checks` has each output."""

    def __init__(self, checks: Sequence[Check], remarks: Sequence[str] = ()) -> None:
        self.checks = list(checks)
        failed = [check for check in checks if check.status == "failed"]
        title = "verification failed:" if failed else "verification could check nothing:"
        lines = [f"{c.output!r}: {c.status}: {c.detail}" for c in (failed or self.checks)[:10]]
        super().__init__("\n".join(["\n  ".join([title, *lines]), *remarks]))


class NoBetterError(VerificationError):
    """Training has made the model worse."""

    def __init__(self, message: str) -> None:
        super().__init__([Check("loss", "failed", message)])
        self.args = (message,)


class NoGainError(VerificationError):
    """No narrower model that is smaller or faster keeps within the allowed error."""

    def __init__(self, message: str) -> None:
        super().__init__([Check("error", "failed", message)])
        self.args = (message,)


class DeviceError(VerificationError):
    """A GPU was not shown to compute what the CPU does."""

    def __init__(self, message: str, checks: list[Check]) -> None:
        super().__init__(checks)
        self.args = (message,)


class RunError(Error):
    """onnxruntime refused a model, or a run failed."""


def exit_code(error: BaseException) -> int:
    """The exit code: 1 for a policy violation or a failed verification, and 2 for other errors."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT  # click would exit with 1, which means a violation
    return 1 if isinstance(error, PolicyError | VerificationError) else 2


@contextmanager
def in_file(file: object) -> Iterator[None]:
    """Name `file` in every error that names no file yet."""
    try:
        yield
    except Error as error:
        if error.file is None and file is not None:
            error.file = str(file)
        raise


def near_matches(name: str, candidates: Iterable[str]) -> list[str]:
    """The candidates that the user may have meant by `name`, best first."""
    by_folded = {candidate.casefold(): candidate for candidate in candidates}
    wanted = name.casefold()
    close = difflib.get_close_matches(wanted, by_folded)
    fragment = wanted.strip("*")
    containing = [folded for folded in by_folded if len(fragment) > 2 and fragment in folded]
    return [by_folded[folded] for folded in dict.fromkeys(close + containing)][:3]


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no candidate is near."""
    matches = near_matches(name, candidates)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def some(names: Iterable[str], limit: int = 6) -> str:
    """The first few names, quoted, and a count of the rest."""
    every = list(names)
    rest = f" and {len(every) - limit} more" if len(every) > limit else ""
    return ", ".join(map(repr, every[:limit])) + rest


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a user's file cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
