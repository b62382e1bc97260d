"""What `--verify` costs on real exports, and whether it raises a false alarm.

python benchmarks/verification.py FOLDER [--beside OTHER] [--flags JSON] [NAME ...]

OTHER holds another version of acdc, as for beside_release.py. A cost is the processor time that
`--verify` adds to `--simplify`, or to the keywords of `--flags`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys

import exports

TIMED = """
import json, sys, time
import acdc

def seconds(**more):
    start = time.process_time()
    acdc.rewrite(sys.argv[1], **json.loads(sys.argv[2]), **more)
    return time.process_time() - start

acdc.rewrite
try:
    plain = seconds()
    print(json.dumps([seconds(verify=True) - plain, ""]))
except acdc.Error as error:
    print(json.dumps([None, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"]))
"""


def measured(path, flags, folder=None):
    environment = os.environ | ({"PYTHONPATH": folder} if folder else {})
    command = [sys.executable, "-c", TIMED, path, flags]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--beside")
    parser.add_argument("--flags", default='{"simplify": true}')
    given = parser.parse_intermixed_args()
    names, costs, ratios = given.names or list(exports.EXPORTS), [], []
    for name in names:
        path = exports.path_of(name, given.folder)
        cost, failure = measured(path, given.flags)
        other = measured(path, given.flags, given.beside)[0] if given.beside else None
        print(
            f"{name}: {failure or f'{cost:.1f} s'}" + f", beside {other or 0:.1f} s" * bool(other)
        )
        costs += [] if failure else [cost]
        ratios += [cost / other] if cost and other else []
    print(f"{len(costs)} of {len(names)} passed")
    print(f"median {statistics.median(costs):.1f} s, most {max(costs):.1f} s")
    if ratios:
        print(f"median ratio {statistics.median(ratios):.1f}")


if __name__ == "__main__":
    main()
