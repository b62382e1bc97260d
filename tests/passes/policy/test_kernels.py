"""The CPU's kernel table, against the sessions that onnxruntime does and does not create."""

import json
import runpy
from collections import Counter
from pathlib import Path

import kit
import node_cases
import onnx
import onnxruntime as ort
import pytest

from acdc.ir.files import load
from acdc.ir.runtime_facts import RUNTIME_ERRORS
from acdc.passes import targets
from acdc.passes.config.file import Config
from acdc.passes.config.layers import options_for
from acdc.passes.context import Context
from acdc.passes.policy import findings

pytestmark = pytest.mark.skipif(
    ort.__version__ != targets.stock().version,
    reason="the table is of another onnxruntime: run scripts/kernel_table.py",
)


def test_the_table_is_what_the_script_writes():
    script = runpy.run_path(Path(__file__).parents[3] / "scripts" / "kernel_table.py")
    stored = (script["FOLDER"] / "cpu.json").read_text(encoding="utf-8")
    assert json.loads(script["table"]("cpu")) == json.loads(stored)


def lacks_a_kernel(model):
    """None for a model that is refused for another reason."""
    try:
        kit.session(model, optimize=False)
    except RUNTIME_ERRORS as error:
        lacks = "Could not find an implementation" in str(error) or "find kernel" in str(error)
        return True if lacks else None
    return False


def retyped(model, dtype):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for info in (*copy.graph.input, *copy.graph.output):
        if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            info.type.tensor_type.elem_type = getattr(onnx.TensorProto, dtype)
    return copy


@pytest.mark.parametrize("dtype", ["FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "INT32"])
def test_predictions_are_what_onnxruntime_does(dtype):
    """One node test of each op, with its floats in another type."""
    cases = {
        c.model.graph.node[0].op_type: c for c in node_cases.every() if len(c.model.graph.node) == 1
    }
    context, outcomes = Context(options_for(Config(), None, {"target": "cpu"})), Counter()
    for case in cases.values():
        model = retyped(case.model, dtype)
        if (lacks := lacks_a_kernel(model)) is not None:
            found = list(findings(load.load(model), context, ["no-kernel"]))
            assert bool(found) == lacks, (case.name, found)
            outcomes[lacks] += 1
    assert outcomes[True] and outcomes[False] > 40
