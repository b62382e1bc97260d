"""Parquet and Arrow files, with the names of classes that Hugging Face's datasets keeps there."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from acdc.runtime.readers import records
from acdc.runtime.readers.records import Record, plain
from acdc.runtime.readers.request import blamed, library

SUFFIXES = (".parquet", ".arrow")
_ROWS_AT_ONCE = 128


def read(path: Path) -> Iterator[Record]:
    parquet, ipc = library("pyarrow.parquet"), library("pyarrow.ipc")
    is_stream = path.suffix.lower() == ".arrow"
    opened = ipc.open_stream if is_stream else parquet.ParquetFile
    with blamed(f"cannot read it as {'Arrow' if is_stream else 'Parquet'}"), opened(path) as file:
        names = _class_names(file.schema if is_stream else file.schema_arrow)
        parts = file if is_stream else file.iter_batches(_ROWS_AT_ONCE)
        for number, row in enumerate((row for part in parts for row in part.to_pylist()), 1):
            cells = {name: x for name, x in row.items() if "__index" not in name}
            yield records.of_object(f"row {number}", cells)._replace(class_names=names)


def _class_names(schema: Any) -> dict[str, list[str]]:
    noted = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = noted.get("info", {}).get("features") or {}
    return {plain(column): names for column, kind in features.items() if (names := _names(kind))}


def _names(feature: Any) -> list[str]:
    """The class names of a ClassLabel feature, also of one inside a list."""
    if isinstance(feature, list):
        return _names(feature[0])
    if feature.get("_type") == "ClassLabel":
        return list(map(str, feature.get("names") or ()))
    return _names(feature["feature"]) if "feature" in feature else []
