"""How much memory a run on the CPU will need, and how much it can have."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import psutil

from acdc.ir import walk
from acdc.ir.effects.in_place import safe_variables
from acdc.ir.errors import Error
from acdc.ir.files import data_files
from acdc.ir.shapes import Fact
from acdc.ir.shapes.implied import for_feeds
from acdc.passes.result import Result, initial_state

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_COPIES_IN_AN_UPDATE = 4
_INDICES = ir.TensorType(ir.DataType.INT64)
_OVERHEAD = 1.15
"""For the sessions' graphs, validation, and the gaps between buffers."""
_PACKING = ("MatMulIntegerToFloat", "MatMulNBits")
_FEWER_WEIGHTS = (
    "Train fewer weights, with --lora or --wrt, or take an --optimizer with fewer slots"
)


@dataclass(frozen=True)
class Estimate:
    """The memory that the whole process needs and can have, in bytes."""

    needed: int
    available: int

    def __str__(self) -> str:
        said = f"about {_size(self.needed)}, of {_size(self.available)} available"
        remedy = ". It may not fit: try --recompute, a smaller --batch-size, or --lora"
        return said + remedy * (self.needed > self.available)


def estimate(step: Result, loss: str, feeds: Mapping[str, Any], gradient_copies: int) -> Estimate:
    """Estimates the peak of a step that is not open yet. One whose state cannot fit is refused.

    `gradient_copies` is how often all gradients are held before any weight is updated.
    """
    state = {name: tensor.nbytes for name, tensor in initial_state(step).items()}
    frozen = data_files.large_tensors(step.model).values()
    used, limit = psutil.Process().memory_info().rss, _limit()
    certain = used + sum(state.values())
    if certain > min(limit, psutil.virtual_memory().total + psutil.swap_memory().total):
        raise Error(
            f"the weights and the optimizer's slots alone need {_size(certain)} of memory, and "
            f"there are {_size(min(limit, psutil.virtual_memory().total))}. {_FEWER_WEIGHTS}."
        )
    trained = [state[name] for name in step.report.trained]
    sizes = [tensor.nbytes for tensor in frozen]
    is_packed = any(node.op_type in _PACKING for node in step.model.graph)
    parts = (
        sum(tensor.nbytes for tensor in frozen if isinstance(tensor, ir.ExternalTensor)),
        sum(sizes) if is_packed else max(sizes, default=0),  # onnxruntime's own copies
        sum(map(state.__getitem__, state.keys() - safe_variables(step.model))),
        sum(trained) * gradient_copies + _COPIES_IN_AN_UPDATE * max(trained, default=0),
        _activations(step.model, loss, feeds),
    )
    needed = round((certain + sum(parts)) * _OVERHEAD)
    return Estimate(needed, min(limit, used + psutil.virtual_memory().available))


def _activations(step: ir.Model, loss: str, feeds: Mapping[str, Any]) -> int:
    """The bytes of the forward pass's values that the backward pass reads, where proven."""
    graph, shapes = step.graph, for_feeds(step, feeds)
    forward = set(walk.needed_for(graph, (v for v in graph.outputs if v.name == loss)))
    for node in (node for node in graph if node in forward and node.op_type == "NonZero"):
        if (sizes := shapes[walk.inputs(node)[0]].static_shape) is not None:  # at most all
            shapes.assume(node.outputs[0], Fact(_INDICES, (len(sizes), math.prod(sizes))))
    later = (node for node in graph if node not in forward and node.op_type != "Shape")
    kept = {value for node in later for value in walk.operands(node) if value.producer() in forward}
    facts = (shapes[value] for value in kept)
    return sum(
        int(math.prod(fact.static_shape) * fact.dtype.itemsize)
        for fact in facts
        if fact.static_shape and fact.dtype and not fact.dtype.is_string()
    )


def _limit() -> int:
    """Returns the memory limit of the container or of `ulimit -v`, in bytes."""
    limits = [2**63]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is none, or it says "max"
            limits.append(int(Path(file).read_bytes()))
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB"
