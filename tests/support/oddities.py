"""Odd models that onnxruntime runs. Each maps `x`, a float[2, 3], to `y`."""

import kit
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]], np.float32)
ODDITIES = {}


def oddity(build):
    ODDITIES[build.__name__] = build
    return build


def model(body, inputs="", outputs="", stored="", after="", **versions):
    stored = ", ".join(filter(None, ["float[3] w = {1, 2, 3}", stored]))
    signature = f"(float[2, 3] x{inputs}) => (float[2, 3] y{outputs})"
    return kit.parse(f"g {signature} <{stored}> {{ {body} }}{after}", **versions)


def plain():
    return model("[scale] h = Mul(x, w)  [bend] y = Softsign(h)")


def branches(then, otherwise, result="y"):
    return f"""total = ReduceSum<keepdims = 0>(x)  big = Cast<to = 9>(total)
        {result} = If(big) <then_branch = a () => {then}, else_branch = b () => {otherwise}>"""


def sparse(name, values, indices, shape):
    held = numpy_helper.from_array(np.array(values, np.float32), name)
    return helper.make_sparse_tensor(held, numpy_helper.from_array(np.array(indices, int)), shape)


def renamed(proto, **names):
    graph = proto.graph
    for item in (*graph.input, *graph.output, *graph.initializer, *graph.node):
        item.name = names.get(item.name, item.name)
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
    return proto


@oddity
def sparse_initializers():
    proto = model("h = Mul(x, flat)  i = Add(h, square)  y = Add(i, none)")
    proto.graph.sparse_initializer.extend(
        [
            sparse("flat", [7], [1], [3]),
            sparse("square", [1, 2], [[0, 1], [1, 2]], [2, 3]),
            sparse("none", [], [], [3]),
        ]
    )
    return proto


def dense_constant_in_a_function():
    body = "c = Constant<value = float[3] {0, 7, 0}>()  b = Mul(a, c)"
    return model("y = local.F(x)", after=kit.function(f"F (a) => (b) {{ {body} }}"))


@oddity
def sparse_constant_in_a_function():
    proto = dense_constant_in_a_function()
    attribute = helper.make_attribute("sparse_value", sparse("c", [7], [1], [3]))
    proto.functions[0].node[0].attribute[0].CopyFrom(attribute)
    return proto


@oddity
def strings():
    body = 'h = Mul(x, w)  y = Softsign(h)  c = Constant<value_strings = ["é", ""]>()'
    stored = 'string[2] s = {"a", "ü"}'
    return model(f"{body}  t = Concat<axis = 0>(s, c)", outputs=", string[4] t", stored=stored)


@oddity
def strings_that_are_not_utf8():
    proto = model("y = Mul(x, w)  n = Size(s)", outputs=", int64 n", stored='string[1] s = {"a"}')
    proto.graph.initializer[1].string_data[0] = b"\xff\x00"
    encoder = helper.make_node("LabelEncoder", ["s"], ["k"], domain="ai.onnx.ml", values_int64s=[4])
    encoder.attribute.append(helper.make_attribute("keys_strings", [b"\xff\x00"]))
    proto.graph.node.append(encoder)
    proto.graph.output.append(helper.make_tensor_value_info("k", TensorProto.INT64, [1]))
    proto.opset_import.add(domain="ai.onnx.ml", version=2)
    return proto


@oddity
def maps():
    proto = model('y = Mul(x, w)  p = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "é"]>(y)')
    scores = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(1, []))
    proto.graph.output.append(helper.make_value_info("p", helper.make_sequence_type_proto(scores)))
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    return proto


@oddity
def unsorted_nodes():
    inner = "(float[2, 3] p) { q = Mul(h, w)  p = Softsign(q) }"
    return model(branches(inner, "(float[2, 3] r) { r = Neg(h) }") + "  h = Sin(x)")


@oddity
def weights_listed_as_inputs():
    text = "g (float[2, 3] x, float[3] w = {1, 2, 3}) => (float[2, 3] y)"
    return kit.parse(text + "{ h = Mul(x, w)  y = Softsign(h) }")


@oddity
def weights_listed_as_inputs_of_an_old_file():
    proto = weights_listed_as_inputs()
    proto.ir_version, proto.opset_import[0].version = 3, 8
    return proto


@oddity
def weights_not_listed_in_an_old_file():
    return model("h = Mul(x, w)  y = Softsign(h)", opset=8, ir_version=3)


@oddity
def outputs_that_are_inputs_or_initializers():
    return model("h = Mul(x, w)  y = Softsign(h)", outputs=", float[2, 3] x, float[3] w")


@oddity
def an_output_listed_twice():
    return model("h = Mul(x, w)  y = Softsign(h)", outputs=", float[2, 3] y")


@oddity
def an_output_without_a_type():
    proto = plain()
    proto.graph.output[0].ClearField("type")
    return proto


@oddity
def an_initializer_given_twice():
    proto = plain()
    proto.graph.initializer.append(numpy_helper.from_array(kit.floats(4, 5, 6), "w"))
    return proto


@oddity
def empty_optional_inputs_and_outputs():
    body = """c = Clip(x, "", top)  d = Clip(c, "", "")  e, "" = Dropout(d)
        f, "", spread = LayerNormalization(e, w, w)  y = Mul(f, spread)"""
    return model(body, stored="float top = {1}")


@oddity
def names_shadowed_by_the_inputs_of_a_body():
    body = """h = Mul(x, w)  y = Loop(n, "", h) <body = b (int64 n, bool c, float[2, 3] x)
        => (bool d, float[2, 3] z) { d = Identity(c)  s = Softsign(x)  z = Mul(s, w) }>"""
    return model(body, stored="int64 n = {2}")


@oddity
def names_reused_by_sibling_branches_and_later_nodes():
    then, otherwise = (f"(float[2, 3] r) {{ t = {op}(x)  r = Mul(t, w) }}" for op in ("Sin", "Cos"))
    return model(branches(then, otherwise, "h") + "  t = Softsign(h)  y = Neg(t)")


@oddity
def initializers_inside_branches():
    then = "(float[2, 3] r) <float[3] u = {4, 5, 6}> { s = Softsign(x)  r = Mul(s, u) }"
    otherwise = "(float[2, 3] u) <float[2, 3] u = {1, 2, 3, 4, 5, 6}> { }"
    return model(branches(then, otherwise))


@oddity
def an_initializer_that_shadows_another():
    then = "(float[2, 3] r) <float[3] w = {4, 5, 6}> { r = Mul(x, w) }"
    return model(branches(then, "(float[2, 3] s) { s = Neg(x) }", "h") + "  y = Mul(h, w)")


@oddity
def nested_functions_with_attribute_references():
    inner = "Inner <slope, k: float = 2.0> (a) => (b) { h = LeakyRelu<alpha: float = @slope>(a)"
    inner += "  c = Constant<value_float: float = @k>()  s = Softsign(h)  b = Mul(s, c) }"
    outer = "Outer <rate> (a) => (b) { b = local.Inner<slope: float = @rate>(a) }"
    body = "h = local.Outer<rate = 0.3>(x)  i = local.Outer(x)  y = Add(h, i)"
    return model(body, after=kit.function(outer) + kit.function(inner))


@oddity
def a_function_with_an_input_left_out():
    function = kit.function("F (a, low, top) => (b, c) { b = Clip(a, low, top)  c = Neg(a) }")
    return model('y, "" = local.F(x, "", top)', stored="float top = {1}", after=function)


@oddity
def overloaded_functions():
    functions = (kit.function(f"F (a) => (b) {{ b = {op}(a) }}") for op in ("Sin", "Softsign"))
    proto = model("h = local.F(x)  y = local.F(h)", after="".join(functions))
    for overload, function, call in zip("ab", proto.functions, proto.graph.node, strict=True):
        function.overload = call.overload = overload
    return proto


@oddity
def dimensions_of_minus_one():
    proto = model("s = Shape(x)  h = Add(x, w)  r = Reshape(h, s)  y = Softsign(r)")
    for info in (*proto.graph.input, *proto.graph.output):
        info.type.tensor_type.shape.dim[0].dim_value = -1
    proto.graph.value_info.append(helper.make_tensor_value_info("h", 1, [-1, -1]))
    return proto


@oddity
def stale_value_infos():
    proto = plain()
    for name, shape in (("h", [7, 7]), ("gone", [1])):
        proto.graph.value_info.append(helper.make_tensor_value_info(name, 1, shape))
    proto.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    return proto


@oddity
def onnxruntime_ops_in_the_default_domain():
    body = (
        "h = SimplifiedLayerNormalization(x, w)  i = LayerNormalization(h, w, w)  y = Softsign(i)"
    )
    return model(body, opset=12)


@oddity
def the_default_domain_expanded():
    proto = plain()
    proto.opset_import[0].domain = proto.graph.node[1].domain = "ai.onnx"
    return proto


@oddity
def an_opset_imported_twice():
    proto = model("h = Softsign(x)  y = Softmax<axis = 0>(h)", opset=11)
    proto.opset_import.add(domain="", version=13)
    return proto


@oddity
def an_opset_imported_under_both_names():
    proto = model("h = Softsign(x)  y = Softmax<axis = 0>(h)", opset=11)
    proto.opset_import.add(domain="ai.onnx", version=13)
    return proto


@oddity
def a_domain_that_is_not_imported():
    proto = model("h = com.microsoft.Gelu(x)  y = Softsign(h)")
    del proto.opset_import[1]
    return proto


@oddity
def no_standard_opset():
    proto = model("y = com.microsoft.Gelu(x)")
    del proto.opset_import[0]
    return proto


@oddity
def names_like_ours():
    body = 'x_grad = Mul(x, w)  y_grad = Sin(x_grad)  "w.next" = Softsign(y_grad)'
    body += '  "acdc.done" = Neg("w.next")  y = Neg("acdc.done")'
    return model(body, outputs=', float[2, 3] x_grad, float[2, 3] "w.next"')


@oddity
def names_in_other_scripts():
    return renamed(plain(), w="权重 0", h="שכבה/😀", scale="é\n", bend="e\u0301")


@oddity
def names_that_are_not_utf8():
    content = renamed(plain(), w="w??", h="h??", scale="s??").SerializeToString()
    return onnx.ModelProto.FromString(content.replace(b"??", b"\xb5\xe9"))


@oddity
def notes_that_are_not_utf8():
    proto = plain()
    proto.doc_string = proto.graph.node[0].doc_string = proto.producer_name = "caf??"
    helper.set_model_props(proto, {"author": "Ren??"})
    return onnx.ModelProto.FromString(proto.SerializeToString().replace(b"??", b"\xe9e"))


@oddity
def a_graph_without_a_name():
    proto = plain()
    proto.graph.ClearField("name")
    return proto


@oddity
def an_attribute_without_a_name_in_the_schema():
    return model('h = Softsign<__note = "skipped">(x)  y = Mul(h, w)')


@oddity
def unused_things():
    body = "idle = Exp(x)  h = Mul(x, w)  y = Softsign(h)"
    function = kit.function("Idle (a) => (b) { b = Neg(a) }")
    return model(body, stored="float[0] empty = {}", after=function)


@oddity
def packed_and_half_precision_weights():
    body = """d = DequantizeLinear(q, s)  c = Cast<to = 1>(b)  m = Mul(x, d)  y = Add(m, c)"""
    proto = model(body, stored="float s = {0.5}", opset=21)
    proto.graph.initializer.append(helper.make_tensor("q", TensorProto.INT4, [3], [1, -2, 7]))
    proto.graph.initializer.append(helper.make_tensor("b", TensorProto.BFLOAT16, [3], [1, 2, 3]))
    return proto


@oddity
def notes_everywhere():
    proto = nested_functions_with_attribute_references()
    graph, function = proto.graph, proto.functions[0]
    graph.value_info.append(helper.make_tensor_value_info("h", 1, [2, 3]))
    parts = (proto, graph, graph.node[0], graph.input[0], graph.output[0], graph.initializer[0])
    for index, part in enumerate((*parts, graph.value_info[0], function, function.node[0])):
        part.doc_string = f"note {index} é"
        part.metadata_props.add(key="key", value=f"value {index}")
    graph.node[0].attribute[0].doc_string = "how steep"
    proto.domain, proto.model_version, proto.producer_version = "org.example", 7, "1.2"
    graph.input[0].type.denotation = "IMAGE"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.quantization_annotation.add(tensor_name="h").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="w"
    )
    proto.training_info.add().update_binding.add(key="w", value="y")
    return proto


def oracle(name):
    """What onnxruntime runs in an oddity's place.

    It reads freed memory when it inlines a sparse constant, and crashes now and then.
    """
    is_unsafe = name == "sparse_constant_in_a_function"
    return dense_constant_in_a_function() if is_unsafe else ODDITIES[name]()
