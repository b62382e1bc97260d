"""What a rewrite is asked to do."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import onnx_ir as ir

from acdc.ir.effects.declarations import Declaration
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.opsets import check_target
from acdc.passes.config.keys import PolicyKeys, flag
from acdc.passes.config.runtime import Runtime
from acdc.passes.config.waivers import Waiver

SEEDS = ("input", "ones", "argmax")
DERIVATIVES = ("gradient", "jvp", "hvp", "jacobian", "hessian")
PRECISIONS = ("float32", "float16", "int8")
_CHOICES = {"seed": SEEDS, "derivative": DERIVATIVES, "precision": PRECISIONS}
_OF_THE_LOSS = (
    "shift",
    "class_axis",
    "class_weights",
    "label_smoothing",
    "soft_targets",
    "sample_weights",
    "temperature",
    "traced_loss",
    "batch",
)
_NEEDED_BY = {
    "grad": (
        "wrt",
        "seed",
        "stop_gradient",
        "derivative",
        "split",
        "recompute",
        "loss",
        "optimizer",
        "precision",
        "lora",
    ),
    "lora": ("rank",),
    "head": ("classes",),
    "loss": _OF_THE_LOSS,
    "optimizer": ("lr", "clip_norm", "accumulate", "lr_for", "narrow_products"),
}

Batch = Mapping[str, tuple[ir.DataType, ir.Shape]]
TracedLoss = Callable[[ir.Model, Batch], tuple[ir.Value, dict[str, str]]]
"""Adds a loss to a model. Returns it, and the input that it added for each array that it reads."""


@dataclass(frozen=True)
class Options(PolicyKeys):
    """The flags of `acdc rewrite` and the config file, merged."""

    grad: tuple[str, ...] = ()
    seed: str = "input"
    wrt: tuple[str, ...] = ()
    stop_gradient: tuple[str, ...] = ()
    allow_unused: bool = False
    derivative: str = "gradient"
    split: bool = False
    recompute: bool = False
    loss: str | None = None
    shift: bool = False
    optimizer: str | None = None
    lr: float | str | None = None
    clip_norm: float | None = None
    accumulate: int = 1
    replicated: bool = False
    """For one replica among several. It is no flag: `acdc train` sets it under MPI."""
    evaluated: bool = False
    """Return `grad` and its loss, and differentiate nothing. It is no flag either."""
    lora: tuple[str, ...] = ()
    rank: int = 8
    opset: int | None = None
    allow_lists: tuple[tuple[str, ...], ...] = ()
    """Those of the targets. An op must be on each, and on `allow`."""
    waivers: tuple[Waiver, ...] = ()
    state: tuple[str, ...] = ()
    embed_state: bool = False
    effects: Mapping[str, Declaration] = field(default_factory=dict)
    class_axis: int | None = None
    resumed: frozenset[str] | None = None
    """The variables of the checkpoint from which a run goes on. Nor is this a flag."""
    runtimes: tuple[Runtime, ...] = ()
    """Those that the targets describe."""
    outputs: tuple[str, ...] = ()
    cut: tuple[str, ...] = ()
    cache_length: int | None = None
    precision: str = "float32"
    class_weights: str | None = None
    label_smoothing: float = 0.0
    soft_targets: bool = False
    sample_weights: bool = False
    temperature: float | None = None
    traced_loss: TracedLoss | None = None
    """For a Python function, whose name is then `loss`."""
    batch: Batch | None = None
    """The arrays that it may read, beside the model's inputs."""
    head: int | None = None
    classes: tuple[str, ...] = ()
    pooled: bool = False
    """The head must give one answer for each row. `acdc train` sets it, for such data."""
    lora_alpha: float | None = None
    load: str | None = None
    lr_for: tuple[str, ...] = ()
    narrow_products: frozenset[tuple[str, bool]] = frozenset()
    """For int8, as measured: each weight, and whether it is transposed in that product."""
    loss_alone: bool = False
    """As with `--outputs loss`, whatever the model names so. `acdc train` sets it."""

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (chosen := getattr(self, name)) not in (*choices, None):
                raise Error(f"the {name} must be one of {choices}.{did_you_mean(chosen, choices)}")
        for needed, dependents in _NEEDED_BY.items():
            for name in () if getattr(self, needed) else dependents:
                if getattr(self, name) != getattr(Options, name):
                    raise Error(f"{flag(name)} needs {flag(needed)} too.")
        self._check_training()
        if self.cache_length is not None and self.cache_length < 1:
            raise Error("--cache-length must be above zero.")
        if (self.split or self.recompute) and self.derivative != "gradient":
            raise Error("--split and --recompute work on a gradient, and on no other derivative.")
        if self.seed != "input" and self.derivative in ("jvp", "jacobian"):
            raise Error(f"a {self.derivative} has no seed. Leave --seed out.")
        if self.opset is not None:
            check_target(self.opset)
            if self.max_opset is not None and self.opset > self.max_opset:
                raise Error(
                    f"--opset {self.opset} is past the policy's max_opset, {self.max_opset}."
                )

    def _check_training(self) -> None:
        if self.loss and (len(self.grad) > 1 or self.seed != "input"):
            raise Error("--loss takes one --grad, and no --seed.")
        if self.optimizer and (self.split or self.derivative != "gradient"):
            raise Error("--optimizer takes neither --split nor another --derivative.")
        for name in ("rank", "head", "lora_alpha", "temperature"):
            if (number := getattr(self, name)) is not None and not 0 < number < math.inf:
                raise Error(f"{flag(name)} must be above zero.")
        if self.lora_alpha and not self.lora:
            raise Error("--lora-alpha needs --lora too.")
        if self.classes and len(set(self.classes)) != self.head:
            raise Error(f"--head {self.head} needs as many different --classes.")
        if self.accumulate < 1 or not (self.clip_norm is None or self.clip_norm > 0):
            raise Error("--accumulate and --clip-norm must be above zero.")

    def without_update(self) -> Self:
        return self._without("optimizer", "precision")

    def for_inference(self) -> Self:
        """The policy alone, for a model that has its head and its adapters already."""
        return self._without("grad", "head", "lora_alpha", "load", "cut", "outputs", "cache_length")

    def posed(self) -> Self:
        """For a model that has its head, and has taken in what `load` holds."""
        return self._without("head", "load")

    def _without(self, *names: str) -> Self:
        dropped = list(names)
        for name in dropped:
            dropped += _NEEDED_BY.get(name, ())
        return replace(self, **{name: getattr(Options, name) for name in dropped})

    def for_evaluation(self, with_loss: bool) -> "Options":
        """For the forward pass of the same objective, on a model that has its adapters already."""
        forward = Options(effects=self.effects, strip=self.strip, grad=self.grad, evaluated=True)
        if not with_loss:
            return forward
        return replace(forward, **{name: getattr(self, name) for name in ("loss", *_OF_THE_LOSS)})

    @property
    def is_for_cpu(self) -> bool:
        """Whether the result may use all that onnxruntime's CPU provider runs."""
        limits = self.deny, self.allow, self.allow_lists, self.types, self.max_rank, self.attributes
        is_free = not (any(limits) or self.static_shapes or self.precision == "float16")
        return is_free and all(runtime.name == "cpu" for runtime in self.runtimes)

    @property
    def opset_limit(self) -> int | None:
        """The opset to which a later model is lowered."""
        return self.opset or self.max_opset
