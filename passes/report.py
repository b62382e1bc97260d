"""What a rewrite did, for people and for `--format json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from acdc.ir.errors import Check


@dataclass
class Fit:
    """What a run on another runtime showed."""

    runtime: str
    policy: dict[str, Any]
    """The keys that give the same model without that runtime."""
    error: float | None
    """The relative error of the worst element, if numbers were compared."""
    runs: int
    inputs: str = ""
    """A description of the inputs on which it ran."""
    random_ops: dict[str, int] = field(default_factory=dict)
    """The random ops that stored noise replaced in the comparison. The model ran there too."""
    manner: str = ""
    """Says what ran, where that was an emulator or a compiler alone."""


@dataclass
class Partition:
    share: float
    """The share of the arithmetic that is in the part for the target."""
    excluded: list[str]
    """The ops that the target could not be given."""


@dataclass
class Narrowing:
    """What `--precision int8` did."""

    products: int
    candidates: int
    """The number of all products with a frozen matrix, forward and backward."""
    cosine: float
    """The cosine between the gradient and that of float32, on the data it was measured on."""

    def __str__(self) -> str:
        return (
            f"{self.products} of {self.candidates} products are in 8 bits. "
            f"The gradient's cosine with float32's is {self.cosine:.4f}."
        )


@dataclass
class Quantization:
    """What `--quantize` did. Each pair has the original's figure first."""

    type: str
    error: float
    max_error: float
    part: str
    """The part of the outputs whose error is the largest, and is `error`."""
    examples: tuple[int, int]
    """How many examples shaped the result, and how many only confirmed it."""
    is_made_up: bool
    seconds: tuple[float, float]
    """The time of one batch, on one thread of onnxruntime's CPU provider."""
    forms: dict[str, int]
    """How many weights have each scheme."""
    wide: dict[str, str]
    """The layers that still compute in float32 or are stored so, each with the reason."""
    took: float
    bytes: tuple[int, int] = (0, 0)


class Batching(NamedTuple):
    """How a fixed batch was changed."""

    before: int
    inputs: Mapping[str, int] = {}
    """The axis of the batch in each input that has one."""
    outputs: Mapping[str, int | None] = {}
    """The axis of the batch in each output, or None where it is a new first axis."""
    looped: Mapping[str, int] = {}
    """The ops that run once for each row."""


@dataclass
class Report:
    nodes: tuple[int, int] = (0, 0)
    """The number of nodes before and after. `opset` is such a pair too."""
    opset: tuple[int, int] = (0, 0)
    gradients: dict[str, str] = field(default_factory=dict)
    """From each source to the output that holds its gradient."""
    seeds: dict[str, str] = field(default_factory=dict)
    derivatives: dict[str, str] = field(default_factory=dict)
    """Like `gradients`, for another `--derivative`. A jvp belongs to a target."""
    tangents: dict[str, str] = field(default_factory=dict)
    skipped_weights: dict[str, str] = field(default_factory=dict)
    """Stored tensors that were not taken for weights, and what they are."""
    shared_weights: dict[str, list[str]] = field(default_factory=dict)
    """Weights that serve several nodes, and those nodes."""
    state: dict[str, str] = field(default_factory=dict)
    loss: dict[str, str] = field(default_factory=dict)
    """The loss's kind, and the names of its target and its output."""
    adapters: list[str] = field(default_factory=list)
    """The matrices that --lora added."""
    trained: list[str] = field(default_factory=list)
    """The weights that the optimizer updates."""
    learning_rate: str | None = None
    """The name of the learning rate's input, if there is one."""
    fixed_shapes: dict[str, list[int]] = field(default_factory=dict)
    control_edges: int = 0
    undeclared_ops: list[str] = field(default_factory=list)
    decomposed: dict[str, int] = field(default_factory=dict)
    approximated: dict[str, float | None] = field(default_factory=dict)
    """Ops whose replacement is not exact, and the bound on the absolute error of each."""
    requantized: int = 0
    """The number of tensors whose codes were converted to another grid."""
    on_cpu: dict[str, int] = field(default_factory=dict)
    """What the target leaves to the CPU, by op."""
    stripped: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    """What verification found, if it was asked for."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The time of each pass that ran."""
    class_axis: int | None = None
    """Where cross-entropy found the classes. -1 is the last."""
    matched: dict[str, int] = field(default_factory=dict)
    """How often each of the user's patterns was replaced."""
    retyped: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The inputs and outputs whose type is forbidden, with their old type and their new one."""
    converted: dict[str, str] = field(default_factory=dict)
    """Each forbidden type that the model computed in, with the one that stands for it."""
    merged_axes: int = 0
    """The number of nodes that were brought under the limit on ranks."""
    unused_inputs: list[str] = field(default_factory=list)
    """The inputs that a cut left without a use, and that are gone."""
    batch: int | str | None = None
    """The size, or the name, that replaced a fixed batch."""
    batching: Batching | None = None
    pinned: dict[str, str] = field(default_factory=dict)
    """The inputs that became constants, with their values as they were given."""
    cache_length: int | None = None
    fit: Fit | None = None
    partition: Partition | None = None
    head: list[str] = field(default_factory=list)
    """The weights of a new last layer."""
    loaded: list[str] = field(default_factory=list)
    """The weights that --load changed or adapted."""
    batch_inputs: dict[str, str] = field(default_factory=dict)
    """From each further array that the loss reads to its input."""
    narrowing: Narrowing | None = None
    quantization: Quantization | None = None
    verified_on: str | None = None
    """A description of the inputs on which the `checks` were made."""
    opset_raised_by: str | None = None
    """The last pass that raised the opset."""
