"""Tries a GPU with real numbers, times its steps beside PyTorch's, and prints a report to send in.

python benchmarks/gpu_report.py cuda|webgpu [NAME ...]

Each model's gradients are checked against the CPU's, and five AdamW steps must follow the CPU's
losses. A step that fails that is not timed. The exit code is 1 if any fails.
"""

import argparse
import platform
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import onnxruntime as ort
import steps
import torch
from timing import median_seconds
from torch.nn.functional import cross_entropy, mse_loss
from webgpu_steps import fallbacks, losses

import acdc
from acdc.runtime.engine import Engine
from acdc.runtime.verification import device

TOLERANCE = 1e-2
"""Of a loss. Convolutions may be in TF32."""


def pytorchs_step(name, where):
    make, inputs, wanted, flags = steps.STEPS[name]
    module = make().eval()
    if "lora" in flags:
        import peft

        targets = [pattern.removeprefix("*.") for pattern in flags["lora"]]
        module = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=targets), module)
    optimizer = torch.optim.AdamW([p for p in module.to(where).parameters() if p.requires_grad])

    def step():
        *given, target = (torch.from_numpy(x).to(where) for x in (*inputs.values(), wanted))
        y = module(*given)
        if flags.get("shift"):
            y, target = y[:, :-1].flatten(0, 1), target[:, 1:].flatten()
        loss = (mse_loss if flags.get("loss") == "mse" else cross_entropy)(y, target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def measured(name, folder, provider, where):
    plain, inputs = steps.build(name, folder, provider, optimizer=None, lr=None)
    device.check(plain.model, inputs, Engine(provider), plain.report.gradients.values())
    step, inputs = steps.build(name, folder, provider)
    pairs = zip(losses(step, inputs, provider), losses(step, inputs, "cpu"), strict=True)
    if not (error := max(abs(a / b - 1) for a, b in pairs)) <= TOLERANCE:
        raise acdc.Error(f"its losses are {error:.1e} from the CPU's")
    left = sum(fallbacks(step, inputs, provider).values())
    session = acdc.Session(step, provider=provider)
    runs = [lambda: session.run(inputs, ["loss"]), pytorchs_step(name, where)]
    ours, theirs = median_seconds(runs, rounds=3)
    return f"right | {error:.0e} | {left} | {ours * 1e3:.1f} | {ours / theirs:.2f}"


def machine(where):
    yield f"{platform.platform()}, Python {platform.python_version()}"
    yield f"onnxruntime {ort.__version__}, PyTorch {torch.__version__} on {where}"
    for package in ("acdc-onnx", "onnxruntime-ep-webgpu", "nvidia-cudnn-cu13"):
        with suppress(metadata.PackageNotFoundError):
            yield f"{package} {metadata.version(package)}"
    with suppress(OSError, subprocess.CalledProcessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        yield subprocess.check_output(query, text=True).strip()


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("provider", choices=["cuda", "webgpu"])
    parser.add_argument("names", nargs="*", help=", ".join(steps.STEPS))
    options, failures = parser.parse_args(words), []
    where = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    print(*(f"- {line}" for line in machine(where)), sep="\n")
    print(f"\n| step on {options.provider} | gradients | losses | fallbacks | ms | of PyTorch's |")
    print("| --- " * 6 + "|")
    for name in options.names or steps.STEPS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                cells = measured(name, Path(folder), options.provider, where)
            except acdc.Error as error:
                cells = "FAILS | | | |"
                failures.append(f"- {name}: {error}")
        print(f"| {name} | {cells} |", flush=True)
    print("", *failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
