"""Which of the user's permissions would lift a refusal. A rewrite that has them shows it."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from acdc.ir import ops, schemas, walk
from acdc.ir.errors import Error, PolicyError
from acdc.ir.files.load import Source, load
from acdc.passes.config.keys import flag
from acdc.passes.config.options import Options
from acdc.passes.pipeline import Pipeline, watched
from acdc.passes.result import Result, compile_model

_PERMISSIONS = ("approximate", "assume_finite", "break_qdq", "unpack_weights")
"""The flags that permit more. Of two that would each do, the later, safer one is named."""


def compile_or_advise(
    source: Source, options: Options, pipeline: Pipeline, dump_dir: Path | None = None
) -> Result:
    """As `compile_model`, but a refusal names the flags with which the rewrite succeeds."""
    try:
        return compile_model(source, options, pipeline, dump_dir)
    except PolicyError as refusal:
        (message,) = refusal.args
        if _blames_custom_op(source, message):
            raise
        flags = [
            flag(name) for name in _needed(source, options, watched(pipeline, lambda *_: None))
        ]
        if not all(one in message for one in flags):
            refusal.args = (f"{message}\nThe rewrite succeeds with {' '.join(flags)}.",)
        raise


def _blames_custom_op(source: Source, message: str) -> bool:
    """Whether a refusal names a custom op, for which the search has named its flags already."""
    nodes = walk.nodes(load(source, weights=False).graph)
    return any(ops.describe(n) in message for n in nodes if not schemas.history(ops.key_of(n)))


def _needed(source: Source, options: Options, pipeline: Pipeline) -> list[str]:
    """A minimal set of permissions with which the rewrite succeeds, or none if all would not do."""

    def suffice(names: Collection[str]) -> bool:
        granted: dict[str, Any] = dict.fromkeys(names, True)
        try:
            return bool(names and compile_model(source, replace(options, **granted), pipeline))
        except Error:
            return False

    needed = [name for name in _PERMISSIONS if not getattr(options, name)]
    if not suffice(needed):
        return []
    for name in list(needed):
        if suffice(others := [other for other in needed if other != name]):
            needed = others
    return needed
