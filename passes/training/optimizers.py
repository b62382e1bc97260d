"""Each optimizer's update, written once for every back end. Formulas and defaults are PyTorch's.

A moving average is kept as a decaying sum, without its factor `1 - beta`. That factor joins the
step size, which is a scalar, and so each weight takes fewer passes.
"""

import math
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import ClassVar

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error, did_you_mean

DOUBLE = ir.DataType.DOUBLE
REMAINDER = "remainder"
"""The slot with what rounding took from a 16-bit weight, most of whose updates are smaller than
its last bit. The two add up to the weight in float32."""


def may_be_absent(variable: str) -> bool:
    """Whether a saved state may lack this slot, which older versions did not keep."""
    return variable.endswith(f".{REMAINDER}")


class Count:
    """The number of the step, from 1 on. What follows from it is built once for all weights."""

    def __init__(self, op: Builder, value: Expr) -> None:
        self.value = value
        self.terms = cache(partial(_terms, op, count=value))
        self._of_type = cache(lambda dtype: Count(op, idioms.cast(op, value, dtype)))

    def like(self, x: Expr) -> "Count":
        return self._of_type(x.dtype or x)


def _terms(op: Builder, beta: float, count: Expr) -> Expr:
    """The total weight in a decaying sum: dividing by it gives the unbiased average."""
    if count.dtype == DOUBLE or not beta:
        return (1 - op.Pow(op(beta, count), count)) / (1 - beta)
    # In float32 that difference would lose half its digits. A series gives the first tenth.
    exponent = count * -math.log(beta)
    x = op.Min(exponent, 0.1)
    first = x * (1 - x / 2 * (1 - x / 3 * (1 - x / 4 * (1 - x / 5))))
    return (first + (1 - first) * (1 - op.Exp(x - exponent))) / (1 - beta)


@dataclass(frozen=True, kw_only=True)
class SGD:
    lr: float = 1e-3
    weight_decay: float = 0.0

    slots: ClassVar[tuple[str, ...]] = ()
    """What is kept for each weight. Each starts as zeros, in float32 at least."""
    is_adaptive: ClassVar[bool] = False
    """Whether the size of a step is independent of that of the gradient."""

    def __post_init__(self) -> None:
        for field in fields(self):
            number = getattr(self, field.name)
            limit = 1 if field.name.startswith("beta") else math.inf
            if not isinstance(number, int | float) or not 0 <= number < limit:
                raise Error(f"{field.name} must be from 0 to below {limit}, not {number!r}.")

    @property
    def is_sparse(self) -> bool:
        """Whether a gradient of zero changes neither an element nor its slots."""
        return not self.weight_decay and "velocity" not in self.slots

    def slots_for(self, itemsize: int) -> tuple[str, ...]:
        """Returns the slots of a weight whose elements take that many bytes."""
        return (*self.slots, REMAINDER) if itemsize < 4 else self.slots

    def step(
        self, op: Builder, lr: Expr, count: Count, w: Expr, g: Expr, slots: Sequence[Expr]
    ) -> list[Expr]:
        """Returns the next weight and slots."""
        own, remainder = slots[: len(self.slots)], slots[len(self.slots) :]
        wide = sum(remainder, idioms.widened(op, w))
        lr, count = idioms.cast(op, lr, wide), count.like(wide)
        wide, g = self._decayed(op, lr, wide, idioms.widened(op, g))
        size, direction, *kept = self._move(op, count, g, *own)
        wide = wide - direction * (lr * size)
        rounded = idioms.cast(op, wide, w)
        return [rounded, *kept, *(wide - idioms.widened(op, rounded) for _ in remainder)]

    def step_rows(
        self, op: Builder, lr: Expr, count: Count, w: Expr, g: Expr, slots: Sequence[Expr], at: Expr
    ) -> list[Expr]:
        """Like `step`, but updates only the rows `at`. `g` is a Gather, and zero elsewhere.

        A row that is named twice is written twice, with the same values.
        """
        rows, maker = op.Reshape(at, [-1]), g.value.producer()
        assert maker is not None
        g = op.Gather(maker.inputs[0], op.Gather(maker.inputs[1], rows))
        first, *others = (op.Gather(table, rows) for table in (w, *slots))
        updated = zip((w, *slots), self.step(op, lr, count, first, g, others), strict=True)
        return [op.ScatterND(table, op.Reshape(at, [-1, 1]), new) for table, new in updated]

    def _decayed(self, op: Builder, lr: Expr, w: Expr, g: Expr) -> tuple[Expr, Expr]:
        return w, g + w * self.weight_decay if self.weight_decay else g

    def _move(self, op: Builder, count: Count, g: Expr, *slots: Expr) -> Sequence[Expr]:
        """Returns a scalar factor of the learning rate, the direction, and the next slots."""
        return op(1, g), g


@dataclass(frozen=True, kw_only=True)
class Momentum(SGD):
    momentum: float = 0.9
    nesterov: bool = False

    slots = ("velocity",)

    def _move(self, op: Builder, count: Count, g: Expr, *slots: Expr) -> Sequence[Expr]:
        velocity = slots[0] * self.momentum + g
        return op(1, g), g + velocity * self.momentum if self.nesterov else velocity, velocity


@dataclass(frozen=True, kw_only=True)
class Adagrad(SGD):
    lr: float = 1e-2
    lr_decay: float = 0.0
    eps: float = 1e-10

    slots = ("squares",)
    is_adaptive = True

    def _move(self, op: Builder, count: Count, g: Expr, *slots: Expr) -> Sequence[Expr]:
        squares = slots[0] + g * g
        return (
            1 / (1 + (count.value - 1) * self.lr_decay),
            g / (op.Sqrt(squares) + self.eps),
            squares,
        )


@dataclass(frozen=True, kw_only=True)
class Adam(SGD):
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    slots: ClassVar[tuple[str, ...]] = ("velocity", "squares")
    is_adaptive = True

    def _move(self, op: Builder, count: Count, g: Expr, *slots: Expr) -> Sequence[Expr]:
        velocity, squares = slots[0] * self.beta1 + g, slots[1] * self.beta2 + g * g
        root = op.Sqrt(count.terms(self.beta2))
        direction = velocity / (op.Sqrt(squares) + root * self.eps)
        return root / count.terms(self.beta1), direction, velocity, squares


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    weight_decay: float = 1e-2

    def _decayed(self, op: Builder, lr: Expr, w: Expr, g: Expr) -> tuple[Expr, Expr]:
        return w * (1 - lr * self.weight_decay) if self.weight_decay else w, g


@dataclass(frozen=True, kw_only=True)
class Adamax(Adam):
    lr: float = 2e-3

    slots = ("velocity", "peak")

    def _move(self, op: Builder, count: Count, g: Expr, *slots: Expr) -> Sequence[Expr]:
        velocity = slots[0] * self.beta1 + g
        peak = op.Max(slots[1] * self.beta2, op.Abs(g) + self.eps)
        return 1 / count.terms(self.beta1), velocity / peak, velocity, peak


def scalar_type(types: Iterable[ir.DataType | None]) -> ir.DataType:
    """Returns float32, or double if that is among the types. Many GPUs have no double."""
    return DOUBLE if DOUBLE in types else ir.DataType.FLOAT


OPTIMIZERS = {kind.__name__.lower(): kind for kind in (SGD, Momentum, Adam, AdamW, Adamax, Adagrad)}
SUM = "gradient"
"""The slot in which gradients accumulate."""
_SLOTS = {SUM, REMAINDER, *(slot for kind in OPTIMIZERS.values() for slot in kind.slots)}
_COUNTERS = re.compile(r"step_count|run_count|loss_scale(\.streak)?|acdc\..*")


def is_bookkeeping(variable: str, state: Container[str]) -> bool:
    """Whether a variable is an optimizer's slot or a counter, which only training needs."""
    name = re.sub(r"_\d+$", "", variable)
    owner, _, slot = name.rpartition(".")
    return bool(_COUNTERS.fullmatch(name)) or (owner in state and slot in _SLOTS)


def named(name: str, **settings: float) -> SGD:
    if (kind := OPTIMIZERS.get(name.strip().lower())) is None:
        hint = did_you_mean(name, OPTIMIZERS) or f" There are {', '.join(OPTIMIZERS)}."
        raise Error(f"no optimizer is named {name!r}.{hint}")
    known = [field.name for field in fields(kind)]
    for key in settings:
        if key not in known:
            hint = did_you_mean(key, known) or f" It has {', '.join(known)}."
            raise Error(f"the optimizer {name!r} has no setting {key!r}.{hint}")
    return kind(**settings)


def parse(option: str) -> SGD:
    """Parses an optimizer such as `adamw` or `adamw:weight_decay=0.1,beta2=0.95`."""
    name, _, rest = option.partition(":")
    settings = {}
    for entry in filter(str.strip, rest.split(",")):
        key, _, text = (part.strip() for part in entry.partition("="))
        try:
            settings[key.replace("-", "_")] = float({"true": 1, "false": 0}.get(text.lower(), text))
        except ValueError:
            raise Error(f"{entry!r} is not KEY=NUMBER, as in adamw:weight_decay=0.1.") from None
    return named(name, **settings)


def given_rate(text: str, lr: float | str | None) -> float | None:
    """Returns the rate given by `--lr` or among the optimizer's settings, if any."""
    formula = with_rate(parse(text), lr)
    return formula.lr if lr is not None or re.search(r"[:,]\s*lr\s*=", text) else None


def with_rate(formula: SGD, lr: float | str | None) -> SGD:
    try:
        return formula if lr is None else replace(formula, lr=float(lr))
    except (TypeError, ValueError):
        raise Error(f"--lr must be a number, not {lr!r}.") from None


def rates(entries: Iterable[str]) -> dict[str, float]:
    """Parses the `GLOB=RATE` entries of `--lr-for`."""
    found = {}
    for entry in entries:
        pattern, _, text = entry.rpartition("=")
        try:
            found[pattern] = float(text)
        except ValueError:
            pattern = ""
        if not pattern or not 0 <= found[pattern] < math.inf:
            raise Error(f"--lr-for {entry!r} is not GLOB=RATE, as in 'head.*=0.001'.")
    return found


def clipped(op: Builder, gradients: Sequence[Expr], limit: float) -> list[Expr]:
    """Scales the gradients down, if need be, so that their global norm is at most `limit`."""
    wide = [idioms.widened(op, g) for g in gradients]
    dtype = scalar_type(g.dtype for g in wide)
    squares = [idioms.cast(op, op.ReduceSum(g * g, keepdims=0), dtype) for g in wide]
    factor = op.Min(limit / (op.Sqrt(sum(squares[1:], squares[0])) + 1e-6), 1)
    return [g * idioms.cast(op, factor, g) for g in wide]
