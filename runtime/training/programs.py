"""The step and the evaluator of a task, each compiled once, and what identifies their run."""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import numpy as np

from acdc.ir import exporters, walk
from acdc.ir.errors import Error, in_file, some
from acdc.ir.files import splice
from acdc.passes.config.options import Options
from acdc.passes.config.parts import Gradient, flags_of
from acdc.passes.gradients.precision import LOSS_SCALE
from acdc.passes.result import Result, initial_state, stages_of
from acdc.passes.training import optimizers
from acdc.runtime import feeds
from acdc.runtime.engine import Engine
from acdc.runtime.quantization.products import chosen_products
from acdc.runtime.readers import Examples
from acdc.runtime.replicas.world import World
from acdc.runtime.training import features, memory, plan, randomness
from acdc.runtime.training.checkpoints import Checkpoints
from acdc.runtime.training.evaluation import Evaluator
from acdc.runtime.training.history import History
from acdc.runtime.training.loaders import Loaders
from acdc.runtime.training.rates import default_rate
from acdc.runtime.training.settings import Settings
from acdc.runtime.training.task import Task
from acdc.runtime.verification import device

_FAR = 10
_SAFE_SCALE = 64
"""A run starts with a loss scale that may overflow, and falls from there."""


class Programs:
    def __init__(
        self, task: Task, loaders: Loaders, settings: Settings, engine: Engine, world: World
    ) -> None:
        self.task, self.loaders, self.engine, self._world = task, loaders, engine, world
        self.accumulate = task.options.update.accumulate
        formula = optimizers.parse(task.options.update.optimizer or "")
        usual, given = default_rate(formula, task), settings.schedule.lr
        rate = usual if given is None else given
        self._usual = usual if usual < formula.lr and rate > _FAR * usual else None
        self.settings = replace(settings, schedule=replace(settings.schedule, lr=rate))
        self._rate, self._features = rate, tuple[str, ...]()
        self.variables: list[str] = []
        """The stores of the prepared model that the step updates."""
        self.loss = ""
        """The step's output."""

    def history(self) -> History:
        """Returns the history as it is before the first step."""
        task, head = self.task, self.task.objective.head
        return History(
            warnings=[*task.warnings, *self.loaders.warnings],
            classes=list(head.classes) if head else [],
            columns=task.read.columns if isinstance(task.read, Examples) else {},
        )

    def checkpoints(self) -> Checkpoints:
        task, options, settings = self.task, self.task.options, self.settings
        parts = [
            options.gradient,
            options.preparation,
            options.update,
            *filter(None, [options.loss]),
        ]
        identity: dict[str, Any] = {name: x for part in parts for name, x in flags_of(part)}
        identity |= self.loaders.identity | {
            "model": task.prepared.export.digest,
            "grad": [task.identifying_output],
            "loss": options.loss and options.loss.name,
            "pooling": options.preparation.pooling or task.objective.pooling,
            "strip": options.strip,
            "seed": settings.seed,
        }
        tuning = {name: x for part in parts for name, x in flags_of(part, tuning=True)}
        tuning |= flags_of(settings.schedule)
        return Checkpoints(settings.files.checkpoint_file, identity, tuning)

    def step(self, resumed: frozenset[str] | None, history: History) -> Result:
        """Compiles the step, and fills in the plan. `resumed` are the checkpoint's variables."""
        task, prepared = self.task, self.task.prepared
        largest = cache(self.loaders.largest_batch)
        has_length = task.options.is_causal and self.loaders.drawn
        options = task.options.with_flags(
            longest=largest()[exporters.TOKENS].shape[-1] if has_length else None,
            replicated=self._world.size > 1,
            resumed=resumed,
            loss_alone=True,
            lr_for=self._factors(),
        )

        def compile(options: Options) -> Result:
            return prepared.compile(task.model.clone(), options)

        if options.gradient.precision == "int8":
            if self.settings.progress and self._world.rank == 0:
                print("Measuring which products can run in 8 bits.", file=sys.stderr)
            with in_file(prepared.export.path):
                measured = chosen_products(compile, options, self.loaders.first_rows(), self.engine)
            options, history.narrowing = measured
        elif self.settings.schedule.epochs > self._world.size:  # each rank runs them on all rows
            shown = self.settings.progress and self._world.rank == 0
            self._features = features.split_off(task, self.loaders.drawn, self.engine, shown)
        step = compile(self._from_features(options))
        self.variables = prepared.variables(step)
        self.loss = step.report.loss.get("output", options.gradient.grad[0])
        history.features, history.trained = list(self._features), step.report.trained
        history.warnings += step.report.warnings
        self._check(step, history)
        for stage in stages_of(step):
            randomness.unpin(stage.model)
        unrepeatable = randomness.unpin(step.model)
        if resumed:
            _check_resumed(step, resumed)
        if resumed and unrepeatable:
            history.warnings.append(f"{some(unrepeatable)} drew anew from the checkpoint on.")
        initial = initial_state(step)
        sizes = {name: initial[name].size for name in history.trained}
        history.parameters, history.plan = sum(sizes.values()), self._plan(sizes)
        history.plan.resumed_at = history.resumed_at
        own = self.settings.files.checkpoint_file.parent  # other ranks may not have that folder
        splice.page_out(initial.values(), Path(gettempdir()) if self._world.rank else own)
        if self.engine.provider == "cpu":
            update = options.update
            waits = update.clip_norm is not None or update.replicated
            copies = 2 if update.accumulate > 1 else int(waits)
            history.plan.memory = memory.estimate(step, self.loss, largest(), copies)
        elif not self.settings.trust_provider:
            history.plan.provider = self._check_provider(options)
        return step

    def _check_provider(self, options: Options) -> str:
        """Compares a small batch's loss and gradients on the provider with those on the CPU."""
        plain = options.without_update().with_flags(replicated=False, resumed=None)
        is_mixed = options.gradient.precision == "float16"
        plain = plain.with_flags(precision="float16") if is_mixed else plain
        judged = self.task.prepared.compile(self.task.model.clone(), self._from_features(plain))
        scale = {LOSS_SCALE: np.array(_SAFE_SCALE, np.float32)} if is_mixed else {}
        stored = {name: feeds.to_array(x) for name, x in initial_state(judged).items()}
        inputs = {**stored, **scale, **self.loaders.first_rows()}
        with in_file(self.task.prepared.export.path):
            gradients = judged.report.gradients.values()
            return device.check(judged.model, inputs, replace(self.engine, trains=True), gradients)

    def evaluator(self) -> Evaluator:
        task, options = self.task, self.task.options
        forward = Options(
            effects=options.effects,
            strip=options.strip,
            gradient=Gradient(grad=options.gradient.grad),
            loss=options.loss,
            evaluated=True,
            is_causal=options.is_causal,
            loss_alone=True,
        )
        model = task.prepared.taking(task.model.clone(), self.variables)
        result = task.prepared.compile(model, self._from_features(forward))
        return Evaluator(result, self.loss, self.variables, self.engine, self._world)

    def _from_features(self, options: Options) -> Options:
        outputs = options.gradient.grad if self._features else ()
        is_causal = options.is_causal and not self._features  # the tokens are gone
        return replace(options, cut=self._features, outputs=outputs, is_causal=is_causal)

    def _factors(self) -> tuple[str, ...]:
        """Returns `--lr-for` as factors of the learning rate, which the step is fed."""
        rates = optimizers.rates(self.task.options.update.lr_for)
        if rates and not self._rate:
            raise Error("--lr-for needs an --lr above zero.")
        return tuple(f"{pattern}={own / self._rate!r}" for pattern, own in rates.items())

    def _check(self, step: Result, history: History) -> None:
        users = step.report.shared_weights.items()  # an embedding is tied on purpose
        if shared := [
            name for name, nodes in users if not any(n.startswith("Gather") for n in nodes)
        ]:
            history.warnings.append(
                f"Several nodes share {some(shared, 3)}, and keep doing so. If the exporter merged "
                "weights that were only equal, make them differ and export again."
            )
        if self.loss not in map(walk.name, step.model.graph.outputs):
            raise Error(f"{self.loss!r} is no output of the model, so its loss cannot be followed.")
        if fed := self.task.sample.names & step.report.state.keys():
            raise Error(
                f"the data holds {some(sorted(fed))}, which the step updates. Leave it out."
            )

    def _plan(self, sizes: dict[str, int]) -> plan.Plan:
        task, objective = self.task, self.task.objective
        found = plan.Plan(
            task=objective.task,
            loss=plan.loss_of(objective, task.output),
            rows=self.loaders.summary,
            trained=plan.trained(task.prepared, sizes),
            rate=self._rate,
            usual_rate=self._usual,
        )
        if isinstance(examples := task.read, Examples):
            found.columns, found.unused_columns = examples.columns, examples.unused
            found.classes = plan.classes(objective, examples)
            found.example = plan.example(objective, examples)
        return found


def _check_resumed(step: Result, variables: frozenset[str]) -> None:
    state = step.report.state
    needed = {name for name in state if name in variables or not optimizers.may_be_absent(name)}
    if missing := needed ^ variables:
        raise Error(f"it and this run's step differ in {some(sorted(missing))}.")
