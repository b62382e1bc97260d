"""Data as people keep it: chats, texts, tables and folders of images."""

from pathlib import Path

from acdc.ir.errors import Error, in_file
from acdc.runtime.readers import images, numbers, records, text
from acdc.runtime.readers.examples import Examples
from acdc.runtime.readers.request import Request

__all__ = ["Examples", "Request", "is_readable", "read"]


def is_readable(path: Path) -> bool:
    """All else holds arrays."""
    if path.is_dir():
        return next(path.rglob("[!.]*.npy"), None) is None
    return path.suffix.lower() in (".txt", *records.SUFFIXES)


def read(path: Path, request: Request) -> Examples:
    """Every row is read and checked now, and waits on disk."""
    with in_file(path):
        if path.is_dir():
            examples = images.read(path, request)
        elif request.takes_tokens:
            examples = text.read(path, request)
        else:
            examples = numbers.read(path, request)
        if not examples.rows:
            raise Error(
                " ".join(
                    [
                        f"it has no rows{' to learn from' * request.needs_labels}.",
                        *examples.warnings(),
                    ]
                )
            )
    return examples
