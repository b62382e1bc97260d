"""Gradient construction: one reverse loop over a table of rules."""

from acdc.passes.gradients import rules  # noqa: F401  (they register themselves)
from acdc.passes.gradients.construction import expose, gather_weights, gradients, wants_gradients
from acdc.passes.gradients.custom import remember_custom_gradients
from acdc.passes.gradients.registry import register_gradient

__all__ = [
    "expose",
    "gather_weights",
    "gradients",
    "register_gradient",
    "remember_custom_gradients",
    "wants_gradients",
]
