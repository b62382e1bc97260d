"""Random PyTorch programs, exported and rewritten with random flags, against autograd.

`python tests/support/torch_programs.py FIRST COUNT` tries that range of seeds.
"""

import faulthandler
import io
import logging
import multiprocessing
import os
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from random import Random

import kit
import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch_networks import Network
from torch_oracle import Oracle
from torch_weights import Weights

import acdc
from acdc.ir import names

AGREED, UNUSABLE, REFUSED, FAULT = "agreed", "unusable", "refused", "FAULT"
DERIVATIVES = {"gradient": 10, "jvp": 3, "hvp": 3, "jacobian": 1, "hessian": 1}
# Ops that acdc can replace in most of their forms.
REPAIRS = {
    "simplify": True,
    "assume_finite": True,
    "max_rank": 4,
    "static_shapes": True,
    "types": "float,int32",
}
NEED_SHAPES = ("static_shapes", "types")
REPAIRABLE = """
    Abs Add And ArgMax BatchNormalization Clip ConstantOfShape CumSum Einsum Elu Equal Expand
    Flatten GRU GatherElements GatherND Gelu Gemm GlobalAveragePool Greater GreaterOrEqual HardSwish
    Identity InstanceNormalization LSTM LayerNormalization LeakyRelu Less LessOrEqual LogSoftmax
    MatMul Max Min Mish Neg Not Or PRelu Pad Pow RNN Range Reciprocal ReduceL1 ReduceL2
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum Relu Selu Sigmoid Sign Size Softmax
    SoftmaxCrossEntropyLoss Softplus Split Sqrt Squeeze Sub Sum Tanh Tile Trilu Unsqueeze Where
"""


class Verdict(Exception):
    """Ends a trial early, with its outcome and the reason."""


@contextmanager
def failing_is(outcome, reason):
    try:
        yield
    except Verdict:
        raise
    except Exception as error:
        raise Verdict(outcome, reason, f"{type(error).__name__}: {error!s:.600}") from error


class Trial:
    """One seed's program and flags."""

    def __init__(self, seed):
        self.seed, self.random = seed, Random(seed)
        self.noise = np.random.default_rng(seed)
        torch.manual_seed(seed)
        (derivative,) = self.random.choices(list(DERIVATIVES), DERIVATIVES.values())
        self.flags = {"derivative": derivative}
        self.exporter = self._draw_exporter()
        tiny = derivative in ("jacobian", "hessian")
        self.sizes = self._draw_sizes(tiny)
        with warnings.catch_warnings(action="ignore"):
            self.network = Network(self.random, self.sizes, limit=200 if tiny else 5000)
        self.weights = Weights(self.network)

    def __str__(self):
        return (
            f"seed {self.seed}, exported with {self.exporter} at {self.sizes[0]}\n"
            f"run at {self.sizes[1:]}\nflags {self.flags}\n{self.network}"
        )

    def outcome(self, with_acdc=True):
        """One of the four outcomes, the reason, and the details."""
        try:
            with warnings.catch_warnings(action="ignore"):
                self._run(with_acdc)
        except Verdict as verdict:
            return verdict.args
        return AGREED, "", ""

    def _run(self, with_acdc):
        with failing_is(UNUSABLE, "the export fails"):
            self.model = self._export()
            onnx.checker.check_model(self.model)
        self.places = _sole_copies(self.weights.places(self.model))
        examples = self._examples_that_the_export_gets_right()
        if not with_acdc:
            return
        self._draw_flags(examples[0])
        self.result = self._rewrite()
        with failing_is(FAULT, "the result does not load"):
            kit.check_model(self.result)
            session = kit.session(self.result)
        for inputs in examples[: 1 if "shape" in self.flags else None]:
            self._compare(session, inputs)
        if self._chance(0.5) and not self.flags.get("recompute"):  # which orders its nodes
            self._compare_rows(session, self._fitted(self._feeds(examples[0])))

    def _compare_rows(self, session, feeds):
        """The result, with a new axis of size 1 on each input, is given a dynamic batch."""
        fed = {x.name: feeds[x.name] for x in session.get_inputs()}
        model = ir.from_proto(self.result)
        op = acdc.Builder(model)
        for index, value in enumerate(list(model.graph.inputs)):
            if value.name in fed:
                row = ir.val(f"{value.name}.rows", value.dtype, [1, *fed[value.name].shape])
                op.prepend(model.graph, own := op.Gather(row, 0))
                value.replace_all_uses_with(own.value, replace_graph_outputs=True)
                model.graph.inputs[index] = row
        names.settle(model)
        factors = np.float32([1, 0.5, 0.8])
        rows = [{n: x * k if x.dtype.kind == "f" else x for n, x in fed.items()} for k in factors]
        shapes = {f"{name}.rows": ["N", *x.shape] for name, x in fed.items()}
        with failing_is(UNUSABLE, "the other rows do not run"):
            alone = [
                session.run(None, {n: np.asarray(x, fed[n].dtype) for n, x in row.items()})
                for row in rows
            ]
        with failing_is(FAULT, "the batch fails"):
            try:
                batched = acdc.rewrite(ir.to_proto(model), shape=shapes)
            except acdc.Error as error:
                if "may differ from row to row" in str(error):
                    return
                raise
            stacked = {
                f"{n}.rows": np.stack([row[n] for row in rows]).astype(fed[n].dtype) for n in fed
            }
            found = kit.run(batched, **stacked)
        places = batched.report.batching.outputs
        rounding = 1e-5 * max(np.linalg.norm(np.float64(y)) for y in alone[0])
        for (name, y), *parts in zip(found.items(), *alone, strict=True):
            axis = places.get(name)
            wanted = (
                parts[0]
                if name not in places
                else np.stack(parts)
                if axis is None
                else np.concatenate(parts, axis)
            )
            if y.shape != wanted.shape:
                raise Verdict(FAULT, "a wrong shape in a batch", f"{name} should be {wanted.shape}")
            if np.linalg.norm(np.float64(y) - wanted) > 1e-3 * np.linalg.norm(wanted) + rounding:
                raise Verdict(FAULT, "wrong numbers in a batch", name)

    def _fitted(self, feeds):
        taken = {x.name: x.type.tensor_type.elem_type for x in self.result.graph.input}
        return {
            name: feeds[name].astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
            for name, kind in taken.items()
            if name in feeds
        }

    def _chance(self, probability):
        return self.random.random() < probability

    def _draw_exporter(self):
        if self._chance(0.09):
            return {"dynamo": True}
        return {
            "dynamo": False,
            "opset_version": self.random.choice([11, 13, *range(14, 21), *range(16, 21)]),
            "do_constant_folding": self._chance(0.7),
        }

    def _draw_sizes(self, tiny):
        """Those of the export, and two others."""
        # The dynamo exporter takes a size of 1 to be fixed.
        batch = 2 if self.exporter["dynamo"] else self.random.choice([1, 2])
        batches = [batch, 3, self.random.choice([1, 1, 2])]
        lengths = self.random.sample(range(2, 5) if tiny else range(3, 10), 3)
        widths = self.random.sample(range(2, 5) if tiny else range(3, 9), 3)
        return [
            {"batch": batch, "length": length, "width": width}
            for batch, length, width in zip(batches, lengths, widths, strict=True)
        ]

    def _export(self):
        network, file = self.network, io.BytesIO()
        axes = {
            name: {axis: n for axis, n in enumerate(shape) if isinstance(n, str)}
            for name, shape in network.shapes.items()
        }
        example = tuple(network.examples[0].values())
        settings = {"input_names": list(axes), "output_names": network.outputs} | self.exporter
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            if self.exporter["dynamo"]:
                shapes = (tuple(axes.values()),)
                return torch.onnx.export(
                    network, example, dynamic_shapes=shapes, **settings
                ).model_proto
            torch.onnx.export(network, example, file, dynamic_axes=axes, **settings)
        return onnx.load_from_string(file.getvalue())

    def _examples_that_the_export_gets_right(self):
        """A trace holds on to ranks and some sizes, so an export may be right for only some."""
        with failing_is(UNUSABLE, "the export does not load"):
            session = kit.session(self.model)
        right, stored = [], {x.name for x in session.get_inputs()}
        for example in self.network.examples[1:]:
            inputs = {name: x.numpy() for name, x in example.items()}
            try:
                found = session.run(None, {name: inputs[name] for name in stored})
                for got, y in zip(found, self.network(*example.values()), strict=True):
                    np.testing.assert_allclose(got, y.detach(), 1e-3, 1e-4, strict=True)
            except Exception as error:
                failure = f"{error!s:.600}"
            else:
                right.append(inputs)
        if not right:
            raise Verdict(UNUSABLE, "the export is wrong", failure)
        return right

    def _draw_flags(self, inputs):
        flags, random, kind = self.flags, self.random, self.flags["derivative"]
        declared = [x.name for x in self.model.graph.input]
        floats = [name for name in declared if inputs[name].dtype.kind == "f"]
        flags["grad"] = self.network.outputs[-1 if kind == "jacobian" else 0 :]
        self.sources = [*floats, *self.places]
        flags["wrt"] = [*floats, "*"] if self.places else floats
        if kind == "hessian":
            self.sources = flags["wrt"] = random.sample(self.sources, min(2, len(self.sources)))
        elif self._chance(0.25) and (layers := self._linear_weights(inputs)):
            chosen = random.sample(layers, random.randint(1, len(layers)))
            flags |= {"lora": chosen, "rank": random.randint(1, 3), "wrt": floats}
            self.sources = floats + [f"{name}.lora_{part}" for name in chosen for part in "AB"]
        if not self.sources:
            raise Verdict(UNUSABLE, "the export has no sources", "")
        flags["allow_unused"] = True  # a value may serve only for its shape, or as a mask
        if kind not in ("jvp", "jacobian"):
            flags["seed"] = random.choice(["input", "input", "input", "ones", "argmax"])
        if kind == "gradient":
            flags["recompute"] = self._chance(0.3)
        if self._chance(0.2):
            flags["shape"] = {name: inputs[name].shape for name in declared}
        if self._chance(0.3):
            flags["opset"] = random.randint(13, 25)
        for name, setting in REPAIRS.items():
            if self._chance(0.3 if "shape" in flags or name not in NEED_SHAPES else 0):
                flags[name] = setting
        if self._chance(0.3):
            held = {node.op_type for node in self._rewrite().graph.node}
            held = sorted(held.intersection(REPAIRABLE.split()))
            flags["deny"] = random.sample(held, min(len(held), random.randint(1, 3)))

    def _linear_weights(self, inputs):
        """The initializers that hold the matrix of an nn.Linear on which a target depends."""
        network, own = self.network, dict(self.network.named_parameters())
        ys = network(*(torch.tensor(inputs[name]) for name in network.shapes))
        total = sum(y.sum() for y in ys[-len(self.flags["grad"]) :])
        reached = torch.autograd.grad(total, own, allow_unused=True) if total.requires_grad else {}
        is_adaptable = np.repeat(
            [bool(re.search(r"_Linear_.*weight", n)) and reached.get(n) is not None for n in own],
            [p.numel() for p in own.values()],
        )
        return [name for name, places in self.places.items() if is_adaptable[places].all()]

    def _rewrite(self):
        with failing_is(FAULT, "the rewrite fails"):
            try:
                return acdc.rewrite(self.model, **self.flags).to_proto()
            except acdc.Error as error:
                limits = self.flags.keys() & {"deny", "max_rank", *NEED_SHAPES}
                if limits and isinstance(error, acdc.PolicyError):
                    raise Verdict(REFUSED, ", ".join(sorted(limits)), str(error)) from error
                if "is not known, since" in str(error):
                    raise Verdict(REFUSED, "a rank that varies", str(error)) from error
                if f"opset {self.flags.get('opset')} cannot express" in str(error):
                    raise Verdict(REFUSED, "the opset", str(error)) from error
                raise

    def _normal(self, shape):
        return np.asarray(self.noise.standard_normal(shape), np.float32)

    def _feeds(self, inputs):
        """A value for each input, source, seed and tangent, whether the result takes it or not."""
        stored = {x.name: onnx.numpy_helper.to_array(x) for x in self.result.graph.initializer}
        # An initializer that the exporter computed has no place in PyTorch, and must not move.
        feeds = {f"{name}_tangent": np.zeros_like(x) for name, x in stored.items()} | inputs
        for name in self.sources:
            if ".lora_" in name:
                feeds[name] = self._normal(stored[name].shape) / 4
            elif name not in inputs:
                feeds[name] = stored[name]
            feeds[f"{name}_tangent"] = self._normal(feeds[name].shape)
        with failing_is(UNUSABLE, "PyTorch fails"):
            ys = self._oracle(torch.float64).outputs(feeds)
        for name, y in ys.items():
            is_fed = y.ndim and self.flags.get("seed") == "input"
            feeds[f"{name}_grad"] = self._normal(y.shape) if is_fed else np.ones(y.shape, "float32")
        return feeds

    def _oracle(self, dtype):
        return Oracle(self.network, self.places, dtype)

    def _answers(self, feeds, dtype):
        question = self.flags["derivative"], self.flags["grad"], self.sources
        with failing_is(UNUSABLE, "PyTorch has no such derivative"):
            return self._oracle(dtype).answers(feeds, *question)

    def _compare(self, session, inputs):
        with failing_is(FAULT, "the result lacks a source"):
            feeds = self._feeds(inputs)
        with failing_is(FAULT, "the result does not run"):
            found = kit.outputs(session, self._fitted(feeds))
        if self.flags.get("seed") == "argmax":  # by the result's own values, in case two are close
            feeds |= {f"{name}_grad": _one_hot(found[name]) for name in self.flags["grad"]}
        expected = self._answers(feeds, torch.float64)
        if not all(np.isfinite(x).all() for x in expected.values()):
            raise Verdict(UNUSABLE, "PyTorch's derivative is not finite", "")
        # A bias before a norm or a softmax has only rounding errors for a gradient.
        rounding = 1e-6 * max(map(np.linalg.norm, expected.values()))
        for name, wanted in expected.items():
            if name not in found or found[name].shape != wanted.shape:
                raise Verdict(FAULT, "a wrong shape", f"{name} should be {wanted.shape}")
            if not np.isfinite(found[name]).all():
                raise Verdict(FAULT, "not finite", name)
            error, size = np.linalg.norm(found[name] - wanted), np.linalg.norm(wanted)
            if error > 1e-4 * size + rounding:
                detail = f"{name} is off by {error:.3g}, and its norm is {size:.3g}"
                if error < 5 * self._wobble(feeds, name, wanted):
                    raise Verdict(UNUSABLE, "ill-conditioned", detail)
                raise Verdict(FAULT, "wrong numbers", detail)

    def _wobble(self, feeds, name, wanted):
        """How far PyTorch itself is off in float32, when the last bits of its inputs change."""

        def nudged(x):
            return x * (1 + 3e-7 * self._normal(x.shape)) if x.dtype.kind == "f" else x

        tries = ({key: nudged(x) for key, x in feeds.items()} for _ in range(6))
        errors = [np.linalg.norm(self._answers(one, torch.float32)[name] - wanted) for one in tries]
        return np.max(np.nan_to_num(errors))


def _sole_copies(places):
    """Without the parameters that are stored twice: PyTorch has no derivative for one copy."""
    copies = Counter(place for some in places.values() for place in some.flat)
    return {name: some for name, some in places.items() if all(copies[p] == 1 for p in some.flat)}


def _one_hot(y):
    return np.eye(y.shape[-1], dtype=y.dtype)[y.argmax(-1)] if y.ndim else np.ones_like(y)


def judge(seed, with_acdc=True):
    """The outcome, its reason, and an account of the trial."""
    trial = Trial(seed)
    outcome, reason, detail = trial.outcome(with_acdc)
    return outcome, reason, f"{reason}: {detail}\n{trial}"


def _judge_in_time(seed, with_acdc=True):
    # The exporters tell of each failure at length, in part from C++.
    logging.disable()
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
    faulthandler.enable()
    faulthandler.dump_traceback_later(120, exit=True)
    return judge(seed, with_acdc)


def sweep(seeds):
    """Judge each seed in another process, which is replaced when one crashes it or hangs."""
    new_worker = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    worker = new_worker()
    for seed in seeds:
        try:
            yield worker.submit(_judge_in_time, seed).result()
        except BrokenProcessPool:
            with new_worker() as other:
                is_exports = other.submit(_judge_in_time, seed, False).exception() is not None
            verdict = (UNUSABLE, "the export crashes") if is_exports else (FAULT, "a crash")
            yield *verdict, f"a crash, or no end\n{Trial(seed)}"
            worker = new_worker()
    worker.shutdown()


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    counts = Counter()
    for outcome, reason, account in sweep(range(first, first + count)):
        counts[outcome, reason] += 1
        if outcome == FAULT:
            print(f"{FAULT}: {account}\n", flush=True)
    for (outcome, reason), number in sorted(counts.items()):
        print(f"{number:5} {outcome}{reason and ': '}{reason}")
    sys.exit(any(outcome == FAULT for outcome, _ in counts))
