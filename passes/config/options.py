"""What a rewrite is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from acdc.ir.effects.declarations import Declaration
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.opsets import check_target
from acdc.passes.config.keys import PolicyKeys, flag
from acdc.passes.config.runtime import Runtime
from acdc.passes.config.waivers import Waiver

SEEDS = ("input", "ones", "argmax")
DERIVATIVES = ("gradient", "jvp", "hvp", "jacobian", "hessian")
PRECISIONS = ("float32", "float16")
_CHOICES = {"seed": SEEDS, "derivative": DERIVATIVES, "precision": PRECISIONS}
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
        "lora",
    ),
    "lora": ("rank",),
    "loss": ("shift", "class_axis"),
    "optimizer": ("lr", "clip_norm", "accumulate", "precision"),
}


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
        if self.rank < 1:
            raise Error("--rank must be above zero.")
        if self.accumulate < 1 or not (self.clip_norm is None or self.clip_norm > 0):
            raise Error("--accumulate and --clip-norm must be above zero.")

    def without_update(self) -> Self:
        names = ("optimizer", *_NEEDED_BY["optimizer"])
        return replace(self, **{name: getattr(Options, name) for name in names})

    def for_evaluation(self, with_loss: bool) -> "Options":
        """For the forward pass of the same objective, on a model that has its adapters already."""
        forward = Options(effects=self.effects, strip=self.strip, grad=self.grad, evaluated=True)
        if not with_loss:
            return forward
        return replace(forward, loss=self.loss, shift=self.shift, class_axis=self.class_axis)

    @property
    def opset_limit(self) -> int | None:
        """The opset to which a later model is lowered."""
        return self.opset or self.max_opset
