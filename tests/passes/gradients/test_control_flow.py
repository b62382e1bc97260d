"""First and second derivatives through If, Loop, Scan, sequences and functions, against PyTorch."""

import random

import kit
import numpy as np
import pytest
import torch
from derivatives import draw, match

import acdc

SIZES = pytest.mark.parametrize("sizes", ["fixed", "open", "unranked"])


@SIZES
@pytest.mark.parametrize("c", [True, False])
def test_if_reaches_the_values_that_its_branches_capture(c, sizes):
    body = """y = If(c) <
        then_branch = t () => (p) { e = Exp(x)  p = Mul(e, w) },
        else_branch = f () => (q) <float[1] k = {3}> {
            s = Sin(x)  m = Mul(s, s)  q = Mul(m, k) }>"""

    def reference(c, x, w):
        return x.exp() * w if c else 3 * x.sin() ** 2

    match(body, reference, sizes=sizes, c=c, x=draw(2, 3), w=draw(3))


def test_an_untaken_branch_cannot_make_a_nan():
    body = """y = If(c) <then_branch = t () => (p) { p = Log(x) },
                         else_branch = f () => (q) { q = Mul(x, x) }>"""
    match(body, lambda c, x: x * x, c=False, x=np.zeros(2))


@pytest.mark.parametrize("sizes", ["fixed", "open"])
@pytest.mark.parametrize("n", [0, 1, 4])
def test_loop_with_a_fed_trip_count(n, sizes):
    body = """y = Loop(n, "", x) <body = b (int64 i, bool go, h) => (bool on, next) {
        on = Identity(go)  a = MatMul(h, w)  next = Tanh(a) }>"""

    def reference(n, x, w):
        for _ in range(n):
            x = (x @ w).tanh()
        return x + 0 * w.sum() ** 2

    match(body, reference, sizes=sizes, n=n, x=draw(2, 3), w=draw(3, 3))


def test_loop_that_ends_on_its_own_result():
    body = """y = Loop("", yes, x) <body = b (int64 i, bool go, h) => (bool on, next) {
        next = Mul(h, w)  s = ReduceSum<keepdims = 0>(next)  on = Less(s, limit) }>"""

    def reference(x, w):
        while (x := x * w).sum() < 50:
            pass
        return x

    stored = "bool yes = {1}, float limit = {50}"
    match(body, reference, stored=stored, x=[1.0, 2.0], w=[1.5, 2.0])


@SIZES
def test_loop_whose_carried_value_grows(sizes):
    body = """y = Loop(n, "", x) <body = b (int64 i, bool go, h) => (bool on, next) {
        on = Identity(go)  s = Sin(h)  p = Mul(s, w)  next = Concat<axis = 0>(h, p) }>"""

    def reference(n, x, w):
        for _ in range(n):
            x = torch.cat([x, x.sin() * w])
        return x

    match(body, reference, sizes=sizes, n=3, x=draw(1, 2), w=draw(2))


@pytest.mark.parametrize("n", [2, 4])
def test_loop_that_takes_rows_and_stacks_results(n):
    body = """last, y = Loop(n, "", h0) <body = b (int64 i, bool go, h) => (bool on, next, out) {
        on = Identity(go)  row = Gather(x, i)  p = Mul(h, row)  next = Sin(p)
        out = Mul(next, h) }>"""

    def reference(n, x, h0):
        states = [h0]
        for row in x[:n]:
            states.append((states[-1] * row).sin())
        return torch.stack(states[1:]) * torch.stack(states[:-1])

    match(body, reference, n=n, x=draw(4, 3), h0=draw(3))


@pytest.mark.parametrize(("axis", "backwards"), [(0, 0), (1, 1), (-1, 0)])
def test_scan_along_any_axis_in_either_direction(axis, backwards):
    body = f"""last, all = Scan(h0, x) <num_scan_inputs = 1, scan_input_axes = [{axis}],
            scan_input_directions = [{backwards}], scan_output_axes = [{axis}],
            scan_output_directions = [{1 - backwards}], body = b (h, row) => (next, out) {{
        p = Mul(h, w)  s = Add(p, row)  next = Tanh(s)  out = Mul(next, row) }}>
        y = Mul(all, last)"""

    def reference(x, w, h0):
        outs = []
        for row in x.unbind(axis)[:: -1 if backwards else 1]:
            h0 = (h0 * w + row).tanh()
            outs.append(h0 * row)
        return torch.stack(outs[:: 1 if backwards else -1], axis) * h0

    match(body, reference, x=draw(3, 3), w=draw(3), h0=draw(3, seed=1))


@pytest.mark.parametrize("sizes", ["fixed", "open"])
def test_loop_that_builds_a_sequence(sizes):
    body = """none = SequenceEmpty()  start = SequenceInsert(none, x)
        all = Loop(n, "", start) <body = b (int64 i, bool go, seq(float[]) s)
            => (bool on, seq(float[]) more) {
            on = Identity(go)  item = SequenceAt(s, i)  p = Mul(item, w)  q = Sin(p)
            more = SequenceInsert(s, q) }>
        y = ConcatFromSequence<axis = 0>(all)"""

    def reference(n, x, w):
        items = [x]
        for _ in range(n):
            items.append((items[-1] * w).sin())
        return torch.cat(items)

    match(body, reference, sizes=sizes, n=3, x=draw(2, 3), w=draw(3))


@pytest.mark.parametrize("sizes", ["fixed", "open"])
@pytest.mark.parametrize("axis", [0, 1])
def test_unbind_as_pytorch_exports_it(axis, sizes):
    body = f"""one = Constant<value_int = 1>()
        rows = SplitToSequence<axis = {axis}, keepdims = 0>(x, one)
        row = SequenceAt(rows, one)  y = Mul(row, w)"""
    match(body, lambda x, w: x.unbind(axis)[1] * w, sizes=sizes, x=draw(3, 3), w=draw(3, 3))


class Program:
    """A random nest of branches and loops on 3-vectors, as ONNX text and as a Python function."""

    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def block(self, visible, depth):
        lines, steps, visible = [], [], list(visible)
        for _ in range(self.random.randint(1, 3)):
            made = self.name()
            kinds = [self.arithmetic, *[self.branch, self.loop] * (depth > 0)]
            line, step = self.random.choice(kinds)(made, visible, depth - 1)
            lines.append(line)
            steps.append((made, step))
            visible += [made, made]

        def run(scope):
            scope = dict(scope)
            for name, step in steps:
                scope[name] = step(scope)
            return scope[made]

        return "\n".join(lines), made, run

    def arithmetic(self, made, visible, depth):
        a, b, inner = *self.random.choices(visible, k=2), self.name()
        op, function = self.random.choice([("Mul", torch.mul), ("Sub", torch.sub)])
        line = f"{inner} = {op}({a}, {b})  {made} = Sin({inner})"
        return line, lambda scope: function(scope[a], scope[b]).sin()

    def branch(self, made, visible, depth):
        tested, total, condition = self.random.choice(visible), self.name(), self.name()
        (yes, p, then), (no, q, otherwise) = (self.block(visible, depth) for _ in range(2))
        line = f"""{total} = ReduceSum<keepdims = 0>({tested})  {condition} = Less({total}, bar)
            {made} = If({condition}) <then_branch = t () => ({p}) {{ {yes} }},
                                      else_branch = e () => ({q}) {{ {no} }}>"""
        return line, lambda scope: (then if scope[tested].sum() < 0.3 else otherwise)(scope)

    def loop(self, made, visible, depth):
        start, trips = self.random.choice(visible), self.random.choice([0, 2, 2, 3])
        i, go, on, carried = (self.name() for _ in range(4))
        text, end, step = self.block([*visible, carried, carried, carried], depth)
        line = f"""{made} = Loop(n{trips}, "", {start}) <body = b (int64 {i}, bool {go}, {carried})
            => (bool {on}, {end}) {{ {on} = Identity({go})  {text} }}>"""

        def run(scope):
            state = scope[start]
            for _ in range(trips):
                state = step(scope | {carried: state})
            return state

        return line, run


@pytest.mark.parametrize("seed", range(24))
def test_random_nests_of_branches_and_loops(seed):
    text, last, run = Program(seed).block(["x", "w"], depth=2)
    match(
        f"{text}  y = Mul({last}, x)",
        lambda x, w, **trips: run({"x": x, "w": w}) * x + 0 * w * w * x,
        order=2 if seed % 3 == 0 else 1,
        sizes="fixed" if seed % 2 else "open",
        stored="float bar = {0.3}, int64 n0 = {0}, int64 n3 = {3}",
        n2=2,
        x=draw(3),
        w=draw(3, seed=1),
    )


def test_backward_loop_sees_the_masks_that_the_forward_one_drew():
    model = kit.parse("""g (float[200] x) => (float[200] y)
        <int64 n = {3}, float ratio = {0.3}, bool yes = {1}> {
        y = Loop(n, "", x) <body = b (int64 i, bool go, h) => (bool on, next) {
            on = Identity(go)  next = Dropout(h, ratio, yes) }> }""")
    result = acdc.rewrite(model, grad="y", wrt="x", seed="ones")
    outputs = kit.run(result, x=np.ones(200, np.float32))
    assert 0 < np.count_nonzero(outputs["y"]) < 130
    np.testing.assert_allclose(outputs["x_grad"], outputs["y"], rtol=1e-5)
    assert kit.op_types(result).count("Dropout") == 1


def test_gradient_through_a_variable_that_a_loop_writes():
    model = kit.parse("""g (float x) => (float y) <int64 n = {3}, float v = {2}> {
        last = Loop(n, "", x) <body = b (int64 i, bool go, h) => (bool on, next) {
            on = Identity(go)  p = Mul(v, x)  = acdc.Assign(v, p)  next = Identity(h) }>
        y = acdc.Read(v) }""")
    session = acdc.Session(acdc.rewrite(model, grad="y", wrt="x", verify=True))
    assert session.run({"x": 3.0}) == {"y": 2 * 3**3, "x_grad": 2 * 3 * 3**2}


def with_custom_gradient(gradient_name="RoundGradient"):
    model = kit.parse(
        "g (float[2] x) => (float[2] y) { r = local.Rounded<gain = 3.0>(x)  y = Mul(r, r) }"
        + kit.function("Rounded <gain> (a) => (b) { b = Round(a) }")
        + kit.function("""RoundGradient <gain> (a, g) => (d) {
            k = Constant<value_float: float = @gain>()  d = Mul(g, k) }""")
    )
    model.functions[0].metadata_props.add(key="acdc.gradient", value=gradient_name)
    return model


def test_a_function_may_name_its_own_gradient_function():
    result = acdc.rewrite(with_custom_gradient(), grad="y", wrt="x", seed="ones")
    outputs = kit.run(result, x=kit.floats(1.2, -2.4))
    assert outputs["y"].tolist() == [1, 4]
    assert outputs["x_grad"].tolist() == [6, -12]


def test_a_missing_gradient_function_is_named():
    with pytest.raises(acdc.Error, match="Did you mean 'RoundGradient'"):
        acdc.rewrite(with_custom_gradient("RoundGrad"), grad="y", wrt="x")
