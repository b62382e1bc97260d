"""One run: check all that can be checked, step through the epochs, and write the model.

Under MPI every rank runs this same loop. Rank 0 alone prints, and touches the files of the run.
"""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import walk
from acdc.ir.errors import Error, RunError, in_file, some
from acdc.ir.files import load, save
from acdc.ir.files.atomic import check_writable, remove_leftovers, staging
from acdc.ir.names import Namer
from acdc.passes.config.options import Options
from acdc.passes.gradients.selection import unzipped
from acdc.passes.result import Result, compile_loaded, compile_model, stages_of
from acdc.passes.training.losses import chosen as chosen_loss
from acdc.passes.training.optimizers import may_be_absent
from acdc.passes.training.predictions import class_labels
from acdc.runtime import checkpoint
from acdc.runtime.engine import Engine
from acdc.runtime.replicas.session import ReplicaSession
from acdc.runtime.replicas.world import World
from acdc.runtime.session import Session
from acdc.runtime.training import arrays, plot, randomness
from acdc.runtime.training.arrays import Arrays, Data
from acdc.runtime.training.checkpoints import Checkpoints
from acdc.runtime.training.data import Dataset
from acdc.runtime.training.evaluation import Evaluator
from acdc.runtime.training.history import Epoch, History
from acdc.runtime.training.inference import Original
from acdc.runtime.training.plan import Plan
from acdc.runtime.training.progress import Display

FIRST_OUTPUT = ""
"""As `grad`: the first float output, or without a loss the first scalar one."""

_BATCH_SIZE = 32
_CHECKPOINT_SECONDS = 600
_IDENTIFYING = ("grad", "loss", "shift", "wrt", "lora", "rank", "optimizer", "accumulate", "strip")


def train(
    source: load.Source,
    data: Data,
    validation: Data | float | None,
    options: Options,
    plan: Plan,
    engine: Engine,
    world: World,
) -> History:
    cores = world.threads()  # a collective, so also where the number is given
    engine = replace(engine, threads=engine.threads or cores)
    with randomness.own_draws():
        return _Run(source, data, validation, options, plan, engine, world).finish()


def _first_float_output(model: ir.Model, scalar: bool) -> str:
    for value in model.graph.outputs:
        if unzipped(value) is not value and not scalar:
            return walk.name(value)
        is_float = isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
        if is_float and not (scalar and value.shape is not None and len(value.shape)):
            return walk.name(value)
    if scalar:
        raise Error("the model has no scalar output that could be its loss. Give --loss.")
    raise Error("the model has no float output. Name its logits with --grad.")


class _Run:
    def __init__(
        self,
        source: load.Source,
        data: Data,
        validation: Data | float | None,
        options: Options,
        plan: Plan,
        engine: Engine,
        world: World,
    ) -> None:
        self._plan, self._engine, self._world = plan, engine, world
        self._history = History()
        self._has_classes = options.loss is not None and chosen_loss(options).has_classes
        with in_file(load.path_of(source)):
            self._original = Original(source)
            model = self._original.model
            y = options.grad[0] or _first_float_output(model, scalar=options.loss is None)
        self._options = options = replace(options, grad=(y,))
        if world.rank == 0:
            self._check_files(data, validation)
        self._prepare_data(data, validation, load.path_of(source))
        self._checkpoints = self._name_the_run()
        world.require_same({**self._checkpoints.identity, **self._checkpoints.tuning})
        self._saved_at: int | None = None
        saved = self._resume() if world.rank == 0 else {}
        self._history, self._saved_at, variables = world.from_first(
            (self._history, self._saved_at, list(saved))
        )
        resumed = frozenset(variables) or None
        options = replace(self._options, replicated=world.size > 1, resumed=resumed)
        step = compile_model(source, options, plan.pipeline)
        with in_file(load.path_of(source)):
            self._original.locate(step, options.lora, options.rank)
        self._report, self._history.trained = step.report, step.report.trained
        self._history.warnings += step.report.warnings
        if shared := step.report.shared_weights:
            self._history.warnings.append(
                f"Several nodes share {some(shared, 3)}, and keep doing so. If the exporter merged "
                "weights that were only equal, make them differ and export again."
            )
        self._loss = step.report.loss.get("output", y)
        if not any(value.name == self._loss for value in step.model.graph.outputs):
            raise Error(f"{y!r} is no output of the model, so its loss cannot be followed.")
        if fed := self._data.names & step.report.state.keys():
            raise Error(
                f"the data holds {some(sorted(fed))}, which the step updates. Leave it out."
            )
        for stage in stages_of(step):
            randomness.unpin(stage.model)
        unrepeatable = randomness.unpin(step.model)
        if resumed:
            self._check_resumed(resumed, unrepeatable)
        self._clock = time.monotonic()
        randomness.seed_draws(plan.seed, len(self._history.losses), world.rank)
        self._session = self._open(step)
        for name in variables:
            self._session.set_state({name: world.from_first(saved.pop(name, None))})

    def finish(self) -> History:
        plan, history, leads = self._plan, self._history, self._world.rank == 0
        for path in plan.files if leads else ():
            remove_leftovers(path)
        with Display(len(history.losses), self._steps, plan.progress and leads) as display:
            if self._held_out is not None and not history.losses:
                history.epochs.append(Epoch(0, 0, None, *self._validate()))
                display.epoch(history.epochs[-1])
            for epoch in range(len(history.losses) // self._per_epoch, plan.epochs):
                self._run_epoch(epoch, display)
        state = self._finite_state()
        history.parameters = sum(state[name].size for name in history.trained)
        if leads:
            self._write(state)
        self._world.gather(None)  # no rank returns before the files exist
        return history

    def _open(self, step: Result) -> Session:
        engine, world = self._engine, self._world
        kind = partial(ReplicaSession, world=world) if world.size > 1 else Session
        return kind(
            step, provider=engine.provider, threads=engine.threads, custom_ops=engine.custom_ops
        )

    def _check_files(self, *sources: Data | float | None) -> None:
        plan = self._plan
        if plan.adapters and not self._options.lora:
            raise Error("--adapters needs --lora too.")
        paths = (
            arrays.path_of(s) for s in sources if s is not None and not isinstance(s, int | float)
        )
        taken = {*self._original.files, *(path.resolve() for path in paths if path)}
        save.check_destination(plan.output)
        for path in plan.files:
            check_writable(path)
            if path.resolve() in taken:
                raise Error(f"the run reads or writes {str(path)!r} already. Choose another name.")
            taken.add(path.resolve())

    def _prepare_data(self, data: Data, validation: Data | float | None, file: object) -> None:
        plan, model = self._plan, self._original.model
        graph, labels = model.graph, class_labels(model) if self._has_classes else None
        taken = (value.name for value in (*graph.inputs, *graph.outputs))
        self._target = Namer(taken).fresh("target") if self._options.loss else None

        def dataset(source: Data) -> Dataset:
            with in_file(arrays.path_of(source)):
                return Dataset(arrays.read(source), model, self._target, labels)

        self._data = dataset(data)
        self._rows = np.arange(self._data.rows)
        self._held_out: tuple[Dataset, NDArray[Any]] | None = None
        checked = [(self._data, data)]
        if isinstance(validation, int | float):
            count = round(validation * self._data.rows) if 0 < validation < 1 else 0
            if not 0 < count < self._data.rows:
                raise Error(
                    f"--validation {validation} must be a fraction that leaves some of the "
                    f"{self._data.rows} rows on either side."
                )
            self._rows, rest = randomness.split(plan.seed, self._data.rows, count)
            self._held_out = self._data, rest
        elif validation is not None:
            checked.append((apart := dataset(validation), validation))
            self._held_out = apart, np.arange(apart.rows)
        self._size_batches()
        with in_file(file):
            trial = self._evaluator({}, with_loss=False)
        for examples, source in checked:
            with in_file(arrays.path_of(source)):
                self._options = trial.fit(examples, self._batch)

    def _size_batches(self) -> None:
        plan, fixed, rows = self._plan, self._data.fixed_batch, len(self._rows)
        whole = fixed and fixed * self._world.size
        self._batch = plan.batch_size or whole or _BATCH_SIZE
        if whole and whole != self._batch:
            raise Error(
                f"the model takes batches of exactly {fixed}. Leave --batch-size out and use "
                "--accumulate, or export the model with a dynamic first axis."
            )
        self._per_epoch = rows // self._batch if fixed else math.ceil(rows / self._batch)
        self._steps = self._per_epoch * plan.epochs
        self._updates, unused = divmod(self._steps, self._options.accumulate)
        if not self._updates:
            raise Error(
                f"{rows} rows make {self._steps} batches of {self._batch} in all, which is too few "
                "for one update."
            )
        warnings = self._history.warnings
        if fixed and (rest := rows % self._batch):
            warnings.append(f"The model's batch size is fixed, so each epoch skips {rest} rows.")
        if unused:
            warnings.append(f"The last {unused} batches are too few for an update.")

    def _name_the_run(self) -> Checkpoints:
        plan, options = self._plan, self._options
        apart, rows = self._held_out or (self._data, ())
        identity = {name: getattr(options, name) for name in _IDENTIFYING} | {
            "class_axis": options.class_axis,
            "precision": options.precision,
            "model": self._original.digest,
            "data": self._data.digest(),
            "validation": len(rows) if apart is self._data else apart.digest(),
            "batch_size": int(self._batch),
            "seed": int(plan.seed),
        }
        tuning = {"lr": plan.lr, "schedule": plan.schedule, "clip_norm": options.clip_norm}
        tuning |= {"epochs": int(plan.epochs), "warmup": int(plan.warmup)}
        return Checkpoints(plan.checkpoint_file, identity, tuning)

    def _resume(self) -> Arrays:
        history, path = self._history, self._checkpoints.path
        if not self._plan.resume:
            return {}
        if not path.exists():
            history.warnings.append(f"There was no {str(path)!r}, so the run started anew.")
            return {}
        state = self._checkpoints.read(history)
        self._saved_at = len(history.losses)
        with in_file(path):
            if self._saved_at > self._steps:
                raise Error(f"it is at step {self._saved_at} of {self._steps}. Raise --epochs.")
        return state

    def _check_resumed(self, variables: frozenset[str], unrepeatable: list[str]) -> None:
        needed = {
            name for name in self._report.state if name in variables or not may_be_absent(name)
        }
        if missing := needed ^ variables:
            with in_file(self._checkpoints.path):
                raise Error(f"it and this run's step differ in {some(sorted(missing))}.")
        if unrepeatable:
            self._history.warnings.append(f"{some(unrepeatable)} drew anew from the checkpoint on.")

    def _run_epoch(self, epoch: int, display: Display) -> None:
        plan, losses = self._plan, self._history.losses
        order, first = randomness.order(plan.seed, epoch, self._rows), epoch * self._per_epoch
        starts = range(0, self._per_epoch * self._batch, self._batch)
        for start in starts[len(losses) - first :]:
            losses.append(self._step(len(losses), order[start : start + self._batch]))
            display.step(losses[-1])
            if self._is_checkpoint_due() and start != starts[-1]:
                self._save()
        sizes = [min(self._batch, len(order) - start) for start in starts]
        mean = float(np.average(losses[first:], weights=sizes))
        self._history.epochs.append(Epoch(epoch + 1, len(losses), mean, *self._validate()))
        display.epoch(self._history.epochs[-1])
        if len(losses) < self._steps or plan.checkpoint:
            self._save()

    def _step(self, step: int, rows: NDArray[Any]) -> float:
        own = self._world.share(rows)
        feeds = self._data.batch(own if len(own) else rows[:1], training=True)
        rate = self._plan.rate(step // self._options.accumulate, self._updates)
        feeds[self._report.learning_rate or ""] = np.array(rate, np.float32)
        randomness.seed_draws(self._plan.seed, step, self._world.rank)
        if isinstance(self._session, ReplicaSession):
            self._session.is_idle = not len(own)
        loss = float(self._session.run(feeds, [self._loss])[self._loss])
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss} in step {step + 1}")
        return loss

    def _validate(self) -> tuple[float | None, float | None]:
        if self._held_out is None:
            return None, None
        (data, rows), world = self._held_out, self._world
        evaluator = self._evaluator(self._finite_state(), with_loss=True)
        size, own, sums = math.ceil(self._batch / world.size), world.share(rows), np.zeros(3)
        for start in range(0, len(own), size):
            sums += evaluator.sums(data, own[start : start + size])
        world.add_up(sums)
        loss, correct, count = sums.tolist()
        if not count:
            return None, None
        if not math.isfinite(loss):
            raise self._diverged(f"the validation loss is {loss}")
        return loss / count, correct / count if self._has_classes else None

    def _evaluator(self, state: Arrays, with_loss: bool) -> Evaluator:
        """The pipeline that makes the step makes this too, so that both compute the same."""
        model = self._original.with_state(state, merge=False)
        options = self._options.for_evaluation(with_loss)
        forward = compile_loaded(model, None, options, self._plan.pipeline)
        return Evaluator(forward, self._options, self._engine)

    def _finite_state(self) -> Arrays:
        state = self._session.get_state()
        for name in self._report.trained:
            if not np.isfinite(state[name]).all():
                raise self._diverged(
                    f"{name!r} is not finite after step {len(self._history.losses)}"
                )
        return state

    def _diverged(self, what: str) -> RunError:
        if not self._history.losses:
            return RunError(f"{what}, before any update. Check the scale of the data.")
        kept, path = self._saved_at, str(self._checkpoints.path)
        resume = f" With --resume, the run goes on from step {kept}, in {path!r}." if kept else ""
        return RunError(f"{what}. Try a lower --lr, or --clip-norm.{resume}")

    def _is_checkpoint_due(self) -> bool:
        if every := self._plan.checkpoint_every:
            return len(self._history.losses) % every == 0
        return self._world.rank == 0 and time.monotonic() - self._clock > _CHECKPOINT_SECONDS

    def _save(self) -> None:
        state = self._finite_state()
        if self._world.rank == 0:
            self._checkpoints.write(state, self._history)
        self._saved_at, self._clock = len(self._history.losses), time.monotonic()

    def _write(self, state: Arrays) -> None:
        """The model comes last, so that it is as it was after any failure."""
        plan, written = self._plan, [*filter(None, [self._plan.checkpoint])]
        del self._session  # merging needs its memory
        if plan.plot:
            with staging(plan.plot) as folder:
                (folder / plan.plot.name).write_text(plot.svg(self._history), encoding="utf-8")
            written.append(plan.plot)
        if plan.adapters:
            checkpoint.write(plan.adapters, self._original.adapters(state))
            written.append(plan.adapters)
        written += self._original.export(state, plan.output)
        self._history.files = [*map(str, written)]
        if plan.checkpoint is None and self._saved_at is not None:
            plan.checkpoint_file.unlink(missing_ok=True)
