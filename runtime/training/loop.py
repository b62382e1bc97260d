"""One run: check all that can be checked, step through the epochs, and write the model.

Under MPI every rank runs this same loop. Rank 0 alone prints, and touches the files of the run.
"""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.effects.in_place import WORTH_BYTES
from acdc.ir.errors import Error, NoBetterError, RunError, in_file
from acdc.ir.files import load, paging
from acdc.ir.files.atomic import remove_leftovers
from acdc.passes.config.options import Options
from acdc.passes.training.optimizers import is_bookkeeping
from acdc.runtime.engine import Engine
from acdc.runtime.folders.export import Export
from acdc.runtime.readers import DataPaths
from acdc.runtime.readers.arrays import Arrays, Data
from acdc.runtime.replicas.session import ReplicaSession
from acdc.runtime.replicas.world import World
from acdc.runtime.session import Session, first_state, present_state
from acdc.runtime.training import checkpoints, outcome, randomness
from acdc.runtime.training.batches import Batch, Batches
from acdc.runtime.training.evaluation import Evaluator, Score
from acdc.runtime.training.history import Epoch, History
from acdc.runtime.training.loaders import Loaders
from acdc.runtime.training.programs import Programs
from acdc.runtime.training.progress import Display
from acdc.runtime.training.settings import Settings
from acdc.runtime.training.task import Task
from acdc.runtime.training.watchers import Watchers
from acdc.runtime.training.writer import ResultWriter

_CHECKPOINT_SECONDS = 600
_SECONDS_FOR_A_GIGABYTE, _QUICK_BYTES = 60, 1 << 28


def train(
    source: load.Given,
    data: Data,
    validation: Data | float | None,
    options: Options,
    settings: Settings,
    engine: Engine,
    world: World,
) -> History:
    cores = world.threads()  # a collective, so also where the number is given
    engine = replace(engine, threads=engine.threads or cores)
    if validation is None and settings.keep_best:
        raise Error("--keep-best and --patience need --validation too.")
    with randomness.own_draws(), ThreadPoolExecutor(1) as idle_core:
        export, earlier = Export(source, idle_core), None
        writer = ResultWriter(export, settings)
        if world.rank == 0:
            read = (data, validation, options.preparation.load, settings.goal.teacher)
            named = filter(None, map(DataPaths.of, read))
            writer.check_files(options, [path for paths in named for path in paths.given])
            earlier = checkpoints.earlier_run(settings)
        if earlier := world.from_first(earlier):
            settings = checkpoints.with_defaults_of(earlier, settings)
        idle_core.submit(lambda: export.digest)
        task = Task(export, data, options, settings, engine, world)
        loaders = Loaders(task, validation, settings, world)
        programs = Programs(task, loaders, settings, engine, world)
        try:
            return _Run(programs, writer, world).finish()
        except RunError as error:
            if error.__cause__ is not None:  # onnxruntime's own failure
                task.explain_failure()
            raise


class _Run:
    def __init__(self, programs: Programs, writer: ResultWriter, world: World) -> None:
        self._programs, self._writer, self._world = programs, writer, world
        self._settings, self._loaders = programs.settings, programs.loaders
        self._history, self._checkpoints = programs.history(), programs.checkpoints()
        world.require_same({**self._checkpoints.identity, **self._checkpoints.tuning})
        self._saved_at: int | None = None
        self._best: Arrays = {}
        """On rank 0's disk: the weights of the best epoch, once steps have followed it."""
        self._checked_at: int | None = None
        saved = self._resume() if world.rank == 0 else []
        self._history, self._saved_at, variables = world.from_first(
            (self._history, self._saved_at, saved)
        )
        with in_file(self._checkpoints.path if variables else None):
            step = programs.step(frozenset(variables) or None, self._history)
        if world.rank == 0:
            writer.check_step(programs.task.prepared, programs.variables, self._history)
        randomness.seed_draws(self._settings.seed, len(self._history.losses), world.rank)
        engine, self._report = programs.engine, step.report
        kind = partial(ReplicaSession, world=world) if world.size > 1 else Session
        self._session = kind(
            step, provider=engine.provider, threads=engine.threads, custom_ops=engine.custom_ops
        )
        self._clock = time.monotonic()
        for name in variables:
            value = self._checkpoints.value(name) if world.rank == 0 else None
            self._session.set_state({name: world.from_first(value)})

    def finish(self) -> History:
        settings, history, leads = self._settings, self._history, self._world.rank == 0
        for path in settings.files.every if leads else ():
            remove_leftovers(path)
        self._watchers, self._is_stopped = (
            Watchers(settings, self._world, len(history.losses)),
            False,
        )
        with Display(
            len(history.losses), self._loaders.steps, settings.progress and leads, history.plan
        ) as display:
            if self._loaders.held_out is not None and not history.losses:
                self._end_epoch(Epoch(0, 0, None, *self._validate()[:2]), display)
            done = history.epochs[-1].number if history.epochs else 0
            for epoch in range(done, settings.schedule.epochs):
                if self._is_stopped or self._is_out_of_patience():
                    break
                try:
                    self._run_epoch(epoch, display)
                except KeyboardInterrupt as interrupt:
                    interrupt.add_note(self._how_to_resume())
                    raise
        if len(history.losses) < self._programs.accumulate and not self._is_stopped:
            raise Error(f"the data gave {len(history.losses)} batches, too few for one update.")
        self._check_finite()
        try:
            self._judge()
        except NoBetterError:
            if history.resumed_at is None:
                self._remove_own_checkpoint()
            raise
        state = self._best if history.kept_epoch else self._of_the_model()
        # The large ones are updated in place. A small one would keep onnxruntime's whole arena.
        state = {name: x.copy() if x.nbytes < WORTH_BYTES else x for name, x in state.items()}
        del self._session  # merging needs its memory
        vars(self).pop("_evaluator", None)
        if leads:
            self._writer.write(self._programs.task.objective, state, history)
        self._remove_own_checkpoint()
        self._world.gather(None)  # no rank returns before the files exist
        return history

    @cached_property
    def _evaluator(self) -> Evaluator:
        return self._programs.evaluator()

    def _resume(self) -> list[str]:
        """Restores the checkpoint's history, and returns the names of its variables."""
        history, path, steps = self._history, self._checkpoints.path, self._loaders.steps
        if not self._settings.resume:
            return []
        if not path.exists():
            history.warnings.append(f"There was no {str(path)!r}, so the run started anew.")
            return []
        variables, self._best = self._checkpoints.read(history)
        self._saved_at = len(history.losses)
        with in_file(path):
            if steps is not None and self._saved_at > steps:
                raise Error(f"it is at step {self._saved_at} of {steps}. Raise --epochs.")
            if self._settings.keep_best and history.best is not None and not self._has_best:
                raise Error("it was made without --keep-best, so it lacks the best weights.")
        return variables

    @property
    def _is_at_best(self) -> bool:
        best = self._history.best
        return best is not None and best.step == len(self._history.losses)

    @property
    def _has_best(self) -> bool:
        return self._is_at_best or bool(self._best)

    def _keep_best(self) -> None:
        """Copies the weights to disk if they are the best so far, since a step is to follow."""
        if self._is_at_best and self._world.rank == 0 and not self._settings.keep_last:
            state = self._of_the_model()
            kept = paging.on_disk(state.values(), self._checkpoints.path.parent)
            self._best = dict(zip(state, kept, strict=True))

    def _run_epoch(self, epoch: int, display: Display) -> None:
        history, sizes, schedule = self._history, [], self._settings.schedule
        losses, first = history.losses, history.epochs[-1].step if history.epochs else 0
        for step, batch in enumerate(self._loaders.training.epoch(epoch), first):
            sizes.append(len(batch.rows))
            if step < len(losses):  # it came before the checkpoint
                continue
            if step not in (first, self._saved_at) and self._is_checkpoint_due():
                self._save()
            if step == first:
                self._keep_best()
            rate = schedule.rate(step // self._programs.accumulate, self._loaders.updates)
            losses.append(self._step(step, batch, rate))
            display.step(losses[-1])
            if self._watchers.tell(step=step + 1, epoch=epoch + 1, loss=losses[-1], lr=rate):
                self._is_stopped = True
                break
        if len(sizes) < len(losses) - first:
            raise Error("the data ends before the checkpoint's step. Leave --resume out.")
        is_named = self._settings.files.checkpoint is not None
        if self._is_stopped and is_named:
            self._save()  # before the epoch counts as ended, so that a resumed run completes it
        is_whole, mean = not self._is_stopped, float(np.average(losses[first:], weights=sizes))
        self._end_epoch(Epoch(epoch + 1, len(losses), mean, *self._validate()[:2]), display)
        is_last = epoch + 1 == schedule.epochs or self._is_out_of_patience()
        if is_whole and (is_named or (not is_last and self._is_worth_saving())):
            self._save(is_finished=is_last)

    def _end_epoch(self, epoch: Epoch, display: Display) -> None:
        self._history.epochs.append(epoch)
        if self._history.best is epoch:
            self._best = {}
        display.epoch(epoch)
        self._is_stopped |= self._watchers.tell(
            step=epoch.step,
            epoch=epoch.number,
            epoch_loss=epoch.loss,
            validation_loss=epoch.validation_loss,
            validation_accuracy=epoch.validation_accuracy,
        )

    def _is_out_of_patience(self) -> bool:
        best, patience = self._history.best, self._settings.patience
        return bool(best and patience and self._history.epochs[-1].number - best.number >= patience)

    def _judge(self) -> None:
        history, keeps_last, held_out = (
            self._history,
            self._settings.keep_last,
            self._loaders.held_out,
        )
        if history.best is None or held_out is None:
            if not keeps_last:
                outcome.judge_by_training(
                    history, partial(self._before_and_after, self._loaders.training)
                )
            return
        keeps_best = self._world.from_first(self._has_best) and not keeps_last
        outcome.judge_by_validation(history, keeps_best, keeps_last)
        if not keeps_last and self._evaluator.measures_spread:
            outcome.refuse_collapse(*self._before_and_after(held_out, 2))

    def _before_and_after(self, source: Batches, count: int) -> tuple[Score, Score]:
        """Scores the first weights and those that are to be written, on `count` batches."""
        kept = self._world.from_first(self._best) if self._history.kept_epoch else None
        batches = list(islice(source.some(), count))
        states = first_state(self._session), kept or present_state(self._session)
        before, after = (self._evaluator.score(state, batches) for state in states)
        return before, after

    def _step(self, step: int, batch: Batch, rate: float) -> float:
        own, name = self._world.share(batch.rows), self._programs.loss
        feeds = batch.data.batch(own if len(own) else batch.rows[:1], training=True)
        feeds[self._report.learning_rate or ""] = np.array(rate, np.float32)
        randomness.seed_draws(self._settings.seed, step, self._world.rank)
        if isinstance(self._session, ReplicaSession):
            self._session.is_idle = not len(own)
        if not math.isfinite(loss := float(self._session.run(feeds, [name])[name])):
            raise self._diverged(f"the loss is {loss} in step {step + 1}")
        return loss

    def _validate(self) -> Score:
        if (held_out := self._loaders.held_out) is None:
            return Score()
        self._check_finite()
        score = self._evaluator.score(present_state(self._session), held_out.epoch(0))
        if not math.isfinite(score.loss or 0):
            raise self._diverged(f"the validation loss is {score.loss}")
        return score

    def _of_the_model(self) -> Arrays:
        """Returns the present state, not copied, without the optimizer's slots and counters."""
        state = present_state(self._session)
        kept = (n for n in state if n in self._programs.variables or not is_bookkeeping(n, state))
        return {name: state[name] for name in kept}

    def _check_finite(self) -> None:
        state, steps = present_state(self._session), len(self._history.losses)
        unchecked = () if steps == self._checked_at else self._report.trained
        for name in (name for name in unchecked if not _is_finite(state[name])):
            raise self._diverged(f"{name!r} is not finite after step {steps}")
        self._checked_at = steps

    def _diverged(self, what: str) -> RunError:
        if not self._history.losses:
            return RunError(f"{what}, before any update. Check the scale of the data.")
        return RunError(f"{what}. Try a lower --lr, or --clip-norm.{self._how_to_resume()}")

    def _how_to_resume(self) -> str:
        kept, path = self._saved_at, str(self._checkpoints.path)
        return f" With --resume, the run goes on from step {kept}, in {path!r}." if kept else ""

    def _is_checkpoint_due(self) -> bool:
        if every := self._settings.checkpoint_every:
            return len(self._history.losses) % every == 0
        return self._world.rank == 0 and time.monotonic() - self._clock > _CHECKPOINT_SECONDS

    def _is_worth_saving(self) -> bool:
        """Whether the work since the last checkpoint far outweighs that of writing one."""
        size = sum(np.asarray(x).nbytes for x in first_state(self._session).values())
        is_asked = self._settings.checkpoint_every is not None
        is_worth = time.monotonic() - self._clock > _SECONDS_FOR_A_GIGABYTE * size / 1e9
        return self._world.from_first(is_worth or size < _QUICK_BYTES or is_asked)

    def _save(self, is_finished: bool = False) -> None:
        self._check_finite()
        if self._world.rank == 0:
            state = present_state(self._session)
            self._checkpoints.write(state, self._best, self._history, is_finished)
        self._saved_at, self._clock = len(self._history.losses), time.monotonic()

    def _remove_own_checkpoint(self) -> None:
        files = self._settings.files
        is_there = self._saved_at is not None or files.overwrite
        if self._world.rank == 0 and files.checkpoint is None and is_there:
            files.checkpoint_file.unlink(missing_ok=True)


def _is_finite(x: NDArray[Any]) -> bool:
    """Looks at the extremes alone, which takes no memory."""
    return bool(np.isfinite([x.min(initial=0), x.max(initial=0)]).all())
