"""How long a rewrite takes, from file to file, beside another version of acdc.

pip install --no-deps --target FOLDER CHECKOUT_OF_THAT_VERSION
optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct smollm2
python benchmarks/beside_release.py FOLDER smollm2/model.onnx
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from compile_time import chain

ROUNDS = 5
LORA_STEP = {
    "grad": "logits",
    "loss": "cross-entropy",
    "shift": True,
    "optimizer": "adamw",
    "lora": [f"*.{name}_proj" for name in "qkvo"],
}
TIMED = """
import hashlib, json, sys, time
from acdc import rewrite

start = time.perf_counter()
files = rewrite(sys.argv[1], **json.loads(sys.argv[2])).save(sys.argv[3])
print(time.perf_counter() - start, *(hashlib.sha256(f.read_bytes()).hexdigest() for f in files))
"""


def timed(source, flags, environment):
    """In a process of its own, so that no cache is warm. Imports are not counted."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", TIMED, source, json.dumps(flags), Path(folder, "out.onnx")]
        printed = subprocess.check_output(command, env=os.environ | environment, text=True)
    seconds, *digests = printed.split()
    return float(seconds), digests


def compare(title, source, flags, other):
    sides = [{"PYTHONPATH": other}, {}]
    rounds = [[timed(source, flags, side) for side in sides] for _ in range(ROUNDS)]
    theirs, ours = (statistics.median(one[side][0] for one in rounds) for side in (0, 1))
    same = "yes" if rounds[0][0][1] == rounds[0][1][1] else "no"
    print(f"| {title} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} | {same} |", flush=True)


def main(other, language_model):
    print("| rewrite | the other, s | this, s | times as fast | same bytes |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        source = chain(10_000, Path(folder, "chain.onnx"))
        compare("the gradient of a chain of 10,000 nodes", source, {"grad": "y"}, other)
    compare("a LoRA step of SmolLM2-135M", language_model, LORA_STEP, other)


if __name__ == "__main__":
    main(*sys.argv[1:])
