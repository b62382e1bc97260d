"""What a pass is given beside the model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import interface
from acdc.ir.effects.declarations import Declaration, Declarations
from acdc.ir.effects.table import Effects
from acdc.passes.config.forms import OpForm
from acdc.passes.config.options import Options
from acdc.passes.report import Report


class Stage(NamedTuple):
    """One stage of a replica's step: a plain model, and what the host then sums over replicas."""

    model: ir.Model
    sums: list[tuple[str, str]]
    """Pairs of an output, which the host may overwrite, and the input that takes its sum later."""


class Factors(NamedTuple):
    """An adapter's values. It adds `scale * b @ a` to its weight."""

    a: NDArray[Any]
    b: NDArray[Any]
    scale: float = 1.0

    def folded(self) -> "Factors":
        """The same adapter, with its scale folded into `b`."""
        return Factors(self.a, self.b * self.scale)


@dataclass
class Added:
    """The names of the weights that preparing a model has added."""

    head: list[str] = field(default_factory=list)
    adapters: list[str] = field(default_factory=list)
    """The names of the adapters' matrices: each A, followed by its B."""
    scales: list[str] = field(default_factory=list)
    """The names of the adapters' scales. A step carries them, so a saved state is complete."""


class Change(NamedTuple):
    input: str
    axis: int
    size: int | str
    is_batch: bool | None
    """Whether the axis is the batch, or None for a first axis that may or may not be."""


class AddedLoss(NamedTuple):
    output: str
    terms: str | None
    """The output with the weight of this batch's mean among several. Collectives take it away."""
    scores: ir.Value | None = None
    target: ir.Value | None = None
    """What a built-in loss compares, until the gradients' pass edits the graph."""


@dataclass
class Context:
    """Passes hand facts on through the model and these fields. `report` is only written."""

    options: Options = field(default_factory=Options)
    report: Report = field(default_factory=Report)
    initial_state: dict[str, ir.TensorProtocol] = field(default_factory=dict)
    """What the init model will yield, by the name of each variable's input."""
    path: Path | None = None
    """The file or folder that the model came from."""
    backward: ir.Model | None = None
    """The model that `--split` took out."""
    stages: list[Stage] = field(default_factory=list)
    """The stages of the step, if it is that of one replica among several."""
    statistics: set[ir.Value] = field(default_factory=set)
    """The variables in which BatchNormalization keeps its running means and variances."""
    original_nodes: list[ir.Node] = field(default_factory=list, repr=False)
    """The nodes as they were loaded, to tell whether anything changed."""
    was_lowered: bool = False
    """Whether the model came with the marks of an earlier rewrite."""
    is_edited: bool = False
    """Whether ops were added or taken away, which leaves work for simplification."""
    is_ordered: bool = False
    """Whether the control edges were added."""
    added: Added = field(default_factory=Added)
    loaded: dict[str, Factors] = field(default_factory=dict)
    """The adapters of `--load` that go on training, by the name of their weight."""
    wants_loss_alone: bool = False
    """Whether the loss, which a later pass adds, is to be the only output apart from state."""
    loss: AddedLoss | None = None
    examples: tuple[int | str, dict[str, int]] | None = None
    """For `--per-example`: the size of the batch, and its axis in the model's own inputs."""
    original_inputs: set[str] = field(default_factory=set)
    changes: list[Change] = field(default_factory=list)
    """What `--shape` asks of the sizes that the model fixes."""
    seeds: dict[str, str] = field(default_factory=dict)
    """From each target to the input that this rewrite added for it."""
    gradients: dict[str, str] = field(default_factory=dict)
    """From each source to the output that this rewrite added for it."""
    learning_rate: str | None = None
    loss_scale: ir.Value | None = None
    """In mixed precision, the factor under which the backward pass runs."""
    overwrites_weights: bool = False
    """Whether each large weight's update is to wait for its readers, and so can be in place."""
    original_outputs: list[str] = field(default_factory=list)
    original_opset: int | None = None
    awaits_optimizer: bool = False
    """Whether a repair, a user's pass or a flag has left work for the whole optimizer."""
    growth: int = 0
    """The bytes that folding has added to the model."""
    obstacles: dict[str, list[str]] = field(default_factory=dict)
    """By the policy's rule: each node that its repair had to leave, and why."""
    stuck: list[ir.Node] = field(default_factory=list, repr=False)
    """The denied nodes that the repairs had to leave."""
    unavoidable: set[OpForm] = field(default_factory=set)
    """The forms that the policy would rather avoid, but for which no replacement was found."""

    @property
    def targets(self) -> tuple[str, ...]:
        """The names of the values to differentiate."""
        if self.options.evaluated:
            return ()
        return self.options.gradient.grad if self.loss is None else (self.loss.output,)

    def has_changed(self, model: ir.Model) -> bool:
        """Whether the result is acdc's work. Any other model is left as its author wrote it."""
        return self.is_edited or model.opset_imports.get("") != self.original_opset

    def note_retyped(self, name: str, old: ir.DataType, new: ir.DataType) -> None:
        first, _ = self.report.retyped.get(name, (old.name.lower(), ""))
        self.report.retyped[name] = first, new.name.lower()

    def note_replaced(self, op_name: str) -> None:
        self.is_edited = True
        self.report.decomposed[op_name] = self.report.decomposed.get(op_name, 0) + 1

    def effects(self, model: ir.Model) -> Effects:
        """The effect table for the model as it is now."""
        stored = interface.read_table(model.metadata_props, "effects")
        remembered = {op: Declaration.parse(op, entries) for op, entries in stored.items()}
        options = self.options
        return Effects(model, Declarations(options.effects, remembered, options.unordered))

    def warn(self, message: str) -> None:
        """Add a line to the summary."""
        if message not in self.report.warnings:
            self.report.warnings.append(message)
