"""Writes docs/ops.md from the registries. A test fails when the page is out of date.

python scripts/op_table.py
"""

from pathlib import Path

from acdc.ir import ops, schemas
from acdc.passes.decompositions import DECOMPOSITIONS
from acdc.passes.gradients.control_flow import REGION_RULES
from acdc.passes.gradients.path import IGNORED_INPUTS
from acdc.passes.gradients.registry import PIECEWISE_CONSTANT, RULES

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
LOWERED_DOMAINS = (schemas.ACDC, "ai.onnx.preview.training")
HEAD = """# Supported ops

`python scripts/op_table.py` generates this page from acdc's registries.

- **Gradient** says where the op's gradient comes from. *Zero* marks an op that is piecewise
  constant or ignores its input's values. *None* is refused by name if it lies on the path.
- **Decomposition** says whether `--deny` can replace the op: by one of acdc's own, or by the
  function body in the op's schema.

Ops that take or return no floats, and have no decomposition, are left out, as are those of
onnxruntime's own domain for which acdc has nothing.

| op | gradient | decomposition |
| --- | --- | --- |
"""


def has_floats(parameters):
    return any("float" in t or "double" in t for p in parameters for t in p.types)


def row(key):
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
        gradient = "by decomposition" if on_floats else ""
    else:
        gradient = "none" if on_floats and standard and not standard.deprecated else ""
    return f"| {ops.display_name(key)} | {gradient} | {decomposition} |\n" * bool(
        gradient or decomposition
    )


def page():
    keys = sorted({*schemas.known_ops(), *RULES, *DECOMPOSITIONS})
    return HEAD + "".join(row(key) for key in keys if key[0] not in LOWERED_DOMAINS)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
