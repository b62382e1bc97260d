"""The precision in which a runtime computes, measured by the digits that it keeps."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from acdc.runtime.judge.precision import BFLOAT16, FLOAT16, FLOAT32, Precision

_PLACES = np.arange(1, 17)
INPUT = np.broadcast_to(1 + 2.0 ** -_PLACES[:, None, None], (1, 16, 4, 4)).astype(np.float32)
"""An input in which each channel needs one more digit than the last."""
_MODEL = """<ir_version: 7, opset_import: ["": 13]>
g (float[1, 16, 4, 4] x) => (float[1, 16, 4, 4] y) {{ y = {} }}"""
_KEPT = {7: BFLOAT16, 10: FLOAT16}


def models() -> Iterator[ir.Model]:
    """Yields models that give their input back. One multiplies, as many chips narrow only that."""
    product = onnx.parser.parse_model(_MODEL.format("Conv<kernel_shape = [1, 1]>(x, w)"))
    weights = np.eye(len(_PLACES), dtype=np.float32)[:, :, None, None]
    product.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    yield ir.from_proto(product)
    yield ir.from_proto(onnx.parser.parse_model(_MODEL.format("Relu(x)")))


def precision_of(output: Any) -> Precision:
    """The precision that an output's rounding shows. Errors of other kinds do not count."""
    for kept, precision in _KEPT.items():
        if output.size == INPUT.size:
            # Widening the result may cost a last bit. The first digit too many is a tie.
            y = np.round(output.reshape(INPUT.shape) * 2.0**20) / 2**20
            if (y[:, :kept] == INPUT[:, :kept]).all() and (y[:, kept + 1 :] == 1).all():
                return precision
    return FLOAT32
