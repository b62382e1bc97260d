"""The tract runtime, through its Python package."""

from pathlib import Path
from typing import Any

import tract


def run(model: Path, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    runnable = tract.onnx().load(model).into_model().into_runnable()
    return [y.to_numpy().copy() for y in runnable.run(list(inputs.values()))]
