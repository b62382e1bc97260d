"""LiteRT, through the converter onnx2tf."""

from pathlib import Path
from typing import Any

import onnx2tf
from ai_edge_litert.interpreter import Interpreter


def run(model: Path, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    onnx2tf.convert(
        str(model),
        output_folder_path=str(model.parent),
        keep_shape_absolutely_input_names=list(inputs),  # else it moves the channels last
        not_use_onnxsim=True,
        verbosity="error",
    )
    interpreter = Interpreter(str(model.with_name(f"{model.stem}_float32.tflite")))
    pairs = list(zip(interpreter.get_input_details(), inputs.values(), strict=True))
    for place, x in pairs:
        interpreter.resize_tensor_input(place["index"], x.shape)
    interpreter.allocate_tensors()
    for place, x in pairs:
        interpreter.set_tensor(place["index"], x.astype(place["dtype"]))
    interpreter.invoke()
    return [interpreter.get_tensor(place["index"]) for place in interpreter.get_output_details()]
