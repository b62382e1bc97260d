"""Tied embeddings. An exporter stores one twice: as the table, and for the output layer."""

from collections.abc import Container, Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build.builder import Builder
from acdc.ir.files import texts
from acdc.passes.context import Context
from acdc.passes.weights import naming

KEY = "tie_word_embeddings"
_ROWS = 256
"""How many rows are compared at once, so that a difference shows early."""


class Copy(NamedTuple):
    value: ir.Value
    table: ir.Value
    is_transposed: bool


def tie_embeddings(model: ir.Model, context: Context) -> None:
    """Makes one weight of a declared tie, if the optimizer updates either of its tensors."""
    options, stored = context.options, model.graph.initializers
    trains_others = options.preparation.lora or context.loaded or context.added.head
    if not options.update.optimizer or (trains_others and not options.gradient.wrt):
        return
    trained = set(stored)
    if patterns := options.gradient.wrt:
        named = {name: naming.names_of(value) for name, value in stored.items()}
        trained = {name for pattern in patterns for name in naming.matching(pattern, named)}
    found = declared(model, context.path, trained)
    tables = {walk.name(copy.value): walk.name(copy.table) for copy in found}
    context.loaded = {tables.get(name, name): x for name, x in context.loaded.items()}
    tie(model, found)


def declared(model: ir.Model, path: Path | None, among: Container[str]) -> list[Copy]:
    """The output layers that the export's config ties to a table, where either is `among` these."""
    found = [copy for copy in copies(model, among) if not is_table(copy.value)]
    return found if found and path and is_declared(path) else []


def is_declared(path: Path) -> bool:
    """Whether the config.json of an export, or of a model in it, declares the tie."""
    home = path if path.is_dir() else path.parent
    files = (folder / "config.json" for folder in [home, *[home.parent] * (home.name == "onnx")])
    config = next((texts.read_table(file) for file in files if file.exists()), {})
    inner = config.get("text_config")
    config = (inner if isinstance(inner, dict) else {}) | config
    return bool(config.get(KEY, "model_type" in config))  # transformers leaves the default out


def is_table(value: ir.Value) -> bool:
    return any(node.op_type == "Gather" and not index for node, index in value.uses())


def copies(model: ir.Model, among: Container[str]) -> Iterator[Copy]:
    """Yields each matrix that equals a table or its transpose, where either is `among` these."""
    matrices = {
        value: tensor
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) and len(tensor.shape) == 2 and not value.is_graph_output()
    }
    tables = list(filter(is_table, matrices))
    for value, tensor in matrices.items():
        earlier = tables[: tables.index(value)] if value in tables else tables
        for table, is_transposed in product(earlier, (False, True)):
            is_wanted = value.name in among or table.name in among
            if is_wanted and _are_equal(matrices[table], tensor, is_transposed):
                yield Copy(value, table, is_transposed)
                break


def tie(model: ir.Model, found: Iterable[Copy]) -> None:
    """Replaces each copy by its table, which then answers to its names too."""
    graph, op = model.graph, Builder(model)
    for value, table, is_transposed in found:
        naming.inherit(table, value)
        tied = op.Transpose(table, perm=[1, 0]) if is_transposed else op(table)
        op.prepend(graph, tied)
        value.replace_all_uses_with(tied.value)
        if value.is_graph_input():
            graph.inputs.remove(value)
        del graph.initializers[walk.name(value)]


def _are_equal(table: ir.TensorProtocol, other: ir.TensorProtocol, is_transposed: bool) -> bool:
    shape = other.shape.numpy()[:: -1 if is_transposed else 1]
    if (table.dtype, table.shape.numpy()) != (other.dtype, shape):
        return False
    a, b = table.numpy(), other.numpy().T if is_transposed else other.numpy()
    return all(np.array_equal(a[n : n + _ROWS], b[n : n + _ROWS]) for n in range(0, len(a), _ROWS))
