"""A run's checkpoint: its variables, its history, and which run it is."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error, in_file
from acdc.ir.files import checkpoint, paging
from acdc.passes.config.keys import flag
from acdc.passes.training.loading import BEST, POOLING, RUN
from acdc.runtime.readers.arrays import Arrays
from acdc.runtime.training.history import Epoch, History
from acdc.runtime.training.settings import Settings

_LOSSES = "acdc.losses"
_NO_FLAGS = ("model", "data", "validation")


@dataclass(frozen=True)
class Checkpoints:
    path: Path
    identity: Mapping[str, Any]
    """What gives the saved state its meaning."""
    tuning: Mapping[str, Any]
    """What may change on the way, as after a loss that was not finite."""

    def write(self, state: Arrays, best: Arrays, history: History, is_finished: bool) -> None:
        state = state | {BEST + name: array for name, array in best.items()}
        run = {"identity": self.identity, "tuning": self.tuning, "is_finished": is_finished}
        notes = {RUN: _json(run | {"epochs": [*map(asdict, history.epochs)]})}
        notes[POOLING] = self.identity["pooling"] or "mean"
        checkpoint.write(self.path, state | {_LOSSES: np.array(history.losses)}, notes)
        for array in best.values():
            paging.release(array)

    def read(self, history: History) -> tuple[list[str], Arrays]:
        """Fills `history`. Returns the variables' names, and the best epoch's values, on disk."""
        names, run = checkpoint.names(self.path), _run(self.path)
        with in_file(self.path):
            try:
                names.remove(_LOSSES)
                history.epochs = [Epoch(**epoch) for epoch in run["epochs"]]
            except (TypeError, ValueError):
                raise Error("it is no checkpoint of `acdc train`.") from None
            if others := _changes(run["identity"], self.identity):
                raise Error(
                    f"it belongs to another run, with {others}. To start anew, give --overwrite in "
                    "place of --resume, or name another --checkpoint."
                )
        if changed := _changes(run["tuning"], self.tuning):
            history.warnings.append(f"The checkpoint was made with {changed}.")
        history.losses = self.value(_LOSSES).tolist()
        history.resumed_at = len(history.losses)
        best = {name.removeprefix(BEST): name for name in names if name.startswith(BEST)}
        kept = paging.on_disk(map(self.value, best.values()), self.path.parent)
        return [n for n in names if not n.startswith(BEST)], dict(zip(best, kept, strict=True))

    def value(self, name: str) -> NDArray[Any]:
        return checkpoint.read_one(self.path, name)


def earlier_run(settings: Settings) -> Mapping[str, Any] | None:
    """Returns the record of the run to resume. Refuses to overwrite an unfinished run."""
    path = settings.files.checkpoint_file
    if not path.is_file() or (settings.files.overwrite and not settings.resume):
        return None
    run = _run(path, "" if settings.resume else " Choose another name, or give --overwrite.")
    if settings.resume:
        return run
    done = max((epoch.get("number", 0) for epoch in run["epochs"]), default=0)
    if not run.get("is_finished", done >= run["tuning"].get("epochs", 0)):
        with in_file(path):
            raise Error(
                "it is the checkpoint of a run that did not finish. Give --resume to go on with "
                "that, or --overwrite to start anew."
            )
    return None


def with_defaults_of(run: Mapping[str, Any], settings: Settings) -> Settings:
    """Returns the settings with the defaults that the resumed run had, which may be older."""
    goal, schedule = settings.goal, settings.schedule
    if schedule.lr is None:
        schedule = replace(schedule, lr=run["tuning"].get("lr"))
    if "pooling" not in run["identity"]:
        loss = goal.loss.loss or run["identity"].get("loss")
        goal = replace(goal, heeds_sentences=False, loss=replace(goal.loss, loss=loss))
    return replace(settings, goal=goal, schedule=schedule)


def _run(path: Path, remedy: str = "") -> dict[str, Any]:
    with in_file(path):
        try:
            run = json.loads(checkpoint.notes(path)[RUN])
            return dict(
                run,
                identity=dict(run["identity"]),
                tuning=dict(run["tuning"]),
                epochs=[*map(dict, run["epochs"])],
            )
        except Error as error:
            raise Error(error.args[0] + remedy) from None
        except (KeyError, TypeError, ValueError):
            raise Error(f"it is no checkpoint of `acdc train`.{remedy}") from None


def _changes(saved: Mapping[str, Any], present: Mapping[str, Any]) -> str:
    now = json.loads(_json(present))
    return ", ".join(
        f"different {key}" if key in _NO_FLAGS else f"{flag(key)} {saved[key]}, not {now[key]}"
        for key in now
        if key in saved and saved[key] != now[key]  # an earlier acdc had fewer flags
    ).replace("different model", "another model")


def _json(facts: Mapping[str, Any]) -> str:
    return json.dumps(facts, default=lambda number: number.item())  # NumPy's
