"""Data as people keep it: chats, texts, tables and folders of images."""

from acdc.runtime.readers.examples import Examples
from acdc.runtime.readers.paths import DataKind, DataPaths
from acdc.runtime.readers.request import Request

__all__ = ["DataKind", "DataPaths", "Examples", "Request"]
