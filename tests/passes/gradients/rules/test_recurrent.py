"""RNN, GRU and LSTM against their equations, stepped through in PyTorch."""

import json
import random

import kit
import numpy as np
import pytest
import torch
from autograd import agree
from torch.nn import functional

import acdc
from acdc.ir.shapes import Shapes

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
WIDTH = 3

# Each with the defaults of the alpha and beta that it takes.
ACTIVATIONS = {
    "Affine": (lambda x, a, b: a * x + b, [0, 0]),
    "Elu": (functional.elu, [1]),
    "HardSigmoid": (lambda x, a, b: (a * x + b).clamp(0, 1), [0.2, 0.5]),
    "LeakyRelu": (functional.leaky_relu, [0.01]),
    "Relu": (torch.relu, []),
    "ScaledTanh": (lambda x, a, b: a * torch.tanh(b * x), [0, 0]),
    "Sigmoid": (torch.sigmoid, []),
    "Softplus": (functional.softplus, []),
    "Softsign": (functional.softsign, []),
    "Tanh": (torch.tanh, []),
    "ThresholdedRelu": (lambda x, a: functional.threshold(x, a, 0), [0]),
}


class Recurrence:
    """One op with its attributes, as ONNX text and as a function of tensors."""

    def __init__(self, op_type, lengths=None, **attributes):
        self.op_type, self.lengths, self.attributes = op_type, lengths, attributes
        self.reversals = {"reverse": [True], "bidirectional": [False, True]}.get(
            attributes.get("direction"), [False]
        )

    def arrays(self, steps, batch, optional="bhcp"):
        count, rows = len(self.reversals), GATES[self.op_type] * WIDTH
        shapes = {
            "x": (steps, batch, 2),
            "w": (count, rows, 2),
            "r": (count, rows, WIDTH),
            "b": (count, 2 * rows),
            "h": (count, batch, WIDTH),
        }
        if self.op_type == "LSTM":
            shapes |= {"c": (count, batch, WIDTH), "p": (count, 3 * WIDTH)}
        draws = np.random.default_rng(0)
        names = [name for name in shapes if name in f"xwr{optional}"]
        return {n: draws.standard_normal(shapes[n], np.float32) * 0.6 for n in names}

    def text(self, arrays, used):
        """Makes `y` of the `used` outputs, and leaves the others out."""
        given = {*arrays, *([] if self.lengths is None else "l")}
        inputs = ", ".join(name if name in given else '""' for name in "xwrblhcp")
        while inputs.endswith(', ""'):
            inputs = inputs[:-4]
        outputs = ", ".join(f"o{i}" if i in used else '""' for i in range(max(used) + 1))
        settings = {"hidden_size": WIDTH, **self.attributes}
        attributes = ", ".join(f"{name} = {json.dumps(value)}" for name, value in settings.items())
        flat = " ".join(f"f{i} = Flatten<axis = 0>(o{i})" for i in used)
        joined = f"y = Concat<axis = 1>({', '.join(f'f{i}' for i in used)})"
        return f"{outputs} = {self.op_type}<{attributes}>({inputs}) {flat} {joined}"

    def stored(self):
        listed = ", ".join(map(str, self.lengths or ()))
        return "" if self.lengths is None else f"int32[{len(self.lengths)}] l = {{{listed}}}"

    def model(self, arrays, used=(0, 1), element="float"):
        inputs = ", ".join(
            f"{element}[{', '.join('?' * x.ndim)}] {name}" for name, x in arrays.items()
        )
        return kit.parse(f"g ({inputs}) => (y) <{self.stored()}> {{ {self.text(arrays, used)} }}")

    def check(self, arrays, used, open_sizes=True, opset=18):
        def reference(**tensors):
            results = self.outputs(**tensors)
            unused = sum(tensor.sum() for tensor in tensors.values()) * 0
            return torch.cat([results[i].flatten() for i in used])[None] + unused

        agree(self.text(arrays, used), reference, open_sizes, self.stored(), opset, **arrays)

    def outputs(self, x, **per_direction):
        functions, directions = self.functions(), []
        for index, reverse in enumerate(self.reversals):
            own = {name: tensor[index] for name, tensor in per_direction.items()}
            own["functions"] = [next(functions) for _ in USUAL[self.op_type]]
            entries = [self.entry(x, at, reverse, **own) for at in range(x.shape[1])]
            directions.append([torch.stack(parts, -2) for parts in zip(*entries, strict=True)])
        return [torch.stack(parts, -3) for parts in zip(*directions, strict=True)]

    def functions(self):
        supplies = [iter(self.attributes.get(f"activation_{s}", ())) for s in ("alpha", "beta")]
        for name in self.attributes.get("activations", USUAL[self.op_type] * 2):
            function, defaults = ACTIVATIONS[name]
            settings = list(map(next, supplies, defaults))
            yield lambda x, function=function, settings=settings: function(x, *settings)

    def entry(self, x, at, reverse, h=None, c=None, **weights):
        length, zero = len(x) if self.lengths is None else self.lengths[at], torch.zeros(WIDTH)
        h, c = (zero if state is None or not length else state[at] for state in (h, c))
        states = [zero] * len(x)
        for t in range(length)[:: -1 if reverse else 1]:
            h, c = self.step(x[t, at], h, c, **weights)
            states[t] = h
        return torch.stack(states), h, c

    def step(self, x, h, c, functions, w, r, b=None, p=None):
        limit = self.attributes.get("clip", np.inf)
        f, g, last = ([*functions] * 3)[:3]
        wb, rb = (torch.zeros(2 * len(w)) if b is None else b).chunk(2)
        fed, recalled = (w @ x + wb).view(-1, WIDTH), (r @ h + rb).view(-1, WIDTH)
        z = fed + recalled

        def gate(function, argument):
            return function(argument.clamp(-limit, limit))

        if self.op_type == "RNN":
            return gate(f, z[0]), c
        if self.op_type == "GRU":
            update, reset = gate(f, z[:2])
            if self.attributes.get("linear_before_reset"):
                kept = reset * recalled[2]
            else:
                kept = (r @ (reset * h) + rb)[-WIDTH:]
            return (1 - update) * gate(g, fed[2] + kept) + update * h, c
        pi, po, pf = torch.zeros(3, WIDTH) if p is None else p.chunk(3)
        admit = gate(f, z[0] + pi * c)
        forget = 1 - admit if self.attributes.get("input_forget") else gate(f, z[2] + pf * c)
        c = forget * c + admit * gate(g, z[3])
        return gate(f, z[1] + po * c) * last(c), c


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("op_type", GATES)
def test_random_attributes_inputs_and_outputs(op_type, seed):
    pick = random.Random(f"{op_type}{seed}")
    steps, batch = pick.randint(1, 5), pick.randint(1, 3)
    attributes = {"direction": pick.choice(["forward", "reverse", "bidirectional"])}
    if switch := {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(op_type):
        attributes[switch] = pick.randint(0, 1)
    if pick.random() < 0.3:
        attributes["clip"] = 0.7
    if pick.random() < 0.5:
        count = len(USUAL[op_type]) * (1 + (attributes["direction"] == "bidirectional"))
        attributes["activations"] = pick.choices(list(ACTIVATIONS), k=count)
        for name in ("activation_alpha", "activation_beta"):
            attributes[name] = [pick.uniform(0.1, 0.9) for _ in range(count)]
    lengths = pick.choice([None, [pick.randint(0, steps) for _ in range(batch)]])
    recurrence = Recurrence(op_type, lengths, **attributes)
    arrays = recurrence.arrays(steps, batch, pick.sample("bhcp", pick.randint(0, 4)))
    available = range(2 + (op_type == "LSTM"))
    used = sorted(pick.sample(available, pick.randint(1, len(available))))
    recurrence.check(arrays, used, seed % 2, pick.choice([9, 14, 22]))


@pytest.mark.parametrize("name", ["Elu", "HardSigmoid", "LeakyRelu", "ThresholdedRelu"])
@pytest.mark.parametrize("op_type", GATES)
def test_activations_take_their_default_settings(op_type, name):
    recurrence = Recurrence(op_type, activations=[name, *USUAL[op_type][1:]])
    recurrence.check(recurrence.arrays(4, 3), [0])


def gradients(model, arrays):
    return kit.run(acdc.rewrite(model, grad="y", wrt=list(arrays), seed="ones"), **arrays)


@pytest.mark.parametrize("op_type", GATES)
def test_padding_may_hold_nan(op_type):
    recurrence = Recurrence(op_type, [3, 1], direction="bidirectional")
    arrays = recurrence.arrays(3, 2)
    expected = gradients(recurrence.model(arrays), arrays)
    arrays["x"][1:, 1] = np.nan
    for name, found in gradients(recurrence.model(arrays), arrays).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("op_type", ["RNN", "LSTM"])  # onnxruntime's GRU needs a step
def test_no_steps_give_zeros(op_type):
    recurrence = Recurrence(op_type, direction="bidirectional")
    arrays = recurrence.arrays(0, 2)
    found = gradients(recurrence.model(arrays), arrays)
    for name, x in arrays.items():
        np.testing.assert_array_equal(found[f"{name}_grad"], np.zeros_like(x), strict=True)


@pytest.mark.parametrize("op_type", GATES)
def test_float16(op_type):
    recurrence = Recurrence(op_type, [4, 2], direction="bidirectional")
    arrays = recurrence.arrays(4, 2)
    halves = {name: x.astype(np.float16) for name, x in arrays.items()}
    expected = gradients(recurrence.model(arrays), arrays)
    for name, found in gradients(recurrence.model(arrays, element="float16"), halves).items():
        assert found.dtype == np.float16
        np.testing.assert_allclose(found, expected[name], rtol=2e-2, atol=2e-2)


def test_the_fused_op_stays_and_each_step_back_takes_one_product():
    recurrence = Recurrence("LSTM")
    arrays = recurrence.arrays(3, 2)
    graph = acdc.rewrite(recurrence.model(arrays), grad="y", wrt=list(arrays)).to_proto().graph
    bodies = [node.attribute[0].g for node in graph.node if node.op_type == "Loop"]
    inside = [node.op_type for body in bodies for node in body.node]
    assert [node.op_type for node in graph.node].count("LSTM") == 1
    assert inside.count("MatMul") + inside.count("Gemm") == 1


def test_the_batch_first_layout_is_refused():
    recurrence = Recurrence("GRU", layout=1)
    arrays = recurrence.arrays(2, 2)
    with pytest.raises(acdc.Error, match="layout=1"):
        gradients(recurrence.model(arrays), arrays)


def test_the_outputs_keep_the_sizes_of_the_input():
    model = kit.loaded("""
        g (float[steps, batch, 2] x, float[2, 12, 2] w, float[2, 12, 3] r) => (y, h, c) {
            y, h, c = LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r)
        }""")
    shapes = Shapes(model)
    steps, batch, _ = shapes[model.graph.inputs[0]].shape
    found = [shapes[value].shape for value in model.graph.outputs]
    assert found == [(steps, 2, batch, 3), (2, batch, 3), (2, batch, 3)]
