"""Writing files so that a failure, or a signal, leaves what was there."""

import os
import secrets
import shutil
import signal
import sys
import threading
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from acdc.ir.errors import Error, in_file
from acdc.ir.files import scratch

_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def check_writable(path: Path) -> None:
    with _writing(path):
        if path.exists() and not path.is_file():
            raise Error("it is not a regular file. Name the file to write.")
        if not path.parent.is_dir():
            raise Error(f"the folder {str(path.parent)!r} does not exist. Create it first.")
        with _uninterrupted():
            (folder := _unused_name(path.parent, path)).mkdir()
            folder.rmdir()


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """Yields a folder for `path` and its companions, which move into place once all are whole."""
    check_writable(path)
    with _temporary(path, path.parent) as folder:
        yield folder
        files = sorted(folder.iterdir(), key=lambda file: file.name == path.name)
        _put_in_place({file: path.with_name(file.name) for file in files}, folder)


def check_folder(path: Path) -> None:
    """Raises unless files can be written in this folder, which need not exist yet."""
    if path.exists() and not path.is_dir():
        with in_file(path):
            raise Error("it is a file. Name a folder to write.")
    check_writable(path / secrets.token_hex(8) if path.exists() else path)


@contextmanager
def staging_folder(
    path: Path, stale: Collection[Path] = (), modes: Mapping[Path, int] = {}
) -> Iterator[Path]:
    """Yields a folder whose files then move into `path`, or which becomes `path`.

    The `stale` files of `path` go in the same instant. `modes` has the most that a file may allow,
    by its path within the folder, and is read at the end.
    """
    check_folder(path)
    with _temporary(path, path if path.exists() else path.parent) as folder:
        _narrow({folder: 0o2700})  # the files get their own modes last
        (own := folder / "files").mkdir()
        yield own
        limits = {own / name: mode for name, mode in modes.items()}
        if not path.exists():
            _narrow(limits)
            own.replace(path)
            return
        moves = {f: path / f.relative_to(own) for f in sorted(own.rglob("*")) if f.is_file()}
        with ExitStack() as undo:
            for parent in sorted({p for t in moves.values() for p in t.parents if not p.exists()}):
                parent.mkdir()
                undo.callback(_remove_if_empty, parent)
            _put_in_place(moves, folder, stale, limits)
        emptied = {p for file in stale for p in file.relative_to(path).parents[:-1]}
        for parent in sorted(emptied, reverse=True):
            _remove_if_empty(path / parent)


def _narrow(limits: Mapping[Path, int]) -> None:
    for file, limit in limits.items():
        with suppress(OSError):  # some file systems have no modes
            file.chmod(file.stat().st_mode & limit)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _temporary(path: Path, parent: Path) -> Iterator[Path]:
    with _writing(path), ExitStack() as stack:
        for number in _ENDINGS:
            if signal.getsignal(number) is signal.SIG_DFL:  # so it is gone before the process is
                stack.enter_context(_handling(number, lambda number: sys.exit(128 + number)))
        with _uninterrupted():
            stack.enter_context(scratch.removed_afterwards(folder := _unused_name(parent, path)))
            folder.mkdir()
        yield folder


def _put_in_place(
    moves: dict[Path, Path],
    staged: Path,
    stale: Collection[Path] = (),
    limits: Mapping[Path, int] = {},
) -> None:
    for file, target in moves.items():
        check_writable(target)
        if target.exists():
            with file.open("rb+") as stream:  # some disks say only now that they are full
                os.fsync(stream.fileno())
            with suppress(OSError):
                shutil.copymode(target, file)
    _narrow(limits)
    with _uninterrupted():
        # Outside of `staged`, so that the old files survive a kill between two moves.
        (aside := staged.with_name(f"{staged.name}.old")).mkdir()
        try:
            _move_all(moves, stale, aside)
        finally:
            aside.replace(staged / aside.name)


def remove_leftovers(path: Path) -> None:
    """Removes the staging folders of processes that were killed while they wrote `path`."""
    for parent in (path.parent, path):
        for folder in parent.glob(f"{_prefix(path)}*"):
            shutil.rmtree(folder, ignore_errors=True)


def _unused_name(parent: Path, path: Path) -> Path:
    """A random name for a staging folder.

    On Windows, `tempfile` retries a denied access for hours.
    """
    return parent / f"{_prefix(path)}{secrets.token_hex(8)}"


def _prefix(path: Path) -> str:
    return f".acdc-{zlib.crc32(os.fsencode(path.name)):08x}-"


def _move_all(moves: dict[Path, Path], stale: Collection[Path], aside: Path) -> None:
    """Moves files into place and stale ones aside, and undoes it all if any move fails."""
    *companions, last = moves
    with ExitStack() as undo:
        for number, file in enumerate(filter(os.path.lexists, stale), len(moves)):
            undo.callback(file.replace(aside / str(number)).replace, file)
        for number, file in enumerate(companions):
            target = moves[file]
            if os.path.lexists(target):
                undo.callback(target.replace(aside / str(number)).replace, target)
            undo.callback(file.replace(target).unlink)
        last.replace(moves[last])
        undo.pop_all()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    with in_file(path):
        try:
            yield
        except OSError as error:
            raise Error(f"cannot write it: {error.strerror or error}.") from error


@contextmanager
def _uninterrupted() -> Iterator[None]:
    arrived: list[int] = []
    try:
        with ExitStack() as stack:
            for number in (signal.SIGINT, *_ENDINGS):
                stack.enter_context(_handling(number, arrived.append))
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


@contextmanager
def _handling(number: int, handler: Callable[[int], object]) -> Iterator[None]:
    # Python runs handlers in the main thread only, and cannot put back one that it did not set.
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(number) is None
    ):
        yield
        return
    before = signal.signal(number, lambda number, frame: handler(number))
    try:
        yield
    finally:
        signal.signal(number, before)
