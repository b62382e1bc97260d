"""A rewritten model beside its original, which runs on onnxruntime without optimizations."""

import kit
import numpy as np
import onnx

import acdc

SIZES = {"n": 3, "m": 5}


def made_up(model, sizes=SIZES):
    rng, feeds = np.random.default_rng(0), {}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        shape = [
            sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor.shape.dim
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        drawn = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        feeds[info.name] = np.asarray(drawn).astype(dtype)
    return feeds


def with_weights(model, **shapes):
    """Adds initializers: arrays as they are, and positive random floats for shapes."""
    rng = np.random.default_rng(1)
    for name, x in shapes.items():
        array = x if isinstance(x, np.ndarray) else rng.uniform(0.1, 1, x).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def assert_same(model, result, feeds=None, tolerance=1e-5):
    """Inputs and outputs may have changed their types."""
    feeds = made_up(model) if feeds is None else feeds
    wanted = kit.run(model, optimize=False, **feeds)
    proto = result.to_proto()
    kit.check_model(proto)
    types = {x.name: x.type.tensor_type.elem_type for x in proto.graph.input}
    fitted = {n: feeds[n].astype(onnx.helper.tensor_dtype_to_np_dtype(t)) for n, t in types.items()}
    for optimize in (False, True):
        found = kit.run(proto, optimize, **fitted)
        assert found.keys() == wanted.keys()
        for name, y in wanted.items():
            pair = found[name].astype(float), y.astype(float)
            np.testing.assert_allclose(*pair, tolerance, tolerance, strict=True, err_msg=name)


def rewritten(model, feeds=None, tolerance=1e-5, **flags):
    result = acdc.rewrite(model, **flags)
    assert_same(model, result, feeds, tolerance)
    return result


def inferred(result):
    """The types and shapes of the computed values, as ONNX's own inference finds them."""
    graph = onnx.shape_inference.infer_shapes(result.to_proto(), data_prop=True).graph
    made = {name for node in graph.node if node.op_type != "Constant" for name in node.output}
    infos = [*graph.input, *(x for x in (*graph.value_info, *graph.output) if x.name in made)]
    return [info.type.tensor_type for info in infos]
