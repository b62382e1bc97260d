import kit
import numpy as np
import onnx_ir as ir
import pytest

import acdc
from acdc.ir import names, opsets
from acdc.ir.files import save


def built(write, opset, element="float"):
    model = kit.loaded(f"g ({element}[2, 2] x) => (y) {{ y = Identity(x) }}", opset)
    op = acdc.Builder(model)
    op.replace(model.graph[0], write(op, op(model.graph.inputs[0])))
    opsets.harmonize(model)
    names.settle(model)
    return model


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_one_call_serves_each_opset_without_raising_it(opset):
    model = built(lambda op, x: op.Unsqueeze(op.ReduceMean(x, [1], keepdims=0), [0]), opset)
    assert model.opset_imports[""] == opset
    assert kit.run(save.whole_proto(model), x=np.float32([[1, 3], [5, 7]]))["y"].tolist() == [
        [2, 6]
    ]


def test_numbers_take_the_type_that_the_op_needs():
    model = built(lambda op, x: op.Elu(2 * x + 1, alpha=1), 18, "float16")
    assert model.graph[-1].attributes["alpha"].type == ir.AttributeType.FLOAT
    assert kit.run(save.whole_proto(model), x=np.ones((2, 2), np.float16))["y"].sum() == 12


def test_nodes_that_no_result_needs_are_dropped_and_raise_no_opset():
    model = built(lambda op, x: (op.Gelu(x), -x)[1], 13)
    assert ([node.op_type for node in model.graph], model.opset_imports[""]) == (["Neg"], 13)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda op, x: op.Softmx(x), "Did you mean 'Softmax'"),
        (lambda op, x: op.Softmax(x, axes=1), "Did you mean 'axis'"),
        (lambda op, x: op.Neg(x, x), "takes 1 inputs, not 2"),
        (lambda op, x: op.Cast(x), "needs 'to'"),
        (lambda op, x: op.Not(x), "does not take inputs of the types FLOAT"),
        (lambda op, x: op.Shape(x) * 0.5, "does not fit the type INT64"),
        (lambda op, x: x if x > 0 else -x, "Use op.Where"),
    ],
)
def test_a_wrong_call_is_a_clear_error(write, message):
    with pytest.raises(acdc.Error, match=message):
        built(write, 18)
