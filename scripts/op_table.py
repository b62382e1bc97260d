"""Writes docs/ops.md from the registries. A test fails when the page is out of date.

python scripts/op_table.py
"""

from collections import defaultdict
from pathlib import Path
from textwrap import fill

from acdc.ir import ops, schemas
from acdc.passes.decompositions import DECOMPOSITIONS
from acdc.passes.gradients.control_flow import REGION_RULES
from acdc.passes.gradients.path import IGNORED_INPUTS
from acdc.passes.gradients.registry import PIECEWISE_CONSTANT, RULES

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
LOWERED_DOMAINS = (schemas.ACDC, "ai.onnx.preview.training")
HEAD = """# Supported ops

`python scripts/op_table.py` generates this page from acdc's registries. `--deny` can replace each
op that has a decomposition. Ops without floats and without a decomposition are left out, as are
onnxruntime's own ops for which acdc has nothing.
"""
GRADIENTS = {
    "rule": "Differentiated by a rule",
    "decomposition": "Differentiated through their decomposition",
    "zero": "With a gradient of zero",
    "none": "Refused on the path of a gradient",
    "": "Not in need of a gradient",
}
DECOMPOSED = {
    "acdc": "Decomposed by acdc",
    "schema": "Decomposed by the function in their schema",
    "": "Not decomposed",
}


def has_floats(parameters):
    return any("float" in t or "double" in t for p in parameters for t in p.types)


def support(key):
    """Where the op's gradient and its decomposition come from."""
    schema = (schemas.history(key) or [None])[-1]
    standard = schema and schema.standard
    has_body = bool(standard and standard.all_function_opset_versions)
    decomposition = "acdc" if key in DECOMPOSITIONS else "schema" if has_body else ""
    on_floats = schema and has_floats(schema.inputs) and has_floats(schema.outputs)
    if key in RULES or key in REGION_RULES:
        gradient = "rule"
    elif key in PIECEWISE_CONSTANT or key in IGNORED_INPUTS:
        gradient = "zero"
    elif decomposition:
        gradient = "decomposition" if on_floats else ""
    else:
        gradient = "none" if on_floats and standard and not standard.deprecated else ""
    return gradient, decomposition


def page():
    groups = defaultdict(list)
    for key in sorted({*schemas.known_ops(), *RULES, *DECOMPOSITIONS}):
        if key[0] not in LOWERED_DOMAINS and any(kind := support(key)):
            groups[kind].append(ops.display_name(key))
    parts = [HEAD]
    for gradient, heading in GRADIENTS.items():
        lists = [
            fill(f"**{title}:** {', '.join(names)}", 120, break_on_hyphens=False)
            for decomposition, title in DECOMPOSED.items()
            if (names := groups[gradient, decomposition])
        ]
        parts += [f"{text}\n" for text in (f"## {heading}", *lists) if lists]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
