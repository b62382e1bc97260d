"""Writes the target `cuda`: the forms that have a kernel, and still fail or fall back to the CPU.

    python scripts/cuda_stand_in FOLDER python scripts/cuda_forms.py

Over the stand-ins no number means anything, so none is compared. On a GPU, `acdc probe cuda` does.
"""

import re

import tomli_w

from acdc.ir import ops
from acdc.passes import targets
from acdc.runtime.fitting import probing, runners

FILE = targets.shipped()["cuda"]
RANKS = range(9, 13)
"""`max_rank` would also refuse each value whose rank is not proven."""


def main() -> None:
    kernels = targets.table(FILE.with_suffix(".json")).kernels
    runner = runners.chosen("cuda", None)
    runner.compares = False
    with runner:
        # OneHot falls back only for mixes of types, which the table of kernels has.
        probed = [ops.display_name(key) for key in kernels if key != ("", "OneHot")]
        table = probing.probe(runner, probed, progress=True)
    about = table.document["runtime"]
    forms = {*about["deny"], *about.get("avoid", ())}
    forms = {re.sub(r"reduction=\w+", "reduction", form) for form in forms}  # they share a kernel
    if deep := {form for form in forms if "rank=9" in form}:  # its kernels hold 8 sizes at most
        forms = forms - deep | {f"*:rank={rank}" for rank in RANKS}
    document = {"runtime": {"name": "cuda", "kernels": "cuda.json", "deny": sorted(forms)}}
    head = "# Written by scripts/cuda_forms.py. No numbers were compared.\n\n"
    FILE.write_text(head + tomli_w.dumps(document), encoding="utf-8")


if __name__ == "__main__":
    main()
