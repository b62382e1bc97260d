"""One run: check all that can be checked, step through the epochs, and write the model.

Under MPI every rank runs this same loop. Rank 0 alone prints, and touches the files of the run.
"""

import math
import time
from dataclasses import replace
from functools import partial

import numpy as np

from acdc.ir.errors import Error, RunError, in_file, some
from acdc.ir.files import load
from acdc.ir.files.atomic import remove_leftovers
from acdc.passes.config.options import Options
from acdc.passes.result import Result, compile_loaded, stages_of
from acdc.passes.training.optimizers import is_bookkeeping, may_be_absent
from acdc.runtime.calibration import calibrated
from acdc.runtime.engine import Engine
from acdc.runtime.readers import arrays
from acdc.runtime.readers.arrays import Arrays, Data
from acdc.runtime.replicas.session import ReplicaSession
from acdc.runtime.replicas.world import World
from acdc.runtime.session import Session
from acdc.runtime.training import features, randomness
from acdc.runtime.training.batches import Batch
from acdc.runtime.training.checkpoints import Checkpoints
from acdc.runtime.training.course import Course
from acdc.runtime.training.delivery import Delivery
from acdc.runtime.training.history import Epoch, History
from acdc.runtime.training.original import Original
from acdc.runtime.training.plan import Plan
from acdc.runtime.training.progress import Display
from acdc.runtime.training.task import Task
from acdc.runtime.training.watchers import Watchers

_CHECKPOINT_SECONDS = 600
_IDENTIFYING = (
    *("grad", "loss", "shift", "wrt", "lora", "rank", "optimizer", "accumulate", "strip"),
    *("class_axis", "precision", "head", "classes", "load", "lora_alpha", "temperature"),
    *("class_weights", "label_smoothing"),
)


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
        self._history, self._original = History(), Original(source)
        self._delivery = Delivery(self._original, plan)
        if world.rank == 0:
            read = filter(None, map(arrays.path_of, (data, validation, options.load)))
            self._delivery.check_files(options, read)
        self._task = Task(self._original, options, plan, engine, world)
        self._course = Course(self._task, data, validation, plan, world, self._history)
        self._options = self._task.options
        self._checkpoints = self._name_the_run()
        world.require_same({**self._checkpoints.identity, **self._checkpoints.tuning})
        self._saved_at: int | None = None
        self._best: Arrays = {}
        """On rank 0, what the model takes from the state of the best epoch."""
        saved = self._resume() if world.rank == 0 else {}
        self._history, self._saved_at, variables = world.from_first(
            (self._history, self._saved_at, list(saved))
        )
        self._session = self._open(self._compile(frozenset(variables) or None))
        self._clock = time.monotonic()
        for name in variables:
            self._session.set_state({name: world.from_first(saved.pop(name, None))})

    def finish(self) -> History:
        plan, history, leads = self._plan, self._history, self._world.rank == 0
        for path in plan.files if leads else ():
            remove_leftovers(path)
        self._watchers, self._is_stopped = Watchers(plan, self._world, len(history.losses)), False
        with Display(len(history.losses), self._course.steps, plan.progress and leads) as display:
            if self._course.held_out is not None and not history.losses:
                self._end_epoch(Epoch(0, 0, None, *self._validate()), display)
            for epoch in range(history.epochs[-1].number if history.epochs else 0, plan.epochs):
                if self._is_stopped or self._is_out_of_patience():
                    break
                self._run_epoch(epoch, display)
        if len(history.losses) < self._options.accumulate and not self._is_stopped:
            raise Error(f"the data gave {len(history.losses)} batches, too few for one update.")
        state = self._finite_state()
        history.parameters = sum(state[name].size for name in history.trained)
        self._judge_epochs()
        del self._session  # merging needs its memory
        if leads:
            self._delivery.write(self._best if history.kept_epoch else state, history)
            if plan.checkpoint is None and self._saved_at is not None:
                plan.checkpoint_file.unlink(missing_ok=True)
        self._world.gather(None)  # no rank returns before the files exist
        return history

    def _compile(self, resumed: frozenset[str] | None) -> Result:
        original, history = self._original, self._history
        options = replace(
            self._options, replicated=self._world.size > 1, resumed=resumed, loss_alone=True
        )

        def compile(options: Options) -> Result:
            return compile_loaded(original.given.clone(), None, options, self._plan.pipeline)

        with in_file(original.path):
            if options.precision == "int8":
                measured = calibrated(compile, options, self._course.first_rows(), self._engine)
                options, history.narrowing = measured
            step = compile(options)
        original.locate(step)
        if rest := self._after_frozen_layers(step, options):
            step, history.features = rest
            self._task.cut_at(history.features)
        self._report, history.trained = step.report, step.report.trained
        history.warnings += step.report.warnings
        is_tied = original.folder is not None and len(original.folder.trained) > 1
        if (shared := step.report.shared_weights) and not is_tied:
            history.warnings.append(
                f"Several nodes share {some(shared, 3)}, and keep doing so. If the exporter merged "
                "weights that were only equal, make them differ and export again."
            )
        if self._world.rank == 0:
            self._delivery.check_step(history)
        self._loss = step.report.loss.get("output", options.grad[0])
        if not any(value.name == self._loss for value in step.model.graph.outputs):
            raise Error(
                f"{self._loss!r} is no output of the model, so its loss cannot be followed."
            )
        if fed := self._course.names & step.report.state.keys():
            raise Error(
                f"the data holds {some(sorted(fed))}, which the step updates. Leave it out."
            )
        for stage in stages_of(step):
            randomness.unpin(stage.model)
        unrepeatable = randomness.unpin(step.model)
        if resumed:
            self._check_resumed(resumed, unrepeatable)
        randomness.seed_draws(self._plan.seed, len(history.losses), self._world.rank)
        return step

    def _after_frozen_layers(self, whole: Result, options: Options) -> features.Rest | None:
        """Each rank would run them over all rows, so the epochs must outnumber the ranks."""
        plan, world = self._plan, self._world
        if plan.epochs <= world.size:
            return None
        plan = replace(plan, progress=plan.progress and world.rank == 0)
        return features.split_off(
            self._original, whole, options, self._course.drawn, plan, self._engine
        )

    def _open(self, step: Result) -> Session:
        engine, world = self._engine, self._world
        kind = partial(ReplicaSession, world=world) if world.size > 1 else Session
        return kind(
            step, provider=engine.provider, threads=engine.threads, custom_ops=engine.custom_ops
        )

    def _name_the_run(self) -> Checkpoints:
        plan, options = self._plan, self._options
        identity = {name: getattr(options, name) for name in _IDENTIFYING} | self._course.identity
        identity |= {"model": self._original.digest, "seed": int(plan.seed)}
        tuning = {"lr": plan.lr, "schedule": plan.schedule, "clip_norm": options.clip_norm}
        tuning |= {"epochs": int(plan.epochs), "warmup": int(plan.warmup)}
        return Checkpoints(plan.checkpoint_file, identity, tuning)

    def _resume(self) -> Arrays:
        history, path, steps = self._history, self._checkpoints.path, self._course.steps
        if not self._plan.resume:
            return {}
        if not path.exists():
            history.warnings.append(f"There was no {str(path)!r}, so the run started anew.")
            return {}
        state, self._best = self._checkpoints.read(history)
        self._saved_at = len(history.losses)
        with in_file(path):
            if steps is not None and self._saved_at > steps:
                raise Error(f"it is at step {self._saved_at} of {steps}. Raise --epochs.")
            if self._plan.keep_best and history.best is not None and not self._best:
                raise Error("it was made without --keep-best, so it lacks the best weights.")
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
        history, sizes = self._history, []
        losses, first = history.losses, history.epochs[-1].step if history.epochs else 0
        for step, batch in enumerate(self._course.training.epoch(epoch), first):
            sizes.append(len(batch.rows))
            if step < len(losses):  # it came before the checkpoint
                continue
            if step not in (first, self._saved_at) and self._is_checkpoint_due():
                self._save()
            rate = self._plan.rate(step // self._options.accumulate, self._course.updates)
            losses.append(self._step(step, batch, rate))
            display.step(losses[-1])
            if self._watchers.tell(step=step + 1, epoch=epoch + 1, loss=losses[-1], lr=rate):
                self._is_stopped = True
                break
        if len(sizes) < len(losses) - first:
            raise Error("the data ends before the checkpoint's step. Leave --resume out.")
        if self._is_stopped and self._plan.checkpoint:
            self._save()  # before the epoch counts as ended, so that a resumed run completes it
        is_whole, mean = not self._is_stopped, float(np.average(losses[first:], weights=sizes))
        self._end_epoch(Epoch(epoch + 1, len(losses), mean, *self._validate()), display)
        if is_whole and (epoch + 1 < self._plan.epochs or self._plan.checkpoint):
            self._save()

    def _end_epoch(self, epoch: Epoch, display: Display) -> None:
        self._history.epochs.append(epoch)
        if self._history.best is epoch:
            state = self._finite_state() if self._plan.keep_best and self._world.rank == 0 else {}
            self._best = {name: x for name, x in state.items() if not is_bookkeeping(name, state)}
        display.epoch(epoch)
        self._is_stopped |= self._watchers.tell(
            step=epoch.step,
            epoch=epoch.number,
            epoch_loss=epoch.loss,
            validation_loss=epoch.validation_loss,
            validation_accuracy=epoch.validation_accuracy,
        )

    def _is_out_of_patience(self) -> bool:
        best, patience = self._history.best, self._plan.patience
        return bool(best and patience and self._history.epochs[-1].number - best.number >= patience)

    def _judge_epochs(self) -> None:
        history, best = self._history, self._history.best
        if best is None:
            return
        first, last, lowest = history.epochs[0], history.epochs[-1], best.validation_loss or 0.0
        if self._plan.keep_best and best is not last:
            history.kept_epoch = best.number
        elif lowest < (last.validation_loss or 0):
            history.warnings.append(
                f"The validation loss was {lowest:.4g} after epoch {best.number}, and the model "
                f"has {last.validation_loss:.4g}. --keep-best writes the best epoch's."
            )
        if not first.number and lowest > (first.validation_loss or math.inf):
            history.warnings.append("The validation loss was lowest before training. Lower --lr.")

    def _step(self, step: int, batch: Batch, rate: float) -> float:
        own = self._world.share(batch.rows)
        feeds = batch.data.batch(own if len(own) else batch.rows[:1], training=True)
        feeds[self._report.learning_rate or ""] = np.array(rate, np.float32)
        randomness.seed_draws(self._plan.seed, step, self._world.rank)
        if isinstance(self._session, ReplicaSession):
            self._session.is_idle = not len(own)
        loss = float(self._session.run(feeds, [self._loss])[self._loss])
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss} in step {step + 1}")
        return loss

    def _validate(self) -> tuple[float | None, float | None]:
        if (held_out := self._course.held_out) is None:
            return None, None
        evaluator, sums = self._task.evaluator(self._finite_state()), np.zeros(4)
        for data, rows in held_out.epoch(0):
            if len(own := self._world.share(rows)):
                sums += evaluator.sums(data, own)
        self._world.add_up(sums)
        loss, terms, correct, count = sums.tolist()
        if not terms:
            return None, None
        if not math.isfinite(loss):
            raise self._diverged(f"the validation loss is {loss}")
        return loss / terms, correct / count if count else None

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
            self._checkpoints.write(state, self._best, self._history)
        self._saved_at, self._clock = len(self._history.losses), time.monotonic()
