"""The rows of files, one at a time, each by the reader for its suffix."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from acdc.ir.errors import Error, in_file
from acdc.ir.files.data_files import LFS_POINTER, LFS_REMEDY
from acdc.runtime.readers import arrow, delimited, json_rows, packed, workbooks
from acdc.runtime.readers.records import Record

SUFFIXES = {
    **dict.fromkeys((".csv", ".tsv"), delimited.read),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_rows.read),
    **dict.fromkeys(arrow.SUFFIXES, arrow.read),
    ".xlsx": workbooks.read,
}


def read(files: Sequence[Path], names_files: bool) -> Iterator[Record]:
    """Yields the rows of the files. With `names_files`, each row's place names its file."""
    for file in files:
        if (reader := SUFFIXES.get(packed.suffix(file))) is None:
            raise Error(
                "plain text is for a language model, and this one has no input 'input_ids'."
            )
        with in_file(file):
            _check_present(file)
            for record in reader(file):
                yield record._replace(place=f"{record.place} of {file}") if names_files else record


def _check_present(file: Path) -> None:
    try:
        with file.open("rb") as stored:
            start = stored.read(len(LFS_POINTER))
    except OSError as error:
        raise Error(f"cannot read it: {error.strerror or error}.") from error
    if start == LFS_POINTER:
        raise Error(f"it is a Git LFS pointer. {LFS_REMEDY}")
