"""How many planted faults `--verify` finds with made-up data, of those that real data shows.

python benchmarks/planted_faults.py FOLDER ROUNDS [NAME ...]

Each round plants one fault of each kind in each export. This script, and not acdc's judge, decides
whether a fault changes an output on real data.
"""

import gc
import sys
import zlib
from collections import Counter
from typing import NamedTuple

import exports
import numpy as np
from faults import FAULTS
from real_inputs import REAL
from timing import open_session

import acdc
from acdc.ir.runtime_facts import RUNTIME_ERRORS

CHANGE = 1e-4
"""Of an output's largest element. Another order of sums changes it by about 1e-6."""


class Outcome(NamedTuple):
    kind: str
    place: str
    change: float
    is_caught: bool


def outputs(model, batches):
    session = open_session(model, threads=1)
    return [y for batch in batches for y in session.run(None, batch)]


def largest_change(expected, found):
    def change(a, b):
        if a.shape != b.shape or not np.isfinite(b).all():
            return np.inf
        return float(np.abs(a - b).max() / np.abs(a).max())

    return max(map(change, expected, found))


def outcomes(path, batches, seeds):
    """Of the faults with which the model still runs, and that change an output."""
    expected = outputs(str(path), batches)
    for seed, fault in ((seed, fault) for seed in seeds for fault in FAULTS):
        places = []

        def plant(model, context, fault=fault, seed=seed, places=places):
            random = np.random.default_rng([seed, zlib.crc32(fault.__name__.encode())])
            places.append(fault(acdc.Builder(model), random))

        gc.collect()
        pipeline = acdc.default_pipeline().insert_after("normalize", plant)
        try:
            faulty = acdc.rewrite(path, pipeline=pipeline)
            if places[0] is None:
                continue
            change = largest_change(
                expected, outputs(faulty.to_proto().SerializeToString(), batches)
            )
        except (acdc.Error, *RUNTIME_ERRORS):
            continue
        if change > CHANGE:
            yield Outcome(fault.__name__, places[0], change, is_caught(path, pipeline))


def is_caught(path, pipeline):
    try:
        acdc.rewrite(path, pipeline=pipeline, verify=True)
    except acdc.VerificationError as error:
        return any(check.status == "failed" for check in error.checks)
    return False


def main(folder, rounds, *names):
    first, _, last = rounds.rpartition(":")
    planted, caught = Counter(), Counter()
    for name in names or REAL:
        seeds = range(int(first or 0), int(last))
        for one in outcomes(exports.path_of(name, folder), REAL[name](), seeds):
            planted.update([name, one.kind, "all"])
            caught.update([name, one.kind, "all"] * one.is_caught)
            if not one.is_caught:
                print(f"missed in {name}: {one.kind} at {one.place}, a change of {one.change:.1e}")
        print(f"{name}: {caught[name]} of {planted[name]}", flush=True)
    for kind in [*(fault.__name__ for fault in FAULTS), "all"]:
        print(f"{kind}: {caught[kind]} of {planted[kind]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
