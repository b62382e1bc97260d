"""Data as people keep it: chats, texts, tables and folders of images."""

from pathlib import Path

from acdc.runtime.readers import records
from acdc.runtime.readers.examples import Examples
from acdc.runtime.readers.request import Request

__all__ = ["Examples", "Request", "is_readable"]


def is_readable(path: Path) -> bool:
    """All else holds arrays."""
    if path.is_dir():
        return next(path.rglob("[!.]*.npy"), None) is None
    return path.suffix.lower() in (".txt", *records.SUFFIXES)
