"""Models of one node, and their replacements beside onnxruntime's kernel."""

import kit
import numpy as np
import onnx

import acdc
from acdc.passes.decompositions import registry


def call(name, arrays, attributes=None, outputs=1, opset=21, stored=(), open_sizes=False):
    """A model of one node, and its feeds. The inputs at the positions `stored` are constants."""
    domain, _, op_type = name.rpartition("::")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(arrays)]
    given = {n: np.asarray(x) for n, x in zip(names, arrays, strict=True) if n}
    feeds = {n: x for n, x in given.items() if int(n[1:]) not in stored}
    results = [f"y{i}" for i in range(outputs)]

    def declared(n, x):
        shape = [None] * x.ndim if open_sizes and x.dtype.kind == "f" else x.shape
        element = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        return onnx.helper.make_tensor_value_info(n, element, shape)

    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, results, domain=domain, **attributes or {})],
        "g",
        [declared(n, x) for n, x in feeds.items()],
        [onnx.helper.make_empty_tensor_value_info(n) for n in results],
        [onnx.numpy_helper.from_array(x, n) for n, x in given.items() if n not in feeds],
    )
    imports = [onnx.helper.make_opsetid(*pair) for pair in {domain: 1, "": opset}.items()]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def run(model, feeds):
    return kit.session(model).run(None, feeds)


def replaced(model, feeds, also=(), **flags):
    op_type = model.graph.node[0].op_type
    result = acdc.rewrite(model, deny=[op_type, *also], **flags)
    assert not {op_type, *also} & set(kit.op_types(result))
    return run(result, feeds)


def agrees(model, feeds, also=(), rtol=2e-5, atol=2e-6, wanted=None):
    """Wherever the kernel gives a number."""
    pairs = zip(replaced(model, feeds, also), wanted or run(model, feeds), strict=True)
    for got, expected in pairs:
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind != "f":
            np.testing.assert_equal(got, expected)
            continue
        slack = (4e-3, 2e-3) if expected.dtype == np.float16 else (rtol, atol)
        is_number = ~np.isnan(expected)
        np.testing.assert_allclose(got[is_number], expected[is_number], *slack)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def each_rule(monkeypatch, op_type, check):
    """Runs `check` with each exact rule alone. One at least must apply."""
    applied = 0
    for rule in [r for r in registry.DECOMPOSITIONS["", op_type] if not r.approximate]:
        with monkeypatch.context() as patch:
            patch.setitem(registry.DECOMPOSITIONS, ("", op_type), [rule])
            try:
                check()
                applied += 1
            except acdc.PolicyError:
                continue
            except AssertionError as error:
                raise AssertionError(f"{rule.function.__name__}: {error}") from None
    return applied
