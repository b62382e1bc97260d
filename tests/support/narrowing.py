"""Small float models to quantize, their data, and errors that acdc's own measure has no part in."""

import kit
import numpy as np
from equivalence import with_weights


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def layered(text, opset=18, **shapes):
    """A shape stands for a weight that keeps its input's spread."""

    def weight(seed, shape):
        terms = shape[0] if len(shape) == 2 else np.prod(shape[1:])
        return normal(*shape, seed=seed) / np.float32(np.sqrt(terms) if shape[1:] else 8)

    own = {n: weight(k, x) if type(x) is tuple else x for k, (n, x) in enumerate(shapes.items())}
    return with_weights(kit.parse(text, opset), **own)


def mlp(**changes):
    text = """g (float[n, 128] x) => (float[n, 32] features) {
        [first] a = MatMul(x, w) b = Add(a, bias) c = Relu(b)
        [second] d = MatMul(c, v) e = Tanh(d) [third] features = MatMul(e, u) }"""
    return layered(
        text, **{"w": (128, 256), "bias": (256,), "v": (256, 128), "u": (128, 32)} | changes
    )


def cnn():
    text = """g (float[n, 3, 16, 16] x) => (float[n, 10] features) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w, wb) b = Relu(a)
        c = Conv<pads = [1, 1, 1, 1]>(b, v, vb) d = Add(c, b) e = Relu(d)
        f = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(e) h = Conv(f, u, ub) i = Relu(h)
        j = GlobalAveragePool(i) k = Flatten(j) features = Gemm(k, head) }"""
    filters = {"w": (32, 3, 3, 3), "v": (32, 32, 3, 3), "u": (64, 32, 3, 3)}
    return layered(text, **filters, wb=(32,), vb=(32,), ub=(64,), head=(64, 10))


def distance(model, result, **feeds):
    """The largest relative error of an output, on stock onnxruntime."""
    kit.check_model(result)
    right, found = kit.run(model, **feeds), kit.run(result, **feeds)
    assert [(n, y.dtype, y.shape) for n, y in found.items()] == [
        (n, y.dtype, y.shape) for n, y in right.items()
    ]
    return max(np.linalg.norm(found[n] - y) / np.linalg.norm(y) for n, y in right.items())


def share(model, result):
    return result.to_proto().ByteSize() / model.ByteSize()
