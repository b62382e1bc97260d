"""What a run is asked to do beyond its step, and the learning rate of each update."""

import math
from dataclasses import dataclass
from pathlib import Path

from acdc.ir.errors import Error
from acdc.passes.config.keys import flag
from acdc.passes.pipeline import Pipeline

SCHEDULES = ("constant", "cosine")

_LEAST = {"epochs": 1, "batch_size": 1, "checkpoint_every": 1, "warmup": 0, "seed": 0}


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

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            number = getattr(self, name)
            if number is not None and (not hasattr(number, "__index__") or number < least):
                raise Error(f"{flag(name)} must be a whole number from {least} on, not {number!r}.")
        if not 0 <= self.lr < math.inf:
            raise Error(f"--lr must be a number from 0 on, not {self.lr!r}.")
        if self.schedule not in SCHEDULES:
            raise Error(f"the schedule must be one of {SCHEDULES}, not {self.schedule!r}.")

    @property
    def checkpoint_file(self) -> Path:
        stem = self.output.name.removesuffix(".onnx")
        return self.checkpoint or self.output.with_name(f"{stem}.checkpoint.safetensors")

    @property
    def files(self) -> list[Path]:
        """All that the run may write."""
        return [*filter(None, (self.output, self.checkpoint_file, self.adapters, self.plot))]

    def rate(self, update: int, updates: int) -> float:
        """Updates count from 0. None of them is wasted on a rate of zero."""
        if update < self.warmup:
            return self.lr * (update + 1) / self.warmup
        if self.schedule == "constant":
            return self.lr
        passed = (update - self.warmup) / max(updates - self.warmup, 1)
        return self.lr * (1 + math.cos(math.pi * passed)) / 2
