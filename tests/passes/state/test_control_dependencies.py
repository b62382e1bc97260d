"""The rules of ordering, each on a few lines of ONNX text. test_random_programs.py runs them."""

from concurrent.futures import ThreadPoolExecutor

import effect_ops
import kit
import numpy as np
import pytest

import acdc
from acdc.ir import walk
from acdc.ir.edges import Edges
from acdc.ir.effects import resources
from acdc.ir.effects.declarations import Declaration
from acdc.passes.config.options import Options
from acdc.passes.context import Context
from acdc.passes.prepare.normalize import normalize
from acdc.passes.state.control_dependencies import control_dependencies

EFFECTS = {
    "my::Put": Declaration(writes=("attribute:r",)),
    "my::Get": Declaration(reads=("attribute:r",)),
    "my::PutAt": Declaration(writes=("input:0",)),
    "my::Move": Declaration(reads=("input:0",), writes=("input:1", "input:1")),
    "my::Log": Declaration(),
    "my::Recv": Declaration(ordered=False),
    "my::Scoped": Declaration(collective="attribute:group"),
    "my::Pure": Declaration(pure=True),
}


def ordered(body, functions="", **options):
    text = f"g (float[2] x, int64 h, int64 k, bool c) => (float[2] y) {{ {body} }}{functions}"
    model, context = kit.loaded(text), Context(Options(effects=EFFECTS, **options))
    normalize(model, context)
    control_dependencies(model, context)
    return model, context


def edges(body, functions="", **options):
    graphs = walk.graphs(ordered(body, functions, **options)[0].graph)
    return [f"{a.name} -> {b.name}" for graph in graphs for a, b in Edges(graph).pairs()]


def rewritten(body, inputs="float[2] x", **options):
    model = kit.parse(f"g ({inputs}) => (float[2] y) {{ {body} }}")
    return acdc.rewrite(model, config=effect_ops.CONFIG, **options)


def test_an_unused_effect_runs_once_and_duplicates_stay_two():
    result = rewritten(
        "a = ai.onnx.contrib.Log(x) b = ai.onnx.contrib.Log(x) s = Shape(b) y = Mul(x, x)",
        grad="y",
        wrt="x",
        seed="ones",
    )
    effect_ops.world.reset()
    kit.run(result, x=kit.floats(1, 2))
    assert effect_ops.world.log == [[1, 2], [1, 2]]


def test_write_waits_for_read_but_not_for_another_variable():
    assert edges("""
        [read]  y = acdc.Read(x)
        [other] = acdc.Assign(h, k)
        [write] = acdc.Assign(x, x)""") == ["read -> write"]


def test_reads_follow_the_last_write_and_not_each_other():
    assert edges("""
        [w1] = my.Put<r = "a">(x)
        [r1] a = my.Get<r = "a">()
        [r2] b = my.Get<r = "a">()
        [w2] = my.Put<r = "a">(x)
        [w3] = my.Put<r = "a">(x)
        [other] = my.Put<r = "b">(x)
        y = Add(a, b)""") == ["w1 -> r1", "w1 -> r2", "r1 -> w2", "r2 -> w2", "w2 -> w3"]


def test_an_unused_read_is_not_forced_to_run():
    body = '[w1] = my.Put<r = "a">(x) [r] a = my.Get<r = "a">() b = Neg(a) y = Abs(x)'
    assert edges(f'{body} [w2] = my.Put<r = "a">(x)') == ["w1 -> w2"]
    assert [node.op_type for node in ordered(body)[0].graph] == ["Put", "Abs"]


def test_an_undeclared_op_keeps_its_place_among_all_effects_and_is_reported():
    body = """
        [a] = my.Put<r = "a">(x)
        [b] = my.Put<r = "b">(x)
        [odd] u = my.Odd(x)
        [c] y = my.Get<r = "c">()"""
    assert edges(body) == ["a -> odd", "b -> odd", "odd -> c"]
    assert ordered(body)[1].report.undeclared_ops == ["my::Odd"]


def test_effects_without_a_resource_share_one_chain():
    body = '[log] = my.Log(x) [put] = my.Put<r = "a">(x) [check] = acdc.Assert(c) y = Abs(x)'
    assert edges(body) == ["log -> check"]


def test_contrib_ops_are_pure_except_the_collectives():
    assert edges("""
        [first] a = com.microsoft.AllReduce(x)
        [gelu] y = com.microsoft.FastGelu(x)
        [second] b = com.microsoft.AllGather(x)""") == ["first -> second"]


def test_a6_acdcs_own_collectives_keep_their_sequence():
    assert edges("""
        [first] a = acdc.AllReduce(x)
        [second] y = acdc.AllReduce(x)""") == ["first -> second"]


def test_receives_and_random_ops_stay_off_the_chain_but_sends_do_not():
    assert edges("""
        [log] = my.Log(x)
        [recv] a = com.microsoft.Recv(c)
        [mine] b = my.Recv()
        [noise] y = RandomUniformLike(x)
        [send] s = com.microsoft.Send(c)""") == ["log -> send"]


def test_a_listed_op_keeps_the_edges_of_its_resource():
    body = '[l1] = my.Log(x) [l2] = my.Log(x) [a] = my.Put<r = "a">(x) [b] y = my.Put<r = "a">(x)'
    assert edges(body, unordered=("Log", "Put")) == ["a -> b"]


def test_a_listed_op_still_runs():
    result = rewritten(
        "a = ai.onnx.contrib.Mystery(x) s = Shape(a) y = Neg(x)", unordered="Mystery"
    )
    effect_ops.world.reset()
    kit.run(result, x=kit.floats(1, 2))
    assert len(effect_ops.world.log) == 1
    assert not result.report.undeclared_ops


def test_collectives_chain_within_their_scope_also_across_calls():
    inner = '<domain: "local", opset_import: ["my": 1]> f (p) => (q) '
    inner += "{ [inner] q = my.Scoped<group = 1>(p) }"
    assert edges(
        """
        [first] a = my.Scoped<group = 1>(x)
        [other] b = my.Scoped<group = 2>(x)
        y = local.f(x)""",
        inner,
    ) == ["first -> inner"]


def test_identity_of_a_handle_is_that_handle_and_a_node_gets_no_edge_to_itself():
    assert edges("""
        [a] = my.PutAt(h, x)
        h1 = Identity(h)  h2 = Identity(h1)
        [b] = my.Move(h, h2)
        [other] = my.PutAt(k, x)
        [c] y = my.Move(h2, k)""") == ["a -> b", "b -> c", "other -> c"]


def test_a_handle_that_cannot_be_traced_may_be_any():
    body = "[a] = my.PutAt(h, x) either = Where(c, h, k) [b] y = my.PutAt(either, x)"
    assert edges(body) == ["a -> b"]


def test_registered_resolvers_run_to_a_fixed_point(monkeypatch):
    monkeypatch.setattr(resources, "_RESOLVERS", [])

    @acdc.register_resolver
    def through_pure(value):
        node = value.producer()
        return node.inputs[0] if node is not None and node.op_type == "Pure" else None

    assert edges("""
        [a] = my.PutAt(h, x)
        [other] = my.PutAt(k, x)
        h1 = my.Pure(h)  h2 = Identity(h1)  h3 = my.Pure(h2)
        [b] y = my.PutAt(h3, x)""") == ["a -> b"]


def test_a_branch_carries_the_effects_of_its_bodies():
    assert edges("""
        [before] = my.Put<r = "a">(x)
        [branch] z = If(c) <
            then_branch = t () => (p) { [w1] = my.Put<r = "a">(x) [w2] p = my.Put<r = "a">(x) },
            else_branch = e () => (q) { q = Neg(x) }>
        [other] = my.Put<r = "b">(x)
        [after] y = my.Get<r = "a">()""") == ["before -> branch", "branch -> after", "w1 -> w2"]


def test_all_that_must_run_is_gathered_in_one_last_output():
    result = rewritten(
        '= ai.onnx.contrib.Store<resource = "a">(x) b = ai.onnx.contrib.Log(x) y = Neg(x)'
    )
    effect_ops.world.reset()
    outputs = kit.run(result, x=kit.floats(1, 2))
    assert list(outputs) == ["y", "acdc.done"]
    assert (outputs["acdc.done"].dtype, outputs["acdc.done"].shape) == (np.int64, (0,))
    assert (effect_ops.world.store, effect_ops.world.log) == ({"a": 4}, [[1, 2]])


def test_an_effect_that_an_output_needs_changes_nothing():
    result = rewritten("a = ai.onnx.contrib.Log(x) y = Neg(a)")
    assert kit.op_types(result) == ["Log", "Neg"]
    assert not result.to_proto().metadata_props


def test_no_edge_where_the_later_op_takes_the_earlier_ones_output():
    assert edges('[a] p = my.Put<r = "a">(x) [b] y = my.Put<r = "a">(p)') == []


def test_a_path_through_shape_proves_no_order():
    body = '[a] p = my.Put<r = "a">(x) s = Shape(p) z = ConstantOfShape(s)'
    assert edges(f'{body} [b] y = my.Put<r = "a">(z)') == ["a -> b"]


def test_edges_grow_linearly_with_resources_and_undeclared_ops():
    lines = [f'= my.Put<r = "r{i}">(x) [odd{i}] u{i} = my.Odd(x) [w{i}]' for i in range(300)]
    assert len(edges(" ".join(lines) + " y = Neg(x)")) == 2 * 300 - 1


def test_rewrites_in_threads_agree():
    body = "".join(f"a{i} = ai.onnx.contrib.Log(x) " for i in range(40)) + "y = Neg(x)"
    with ThreadPoolExecutor(4) as pool:
        protos = list(pool.map(lambda _: rewritten(body).to_proto(), range(8)))
    assert len({proto.SerializeToString() for proto in protos}) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('y = my.Put<res = "a">(x)', "name 'attribute:r', which it does not have"),
        ("y = my.Move(h)", "name 'input:1', which it does not have"),
    ],
)
def test_a_declaration_that_names_what_the_op_lacks_is_an_error(body, message):
    with pytest.raises(acdc.Error, match=message):
        edges(body)
