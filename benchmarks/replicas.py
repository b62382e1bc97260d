"""Adam steps of MiniLM on one batch: one replica against two, with one thread each.

python benchmarks/replicas.py [--rows N] [--tokens N] [--rounds N]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from acdc import Session, default_pipeline
from acdc.passes.config.options import Options
from acdc.passes.result import compile_model
from acdc.passes.training.losses import MeanSquaredError
from acdc.runtime.replicas.session import ReplicaSession
from acdc.runtime.replicas.world import join

WIDTH = 384


def batch(rows, tokens):
    rng = np.random.default_rng(0)
    ids = rng.integers(1000, 20000, (rows, tokens))
    masks = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    target = rng.standard_normal((rows, tokens, WIDTH), np.float32)
    return {"input_ids": ids, **masks, "target": target}


def timed(run):
    """Once all ranks are here. A blocking barrier would spin, and slow a rank that works alone."""
    from mpi4py import MPI

    arrival = MPI.COMM_WORLD.Ibarrier()
    while not arrival.Test():
        time.sleep(0.001)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def measure(world, model, rows, tokens, rounds):
    settings = {
        "grad": ("last_hidden_state",),
        "loss": MeanSquaredError(),
        "optimizer": "adam",
        "lr": 1e-5,
    }
    step = compile_model(
        model, Options().with_flags(**settings, replicated=True), default_pipeline()
    )
    shared, whole = ReplicaSession(step, world, threads=1), batch(rows, tokens)
    own = {name: np.array_split(x, world.size)[world.rank] for name, x in whole.items()}
    sizes = {value.name: value.shape for value in step.model.graph.inputs}
    gradients = np.zeros(sum(np.prod(sizes[w].numpy()) for w in step.report.trained), np.float32)
    if world.rank == 0:
        plain = compile_model(model, Options().with_flags(**settings), default_pipeline())
        alone = Session(plain, threads=1)
    contenders = [
        lambda: world.rank == 0 and alone.run(whole, ["loss"]),
        lambda: shared.run(own, ["loss"]),
        lambda: world.add_up(gradients),
    ]
    samples = [[timed(run) for run in contenders] for _ in range(1 + rounds)][1:]
    one, two, summing = map(statistics.median, zip(*samples, strict=True))
    if world.rank == 0:
        print(f"MiniLM, {rows} rows of {tokens} tokens, {gradients.nbytes / 1e6:.0f} MB of weights")
        print(f"one replica   {one * 1e3:6.0f} ms a step")
        print(f"two replicas  {two * 1e3:6.0f} ms a step: {one / two:.2f} times as fast")
        print(f"AllReduce     {summing * 1e3:6.0f} ms for that many bytes, on its own")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    world = join()
    if world.size == 1:
        folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        mpiexec = shutil.which("mpiexec", path=folders) or sys.exit('Run: pip install ".[mpi]"')
        sys.exit(subprocess.call([mpiexec, "-n", "2", sys.executable, *sys.argv]))
    with world.failing_together():
        measure(world, model, arguments.rows, arguments.tokens, arguments.rounds)


if __name__ == "__main__":
    main()
