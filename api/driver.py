"""`acdc.rewrite` and `acdc.train`: from arguments and the config file to a result."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from acdc.arguments import check_types
from acdc.ir.errors import VerificationError, in_file
from acdc.ir.files.load import Source, path_of
from acdc.passes.config.file import Config
from acdc.passes.config.layers import options_for
from acdc.passes.config.options import Options
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.pipeline import Pipeline
from acdc.passes.result import Result, compile_model
from acdc.passes.training import optimizers
from acdc.passes.training.step import FED
from acdc.runtime import verification
from acdc.runtime.engine import Engine
from acdc.runtime.fitting import runners, search
from acdc.runtime.fitting.trials import TIME_LIMIT, Trials
from acdc.runtime.replicas.world import join
from acdc.runtime.training import loop
from acdc.runtime.training.arrays import Data
from acdc.runtime.training.history import History
from acdc.runtime.training.plan import Plan
from acdc.runtime.verification import guesses

Names = str | Iterable[str]
File = str | os.PathLike[str]

_OPTIONS = {field.name for field in fields(Options)}


def rewrite(
    model: Source,
    *,
    grad: Names = (),
    seed: str = "input",
    wrt: Names = (),
    stop_gradient: Names = (),
    allow_unused: bool = False,
    derivative: str = "gradient",
    split: bool = False,
    recompute: bool = False,
    loss: str | None = None,
    shift: bool = False,
    class_axis: int | None = None,
    optimizer: str | None = None,
    lr: float | str | None = None,
    clip_norm: float | None = None,
    accumulate: int = 1,
    precision: str = "float32",
    lora: Names = (),
    rank: int = 8,
    shape: Names | Mapping[str, Sequence[int] | int] = (),
    simplify: bool = False,
    unpack_weights: bool = False,
    outputs: Names = (),
    cut: Names = (),
    cache_length: int | None = None,
    deny: Names = (),
    allow: Names = (),
    max_opset: int | None = None,
    target: File | Iterable[File] = (),
    static_shapes: bool = False,
    max_rank: int | None = None,
    types: Names = (),
    require_declared_effects: bool = False,
    approximate: bool = False,
    assume_finite: bool = False,
    break_qdq: bool = False,
    opset: int | None = None,
    strip: Names = (),
    unordered: Names = (),
    state: Names | Mapping[str, str] = (),
    embed_state: bool = False,
    config: File | None = None,
    pipeline: Pipeline | None = None,
    dump_dir: File | None = None,
    verify: bool = False,
    inputs: Mapping[str, Any] | None = None,
    custom_ops: Sequence[File] = (),
    on: str | None = None,
    runner: str | None = None,
    time_limit: float = TIME_LIMIT,
    progress: bool = False,
) -> Result:
    """Rewrite a model, given as a path or a ModelProto. The keywords are the command's flags.

    `inputs` and `custom_ops` serve `verify`, `on` and `runner`. `progress` reports on stderr.
    """
    check_types(rewrite, locals())
    if isinstance(state, Mapping):
        state = map("=".join, state.items())
    if isinstance(shape, Mapping):
        shape = [f"{name}={np.ravel(sizes).tolist()}" for name, sizes in shape.items()]
    flags = {name: value for name, value in locals().items() if name in _OPTIONS}
    configured = Config.read(None if config is None else Path(config))
    options = options_for(configured, path_of(model), flags)
    engine = Engine(custom_ops=custom_ops)
    dumps = None if dump_dir is None else Path(dump_dir)
    pipeline, result = pipeline or default_pipeline(), None
    if on is not None or runner is not None:
        with runners.chosen(on, runner) as other, in_file(path_of(model)):
            trials = Trials(other, time_limit, progress)
            result, options = search.fit(model, options, pipeline, trials, inputs or {}, engine)
    if result is None or dumps is not None:
        compiled = compile_model(model, options, pipeline, dumps)
        result = result or compiled
    with in_file(path_of(model)):
        guesses.confirm(model, options, result.report, inputs or {}, engine)
    if verify:
        judged = result
        if options.optimizer:  # the original has no update to compare, so judge what it is made of
            options = options.without_update()
            judged = compile_model(model, options, pipeline)
            inputs = {n: x for n, x in (inputs or {}).items() if n != result.report.learning_rate}
        with in_file(path_of(model)):
            result.report.checks = verification.verify(model, judged, options, inputs or {}, engine)
            if not verification.succeeded(result.report.checks):
                raise VerificationError(result.report.checks)
    return result


def train(
    model: Source,
    data: Data,
    output: File,
    *,
    optimizer: str,
    loss: str | None = None,
    grad: str | None = None,
    shift: bool = False,
    class_axis: int | None = None,
    lr: float | str | None = None,
    epochs: int = 1,
    batch_size: int | None = None,
    validation: Data | float | None = None,
    schedule: str = "constant",
    warmup: int = 0,
    seed: int = 0,
    wrt: Names = (),
    lora: Names = (),
    rank: int = 8,
    clip_norm: float | None = None,
    accumulate: int = 1,
    precision: str = "float32",
    recompute: bool = False,
    strip: Names = (),
    checkpoint: File | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    adapters: File | None = None,
    plot: File | None = None,
    progress: bool = False,
    provider: str = "cpu",
    threads: int | None = None,
    custom_ops: Sequence[File] = (),
    config: File | None = None,
    pipeline: Pipeline | None = None,
) -> History:
    """Fine-tune a model, and write it for inference. The keywords are the command's flags.

    `data` and `validation` may also be dicts of arrays. `progress` reports on stderr.
    """
    check_types(train, locals())
    flags = {name: value for name, value in locals().items() if name in _OPTIONS - {"seed"}}
    flags |= {"grad": grad or loop.FIRST_OUTPUT, "lr": FED}
    if provider in ("cuda", "webgpu"):
        flags["target"] = provider
    with (world := join()).failing_together():
        engine = Engine(provider, threads, custom_ops)
        options = options_for(Config.read(_path(config)), path_of(model), flags)
        plan = Plan(
            output=Path(output),
            lr=optimizers.with_rate(optimizers.parse(optimizer), lr).lr,
            epochs=epochs,
            batch_size=batch_size,
            schedule=schedule,
            warmup=warmup,
            seed=seed,
            checkpoint=_path(checkpoint),
            checkpoint_every=checkpoint_every,
            resume=resume,
            adapters=_path(adapters),
            plot=_path(plot),
            progress=progress,
            pipeline=pipeline or default_pipeline(),
        )
        return loop.train(model, data, validation, options, plan, engine, world)


def _path(file: File | None) -> Path | None:
    return None if file is None else Path(file)
