"""Which of the flags of one `rewrite` each model of a folder gets."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from acdc.ir import exporters, walk
from acdc.ir.errors import Error, did_you_mean, some
from acdc.ir.files import load
from acdc.passes.config.keys import flag
from acdc.passes.config.options import Options
from acdc.passes.prepare import cache
from acdc.passes.prepare.specialize import batch_places

_OF_A_FILE = ("loss", "optimizer", "lora", "head", "grad")
"""The flags that need a file, since their result no longer fits the folder's settings."""
_OF_ONE_MODEL = ("outputs", "cut", "state", "load")


class Share(NamedTuple):
    options: Options
    inputs: Mapping[str, Any]


def shares(
    asked: Mapping[Path, Options], inputs: Mapping[str, Any], has_data: bool
) -> dict[Path, Share]:
    """Deals the flags out. One that names an input or a size goes to the models that have it."""
    for path, options in asked.items():
        for name in filter(options.flag, _OF_A_FILE):
            raise Error(f"{flag(name)} is for a file, not a folder. Name one, as in {str(path)!r}.")
    if len(asked) == 1:
        return {path: Share(options, inputs) for path, options in asked.items()}
    for path, options in asked.items():
        for name in [*filter(options.flag, _OF_ONE_MODEL), *["data"] * has_data]:
            raise Error(
                f"{flag(name)} is for one model, and the folder has {len(asked)}. Name one, as in "
                f"{str(path)!r}."
            )
    graphs = {path: load.load(path, weights=False).graph for path in asked}
    cached = {path for path, graph in graphs.items() if cache.own_caches(graph)}
    if not cached and any(options.cache_length for options in asked.values()):
        raise Error(
            "--cache-length needs a decoder that takes a cache, and no model here does. Export it "
            "with optimum, for a task that ends in -with-past."
        )
    own = {p: o if p in cached else replace(o, cache_length=None) for p, o in asked.items()}
    fed = {
        path: [*map(walk.name, graph.inputs), *[cache.POSITION] * bool(own[path].cache_length)]
        for path, graph in graphs.items()
    }
    sized = {path: [*fed[path], *_size_names(graph)] for path, graph in graphs.items()}
    pins = _dealt("--pin", {path: options.pin for path, options in own.items()}, fed, _assigned)
    shapes = _dealt("--shape", {path: o.shape for path, o in own.items()}, sized, _assigned)
    given = _dealt("--input", dict.fromkeys(own, inputs), fed, str)
    return {
        path: Share(
            replace(options, pin=pins[path], shape=shapes[path]),
            {name: inputs[name] for name in given[path]},
        )
        for path, options in own.items()
    }


def _dealt(
    title: str,
    entries: Mapping[Path, Collection[str]],
    known: Mapping[Path, Collection[str]],
    name_in: Callable[[str], str],
) -> dict[Path, tuple[str, ...]]:
    every = dict.fromkeys(name for names in known.values() for name in names)
    for name in (name_in(entry) for own in entries.values() for entry in own):
        if name not in every:
            hint = did_you_mean(name, every) or f" They have {some(every, 8)}."
            raise Error(f"{title} names {name!r}, which none of the models has.{hint}")
    return {
        path: tuple(entry for entry in own if name_in(entry) in known[path])
        for path, own in entries.items()
    }


def _assigned(assignment: str) -> str:
    return assignment.rsplit("=", 1)[0].strip()


def _size_names(graph: ir.Graph) -> list[str]:
    tensors = (value for value in graph.inputs if isinstance(value.type, ir.TensorType))
    names = (exporters.size_name(size) for value in tensors for size in value.shape or ())
    return [*filter(None, names), *["batch"] * bool(batch_places(graph.inputs))]
