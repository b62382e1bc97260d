"""The options that say what is differentiated and trained, as small values of their own."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

from acdc.ir.errors import Error, did_you_mean
from acdc.passes.config.keys import flag

SEEDS = ("input", "ones", "argmax")
DERIVATIVES = ("gradient", "jvp", "hvp", "jacobian", "hessian")
PRECISIONS = ("float32", "float16", "int8")
POOLINGS = ("mean", "cls", "last", "max")
PER_TOKEN = "none"
"""The pooling with which the head gives scores for each token."""
FED = "input"
"""The `--lr` that asks for the input `learning_rate`."""

TUNING = {"kind": "tuning"}
"""Marks a field that may change when a run is resumed."""
DERIVED = {"kind": "derived"}
"""Marks a field that is no flag, since acdc sets it."""


@dataclass(frozen=True)
class Gradient:
    grad: tuple[str, ...] = ()
    seed: str = "input"
    wrt: tuple[str, ...] = ()
    stop_gradient: tuple[str, ...] = ()
    allow_unused: bool = False
    derivative: str = "gradient"
    per_example: bool = False
    split: bool = False
    recompute: bool = field(default=False, metadata=TUNING)
    precision: str = "float32"
    narrow_products: Mapping[Any, Sequence[Any]] | None = field(
        default=None, metadata=DERIVED, compare=False, repr=False
    )
    """For `--precision int8`: the codes and steps of each product that was chosen."""
    resumed: frozenset[str] | None = field(default=None, metadata=DERIVED)
    """The variables of the checkpoint from which a run goes on."""

    def __post_init__(self) -> None:
        _check_choices(self, seed=SEEDS, derivative=DERIVATIVES, precision=PRECISIONS)
        check_needs(self, "grad", [one.name for one in fields(self) if one.name != "allow_unused"])
        if (self.split or self.recompute) and self.derivative != "gradient":
            raise Error("--split and --recompute work on a gradient, and on no other derivative.")
        if self.per_example and (self.split or self.recompute or self.derivative != "gradient"):
            raise Error("--per-example takes no --split, --recompute or other --derivative.")
        if self.seed != "input" and self.derivative in ("jvp", "jacobian"):
            raise Error(f"a {self.derivative} has no seed. Leave --seed out.")


@dataclass(frozen=True)
class Preparation:
    """What a model gains before it is trained."""

    head: int | None = None
    classes: tuple[str, ...] = ()
    pooling: str | None = None
    """How the head pools.

    By default an encoder takes the mean, and a classifier keeps its shape.
    """
    load: str | None = None
    lora: tuple[str, ...] = ()
    rank: int = 8
    lora_alpha: float | None = None

    def __post_init__(self) -> None:
        _check_choices(self, pooling=(*POOLINGS, PER_TOKEN))
        check_needs(self, "head", ["classes", "pooling"])
        check_needs(self, "lora", ["rank", "lora_alpha"])
        check_positive(self, "rank", "head", "lora_alpha")
        if self.classes and len(set(self.classes)) != self.head:
            raise Error(f"--head {self.head} needs as many different --classes.")


@dataclass(frozen=True)
class Update:
    optimizer: str | None = None
    lr: float | str | None = field(default=None, metadata=TUNING)
    lr_for: tuple[str, ...] = field(default=(), metadata=TUNING)
    clip_norm: float | None = field(default=None, metadata=TUNING)
    accumulate: int = 1
    replicated: bool = field(default=False, metadata=DERIVED)
    """Whether the step is that of one replica among several."""

    def __post_init__(self) -> None:
        check_needs(self, "optimizer", ["lr", "lr_for", "clip_norm", "accumulate"])
        if self.accumulate < 1 or not (self.clip_norm is None or self.clip_norm > 0):
            raise Error("--accumulate and --clip-norm must be above zero.")


class AnyLoss(Protocol):
    """What options know of the classes in `passes/training/losses.py`."""

    @property
    def name(self) -> str: ...

    @property
    def predicts_next_token(self) -> bool: ...


def flags_of(part: Any, tuning: bool = False) -> Iterator[tuple[str, Any]]:
    """The fields of a dataclass that give a run its identity, or those that only tune it."""
    for one in fields(part):
        if one.metadata == (TUNING if tuning else {}):
            yield one.name, getattr(part, one.name)


def check_needs(part: object, needed: str, dependents: list[str]) -> None:
    for name in () if getattr(part, needed) else dependents:
        if getattr(part, name) != getattr(type(part), name):
            raise Error(f"{flag(name)} needs {flag(needed)} too.")


def check_positive(part: object, *names: str) -> None:
    for name in names:
        if (number := getattr(part, name)) is not None and not 0 < number < math.inf:
            raise Error(f"{flag(name)} must be above zero.")


def _check_choices(part: object, **choices: tuple[str, ...]) -> None:
    for name, known in choices.items():
        if (chosen := getattr(part, name)) not in (*known, None):
            raise Error(f"the {name} must be one of {known}.{did_you_mean(chosen, known)}")
