"""Random PyTorch modules, which grow step by step and print as the Python that they run."""

import re
from functools import partial

import torch
from torch_steps import LAYER_STEPS, LINEAR_STEPS, STEPS

SHAPES = [
    ("batch", 6),
    ("batch", "length", 4),
    ("batch", 4, "length"),
    ("batch", 4, "length", "width"),
    ("batch", 2, "length", 4),
]
REFUSALS = (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError)
INNERMOST_CHOICE = re.compile(r"\{([^{}]*)\}")


def assigned(x, columns, y):
    x = x.clone()
    x[..., columns] = 2 * y[..., columns]
    return x


def _with_dense_gradient(layer, inputs, y):
    """PyTorch's own backward pass is wrong for a batch of 1 and a gradient with channels last."""
    if y.requires_grad and not torch.onnx.is_in_onnx_export():
        y.register_hook(
            lambda g: g if g is None else g.clone(memory_format=torch.contiguous_format)
        )


class Layers:
    """Stands in for `torch.nn`. Within one step, equal calls give the same layer."""

    def __init__(self, network, step):
        self._network, self._step = network, step

    def __getattr__(self, kind):
        return partial(self._member, kind, getattr(torch.nn, kind))

    def parameter(self, *shape):
        return self._member("parameter", lambda *_: torch.nn.Parameter(torch.randn(shape)), *shape)

    def _member(self, kind, make, *args, **keywords):
        name = "_".join([self._step, kind, *re.findall(r"\w+", str(args))])
        if not hasattr(self._network, name):
            setattr(self._network, name, layer := make(*args, **keywords))
            if kind.startswith(("BatchNorm", "InstanceNorm")):
                layer.register_forward_hook(_with_dense_gradient)
        return getattr(self._network, name)


class Network(torch.nn.Module):
    """Runs at each of `sizes`, with no value above `limit` elements. Unused values are outputs."""

    def __init__(self, random, sizes, limit):
        super().__init__()
        shape = random.choice(SHAPES)
        other = random.choice([shape, (1, *shape[1:]), ("batch", *random.choice(SHAPES)[1:])])
        self.shapes = {"x": shape, "z": other, "tokens": ("batch", "length")}
        self.steps = {}
        runs = [self._draw(one) for one in sizes]
        examples = [dict(run) for run in runs]
        tables = [LAYER_STEPS, LINEAR_STEPS, *[STEPS] * random.randint(2, 10)]
        random.shuffle(tables)
        for table in tables:
            while not self._grow(random, random.choice(table), runs, limit):
                if random.random() < 0.02:  # perhaps nothing in this table fits
                    table = STEPS
        while not list(self.parameters()):
            self._grow(random, "{x} * parameter(1)", runs, limit)
        self.shapes = {name: shape for name, shape in self.shapes.items() if self._uses(name)}
        self.outputs = [name for name in self.steps if not self._uses(name)]
        self.examples = [{name: one[name] for name in self.shapes} for one in examples]
        for name, buffer in self.named_buffers():
            if "running" in name:
                buffer.uniform_(0.5, 1.5)
        self.eval()

    def forward(self, *inputs):
        values = dict(zip(self.shapes, inputs, strict=True))
        for name, step in self.steps.items():
            values[name] = self._evaluate(name, step, values)
        return tuple(values[name] for name in self.outputs)

    def __str__(self):
        lines = [f"{name}: {shape}" for name, shape in self.shapes.items()]
        lines += [f"{name} = {step}" for name, step in self.steps.items()]
        return "\n".join([*lines, f"return {', '.join(self.outputs)}"])

    def _draw(self, sizes):
        x, z, tokens = ([sizes.get(n, n) for n in shape] for shape in self.shapes.values())
        return {"x": torch.randn(x), "z": torch.randn(z), "tokens": torch.randint(7, tokens)}

    def _uses(self, name):
        return any(re.search(rf"\b{name}\b", step) for step in self.steps.values())

    def _evaluate(self, name, step, values):
        layers = Layers(self, name)
        scope = {"torch": torch, "F": torch.nn.functional, "nn": layers, "assigned": assigned}
        return eval(step, scope | {"parameter": layers.parameter} | values)

    def _grow(self, random, template, runs, limit):
        """Try a few forms of a step, and keep the first that suits every run."""
        name = f"v{len(self.steps)}"
        for _ in range(6):
            step = _fill(random, template, runs[0])
            try:
                with torch.no_grad():
                    results = [self._evaluate(name, step, run) for run in runs]
                if all(0 < y.numel() <= limit and y.abs().max() < 100 for y in results):
                    self.steps[name] = step
                    for run, y in zip(runs, results, strict=True):
                        run[name] = y
                    return True
            except REFUSALS:
                pass
            for member in [*self._modules, *self._parameters]:
                if member.startswith(f"{name}_"):
                    delattr(self, member)
        return False


def _fill(random, template, values):
    floats = [name for name, value in values.items() if value.is_floating_point()]
    # Mostly the latest value, so that programs are deep.
    x = floats[-1] if len(floats) > 2 and random.random() < 0.7 else random.choice(floats)
    shape = values[x].shape or (1,)
    alike = [name for name in floats if name != x and values[name].ndim == len(shape)]
    i, j = random.sample(range(len(shape)), 2) if len(shape) > 1 else (0, 0)
    holes = {
        "x": x,
        "y": random.choice(alike if alike and random.random() < 0.8 else floats),
        "i": random.choice([i, i - len(shape)]),
        "j": j,
        "c": shape[:2][-1],
        "w": shape[-1],
        "d": max(len(shape) - 2, 0),
        "n": random.choice([1, 2, 3, 4, 4, 6]),
    }

    def choose(match):
        choice = random.choice(match[1].split("|"))
        return str(holes.get(choice, choice))

    while "{" in template:
        template = INNERMOST_CHOICE.sub(choose, template)
    return template
