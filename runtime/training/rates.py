"""The learning rate that suits what is trained, where none is given."""

import math
from collections.abc import Iterable
from statistics import median

import numpy as np
import onnx_ir as ir

from acdc.passes.training.optimizers import SGD
from acdc.passes.weights import stores
from acdc.runtime.training.task import Task

_SHARE = 0.015
"""Of its size, by which one step may change a layer's result. For BERT, that gives 2e-5."""
_FOR_ADAPTERS = 10
_SAMPLED = 1 << 14


def default_rate(formula: SGD, task: Task) -> float:
    """Returns a rate for the trained weights, at most the optimizer's own default.

    An optimizer such as Adam moves each element by the rate, whatever its gradient is. The moves
    of a layer's inputs add up, where its weights cancel. So wide layers of small weights need less.
    """
    if not formula.is_adaptive:
        return formula.lr
    prepared = task.prepared
    new = {*prepared.added.head, *prepared.added.adapters}
    adapted = {adapter.weight for adapter in prepared.adapters({})}
    old = _rate(tensor for name, tensor in task.trainable.items() if name not in new)
    beside = _rate(one.tensor for one in stores.stores(prepared.model) if one.name in adapted)
    return float(f"{min(formula.lr, old, _FOR_ADAPTERS * beside):.1g}")


def _rate(tensors: Iterable[ir.TensorProtocol]) -> float:
    floats = [one for one in tensors if one.dtype.is_floating_point() and one.size]
    rates = []
    for tensor in [one for one in floats if len(one.shape) > 1] or floats:
        sample = tensor.numpy().flat[:: tensor.size // _SAMPLED + 1].astype(np.float64)
        if size := math.sqrt(np.square(sample).mean()):
            rates.append(_SHARE * size / tensor.size**0.25)
    return median(rates) if rates else math.inf
