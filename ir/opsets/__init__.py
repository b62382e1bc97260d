"""All that is known about the versions of an op: raising a model, and lowering a node."""

from acdc.ir.opsets import changes  # noqa: F401  (they register themselves)
from acdc.ir.opsets.draft import NodeDraft
from acdc.ir.opsets.older import older_draft
from acdc.ir.opsets.raising import check_target, harmonize, require
from acdc.ir.opsets.registry import AROUND

__all__ = ["AROUND", "NodeDraft", "check_target", "harmonize", "older_draft", "require"]
