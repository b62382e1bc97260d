"""A prompt and its completion, in the columns that data sets of instructions have."""

from acdc.ir.errors import Error
from acdc.runtime.readers.columns import Row, Table

MATERIAL = ("input", "context")
"""The columns that hold what an instruction is about."""
_APPROVALS = {"1", "1.0", "true", "yes"}


def take(table: Table) -> None:
    table.take("completion")
    asked = [name for name in ("instruction", "question", "query") if name in table.first]
    if len(asked) == 1 and not table.is_given("prompt") and "prompt" not in table.first:
        table.columns["prompt"] = asked[0]  # its `input` is a part of it
    else:
        table.take_text("prompt")


def of(row: Row) -> str:
    parts = [row.text("prompt")]
    for column in (name for name in MATERIAL if name not in row.columns.values()):
        if isinstance(part := row.optional(column), list | dict):
            raise Error(f"{column!r} must be text, not {type(part).__name__}.")
        parts += [] if part is None else [str(part)]
    return "\n\n".join(parts)


def is_approval(row: Row, column: str) -> bool:
    """Whether a cell only says that the row is a good one."""
    return str(row.optional(column)).strip().lower() in _APPROVALS
