"""What a model may hold. `acdc check` and the last pass of a rewrite ask the same `findings`."""

from acdc.passes.policy.enforcement import Unwanted, check_policy, refusal
from acdc.passes.policy.lists import Policy
from acdc.passes.policy.rules import Finding, findings

__all__ = ["Finding", "Policy", "Unwanted", "check_policy", "findings", "refusal"]
