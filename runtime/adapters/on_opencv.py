"""OpenCV's dnn module, version 4 or 5."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np


def run(model: Path, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    network = cv2.dnn.readNetFromONNX(str(model))
    for name, x in inputs.items():
        taken = x.astype(np.float32) if cv2.__version__.startswith("4.") else x
        network.setInput(cv2.Mat(taken, wrap_channels=False), name)  # three axes are no image
    return list(network.forward(outputs))
