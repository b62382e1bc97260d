"""`acdc.rewrite`, `compare` and `train`: from arguments and the config file to a result."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from acdc.arguments import check_types
from acdc.frontend.objective import LossFunction, examples_of, trace_loss
from acdc.ir.errors import Error, in_file
from acdc.ir.files.load import Given, path_of
from acdc.passes.config.file import Config
from acdc.passes.config.layers import options_for
from acdc.passes.config.options import FLAGS, Options
from acdc.passes.config.parts import FED
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.pipeline import Pipeline
from acdc.passes.result import Result
from acdc.passes.training import optimizers
from acdc.passes.training.losses import Asked, Traced, settings_among
from acdc.quantizing import Quantizing
from acdc.rewriting import Rewriting
from acdc.runtime.engine import Engine
from acdc.runtime.fitting.trials import TIME_LIMIT
from acdc.runtime.folders.rewritten import FolderResult, to_rewrite
from acdc.runtime.judge.real_data import RealData
from acdc.runtime.objectives.task_spec import Reading
from acdc.runtime.readers import DataPaths, columns
from acdc.runtime.readers.arrays import Data, Whole
from acdc.runtime.replicas.world import join
from acdc.runtime.training import loop
from acdc.runtime.training.history import History
from acdc.runtime.training.settings import Files, Goal, Schedule, Settings
from acdc.runtime.verification import compare as comparing

Names = str | Iterable[str]
File = str | os.PathLike[str]

_OF_THE_RUN = ("seed", "head", "pooling")
"""The flags that `train` has in another sense than `rewrite`."""


def rewrite(
    model: Given,
    *,
    grad: Names = (),
    seed: str = "input",
    wrt: Names = (),
    stop_gradient: Names = (),
    allow_unused: bool = False,
    derivative: str = "gradient",
    per_example: bool = False,
    split: bool = False,
    recompute: bool = False,
    loss: str | LossFunction | None = None,
    shift: bool = False,
    class_axis: int | None = None,
    optimizer: str | None = None,
    lr: float | str | None = None,
    clip_norm: float | None = None,
    accumulate: int = 1,
    precision: str = "float32",
    lora: Names = (),
    rank: int = 8,
    label_smoothing: float = 0.0,
    class_weights: str | Iterable[float] | None = None,
    temperature: float | None = None,
    lora_alpha: float | None = None,
    lr_for: Names | Mapping[str, float] = (),
    load: File | None = None,
    soft_targets: bool = False,
    sample_weights: bool = False,
    head: int | None = None,
    classes: Names = (),
    pooling: str | None = None,
    inference: bool = False,
    shape: Names | Mapping[str, Sequence[int | str] | int | str] = (),
    pin: Names | Mapping[str, Any] = (),
    quantize: str | None = None,
    max_error: float | None = None,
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
    data: Whole | None = None,
    processor: File | None = None,
    column: Names | Mapping[str, str] = (),
    custom_ops: Sequence[File] = (),
    on: str | None = None,
    runner: str | None = None,
    python: File | None = None,
    chip: str | None = None,
    time_limit: float = TIME_LIMIT,
    partition: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Rewrite a model, given as a path or a ModelProto, or each model of an exporter's folder.

    The keywords are the command's flags. `data`, `inputs` and `custom_ops` serve `verify`, `on`,
    `runner` and `quantize`. `overwrite` serves the `save` of a folder. `progress` prints on stderr.
    """
    check_types(rewrite, locals())
    state = _pairs(state)
    if isinstance(shape, Mapping):
        shape = [f"{name}={','.join(map(str, np.ravel(sizes)))}" for name, sizes in shape.items()]
    if isinstance(pin, Mapping):
        pin = [f"{name}={np.asarray(x).tolist()}" for name, x in pin.items()]
    flags = _as_flags(locals()) | {"loss": _asked(locals()).make()}
    if callable(loss):
        flags["grad"] = grad or "loss"
    if inference and not optimizer:
        raise Error("--inference needs --optimizer too.")
    if precision not in ("float32", None) and not optimizer:
        raise Error("--precision needs --optimizer too.")
    if data is not None and not (verify or on or runner or partition or quantize):
        raise Error("--data gives a check its inputs. Add --verify, --on or --quantize.")
    if (python or chip) and not (on or runner):
        raise Error("--python and --chip need --on too.")
    configured, path = Config.read(_path(config)), path_of(model)
    rewriting = Rewriting(
        pipeline=pipeline or default_pipeline(),
        engine=Engine(custom_ops=custom_ops),
        inputs=inputs or {},
        examples=_real_data(data, model, processor, column),
        dumps=_path(dump_dir),
        inference=inference,
        verify=verify,
        on=on,
        runner=runner,
        python=_path(python),
        chip=chip,
        time_limit=time_limit,
        partition=partition,
        progress=progress,
    )
    job: Rewriting | Quantizing = rewriting
    if quantize is not None or max_error is not None:
        job = Quantizing(rewriting, quantize, max_error)
    if path is None or not path.is_dir():
        return job.of_model(model, options_for(configured, path, flags))
    if partition:
        raise Error("--partition would give a folder that no host loads. Name one of its models.")
    folder = to_rewrite(path)
    asked = {file: options_for(configured, file, flags) for file in folder.models}
    with in_file(path):
        results = job.of_each(asked)
    read = map(Path, filter(None, [config, load, *custom_ops]))
    return FolderResult(folder, results, overwrite, read)


def compare(
    a: Given,
    b: Given,
    *,
    inputs: Mapping[str, Any] | None = None,
    data: Whole | None = None,
    processor: File | None = None,
    column: Names | Mapping[str, str] = (),
    custom_ops: Sequence[File] = (),
    config: File | None = None,
) -> comparing.Comparison:
    """Tell whether `b` computes what `a` does. The keywords are the command's flags."""
    check_types(compare, locals())
    effects = options_for(Config.read(_path(config)), path_of(a), {}).effects
    examples, engine = _real_data(data, a, processor, column), Engine(custom_ops=custom_ops)
    return comparing.compare(a, b, Options(effects=effects), inputs or {}, examples, engine)


def train(
    model: Given,
    data: Data,
    output: File,
    *,
    optimizer: str,
    loss: str | LossFunction | None = None,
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
    label_smoothing: float = 0.0,
    class_weights: str | Iterable[float] | None = None,
    temperature: float | None = None,
    lora_alpha: float | None = None,
    lr_for: Names | Mapping[str, float] = (),
    load: File | None = None,
    head: int | str | None = None,
    pooling: str | None = None,
    teacher: Given | None = None,
    processor: File | None = None,
    column: Names | Mapping[str, str] = (),
    max_length: int | None = None,
    adapter_format: str = "acdc",
    keep_best: bool = False,
    keep_last: bool = False,
    patience: int | None = None,
    metrics: File | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    clip_norm: float | None = None,
    accumulate: int = 1,
    precision: str = "float32",
    recompute: bool = False,
    strip: Names = (),
    checkpoint: File | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    adapters: File | None = None,
    plot: File | None = None,
    progress: bool = False,
    provider: str = "cpu",
    trust_provider: bool = False,
    threads: int | None = None,
    custom_ops: Sequence[File] = (),
    config: File | None = None,
    pipeline: Pipeline | None = None,
) -> History:
    """Fine-tune a model, and write it for inference. The keywords are the command's flags.

    `data` and `validation` may also be lists of paths, dicts of arrays, or iterables of such dicts.
    `loss` may be a function of the outputs and the batch. `progress` reports on stderr.
    """
    check_types(train, locals())
    flags = _as_flags({name: x for name, x in locals().items() if name not in _OF_THE_RUN})
    goal = Goal(
        reading=Reading(
            processor=None if processor is None else os.fspath(processor),
            columns=columns.parse(_pairs(column)),
            max_length=max_length,
        ),
        loss=_asked(locals()),
        output=grad,
        head=int(head) if isinstance(head, str) and head.isdecimal() else head,
        pooling=pooling,
        teacher=teacher,
    )
    flags |= {"grad": "to be settled by the task", "lr": FED}
    if provider in ("cuda", "webgpu"):
        flags["target"] = provider
    with (world := join()).failing_together():
        engine = Engine(provider, threads, custom_ops)
        options = options_for(Config.read(_path(config)), path_of(model), flags)
        files = Files(
            output=Path(output),
            writes_folder=_names_folder(output, path_of(model)),
            checkpoint=_path(checkpoint),
            adapters=_path(adapters),
            adapter_format=adapter_format,
            plot=_path(plot),
            metrics=_path(metrics),
            overwrite=overwrite,
            spared=(*map(Path, filter(None, [config, *custom_ops])),),
        )
        rate = optimizers.given_rate(optimizer, lr)
        settings = Settings(
            files=files,
            goal=goal,
            schedule=Schedule(lr=rate, schedule=schedule, epochs=epochs, warmup=warmup),
            pipeline=pipeline or default_pipeline(),
            batch_size=batch_size,
            seed=seed,
            checkpoint_every=checkpoint_every,
            resume=resume,
            keep_best=keep_best or patience is not None,
            keep_last=keep_last,
            patience=patience,
            trust_provider=trust_provider,
            progress=progress,
            callback=callback,
        )
        return loop.train(model, data, validation, options, settings, engine, world)


def _real_data(
    data: Whole | None,
    model: Given,
    processor: File | None,
    column: Names | Mapping[str, str],
) -> RealData | None:
    if data is None:
        if processor or column:
            raise Error("--processor and --column need --data too.")
        return None
    beside = None if processor is None else os.fspath(processor)
    if (source := data if isinstance(data, Mapping) else DataPaths.of(data)) is None:
        raise Error("data must be a path, a list of paths, or a dict of arrays.")
    return RealData(source, path_of(model), beside, columns.parse(_pairs(column)))


def _as_flags(given: Mapping[str, Any]) -> dict[str, Any]:
    """Picks the flags from these arguments, converted to the forms that `Options` holds."""
    flags = {name: x for name, x in given.items() if name in FLAGS - {"loss"}}
    loaded = flags["load"]
    return flags | {"lr_for": _pairs(flags["lr_for"]), "load": loaded and os.fspath(loaded)}


def _asked(given: Mapping[str, Any]) -> Asked:
    loss, weights = given["loss"], given["class_weights"]
    if weights is not None and not isinstance(weights, str):
        weights = ",".join(str(float(weight)) for weight in weights)
    if callable(loss):
        name = getattr(loss, "__name__", type(loss).__name__)
        loss = Traced(
            f"{name}()", partial(trace_loss, loss), examples_of(given.get("inputs") or {})
        )
    return Asked(loss, settings_among({**given, "class_weights": weights}))


def _pairs(given: Names | Mapping[str, Any] | None) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{key}={value}" for key, value in given.items()]
    return [given] if isinstance(given, str) else list(given or ())


def _names_folder(output: File, model: Path | None) -> bool:
    is_like_model = model is not None and model.is_dir() and Path(output).suffix != ".onnx"
    return os.fspath(output).endswith(("/", os.sep)) or Path(output).is_dir() or is_like_model


def _path(file: File | None) -> Path | None:
    return None if file is None else Path(file)
