import effect_ops
import kit
import node_cases
import numpy as np
import pytest
from programs import Program

import acdc
from acdc.ir import functions, names
from acdc.ir.files import load
from acdc.runtime.engine import Engine
from acdc.runtime.judge.interpreter import Interpreter
from acdc.runtime.verification.finite_differences import judge


def interpreter(proto):
    model = load.load(proto)
    functions.inline(model)
    names.settle(model)
    return Interpreter(model, Engine(threads=1, custom_ops=[kit.EXTENSIONS], optimize=False))


def with_edit(text, edit, **options):
    pipeline = acdc.default_pipeline().insert_before("gradients", edit)
    return acdc.rewrite(kit.parse(text), pipeline=pipeline, verify=True, **options)


@pytest.mark.parametrize("seed", range(15))
def test_the_interpreter_does_what_the_same_program_does_in_python(seed):
    program, inputs = Program(seed), [kit.floats(2, 9), kit.floats(4, 1)]
    totals, variables, world = program.reference(inputs)
    running = interpreter(program.proto())
    effect_ops.world.reset()
    assert [next(iter(running.run({"x": x}).values())).tolist() for x in inputs] == totals
    assert {name: running.state[name].tolist() for name in variables} == variables
    assert (effect_ops.world.store, effect_ops.world.log) == (world.store, world.log)


def test_the_interpreter_agrees_with_onnxruntime_on_control_flow():
    cases = [
        case
        for case in node_cases.runnable()
        if case.op_type in ("If", "Loop", "Scan") and case.model.opset_import[0].version > 8
    ]
    assert len(cases) > 5
    for case in cases:
        np.testing.assert_equal(
            list(interpreter(case.model).run(case.feeds).values()), case.outputs
        )


def test_a_changed_output_fails():
    def abs_for_neg(model, context):
        model.graph[0].op_type = "Abs"

    with pytest.raises(acdc.VerificationError, match="'y': failed"):
        with_edit("g (float[N, 9] x) => (float[N, 9] y) { y = Neg(x) }", abs_for_neg)


def test_a_changed_write_fails():
    def subtract(model, context):
        model.graph[1].op_type = "AssignSub"

    text = "g (float x) => (float y) <float v = {1}> { y = Neg(x)  = acdc.AssignAdd(v, x) }"
    with pytest.raises(acdc.VerificationError, match=r"'v\.next': failed"):
        with_edit(text, subtract)


def test_random_draws_are_pinned():
    model = kit.parse("""g (float[N, 8] x) => (float[N, 8] y) {
        a = RandomNormalLike(x)  b = RandomUniformLike(x)  d = Sub(a, b)  y = Mul(d, x) }""")
    checks = acdc.rewrite(model, grad="y", wrt="x", verify=True).report.checks
    assert [(c.output, c.status) for c in checks] == [("y", "passed"), ("x_grad", "passed")]


def test_checking_nothing_is_a_failure():
    model = kit.parse("g (float[2] x) => (float[2] y) { y = my.Odd(x) }")
    with pytest.raises(acdc.VerificationError, match=r"(?s)could check nothing.*--custom-ops"):
        acdc.rewrite(model, verify=True)


@pytest.mark.parametrize(("gain", "status"), [(1, "failed"), (1e7, "not checked")])
def test_a_difference_is_excused_only_where_the_original_magnifies_rounding(gain, status):
    model = kit.parse(f"""g (float[40] x) => (float[40] y, float[40] z) <float gain = {{{gain}}}> {{
        a = Exp(x)  b = Mul(a, gain)  y = Sin(b)  z = Neg(x) }}""")

    def cosine(model, context):
        next(node for node in model.graph if node.op_type == "Sin").op_type = "Cos"

    pipeline = acdc.default_pipeline().insert_after("normalize", cosine)
    try:
        checks = acdc.rewrite(model, pipeline=pipeline, verify=True).report.checks
    except acdc.VerificationError as error:
        checks = error.checks
    assert [check.status for check in checks] == [status, "passed"]


@pytest.mark.parametrize("condition", [True, False])
def test_weights_that_are_stored_in_branches_are_moved_too(condition):
    model = kit.parse("""g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = a () => (float[2] p) <float[2] w = {1, 2}> { p = Mul(x, w) },
                   else_branch = b () => (float[2] q) <float[2] w = {3, 4}> { q = Div(x, w) }> }""")
    report = acdc.rewrite(model, grad="y", verify=True, inputs={"c": condition}).report
    assert list(report.gradients) == ["w", "w_2"]
    assert [check.status for check in report.checks] == ["passed"] * 3


@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
def test_a_made_up_target_has_the_sizes_that_the_prediction_turns_out_to_have(loss):
    model = kit.parse("""g (float[N, 3] x) => (float[M, 3] y) <float[3] w = {1, 2, 3}> {
        p = Mul(x, w)  y = Concat<axis = 0>(p, x) }""")
    checks = acdc.rewrite(model, grad="y", loss=loss, verify=True).report.checks
    assert [check.status for check in checks] == ["passed"] * 3


def test_a_spike_between_the_samples_is_no_failure():
    def function(x):  # steep at 0, and even beyond that, as a logarithm of a small magnitude is
        return float(np.log(np.abs(x[0] + 1e-7)) + 140 * x[0])

    slope = np.array([1e7 + 140])
    assert judge(function, np.zeros(1), slope, 1e-12).status == "not checked"
    assert judge(lambda x: float(140 * x[0]), np.zeros(1), slope, 1e-12).status == "failed"


DECODER = """g (float[B, S] x, int64[B, total] attention_mask, float[B, 1, P, 1] past_key)
    => (float[B] y, float[B, 1, total, 1] present_key)
    <int64[2] around = {1, 3}, int64[3] rest = {1, 2, 3}> {
    new = Unsqueeze(x, around)  present_key = Concat<axis = 2>(past_key, new)
    mask = Cast<to = 1>(attention_mask)  wide = Unsqueeze(mask, around)
    seen = Mul(present_key, wide)  y = ReduceSum<keepdims = 0>(seen, rest) }"""


def test_a_decoders_mask_grows_with_its_cache():
    result = acdc.rewrite(kit.parse(DECODER), state="past_key=present_key", verify=True)
    assert {check.status for check in result.report.checks} == {"passed"}
