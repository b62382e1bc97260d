"""Eager ops, kernels, and tensors beside NumPy."""

import logging
import operator
from concurrent.futures import ThreadPoolExecutor

import node_cases
import numpy as np
import pytest

import acdc
from acdc import ops
from acdc.ir import opsets
from acdc.ir.files import load
from acdc.runtime import kernels, providers

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 7.5
MODES = pytest.mark.parametrize("run", [lambda f: f, acdc.function], ids=["eager", "traced"])


def through_eager_ops(case):
    """Ops take their newest form, so the case is brought to that first."""
    model = load.load(case.model)
    if case.op_type != "Not":  # its tests are in opset 1, and it has never changed
        opsets.require(model, kernels.OPSET)
    known = {}
    for value in model.graph.inputs:
        x = case.feeds[value.name]
        known[value] = acdc.Tensor(
            kernels.Items(x, value.dtype.numpy()) if isinstance(x, list) else x
        )
    known |= {v: acdc.tensor(v.const_value.numpy()) for v in model.graph.initializers.values()}
    for node in model.graph:
        inputs = [None if value is None else known[value] for value in node.inputs]
        name = f"{node.domain}::{node.op_type}"
        attributes = {key: attribute.value for key, attribute in node.attributes.items()}
        results = ops[name](*inputs, outputs=len(node.outputs), **attributes)
        known |= zip(node.outputs, results, strict=True)
    for value, wanted in zip(model.graph.outputs, case.outputs, strict=True):
        if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
            slack = 1e-2 if wanted.dtype == np.float16 else 1e-5
            np.testing.assert_allclose(known[value].numpy(), wanted, slack, slack, strict=True)
        else:
            np.testing.assert_equal(known[value].numpy(), wanted)


def test_the_standards_node_tests_pass_through_eager_ops():
    cases = [case for case in node_cases.runnable() if case.op_type]
    assert len(cases) > 1200
    # An eager optional is its element or None, so it cannot enter a body as an optional.
    assert list(node_cases.failing(through_eager_ops, cases)) == ["test_loop16_seq_none"]


@MODES
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize(
    "name",
    [*("add", "sub", "mul", "truediv", "floordiv", "mod"), *("lt", "le", "gt", "ge", "eq", "ne")],
)
def test_operators_are_numpys(run, name, dtype):
    a, b, apply = (
        np.array([-7, -2, 3, 8], dtype),
        np.array([2, -3, 3, -5], dtype),
        getattr(operator, name),
    )
    results = run(lambda x, y: (apply(x, y), apply(x, 3), apply(3, y), apply(a, y)))(
        acdc.tensor(a), acdc.tensor(b)
    )
    for result, pair in zip(results, [(a, b), (a, 3), (3, b), (a, b)], strict=True):
        np.testing.assert_allclose(result, apply(*pair), rtol=1e-6)


@MODES
@pytest.mark.parametrize(
    "key",
    [
        *(1, -1, None, (..., 0), (0, ..., None, 2), (None, 1, slice(1, None), None), ()),
        *(slice(None, None, -1), (slice(None), slice(-1, 0, -2), slice(1, 99)), (..., [3, 0, 3])),
        *((1, np.array([[0, 2]])), np.array([False, True]), (..., 1, slice(2), None), []),
    ],
    ids=str,
)
def test_indexing_is_numpys(run, key):
    np.testing.assert_array_equal(run(lambda x: x[key])(acdc.tensor(X)), X[key], strict=True)


@pytest.mark.parametrize("key", [([0], [1]), (0, slice(None), [1]), X > 0, True])
def test_an_index_that_ops_would_get_wrong_is_refused(key):
    with pytest.raises(acdc.Error, match="an index may hold"):
        acdc.tensor(X)[key]


@MODES
def test_sizes_may_mix_numbers_and_tensors(run):
    assert run(lambda x: ops.Reshape(x, shape=[ops.Shape(x)[0], -1]))(acdc.tensor(X)).shape == (
        2,
        12,
    )


def test_a_tensor_shares_no_writable_memory():
    source = np.ones(2, np.float32)
    held, variable = acdc.tensor(source), acdc.Variable(source)
    source[0] = 5
    assert np.sum(held) == np.sum(variable) == 2
    with pytest.raises(ValueError, match="read-only"):
        variable.numpy()[0] = 5


def test_a_fraction_does_not_pass_for_an_integer():
    x = acdc.tensor([1, 2])
    assert (x * 2.0).numpy().tolist() == [2, 4]
    with pytest.raises(acdc.Error, match="does not fit"):
        x * 0.5


def test_two_random_kernels_draw_apart_and_anew():
    a, b, c = (ops.RandomNormal(shape=[size])[:8].numpy().tolist() for size in (8, 9, 8))
    assert a != b != c != a


def test_a_kernel_takes_its_schemas_defaults():
    assert acdc.kernel("LeakyRelu")(np.float32([-100]))[0] == pytest.approx([-1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: acdc.kernel("Rellu"), "Did you mean 'Relu'"),
        (lambda: acdc.kernel("Elu", alfa=1), "Did you mean 'alpha'"),
        (lambda: acdc.kernel("Relu")(X, X), "takes 1 inputs, not 2"),
        (lambda: acdc.kernel("Add")(X), "needs 'B'"),
        (lambda: acdc.kernel("Add")(X, np.int64([1])), "as INT64, not FLOAT"),
        (lambda: acdc.kernel("Add")(X, X[0, :, 0]), "Add failed"),
        (lambda: acdc.kernel("Relu")(acdc.Variable(X)), "never a Variable"),
        (lambda: acdc.kernel("acdc::Read"), "never a variable"),
    ],
)
def test_a_wrong_kernel_call_is_a_clear_error(call, message):
    with pytest.raises(acdc.Error, match=message):
        call()


def test_kernels_are_built_once_across_threads_and_run_asynchronously(monkeypatch):
    opened, open_session = [], providers.ort.InferenceSession
    monkeypatch.setattr(
        providers.ort, "InferenceSession", lambda *a, **k: opened.append(1) or open_session(*a, **k)
    )
    with ThreadPoolExecutor(8) as pool:
        futures = list(pool.map(lambda _: acdc.kernel("Elu", alpha=0.123).submit(X), range(32)))
    assert {future.result()[0].tobytes() for future in futures} == {
        ops.Elu(X, alpha=0.123).numpy().tobytes()
    }
    assert len(opened) == 2  # one takes typed arrays, the other what ops convert


def test_an_op_without_a_kernel_on_the_device_is_logged_once(monkeypatch, caplog):
    monkeypatch.setitem(providers.NAMES, "cuda", "CPUExecutionProvider")  # no device is needed
    monkeypatch.setattr(providers, "_load_cuda", str)
    with caplog.at_level(logging.WARNING, "acdc"):
        kernels.Kernel("Relu", "cuda", 1, {})(X)
        determinant = kernels.Kernel("Det", "cuda", 1, {})
        assert [determinant(2 * np.eye(2, dtype="f"))[0] for _ in range(2)] == [4, 4]
    assert caplog.messages == ["cuda has no kernel for Det, so it runs on the CPU."]


@MODES
def test_a_list_of_tensors_is_the_inputs_of_a_variadic_op(run):
    joined = run(lambda a: ops.Concat([a, a], axis=0))(acdc.tensor(X[0]))
    np.testing.assert_array_equal(joined, np.concatenate([X[0], X[0]]), strict=True)
    np.testing.assert_array_equal(run(lambda a: ops.Max([a, -a]))(acdc.tensor(X)), abs(X))


@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()])
def test_sum_mean_and_reshape_are_numpys(dtype, axis):
    array = (np.arange(24).reshape(2, 3, 4) % 5).astype(dtype)
    x = acdc.tensor(array)
    np.testing.assert_allclose(x.sum(axis), array.sum(axis))
    np.testing.assert_allclose(x.mean(axis, keepdims=True), array.mean(axis, keepdims=True), 1e-6)
    np.testing.assert_equal(x.reshape(4, -1).numpy(), array.reshape(4, -1))
    assert np.mean(x) == array.mean() and type(np.reshape(x, -1)) is np.ndarray
