"""What a run is asked to do beyond its step, and the learning rate of each update."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acdc.ir.errors import Error
from acdc.passes.config.keys import flag
from acdc.passes.pipeline import Pipeline

SCHEDULES = ("constant", "cosine")
ADAPTER_FORMATS = ("acdc", "peft", "onnxruntime")

_LEAST = {"epochs": 1, "batch_size": 1, "checkpoint_every": 1, "warmup": 0, "seed": 0}
_LEAST |= {"max_length": 2, "patience": 1}


@dataclass(frozen=True, kw_only=True)
class Plan:
    output: Path
    pipeline: Pipeline
    lr: float
    epochs: int = 1
    batch_size: int | None = None
    schedule: str = "constant"
    warmup: int = 0
    seed: int = 0
    checkpoint: Path | None = None
    checkpoint_every: int | None = None
    resume: bool = False
    adapters: Path | None = None
    plot: Path | None = None
    progress: bool = False
    writes_folder: bool = False
    head: int | str | None = None
    """A number of classes, or "auto" for those of the data."""
    processor: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    max_length: int | None = None
    adapter_format: str = "acdc"
    keep_best: bool = False
    patience: int | None = None
    metrics: Path | None = None
    callback: Callable[[dict[str, Any]], object] | None = None

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            number = getattr(self, name)
            if number is not None and (not hasattr(number, "__index__") or number < least):
                raise Error(f"{flag(name)} must be a whole number from {least} on, not {number!r}.")
        if not 0 <= self.lr < math.inf:
            raise Error(f"--lr must be a number from 0 on, not {self.lr!r}.")
        if self.schedule not in SCHEDULES:
            raise Error(f"the schedule must be one of {SCHEDULES}, not {self.schedule!r}.")
        if self.adapter_format not in ADAPTER_FORMATS:
            raise Error(f"the adapter format must be one of {ADAPTER_FORMATS}.")
        if self.adapter_format != "acdc" and not self.adapters:
            raise Error("--adapter-format needs --adapters too.")
        if isinstance(self.head, str) and self.head != "auto":
            raise Error(f"--head takes a number of classes or `auto`, not {self.head!r}.")

    @property
    def checkpoint_file(self) -> Path:
        if self.checkpoint is None and self.writes_folder and self.output.name in ("", ".."):
            return self.output / "checkpoint.safetensors"
        stem = self.output.name.removesuffix(".onnx")
        return self.checkpoint or self.output.with_name(f"{stem}.checkpoint.safetensors")

    @property
    def files(self) -> list[Path]:
        """All that the run may write."""
        others = self.adapters, self.plot, self.metrics
        return [self.output, self.checkpoint_file, *filter(None, others)]

    def rate(self, update: int, updates: int) -> float:
        """Updates count from 0. None of them is wasted on a rate of zero."""
        if update < self.warmup:
            return self.lr * (update + 1) / self.warmup
        if self.schedule == "constant":
            return self.lr
        passed = (update - self.warmup) / max(updates - self.warmup, 1)
        return self.lr * (1 + math.cos(math.pi * passed)) / 2
