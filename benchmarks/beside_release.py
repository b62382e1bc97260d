"""How long a step takes to compile and to open, beside another version of acdc.

pip install --no-deps --target FOLDER CHECKOUT_OF_THAT_VERSION
optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct smollm2
python benchmarks/beside_release.py FOLDER smollm2/model.onnx
"""

import json
import os
import subprocess
import sys

import numpy as np

ROUNDS = 7
LORA_STEP = {
    "grad": "logits",
    "loss": "cross-entropy",
    "shift": True,
    "optimizer": "adamw",
    "lora": [f"*.{name}_proj" for name in "qkvo"],
}
TIMED = """
import json, sys, time
from acdc import Session, rewrite

start = time.perf_counter()
step = rewrite(sys.argv[1], **json.loads(sys.argv[2]))
compiled = time.perf_counter()
Session(step)
print(compiled - start, time.perf_counter() - compiled)
"""


def timed(source, flags, environment):
    """In a process of its own, so that no cache is warm. Imports are not counted."""
    command = [sys.executable, "-c", TIMED, source, json.dumps(flags)]
    printed = subprocess.check_output(command, env=os.environ | environment, text=True)
    return list(map(float, printed.split()))


def compare(title, source, flags, other):
    sides = [{"PYTHONPATH": other}, {}]
    rounds = [[timed(source, flags, side) for side in sides] for _ in range(ROUNDS)]
    theirs, ours = np.median(rounds, axis=0)
    cells = " | ".join(f"{compiled:.1f} + {opened:.1f}" for compiled, opened in (theirs, ours))
    print(f"| {title} | {cells} | {theirs.sum() / ours.sum():.2f} |", flush=True)


def main(other, language_model):
    print("| compiling + opening | the other, s | this, s | times as fast |")
    print("| --- | --- | --- | --- |")
    compare("a LoRA step of SmolLM2-135M", language_model, LORA_STEP, other)


if __name__ == "__main__":
    main(*sys.argv[1:])
