"""A run's checkpoint: its variables, its history, and which run it is."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from acdc.ir.errors import Error, in_file
from acdc.ir.files import checkpoint
from acdc.passes.config.keys import flag
from acdc.runtime.readers.arrays import Arrays
from acdc.runtime.training.history import Epoch, History

_RUN, _LOSSES = "acdc.run", "acdc.losses"
_BEST = "acdc.best/"
_NO_FLAGS = ("model", "data", "validation")


@dataclass(frozen=True)
class Checkpoints:
    path: Path
    identity: Mapping[str, Any]
    """What gives the saved state its meaning."""
    tuning: Mapping[str, Any]
    """What may change on the way, as after a loss that was not finite."""

    def write(self, state: Arrays, best: Arrays, history: History) -> None:
        state = state | {_BEST + name: array for name, array in best.items()}
        epochs = [*map(asdict, history.epochs)]
        notes = json.dumps({"identity": self.identity, "tuning": self.tuning, "epochs": epochs})
        checkpoint.write(self.path, state | {_LOSSES: np.array(history.losses)}, {_RUN: notes})

    def read(self, history: History) -> tuple[Arrays, Arrays]:
        """Returns the variables and those of the best epoch, and fills `history`."""
        state, metadata = checkpoint.read_with_notes(self.path)
        with in_file(self.path):
            try:
                notes, history.losses = json.loads(metadata[_RUN]), state.pop(_LOSSES).tolist()
                history.epochs = [Epoch(**epoch) for epoch in notes["epochs"]]
                others = _changes(notes["identity"], self.identity)
                changed = _changes(notes["tuning"], self.tuning)
            except (KeyError, TypeError, ValueError):
                raise Error("it is no checkpoint of `acdc train`.") from None
            if others:
                raise Error(
                    f"it belongs to another run, with {others}. Leave --resume out to start anew, "
                    "or name another --checkpoint."
                )
        if changed:
            history.warnings.append(f"The checkpoint was made with {changed}.")
        history.resumed_at = len(history.losses)
        best = [name for name in state if name.startswith(_BEST)]
        return state, {name.removeprefix(_BEST): state.pop(name) for name in best}


def _changes(saved: Mapping[str, Any], present: Mapping[str, Any]) -> str:
    now = json.loads(json.dumps(present))
    return ", ".join(
        f"different {key}" if key in _NO_FLAGS else f"{flag(key)} {saved[key]}, not {now[key]}"
        for key in now
        if key in saved and saved[key] != now[key]  # an earlier acdc had fewer flags
    ).replace("different model", "another model")
