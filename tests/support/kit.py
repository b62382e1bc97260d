"""Small models from ONNX text, and runs of them on stock onnxruntime."""

import numpy as np
import onnx
import onnxruntime as ort
import onnxruntime_extensions
import pytest

from acdc.ir import walk
from acdc.ir.files import load
from acdc.passes.config.file import Config
from acdc.passes.config.layers import options_for
from acdc.passes.training import losses

EXTENSIONS = onnxruntime_extensions.get_library_path()


def parse(text, opset=18, ir_version=10):
    domains = ("acdc", "ai.onnx.contrib", "com.microsoft", "local", "my")
    imports = "".join(f', "{domain}": 1' for domain in domains if f"{domain}." in text)
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}{imports}]>'
    return onnx.parser.parse_model(header + text)


def function(text, opset=18):
    """The text of a function in the domain `local`, to follow a graph's."""
    imports = f'"": {opset}, "acdc": 1, "ai.onnx.contrib": 1, "local": 1'
    return f'\n<domain: "local", opset_import: [{imports}]>\n{text}'


def thorough(*values):
    """Parameters with which a test runs only under `-m thorough`."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def session(model, optimize=True, parallel=False, threads=1):
    proto = model if isinstance(model, onnx.ModelProto) else model.to_proto()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # cores are shared
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if parallel:
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
        options.inter_op_num_threads = 3
    if any(opset.domain == "ai.onnx.contrib" for opset in proto.opset_import):
        options.register_custom_ops_library(EXTENSIONS)
    return ort.InferenceSession(proto.SerializeToString(), options)


def outputs(opened, feeds):
    names = [output.name for output in opened.get_outputs()]
    return dict(zip(names, opened.run(None, feeds), strict=True))


def run(model, optimize=True, **feeds):
    return outputs(session(model, optimize), feeds)


def floats(*values):
    return np.array(values, np.float32)


def op_types(result):
    return [node.op_type for node in walk.nodes(result.model.graph)]


def names(values):
    return [value.name for value in values]


def loaded(text, opset=18):
    return load.load(parse(text, opset))


def check_model(model):
    """ONNX's checker wants a rank for each input and output, also where none holds."""
    proto = model if isinstance(model, onnx.ModelProto) else model.to_proto()
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    for value in (*copy.graph.input, *copy.graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(copy)


def options(loss=None, **flags):
    asked = losses.Asked(loss, settings := losses.settings_among(flags))
    others = {name: x for name, x in flags.items() if name not in settings}
    return options_for(Config(), None, others | {"loss": asked.make()})
