"""What a run is asked to do beyond its step, and the learning rate of each update."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acdc.ir.errors import Error
from acdc.ir.files.load import Given
from acdc.passes.config.keys import flag
from acdc.passes.pipeline import Pipeline
from acdc.passes.training.losses import Asked
from acdc.runtime.objectives.task_spec import Reading

SCHEDULES = ("constant", "cosine")
ADAPTER_FORMATS = ("acdc", "peft", "onnxruntime")


@dataclass(frozen=True, kw_only=True)
class Schedule:
    lr: float | None = None
    """The highest rate. By default it follows from what is trained."""
    schedule: str = "constant"
    epochs: int = 1
    warmup: int = 0

    def __post_init__(self) -> None:
        _check_whole(self, epochs=1, warmup=0)
        if self.schedule not in SCHEDULES:
            raise Error(f"the schedule must be one of {SCHEDULES}, not {self.schedule!r}.")

    def rate(self, update: int, updates: int) -> float:
        """Returns the learning rate of an update, counted from 0. None gets a rate of zero."""
        assert self.lr is not None
        if update < self.warmup:
            return self.lr * (update + 1) / self.warmup
        if self.schedule == "constant":
            return self.lr
        passed = (update - self.warmup) / max(updates - self.warmup, 1)
        return self.lr * (1 + math.cos(math.pi * passed)) / 2


@dataclass(frozen=True, kw_only=True)
class Files:
    """The files that a run writes."""

    output: Path
    writes_folder: bool = False
    checkpoint: Path | None = None
    adapters: Path | None = None
    adapter_format: str = "acdc"
    plot: Path | None = None
    metrics: Path | None = None
    overwrite: bool = False
    spared: tuple[Path, ...] = ()
    """Inputs that the run would not know of otherwise, such as the config."""

    def __post_init__(self) -> None:
        if self.adapter_format not in ADAPTER_FORMATS:
            raise Error(f"the adapter format must be one of {ADAPTER_FORMATS}.")
        if self.adapter_format != "acdc" and not self.adapters:
            raise Error("--adapter-format needs --adapters too.")

    @property
    def checkpoint_file(self) -> Path:
        if self.checkpoint is None and self.writes_folder and self.output.name in ("", ".."):
            return self.output / "checkpoint.safetensors"
        stem = self.output.name.removesuffix(".onnx")
        return self.checkpoint or self.output.with_name(f"{stem}.checkpoint.safetensors")

    @property
    def every(self) -> list[Path]:
        others = self.adapters, self.plot, self.metrics
        return [self.output, self.checkpoint_file, *filter(None, others)]


@dataclass(frozen=True, kw_only=True)
class Goal:
    """What the flags say of the task. The model and the data say the rest."""

    reading: Reading = field(default_factory=Reading)
    loss: Asked = field(default_factory=Asked)
    output: str | None = None
    """What the loss judges."""
    head: int | str | None = None
    pooling: str | None = None
    teacher: Given | None = None
    heeds_sentences: bool = True
    """Whether to go by the settings of sentence-transformers. A run from 7ed0601 did not."""

    def __post_init__(self) -> None:
        _check_whole(self.reading, max_length=2)
        if isinstance(self.head, str) and self.head != "auto":
            raise Error(f"--head takes a number of classes or `auto`, not {self.head!r}.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    files: Files
    goal: Goal
    schedule: Schedule
    pipeline: Pipeline
    batch_size: int | None = None
    seed: int = 0
    checkpoint_every: int | None = None
    resume: bool = False
    keep_best: bool = False
    """Whether that was asked for. With validation it is the default."""
    keep_last: bool = False
    patience: int | None = None
    trust_provider: bool = False
    progress: bool = False
    callback: Callable[[dict[str, Any]], object] | None = None

    def __post_init__(self) -> None:
        _check_whole(self, batch_size=1, checkpoint_every=1, seed=0, patience=1)
        if self.keep_best and self.keep_last:
            raise Error("--keep-last contradicts --keep-best and --patience.")


def _check_whole(owner: object, **least: int) -> None:
    for name, start in least.items():
        number = getattr(owner, name)
        if number is not None and (not hasattr(number, "__index__") or number < start):
            raise Error(f"{flag(name)} must be a whole number from {start} on, not {number!r}.")
