"""Tensors whose stored field does not fit their type."""

import itertools

import onnx
import pytest
from click.testing import CliRunner
from onnx import TensorProto, helper

from acdc.cli.main import main

FIELDS = ("float_data", "int32_data", "int64_data", "uint64_data", "double_data", "string_data")


def show(tensor, path):
    output = helper.make_tensor_value_info("y", tensor.data_type, tensor.dims)
    graph = helper.make_graph(
        [helper.make_node("Identity", ["w"], ["y"])], "g", [], [output], [tensor]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 25)]), path)
    return CliRunner().invoke(main, ["show", str(path)], catch_exceptions=False)


@pytest.mark.parametrize("name", [n for n, number in TensorProto.DataType.items() if number])
def test_values_in_the_field_of_another_type_are_one_clear_error(name, tmp_path):
    dtype = TensorProto.DataType.Value(name)
    own = helper.tensor_dtype_to_field(dtype)
    for size, stray in itertools.product((0, 1), FIELDS):
        tensor = TensorProto(name="w", data_type=dtype, dims=[size])
        counts = {stray: 1, own: size * (1 + ("COMPLEX" in name))}
        for field, count in counts.items():
            getattr(tensor, field).extend([b"a" if field == "string_data" else 1] * count)
        finished = show(tensor, tmp_path / "m.onnx")
        assert finished.exit_code == (0 if stray == own else 2)
        assert stray == own or f"{name.lower()}, but has values in {stray}" in finished.stderr


@pytest.mark.skipif(not hasattr(TensorProto, "FLOAT6E2M3"), reason="this onnx has no float6")
def test_a_code_that_is_too_wide_for_float6_is_an_error(tmp_path):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT6E2M3, dims=[1], int32_data=[64])
    assert "more than 6 bits" in show(tensor, tmp_path / "m.onnx").stderr
