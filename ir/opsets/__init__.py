"""All that is known about the versions of an op: raising a model, and lowering a node."""

from acdc.ir.opsets import changes  # noqa: F401  (they register themselves)
from acdc.ir.opsets.form import Form
from acdc.ir.opsets.older import older_form
from acdc.ir.opsets.raising import check_target, harmonize, require
from acdc.ir.opsets.registry import AROUND

__all__ = ["AROUND", "Form", "check_target", "harmonize", "older_form", "require"]
