"""What a rewrite is asked to do."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from acdc.ir.effects.declarations import Declaration
from acdc.ir.errors import Error
from acdc.ir.opsets import check_target
from acdc.passes.config.keys import KEYS, PolicyKeys, flag
from acdc.passes.config.parts import AnyLoss, Gradient, Preparation, Update
from acdc.passes.config.runtime import Runtime
from acdc.passes.config.waivers import Waiver

_PARTS = {"gradient": Gradient, "preparation": Preparation, "update": Update}
_HOMES = {one.name: part for part, kind in _PARTS.items() for one in fields(kind)}


@dataclass(frozen=True)
class Options(PolicyKeys):
    """The flags of `acdc rewrite` and the config file, merged. Each is a field of one part."""

    gradient: Gradient = field(default_factory=Gradient)
    preparation: Preparation = field(default_factory=Preparation)
    loss: AnyLoss | None = None
    update: Update = field(default_factory=Update)
    opset: int | None = None
    allow_lists: tuple[tuple[str, ...], ...] = ()
    """The targets' allow lists. An op must be on each, and on `allow`."""
    runtimes: tuple[Runtime, ...] = ()
    """The runtimes that the targets describe."""
    waivers: tuple[Waiver, ...] = ()
    state: tuple[str, ...] = ()
    embed_state: bool = False
    effects: Mapping[str, Declaration] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    cut: tuple[str, ...] = ()
    pin: tuple[str, ...] = ()
    cache_length: int | None = None
    evaluated: bool = False
    """Whether to return the loss and its metric, and differentiate nothing. It is no flag."""
    is_causal: bool = False
    """Whether each score is known to follow from its row's tokens so far alone. It is no flag."""
    longest: int | None = None
    """The most tokens that a row is expected to have. Any is still right. It is no flag."""
    loss_alone: bool = False
    """Whether the loss is the only output, whatever else has its name. It is no flag."""

    def __post_init__(self) -> None:
        gradient = self.gradient
        for name in () if gradient.grad else filter(self.flag, ("loss", "optimizer", "lora")):
            raise Error(f"{flag(name)} needs --grad too.")
        if self.loss and (len(gradient.grad) > 1 or gradient.seed != "input"):
            raise Error("--loss takes one --grad, and no --seed.")
        if self.update.optimizer and (gradient.split or gradient.derivative != "gradient"):
            raise Error("--optimizer takes neither --split nor another --derivative.")
        if self.update.optimizer and gradient.per_example:
            raise Error("--optimizer takes one gradient for the batch. Leave --per-example out.")
        if self.cache_length is not None and self.cache_length < 1:
            raise Error("--cache-length must be above zero.")
        if self.opset is not None:
            check_target(self.opset)
            if self.max_opset is not None and self.opset > self.max_opset:
                raise Error(
                    f"--opset {self.opset} is past the policy's max_opset, {self.max_opset}."
                )

    @property
    def avoided(self) -> tuple[str, ...]:
        return (*self.avoid, *(form for runtime in self.runtimes for form in runtime.avoid))

    def flag(self, name: str) -> Any:
        return getattr(getattr(self, _HOMES[name]) if name in _HOMES else self, name)

    def with_flags(self, **flags: Any) -> Self:
        """A copy with these flags, each set in the part that has it."""
        for part in _PARTS:
            own = {name: flags.pop(name) for name in list(flags) if _HOMES.get(name) == part}
            flags[part] = replace(flags.get(part, getattr(self, part)), **own)
        return replace(self, **flags)

    def without_update(self) -> Self:
        return self.with_flags(update=Update(), precision="float32", narrow_products=None)

    def policy(self) -> "Options":
        """Only the options that constrain a result, for rewriting a piece of one."""
        kept = KEYS.keys() - {"shape"} | {"allow_lists", "effects", "opset", "runtimes", "waivers"}
        return Options(**{name: getattr(self, name) for name in kept})

    def without_policy(self, kept: Collection[str] = ()) -> Self:
        """Only the options that say what is to be computed, and not how."""
        dropped = KEYS.keys() - {"strip", "unordered", *kept}
        cleared = {name: KEYS[name].kind.default for name in dropped}
        return replace(self, **cleared, allow_lists=(), runtimes=(), opset=None)

    def for_inference(self) -> Self:
        """Only the options that apply to a model which is prepared already, and only infers."""
        parts: dict[str, Any] = {part: kind() for part, kind in _PARTS.items()}
        return replace(self, **parts, loss=None, cut=(), outputs=(), cache_length=None)

    @property
    def opset_limit(self) -> int | None:
        """The opset to which a later model is lowered."""
        return self.opset or self.max_opset


FLAGS = frozenset({one.name for one in fields(Options)} - _PARTS.keys() | _HOMES.keys())
